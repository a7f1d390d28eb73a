"""A few weighted samples of each event and of the injections, which stand in for them all.

A kept sample has one multiplicity in the sum of weights and another in the sum of their squares.
So the subset estimates the whole likelihood's variance, and not its own.

The log of a noisy sum is too low on average. Where a population is narrower than any that the
subset was made for, that adds up over the events, and would turn a sampler back from a part of the
posterior. So each log sum is corrected for its noise (Quiroz et al., 2019).
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._data.params import Flat
from .._engine import (
    BY_CHAIN,
    EVERYWHERE,
    Sums,
    Task,
    Weigher,
    compile_ahead,
    in_turns,
    on_mesh,
    quick_jit,
)
from .program import Program, summary_of

TOGETHER = 8
"""So many chains' weights stay in a processor's cache."""
SUBSET_BATCH = 128
"""The least batch of a ``SubsetProgram``. Its users all take that, and share its programs."""
PASSES = 32
"""The parameter sets for which one program weighs all the samples."""


class Kept(NamedTuple):
    """Of one set of groups. Each group has as many samples, and every device holds them all."""

    stored: list[jax.Array]
    multiplicities: Any
    """``(2, groups, samples)``"""
    normalisers: Any
    raked_bias: Any
    """Each group's mean ``log_bias`` over the training set. The raking has removed so much."""


def log_bias(weights: Any, multiplicities: Any, xp: Any = jnp) -> Any:
    """How far too low the log of a subset's sum is expected to be: half its relative variance.

    The samples are along the last axis. ``xp`` is NumPy or JAX's.
    """
    total = (weights * multiplicities).sum(axis=-1)
    # Horvitz and Thompson's estimate. A sample that stands only for itself adds no variance.
    variance = (weights**2 * (multiplicities * xp.maximum(multiplicities - 1, 0))).sum(axis=-1)
    return variance / xp.maximum(total**2, xp.finfo(total.dtype).tiny) / 2


class Subset(NamedTuple):
    sets: list[Kept]
    event_data: dict[str, Any]
    log_time: Any
    variance_scale: float = 1.0
    bias_scale: float = 1.0
    """How many times each group gets back the bias that it has beyond the training set's."""

    def with_less_variance(self, margin: float) -> "Subset":
        """One that puts the variance too low by that much in the log."""
        return self._replace(variance_scale=self.variance_scale * math.exp(-margin))


