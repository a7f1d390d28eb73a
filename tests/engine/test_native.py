"""What can be checked of the compiled loop without the device that it is written for."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, likelihood, mesh

from likelihood_engine._engine.native import NativeKernel, cuda, ffi, kernel


def binned(heights, x):
    return heights[x.astype(jnp.int32)] * x


@pytest.mark.parametrize(("capability", "x64", "width"), [(90, True, 256), (75, False, 40)])
def test_the_gpu_loop_assembles_with_no_atomic_operation(capability, x64, width):
    machine = cuda.Cuda(capability, (0,))
    with jax.enable_x64(x64):
        model = likelihood([[0.5, 1.5]], binned, np.ones(70))._program.reducer.model
        _, text = kernel._write(NativeKernel(model, width, machine), moments=2)
    assembly = machine.assembly(text)
    assert ".entry walk" in assembly
    assert "match.any.sync" in assembly
    assert not re.search(r"^\s*(atom|red)\.|\.extern", assembly, re.MULTILINE)


def test_other_gpus_are_told_why_they_get_the_portable_kernel():
    assert "compute capability 7.0" in cuda.Cuda(61, (0,)).obstacle()


def test_a_changed_foreign_function_interface_is_noticed(monkeypatch):
    assert ffi.obstacle() is None
    changed = ffi._header().replace("XLA_FFI_Args args;", "int added;\n  XLA_FFI_Args args;")
    monkeypatch.setattr(ffi, "_header", lambda: changed)
    assert "another foreign-function interface" in ffi.obstacle.__wrapped__()


def test_lanes_that_share_a_table_entry_all_count():
    x = np.random.default_rng(0).choice([0.5, 1.5, 2.5, 40.5], 300, p=[0.7, 0.2, 0.05, 0.05])
    heights = np.linspace(0.3, -0.5, 70)
    weights = np.exp(heights[x.astype(int)] * x)
    slopes = np.bincount(x.astype(int), weights * x, 70) / weights.sum()
    assert_close(jax.grad(likelihood([x], binned, heights, mesh=mesh(1)))(heights), slopes)
