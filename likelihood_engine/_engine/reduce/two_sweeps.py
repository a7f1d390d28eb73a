"""Groups that a function of the caller's finishes, and gradients that are added up afterwards.

``OneSweep`` keeps the open event's gradient apart, because its factor, one over the event's
weight, is known only at the event's end. That costs a whole gradient vector for each event, and
the factor cannot depend on anything that comes later. Here a device goes over its strips twice.
The first sweep finds each event's sums. JAX differentiates what the caller makes of those, which
gives each event its factors. The second sweep adds every sample's gradient into one vector.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from ..._data.catalogue import Groups
from ..._data.params import Flat
from ..layout.mesh import DATA, own_shard
from ..layout.packing import Packing
from ..layout.placement import PlacedStrips, place_groups
from .collectives import among_all, each, whole_ends, whole_events
from .one_sweep import OneSweep
from .reduction import Placed, Reducer, in_turns
from .strategy import Finished, Finisher, Strategy
from .sums import Pass, State, Sums


class _Events(NamedTuple):
    """Those that one device has a part of, for one chain."""

    sums: Sums
    terms: jax.Array
    ends_here: jax.Array


@dataclasses.dataclass(frozen=True)
class TwoSweeps(Strategy):
    """For the first set of groups alone. Without ``moments`` it leaves out the second sweep."""

    finished_with: tuple[str, ...] | None
    """The columns that the finisher needs, or None if its ``group`` changes nothing."""

    @property
    def for_values(self) -> Strategy:
        return OneSweep(0) if self.finished_with is None else TwoSweeps(0, self.finished_with)

    def completed(
        self, strips: PlacedStrips, groups: Groups, packing: Packing, mesh: Mesh
    ) -> PlacedStrips:
        return strips._replace(groups=place_groups(groups, packing, self.finished_with or (), mesh))

    def sweep(self, reducer: Reducer, params: Flat, placed: Placed, per_group: bool) -> list[Any]:
        return [None]

    def finish(
        self,
        reducer: Reducer,
        finisher: Finisher,
        batch: tuple[Flat, jax.Array],
        strips: PlacedStrips,
        swept: None,
        per_group: bool,
    ) -> Finished:
        together = reducer.together([0, self.moments], len(batch[1]), (strips,))
        first, second = (reducer.passes(together, (strips,), x, True)[0] for x in (0, self.moments))

        def turn(strips: PlacedStrips, chains: tuple[Flat, jax.Array]) -> Finished:
            summing, prepare = reducer.kernels.value, reducer.model.prepare
            states = each(lambda one: summing(first, prepare(one), strips), chains[0])
            (ends,) = whole_ends([states], [strips], reducer.shards)
            events = each(functools.partial(_events, strips), states, ends)
            groups = reducer.groups[0] * per_group
            own = each(functools.partial(_own_share, finisher, strips, groups), *chains, events)
            if not self.moments:
                return own
            totals = lax.psum(own.totals, DATA) if reducer.shards > 1 else own.totals
            gradient = functools.partial(_gradient, reducer, second, finisher, strips)
            by_reals, by_extras = each(gradient, *chains, events, totals)
            return own._replace(by_reals=by_reals, by_extras=by_extras)

        def on_device(mine: tuple[Flat, jax.Array], placed: Placed) -> Finished:
            return in_turns(functools.partial(turn, placed[0]), mine)

        return reducer.on_devices(on_device, batch, (strips,), together)


def _events(strips: PlacedStrips, state: State, ends: Sums) -> _Events:
    assert strips.groups is not None
    sums, counts = whole_events(strips, state, ends)
    terms = sums.terms(strips.groups.normalisers)
    # A spare place repeats the first event, so that the finisher sees only what it could expect.
    return _Events(
        sums, jnp.where(strips.groups.normalisers[None] > 0, terms, terms[:, :1]), counts > 0
    )


def _finished(
    finisher: Finisher, strips: PlacedStrips, params: Flat, extras: Any, terms: Any
) -> Any:
    assert strips.groups is not None
    group = functools.partial(finisher.group, params, extras)
    return jax.vmap(group, out_axes=1)(terms[0], terms[1], strips.groups.data)


def _own_share(
    finisher: Finisher,
    strips: PlacedStrips,
    groups: int,
    params: Flat,
    extras: Any,
    events: _Events,
) -> Finished:
    added = _finished(finisher, strips, params, extras, events.terms)
    columns = jnp.where(events.ends_here[None], jnp.concatenate([events.terms, added]), 0)
    per_group = among_all(columns, strips.event[0], groups) if groups else columns[:, :0]
    return Finished(columns[3:].sum(axis=1), extras[:0], extras[:0], per_group)


def _gradient(
    reducer: Reducer,
    plan: Pass,
    finisher: Finisher,
    strips: PlacedStrips,
    params: Flat,
    extras: jax.Array,
    events: _Events,
    totals: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """This device's share of the gradient."""

    def objective(reals: jax.Array, extras: jax.Array, totals: jax.Array) -> jax.Array:
        return finisher.objective(params._replace(reals=reals), extras, totals)

    def finished(reals: jax.Array, extras: jax.Array, terms: jax.Array) -> jax.Array:
        return _finished(finisher, strips, params._replace(reals=reals), extras, terms)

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
    prepared, to_reals = reducer.prepare(params, plan.moments)
    factors = _factors(events.sums, by_terms[0], by_terms[1])
    added_up = reducer.kernels.gradient.add_up(plan, prepared, strips, factors)
    return by_reals + to_reals(added_up.gradient), by_extras


def _factors(sums: Sums, by_log_z: jax.Array, by_variance: jax.Array) -> jax.Array:
    """See ``Kernel.add_up``."""
    a, b, c = sums.gradient_factors()
    c = c if sums.cross is None else c + sums.cross * a**2
    factors = jnp.stack([by_log_z * a + by_variance * c, by_variance * b, -by_variance * a])
    return jnp.concatenate([sums.shift[None], jnp.where(sums.first[None] == 0, 0, factors)])
