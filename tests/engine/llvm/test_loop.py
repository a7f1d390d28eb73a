"""What can be checked of the compiled loop without the device that it is written for."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, likelihood, mesh

from likelihood_engine._engine.llvm import cuda, ffi, kernel
from likelihood_engine._engine.reduce.sums import Job


def binned(heights, x):
    return heights[x.astype(jnp.int32)] * x


def with_every_long_function(heights, x):
    y = heights[0] * x
    exact = jnp.log(y) + jnp.log1p(y) + y**x + jnp.sin(y) + jax.lax.erf(y) + jnp.tanh(y) * x
    return binned(heights, x) + jnp.maximum(exact, 2 * y)


@pytest.mark.parametrize(("capability", "x64", "width"), [(90, True, 256), (75, False, 40)])
def test_the_gpu_loop_assembles_with_no_atomic_operation(capability, x64, width):
    machine = cuda.Cuda(capability, (0,))
    with jax.enable_x64(x64):
        core = likelihood([[0.5, 1.5]], with_every_long_function, np.ones(70))._core
        _, text = kernel.write_loop(
            core.host.plan.loops[0].model, width, Job(2), machine, core.dtype
        )
    assembly = machine.assembly(text)
    assert ".entry row_loop" in assembly
    assert "match.any.sync" in assembly
    assert not re.search(r"^\s*(atom|red)\.|\.extern", assembly, re.MULTILINE)


@pytest.mark.parametrize(
    ("capability", "has_a_loop"), [("6.1", False), ("gfx942", False), ("7.0", True)]
)
def test_only_nvidia_cards_from_volta_on_get_the_loop(capability, has_a_loop):
    card = types.SimpleNamespace(platform="gpu", compute_capability=capability, local_hardware_id=0)
    assert (kernel.machine_for([card]) is not None) == has_a_loop


def test_a_changed_foreign_function_interface_is_noticed(monkeypatch):
    assert ffi.fallback_reason() is None
    changed = ffi._header().replace("XLA_FFI_Args args;", "int added;\n  XLA_FFI_Args args;")
    monkeypatch.setattr(ffi, "_header", lambda: changed)
    assert "another foreign-function interface" in ffi.fallback_reason()


def test_lanes_that_share_a_table_entry_all_count():
    x = np.random.default_rng(0).choice([0.5, 1.5, 2.5, 40.5], 300, p=[0.7, 0.2, 0.05, 0.05])
    heights = np.linspace(0.3, -0.5, 70)
    weights = np.exp(heights[x.astype(int)] * x)
    gradients = np.bincount(x.astype(int), weights * x, 70) / weights.sum()
    assert_close(jax.grad(likelihood([x], binned, heights, mesh=mesh(1)))(heights), gradients)
