"""Groups that a function of the caller's finishes, and gradients that are added up afterwards.

The usual pass keeps the open event's gradient apart, because its factor, one over the event's
weight, is known only at the event's end. That costs a whole gradient vector for each event, and
the factor cannot depend on anything that comes later. Here a device goes over its rows twice.
The first sweep finds each event's sums. JAX differentiates what the caller makes of those, which
gives each event its factors. The second sweep adds every sample's gradient into one vector.
"""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from ..._data.params import Flat
from ..layout.mesh import DATA, own_shard
from ..layout.placement import PlacedRows
from .collectives import among_all, each, whole_ends, whole_events
from .reduction import Kernel, Placed, Reducer, in_turns
from .sums import Pass, State, Sums


class Finisher(Protocol):
    """``extras`` is a vector for each chain, which the engine only hands on."""

    def group(
        self, params: Flat, extras: jax.Array, log_z: jax.Array, variance: jax.Array, data: Any
    ) -> jax.Array:
        """The vector that one group adds to the totals."""

    def objective(self, params: Flat, extras: jax.Array, totals: jax.Array) -> jax.Array:
        """The number whose gradient is wanted."""


class LogSums:
    """``log Z`` plus ``extras[0]`` times its variance, summed over the groups that have weight."""

    def group(
        self, params: Flat, extras: jax.Array, log_z: jax.Array, variance: jax.Array, data: Any
    ) -> jax.Array:
        return jnp.where(log_z == -jnp.inf, 0, jnp.stack([log_z, variance]))

    def objective(self, params: Flat, extras: jax.Array, totals: jax.Array) -> jax.Array:
        return totals[0] + extras[0] * totals[1]


class Finished(NamedTuple):
    """For each chain. What was not asked for is empty."""

    totals: jax.Array
    by_reals: jax.Array
    by_extras: jax.Array
    """These two are the objective's gradient."""
    per_group: jax.Array
    """``log Z``, its variance, ``n_eff`` and then the finisher's vector, as rows."""


class _Events(NamedTuple):
    """Those that one device has a part of, for one chain."""

    sums: Sums
    terms: jax.Array
    ends_here: jax.Array


def finish(
    reducer: Reducer,
    kernels: tuple[Kernel, Kernel | None],
    finisher: Finisher,
    batch: tuple[Flat, jax.Array],
    rows: PlacedRows,
    per_group: bool,
) -> Finished:
    """``kernels`` make the two sweeps. Without the second there is no gradient."""
    summing, adding = kernels
    together = reducer.together([x for x in kernels if x], len(batch[1]), (rows,))
    (first,) = reducer.passes(summing, together, (rows,), 0, True)
    (second,) = reducer.passes(adding or summing, together, (rows,), 1, True)

    def turn(rows: PlacedRows, chains: tuple[Flat, jax.Array]) -> Finished:
        states = each(lambda one: summing(first, reducer.model.prepare(one), rows), chains[0])
        (ends,) = whole_ends([states], [rows], reducer.shards)
        events = each(functools.partial(_events, rows), states, ends)
        groups = reducer.groups[0] * per_group
        own = each(functools.partial(_own_share, finisher, rows, groups), *chains, events)
        if adding is None:
            return own
        totals = lax.psum(own.totals, DATA) if reducer.shards > 1 else own.totals
        gradient = functools.partial(_gradient, reducer, adding, second, finisher, rows)
        by_reals, by_extras = each(gradient, *chains, events, totals)
        return own._replace(by_reals=by_reals, by_extras=by_extras)

    def on_device(mine: tuple[Flat, jax.Array], placed: Placed) -> Finished:
        return in_turns(functools.partial(turn, placed[0]), mine)

    return reducer.on_devices(on_device, batch, (rows,), together)


def _events(rows: PlacedRows, state: State, ends: Sums) -> _Events:
    assert rows.groups is not None
    sums, counts = whole_events(rows, state, ends)
    terms = sums.terms(rows.groups.normalisers)
    # A spare place repeats the first event, so that the finisher sees only what it could expect.
    return _Events(
        sums, jnp.where(rows.groups.normalisers[None] > 0, terms, terms[:, :1]), counts > 0
    )


def _finished(finisher: Finisher, rows: PlacedRows, params: Flat, extras: Any, terms: Any) -> Any:
    assert rows.groups is not None
    group = functools.partial(finisher.group, params, extras)
    return jax.vmap(group, out_axes=1)(terms[0], terms[1], rows.groups.data)


def _own_share(
    finisher: Finisher, rows: PlacedRows, groups: int, params: Flat, extras: Any, events: _Events
) -> Finished:
    added = _finished(finisher, rows, params, extras, events.terms)
    columns = jnp.where(events.ends_here[None], jnp.concatenate([events.terms, added]), 0)
    per_group = among_all(columns, rows.event[0], groups) if groups else columns[:, :0]
    return Finished(columns[3:].sum(axis=1), extras[:0], extras[:0], per_group)


def _gradient(
    reducer: Reducer,
    kernel: Kernel,
    plan: Pass,
    finisher: Finisher,
    rows: PlacedRows,
    params: Flat,
    extras: jax.Array,
    events: _Events,
    totals: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """This device's share of the gradient."""

    def objective(reals: jax.Array, extras: jax.Array, totals: jax.Array) -> jax.Array:
        return finisher.objective(params._replace(reals=reals), extras, totals)

    def finished(reals: jax.Array, extras: jax.Array, terms: jax.Array) -> jax.Array:
        return _finished(finisher, rows, params._replace(reals=reals), extras, terms)

    *direct, by_totals = jax.grad(objective, (0, 1, 2))(params.reals, extras, totals)
    added, pull_back = jax.vjp(finished, params.reals, extras, events.terms)
    by_added = jnp.broadcast_to(by_totals[:, None], added.shape)
    # Every part of an event needs its factors, but the finisher's own gradient counts once.
    by_terms = pull_back(by_added)[2]
    own = pull_back(jnp.where(events.ends_here[None], by_added, 0))[:2]
    by_reals, by_extras = (
        jnp.where(own_shard(reducer.shards) == 0, x, 0) + jnp.where(events.ends_here.any(), y, 0)
        for x, y in zip(direct, own)
    )
    prepared, to_reals = reducer.prepare_with_pull_back(params)
    factors = _factors(events.sums, by_terms[0], by_terms[1])
    return by_reals + to_reals(kernel.add_up(plan, prepared, rows, factors).gradient), by_extras


def _factors(sums: Sums, by_log_z: jax.Array, by_variance: jax.Array) -> jax.Array:
    """See ``Kernel.add_up``."""
    a, b, c = sums.gradient_factors()
    c = c if sums.cross is None else c + sums.cross * a**2
    factors = jnp.stack([by_log_z * a + by_variance * c, by_variance * b, -by_variance * a])
    return jnp.concatenate([sums.shift[None], jnp.where(sums.first[None] == 0, 0, factors)])
