"""The sum of the model over plain rows, which have no weights and no events to finish."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp

from ..._data.params import Flat
from ..layout.mesh import own_shard
from ..layout.placement import PlacedStrips
from .collectives import Reduced, among_all, each
from .one_sweep import OneSweep
from .reduction import Placed, Reducer, in_turns
from .sums import Pass


class RowSum(OneSweep):
    """Its totals are the sum and the number of terms that are ``-inf``. Each row is a group."""

    def _on_device(
        self, reducer: Reducer, plans: Sequence[Pass], chains: Flat, placed: Placed
    ) -> list[Reduced]:
        one = functools.partial(_one_chain, reducer, plans[0], placed[0])
        return [in_turns(functools.partial(each, one), chains)]


def _one_chain(reducer: Reducer, plan: Pass, strips: PlacedStrips, params: Flat) -> Reduced:
    prepared, pull_back = reducer.prepare(params, plan.moments)
    kernel = reducer.kernel(plan.moments)
    totals, gradient, terms = kernel.add_up(plan, prepared, strips, None)
    totals = jnp.where(totals == jnp.inf, jnp.nan, totals)
    jacobian = pull_back(gradient)[None] if plan.moments else params.reals[None][:0]
    per_group = jnp.zeros((1, 0), totals.dtype)
    if plan.events:
        terms = (reducer.weigh_slots(prepared, strips) if terms is None else terms).ravel()
        terms = jnp.where(terms == jnp.inf, jnp.nan, terms)
        per_group = among_all(
            terms[None], own_shard(reducer.shards) * len(terms), reducer.groups[0]
        )
    return Reduced(totals, jacobian, per_group)
