import dataclasses

import jax
import pytest

from likelihood_engine import _likelihood
from likelihood_engine._engine.native import NativeKernel


@pytest.fixture(autouse=True)
def no_implicit_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(params=["native", "portable"])
def kernel(request, monkeypatch):
    """Both kernels. A model must be a new function each time, or its compiled code is reused."""
    if request.param == "portable":
        monkeypatch.setattr(NativeKernel, "obstacle", lambda *_: "switched off")
    return request.param


@pytest.fixture
def planned_as_for_a_gpu(monkeypatch):
    """Large blocks, no scatter, and the compiled loop's rows shared among walkers."""
    planner, target = _likelihood._planner, NativeKernel._target
    monkeypatch.setattr(
        _likelihood, "_planner", lambda *x: dataclasses.replace(planner(*x), on_cpu=False)
    )
    monkeypatch.setattr(NativeKernel, "_target", lambda *x: target(*x)._replace(at_once=33))