@dataclasses.dataclass(frozen=True)
class SubsetProgram:
    """The devices share out a batch, whose length must be a multiple of ``TOGETHER`` for each.

    They exchange nothing, and every result stays on the device that made it.
    """

    program: Program
    weighers: tuple[Weigher, ...]
    """One for each set of groups."""

    @classmethod
    def of(cls, program: Program, tasks: Sequence[Task], example: Flat) -> "SubsetProgram":
        reducers = [x for x, _ in program.engine.reductions for _ in x.groups]
        return cls(program, tuple(Weigher.of(*pair, example) for pair in zip(reducers, tasks)))

    def prepare(self, params: Flat) -> list[Any]:
        """The work on parameters alone, for each set."""
        return _prepared(self.weighers, params)

    def compile_prepare(self, params: Flat) -> Any:
        return compile_ahead(_prepared, self.weighers, params)

    def blank(self, placed: Any) -> list[jax.Array]:
        return [weigher.blank(strips) for weigher, strips in zip(self.weighers, placed)]

    @functools.partial(quick_jit, effort=1, static_argnums=0)
    def shares(self, batch: Any, power: float, so_far: Any, against: Any, placed: Any) -> list[Any]:
        """``Weigher.shares`` of each set, for a batch of ``PASSES``.

        Args:
            batch: The prepared parameters, the log sums and the factors, each for every set.
        """
        each = zip(self.weighers, *batch, so_far, against, placed)
        return [
            weigher.shares(prepared, log_sums, factors, power, total, other, strips)
            for weigher, prepared, log_sums, factors, total, other, strips in each
        ]

    @functools.partial(quick_jit, effort=1, static_argnums=(0, 3))
    def of_placed(self, prepared: list[Any], placed: Any, chains: int) -> list[jax.Array]:
        """``Weigher.of_placed`` of each set."""
        each = zip(self.weighers, prepared, placed)
        return [weigher.of_placed(batch, strips, chains) for weigher, batch, strips in each]

    @functools.partial(quick_jit, effort=1, static_argnums=0)
    def log_weights(self, params: Flat, prepared: list[Any], stored: list[Any]) -> list[jax.Array]:
        def turn(batch: Any, chains: int, stored: list[Any]) -> list[jax.Array]:
            return [x(y, z, chains) for x, y, z in zip(self.weighers, batch[1], stored)]

        return _by_chain(self.weighers[0], turn, (params, prepared), stored)

    @functools.partial(quick_jit, effort=1, static_argnums=0)
    def summaries(self, params: Flat, prepared: list[Any], subset: Subset) -> jax.Array:
        """For each chain, the fields of a ``Summary``."""

        def turn(batch: Any, chains: int, subset: Subset) -> jax.Array:
            terms = [
                _terms(weigher, weigher(own, kept.stored, chains), kept, subset.bias_scale)
                for weigher, own, kept in zip(self.weighers, batch[1], subset.sets)
            ]
            return jnp.stack(
                jax.vmap(functools.partial(self._summary, subset))(batch[0], *terms), 1
            )

        return _by_chain(self.weighers[0], turn, (params, prepared), subset)

    def _summary(self, subset: Subset, params: Flat, events: Any, injections: Any = None) -> Any:
        formula, scales = self.program.formula, jnp.array([1, subset.variance_scale])[:, None]
        events, totals = (
            events[:2] * scales,
            None if injections is None else (injections[:2] * scales)[:, 0],
        )
        selection = formula.selection(totals, params, subset.log_time)
        group = functools.partial(formula.group, params, selection)
        added = jax.vmap(group, out_axes=1)(events[0], events[1], subset.event_data)
        variances = jnp.zeros_like(added[1]) if formula.is_exact else added[1]
        return summary_of(formula(added.sum(axis=1), selection), added[0], variances)


def _by_chain(weigher: Weigher, function: Any, batch: Any, *shared: Any) -> Any:
    """``function(some chains, how many, *shared)`` for each turn of a device's chains."""

    def on_device(batch: Any, *shared: Any) -> Any:
        chains = len(jax.tree.leaves(batch)[0])
        together = TOGETHER if weigher.reducer.planner.on_cpu else chains
        shape = chains // together, together
        turns = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), batch)
        return in_turns(lambda turn: function(turn, together, *shared), turns)

    specs = BY_CHAIN, *[EVERYWHERE] * len(shared)
    return on_mesh(on_device, weigher.reducer.mesh, specs, BY_CHAIN)(batch, *shared)


@functools.partial(quick_jit, effort=1, static_argnums=0)
def _prepared(weighers: tuple[Weigher, ...], params: Flat) -> list[Any]:
    def turn(params: Flat, _: int) -> list[Any]:
        prepared = {weigher: weigher.prepare(params) for weigher in dict.fromkeys(weighers)}
        return [prepared[weigher] for weigher in weighers]

    return _by_chain(weighers[0], turn, params)


def _terms(weigher: Weigher, log_weights: jax.Array, kept: Kept, bias_scale: Any) -> jax.Array:
    """``Sums.terms`` for each chain."""
    first, second = kept.multiplicities

    def by_group(slots: jax.Array) -> jax.Array:
        return slots[..., : first.size].reshape(*slots.shape[:-1], *first.shape)

    log_weights = by_group(log_weights)
    shift = jnp.maximum(log_weights.max(axis=2), jnp.finfo(first.dtype).min)
    weights, cross = jnp.exp(log_weights - shift[..., None]), None
    if weigher.reducer.model.kind.is_weighted:
        offsets = jnp.nan_to_num(by_group(kept.stored[-1].ravel()), posinf=0)
        cross = (weights * first * offsets).sum(axis=2)
    shift += bias_scale * jnp.maximum(log_bias(weights, first) - kept.raked_bias, 0)
    sums = Sums(shift, (weights * first).sum(axis=2), (weights**2 * second).sum(axis=2), cross)
    return jax.vmap(Sums.terms, (0, None))(sums, kept.normalisers)
