"""The sums and their gradient from one pass, which keeps the open event's gradient apart."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._data.params import Flat
from ..layout.placement import PlacedStrips
from .collectives import Reduced, all_of, each, share_of, whole_ends
from .reduction import Placed, Reducer, in_turns
from .strategy import Finished, Finisher, Strategy
from .sums import FIRST, OPEN, Pass, State


class OneSweep(Strategy):
    def sweep(self, reducer: Reducer, params: Flat, placed: Placed, per_group: bool) -> list[Any]:
        together = reducer.together([self.moments], len(params.reals), placed)
        plans = reducer.passes(together, placed, self.moments, per_group)
        body = functools.partial(self._on_device, reducer, plans)
        return reducer.on_devices(body, params, placed, together)

    def finish(
        self,
        reducer: Reducer,
        finisher: Finisher,
        batch: tuple[Flat, jax.Array],
        strips: PlacedStrips,
        swept: Reduced,
        per_group: bool,
    ) -> Finished:
        by_reals = by_extras = batch[1][:, :0]
        if self.moments:
            differentiate = jax.vmap(jax.grad(finisher.objective, (1, 2)))
            by_extras, by_totals = differentiate(*batch, swept.totals)
            by_reals = jax.vmap(Reduced.pull_back)(swept, by_totals)
        return Finished(swept.totals, by_reals, by_extras, swept.per_group)

    def _on_device(
        self, reducer: Reducer, plans: Sequence[Pass], chains: Flat, placed: Placed
    ) -> list[Reduced]:
        one_chain = _with_all_strips if reducer.shards == 1 else _with_a_shard
        one = functools.partial(one_chain, reducer, plans, placed)
        found = in_turns(functools.partial(each, one), chains)
        if reducer.shards == 1:
            return found
        ends = whole_ends(found, placed, reducer.shards)
        return [
            each(functools.partial(share_of, strips, groups * bool(plan.events)), *own)
            for strips, groups, plan, *own in zip(placed, reducer.groups, plans, found, ends)
        ]


class WholeEvents(OneSweep):
    """Each worker takes whole events, whose lookups wait in a list until their factor is known.

    That spares the clearing of a large table's gradient for every event. It needs one CPU device,
    and events that look up at most ``MOST_WAITING`` entries.
    """

    @property
    def for_values(self) -> Strategy:
        return OneSweep(0)


def _with_all_strips(
    reducer: Reducer, plans: Sequence[Pass], placed: Placed, params: Flat
) -> list[Reduced]:
    """With no exchange to wait for, each set has one gradient to carry back, and not three."""
    moments = plans[0].moments
    prepared, pull_back = reducer.prepare(params, moments)
    found = [all_of(reducer.kernel(moments)(plan, prepared, x)) for plan, x in zip(plans, placed)]
    if not moments:
        return [x._replace(jacobian=params.reals[None][:0]) for x in found]
    pulled = each(pull_back, jnp.concatenate([x.jacobian for x in found]))
    return [x._replace(jacobian=own) for x, own in zip(found, jnp.split(pulled, len(found)))]


def _with_a_shard(
    reducer: Reducer, plans: Sequence[Pass], placed: Placed, params: Flat
) -> list[State]:
    """A state for each set of groups, with its gradients carried back to the parameters."""
    moments = plans[0].moments
    prepared, pull_back = reducer.prepare(params, moments)
    states = [reducer.kernel(moments)(plan, prepared, x) for plan, x in zip(plans, placed)]
    if not moments:
        none = jnp.zeros((3, 0, len(params.reals)), params.reals.dtype)
        return [state._replace(gradients=none) for state in states]
    # A lone group is never closed, and is either a device's first or its open one. One
    # gradient then serves for both, since the part without weight counts for nothing.
    cotangents = [
        (x.gradients[FIRST] + x.gradients[OPEN])[None] if groups == 1 else x.gradients
        for groups, x in zip(reducer.groups, states)
    ]
    pulled = jax.vmap(jax.vmap(pull_back))(jnp.concatenate(cotangents))
    parts = lax.split(pulled, [len(x) for x in cotangents])
    parts = [x if len(x) > 1 else jnp.concatenate([jnp.zeros_like(x), x, x]) for x in parts]
    return [state._replace(gradients=part) for state, part in zip(states, parts)]
