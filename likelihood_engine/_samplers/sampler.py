"""What the run loop asks of a sampler: ``init``, and ``step`` on the whole ensemble."""

import abc
from concurrent.futures import Executor, Future
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _distributed
from .._posterior import Density, in_lockstep, key_numbers, quick_jit

Arrays = dict[str, Any]
LONGEST_ADVANCE = 64


class Sampler(eqx.Module):
    """A module that carries the density, and so the samples.

    Its state is a flat dict of arrays, which is all that a checkpoint needs.
    """

    density: Density
    settings: Any = eqx.field(static=True)

    @abc.abstractmethod
    def init(self, points: np.ndarray, key: jax.Array) -> Arrays:
        """The state of an ensemble that starts at ``(chains, size)`` points."""

    @abc.abstractmethod
    def step(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Arrays, Arrays]:
        """One iteration, under ``jit``: the new state, and what to record of each chain.

        The record must have the ``"position"``. ``warm`` is true during the warm-up.
        """

    def windows(self) -> list[int]:
        """The iterations after which ``adapt`` is called."""
        return []

    def adapt(self, state: Arrays, record: Arrays, key: jax.Array) -> Arrays:
        """Learn, on the host, from the ``(iterations, chains, ...)`` record so far."""
        return state

    @abc.abstractmethod
    def calls(self, record: Arrays) -> tuple[int, int]:
        """How many values alone, and how many gradients, those iterations took."""


@quick_jit
def advance(
    sampler: Sampler,
    state: Arrays,
    key_data: jax.Array,
    first: jax.Array,
    count: jax.Array,
) -> tuple[Arrays, Arrays]:
    """Run ``count`` iterations. Each has its own key, so it does not matter where a run pauses."""

    def one(sampler: Sampler, state: Arrays, iteration: jax.Array, key_data: jax.Array) -> Any:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data), iteration)
        return sampler.step(state, key, iteration < sampler.settings.warmup)

    iterate = jax.jit(in_lockstep(one, sampler.density.likelihood.mesh))

    def step(index: jax.Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        state, stats = iterate(sampler, carry[0], first + index, key_data)
        return state, {name: carry[1][name].at[index].set(stats[name]) for name in stats}

    shapes = iterate.eval_shape(sampler, state, first, key_data)[1]
    record = {name: jnp.zeros((LONGEST_ADVANCE, *x.shape), x.dtype) for name, x in shapes.items()}
    return lax.fori_loop(jnp.zeros_like(count), count, step, (state, record))


def _inputs(sampler: Sampler, state: Arrays, key: jax.Array, first: int, count: int) -> Any:
    state = {name: np.asarray(x, sampler.density.likelihood.dtype) for name, x in state.items()}
    inputs = state, np.array(key_numbers(key), np.uint32), np.int32(first), np.int32(count)
    return sampler.density.everywhere(inputs)


def run_advance(
    sampler: Sampler, state: Arrays, key: jax.Array, first: int, count: int
) -> tuple[Arrays, Arrays]:
    """``advance`` from and to the host."""
    outputs = advance(sampler, *_inputs(sampler, state, key, first, count))
    state, record = _distributed.from_leader(jax.tree.map(_distributed.to_host, outputs))
    return state, {name: x[:count].copy() for name, x in record.items()}


def compile_ahead(sampler: Sampler, state: Arrays, pool: Executor) -> Future[Any]:
    """Compile ``advance`` for such a state on another core. JAX keeps the result for its call."""
    lowered = advance.lower(sampler, *_inputs(sampler, state, jax.random.key(0), 0, 0))
    return pool.submit(lowered.compile)
