import dataclasses

import jax
import pytest

from likelihood_engine._engine import kernels, plan


@pytest.fixture(autouse=True)
def no_implicit_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def planned_as_for_a_gpu(monkeypatch):
    """Large blocks, no scatter, and the compiled loop's strips shared among workers."""
    planner, compile_loop = plan._planner, kernels.compile_loop
    monkeypatch.setattr(plan, "_planner", lambda *x: dataclasses.replace(planner(*x), on_cpu=False))
    monkeypatch.setattr(
        kernels, "compile_loop", lambda *x: dataclasses.replace(compile_loop(*x), at_once=33)
    )
