import jax
import pytest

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
