import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from oracle import PARAMS, assert_close, gaussian_reference, likelihood, mesh, ragged

from likelihood_engine._engine import kernels
from likelihood_engine._engine.llvm.targets import ffi

TABLES = ragged([30, 5])


def test_a_model_that_the_loop_cannot_take():
    def model(a, x):
        return special.zeta(a * x, 1.0)

    built = likelihood([[2.0]], model, 1.0)
    assert built.kernel == "portable"
    assert "portable (the model uses zeta)" in repr(built)
    with pytest.raises(ValueError, match="cannot run this model, because the model uses zeta"):
        likelihood([[2.0]], model, 1.0, kernel="compiled")
    with pytest.raises(ValueError, match="Did you mean 'compiled'"):
        likelihood(TABLES, kernel="compile")


def test_a_table_far_larger_than_its_events_takes_the_loop():
    heights = np.linspace(0, 1, 500)
    built = likelihood([[3], [400]], lambda h, x: h[x], heights)
    assert built.kernel == "compiled"
    assert_close(jax.grad(built)(heights), np.bincount([3, 400], minlength=500))


def test_the_portable_kernel_exports():
    built = likelihood(TABLES, kernel="portable", mesh=mesh(1))
    exported = jax.export.export(jax.jit(jax.value_and_grad(built)))(PARAMS)
    value, _ = exported.call(jax.tree.map(jnp.asarray, PARAMS))
    assert "likelihood_engine_" not in exported.mlir_module()
    assert_close(value, gaussian_reference(TABLES, PARAMS))


@pytest.mark.parametrize("fault", ["missing", "failing"])
def test_without_llvm_the_portable_kernel_runs_with_one_warning(fault, monkeypatch):
    def refuse(text):
        raise RuntimeError("no such target")

    if fault == "missing":
        monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    else:
        monkeypatch.setattr(ffi, "compile_for_host", refuse)
    kernels._warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in (2.0, 3.0):
            built = likelihood([[x]], lambda a, x: 0.3719 * (a * x), 1.0)
            assert_close(jax.value_and_grad(built)(2.0), (0.7438 * x, 0.3719 * x))
    assert built.kernel == "portable"
    (warning,) = caught
    assert ("llvmlite" if fault == "missing" else "no such target") in str(warning.message)
    with pytest.raises(ValueError, match="cannot run this model"):
        likelihood([[2.0]], lambda a, x: 0.3719 * (a * x), 1.0, kernel="compiled")
