"""What can be checked of the compiled loop without the device that it is written for."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, likelihood, mesh

from likelihood_engine._engine.llvm import kernel
from likelihood_engine._engine.llvm.targets import ffi, vector


def binned(heights, x):
    return heights[x.astype(jnp.int32)] * x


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


@pytest.mark.parametrize("register_bytes", [32, 64])
def test_either_order_of_the_steps_gives_the_same_value(monkeypatch, register_bytes):
    """The processor chooses the order, so each is forced here. LLVM splits too wide a vector."""

    def model(heights, x):
        bumps = sum(jnp.exp(-((x - k) ** 2) * heights[k]) / (1 + k) for k in range(40))
        return jnp.log(bumps) + jnp.exp(binned(heights, x) / 50)

    monkeypatch.setattr(vector, "_register_bytes", lambda: register_bytes)
    kernel.compile_loop.cache_clear()
    x = np.random.default_rng(0).uniform(0, 40, 304)
    heights = np.linspace(0.3, 2.0, 40)
    k = np.arange(40)
    bumps = np.sum(np.exp(-((x[:, None] - k) ** 2) * heights) / (1 + k), axis=1)
    expected = np.log(np.mean(bumps * np.exp(np.exp(heights[x.astype(int)] * x / 50))))
    built = likelihood([x], model, heights, mesh=mesh(1))
    assert "kernel: compiled loop" in str(built)
    assert_close(built(heights), expected)
