"""From each device's states to results that all devices hold, in at most two exchanges."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..layout.mesh import DATA
from ..layout.placement import PlacedRows
from .sums import CLOSED, FIRST, OPEN, State, Sums, combine, scaled


class Reduced(NamedTuple):
    """The results of one set of groups, for each chain."""

    totals: jax.Array
    """``(2,)``: ``sum log Z`` and ``sum v`` over the groups."""
    jacobian: jax.Array
    """``(moments, reals)``: derivatives of ``totals[:moments]``."""
    per_group: jax.Array
    """``(3, groups)``: ``log Z``, ``v`` and ``n_eff``, where they were asked for."""


def each(function: Callable[..., Any], *batches: Any) -> Any:
    """``vmap``, but without its tracing time for a batch of one, which every call traces first."""
    if len(jax.tree.leaves(batches)[0]) > 1:
        return jax.vmap(function)(*batches)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batches)))


def join(states: Sequence[State], placed: Sequence[PlacedRows], shards: int) -> list[Reduced]:
    """This device's share of the results, once events that span devices are made whole."""
    labels = [jnp.stack([rows.event[0], rows.event[-1]]) for rows in placed]
    ends = [Sums(*(jnp.stack(x, axis=1) for x in zip(state.first, state.open))) for state in states]
    wholes = _over_devices(ends, labels) if shards > 1 else ends
    return [
        each(functools.partial(_finish, label[0]), state, whole)
        for label, state, whole in zip(labels, states, wholes)
    ]


def _over_devices(ends: list[Sums], labels: list[jax.Array]) -> list[Sums]:
    """The sums over all devices of this one's first event and its open one: ``(chains, 2)``."""
    chains, dtype = len(ends[0].shift), ends[0].shift.dtype

    def message(sums: Sums, label: jax.Array) -> jax.Array:
        # Labels travel as floats, split so that float32 holds them exactly.
        halves = [jnp.tile(half.astype(dtype), (chains, 1)) for half in divmod(label, 4096)]
        return jnp.stack([*sums, *halves])

    def whole(everyone: jax.Array, label: jax.Array) -> Sums:
        theirs = everyone[3, 0].astype(jnp.int32) * 4096 + everyone[4, 0].astype(jnp.int32)
        matches, parts = label[None, :, None] == theirs[None, None], Sums(*everyone[:3, :, None])
        shift = jnp.where(matches, parts.shift, jnp.finfo(dtype).min).max(axis=2)
        scale = jnp.exp(parts.shift - shift[..., None])
        first = jnp.where(matches, scale * parts.first, 0).sum(axis=2)
        return Sums(shift, first, jnp.where(matches, scale**2 * parts.second, 0).sum(axis=2))

    gathered = lax.all_gather(jnp.stack(list(map(message, ends, labels))), DATA, axis=3, tiled=True)
    return list(map(whole, gathered, labels))


def _finish(first_event: jax.Array, state: State, whole: Sums) -> Reduced:
    """An event's terms come from the device where it ends, and its gradient from all its parts."""
    ended = Sums(*(x[0] for x in whole)).terms(state.first_count)
    factors, gradients = whole.gradient_factors(), state.gradients[CLOSED]
    for index, (group, part) in enumerate([(FIRST, state.first), (OPEN, state.open)]):
        scale = jnp.where(part.first == 0, 0, jnp.exp(part.shift - whole.shift[index]))
        gradients += combine(scaled(factors[:, index], scale), state.gradients[group])
    is_first = jnp.arange(state.per_event.shape[1], dtype=first_event.dtype) == first_event
    per_event = state.per_event + jnp.where(is_first[None], ended[:, None], 0)
    return Reduced(state.totals + ended[:2], gradients, per_event)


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
