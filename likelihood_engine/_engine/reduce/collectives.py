"""From each device's states to results that all devices hold, in at most two exchanges."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..layout.mesh import DATA
from ..layout.placement import PlacedStrips
from .sums import CLOSED, FIRST, OPEN, State, Sums, combine, scaled


class Reduced(NamedTuple):
    """The results of one set of groups, for each chain."""

    totals: jax.Array
    """``(2,)``: ``sum log Z`` and ``sum v`` over the groups, or ``Added.totals``."""
    jacobian: jax.Array
    """``(moments, reals)``: derivatives of ``totals[:moments]``."""
    per_group: jax.Array
    """``(3, groups)``: ``log Z``, ``v`` and ``n_eff``, where they were asked for. Rows have
    only the first."""

    def pull_back(self, by_totals: jax.Array) -> jax.Array:
        """For one chain, the gradient of a function that has those derivatives by ``totals``."""
        by_totals = by_totals[: len(self.jacobian), None]
        return jnp.where(by_totals == 0, 0, by_totals * self.jacobian).sum(axis=0)


def each(function: Callable[..., Any], *batches: Any) -> Any:
    """``vmap``, but without its tracing time for a batch of one, which every call traces first."""
    if len(jax.tree.leaves(batches)[0]) > 1:
        return jax.vmap(function)(*batches)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batches)))


def whole_ends(states: Sequence[State], placed: Sequence[PlacedStrips], shards: int) -> list[Sums]:
    """The sums over all devices of this one's first event and its open one: ``(chains, 2)``."""
    ends = [jax.tree.map(lambda *x: jnp.stack(x, axis=1), x.first, x.open) for x in states]
    if shards == 1:
        return ends
    labels = [jnp.stack([strips.event[0], strips.event[-1]]) for strips in placed]
    chains, dtype = len(ends[0].shift), ends[0].shift.dtype

    def message(sums: Sums, label: jax.Array) -> jax.Array:
        # Labels travel as floats, split so that float32 holds them exactly.
        halves = [jnp.tile(half.astype(dtype), (chains, 1)) for half in divmod(label, 4096)]
        return jnp.stack([*jax.tree.leaves(sums), *halves])

    def whole(everyone: jax.Array, label: jax.Array) -> Sums:
        theirs = everyone[-2, 0].astype(jnp.int32) * 4096 + everyone[-1, 0].astype(jnp.int32)
        matches, parts = label[None, :, None] == theirs[None, None], Sums(*everyone[:-2, :, None])
        shift = jnp.where(matches, parts.shift, jnp.finfo(dtype).min).max(axis=2, keepdims=True)
        sums = parts.totalled(shift, lambda x: jnp.where(matches, x, 0).sum(axis=2, keepdims=True))
        return jax.tree.map(lambda x: x[..., 0], sums)

    gathered = lax.all_gather(jnp.stack(list(map(message, ends, labels))), DATA, axis=3, tiled=True)
    return list(map(whole, gathered, labels))


def whole_events(strips: PlacedStrips, state: State, ends: Sums) -> tuple[Sums, jax.Array]:
    """The sums of each event that this device has a part of, and its count if it ends here."""
    *parts, counts = state.per_event
    place = jnp.arange(len(counts), dtype=strips.event.dtype)
    is_open = (place == strips.event[-1] - strips.event[0]) & (strips.ending[-1] == 0)

    def whole(own: jax.Array, end: jax.Array) -> jax.Array:
        return jnp.where(place == 0, end[0], jnp.where(is_open, end[1], own))

    return jax.tree.map(whole, Sums(*parts), ends), jnp.where(place == 0, state.first_count, counts)


def among_all(columns: jax.Array, first: jax.Array, total: int) -> jax.Array:
    """This device's columns, which start at ``first``, with zeros for those of the others."""
    blank = jnp.zeros((len(columns), total + columns.shape[1]), columns.dtype)
    return lax.dynamic_update_slice_in_dim(blank, columns, first, axis=1)[:, :total]


def share_of(strips: PlacedStrips, groups: int, state: State, whole: Sums) -> Reduced:
    """This device's share of one chain's results, with ``groups`` kept one by one.

    An event's terms come from the device where it ends, and its gradient from all its parts.
    """
    ended = jax.tree.map(lambda x: x[0], whole).terms(state.first_count)
    factors, gradients = whole.gradient_factors(), state.gradients[CLOSED]
    for index, (group, part) in enumerate([(FIRST, state.first), (OPEN, state.open)]):
        scale = jnp.where(part.first == 0, 0, jnp.exp(part.shift - whole.shift[index]))
        gradients += combine(scaled(factors[:, index], scale), state.gradients[group])
    per_group = jnp.zeros((3, 0), ended.dtype)
    if groups:
        per_group = among_all(
            Sums.terms(*whole_events(strips, state, whole)), strips.event[0], groups
        )
    return Reduced(state.totals + ended[:2], gradients, per_group)


def all_of(state: State) -> Reduced:
    """One chain's results on a device that has all strips, and so leaves no event open."""
    ended = state.first.terms(state.first_count)
    gradients = state.gradients[CLOSED]
    if len(state.gradients) > 1:
        gradients += combine(state.first.gradient_factors(), state.gradients[FIRST])
    *sums, counts = state.per_event
    per_group = jnp.concatenate([ended[:, None], Sums(*sums).terms(counts)[:, 1:]], axis=1)
    return Reduced(state.totals + ended[:2], gradients, per_group[:, : len(counts)])


def sum_over_devices(shares: Any, axes: tuple[str, ...], own: Any, slices: int) -> Any:
    """Add the devices' shares, and line up the slices of the batch, in one exchange.

    This device took slice ``own``. It puts zeros in the place of the other slices' chains.
    """
    leaves, tree = jax.tree.flatten(shares)
    flat = jnp.concatenate([x.reshape(len(x), x[0].size) for x in leaves], axis=1)
    is_own = jnp.arange(slices, dtype=jnp.int32) == own
    flat = lax.psum(
        jnp.where(is_own[:, None, None], flat[None], 0).reshape(-1, flat.shape[1]), axes
    )
    parts = lax.split(flat, [x[0].size for x in leaves], axis=1)
    return jax.tree.unflatten(
        tree, [p.reshape(len(p), *x.shape[1:]) for p, x in zip(parts, leaves)]
    )
