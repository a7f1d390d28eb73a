"""Sums over runs of equal labels: by scatter on a CPU, and without one elsewhere.

A scatter-add on a GPU is a race of atomic additions: slow when many hit one address, and
different in its last bits from run to run.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_ALL_PAIRS_ON_A_CPU, _ALL_PAIRS_ELSEWHERE = 16, 4200
"""Up to so many values, comparing every pair is quicker than the many steps of the other ways."""


def _running(combine: Callable[..., Any], values: jax.Array, labels: jax.Array) -> jax.Array:
    """Combine each value with the earlier ones of its run, along the last axis."""

    def step(left: Any, right: Any) -> Any:
        return right[0], jnp.where(left[0] == right[0], combine(left[1], right[1]), right[1])

    pairs = (jnp.broadcast_to(labels, values.shape), values)
    return lax.associative_scan(step, pairs, axis=values.ndim - 1)[1]


def over_run(kind: str, values: jax.Array, labels: jax.Array, scatter: bool) -> jax.Array:
    """For each value, the "max" or "sum" of its run. Labels rise: to scatter, from 0 by ones."""
    combine = jnp.maximum if kind == "max" else jnp.add
    if len(values) <= (_ALL_PAIRS_ON_A_CPU if scatter else _ALL_PAIRS_ELSEWHERE):
        empty = -jnp.inf if kind == "max" else 0
        table = jnp.where(labels[:, None] == labels[None, :], values[None, :], empty)
        return getattr(table, kind)(axis=1)
    if scatter:
        reduce = jax.ops.segment_max if kind == "max" else jax.ops.segment_sum
        return reduce(values, labels, len(values), indices_are_sorted=True)[labels]
    return _running(combine, values, labels)[_last_at_most(labels, labels)]


def _last_at_most(labels: jax.Array, wanted: jax.Array) -> jax.Array:
    return jnp.searchsorted(labels, wanted, side="right", method="scan_unrolled") - 1


def sum_by_label(values: jax.Array, labels: jax.Array, count: int, scatter: bool) -> jax.Array:
    """Sums of ``(k, n)`` values for each label in ``0..count-1``. Other labels are dropped."""
    if scatter:
        return jax.ops.segment_sum(values.T, labels, count).T
    # Labels that depend on data alone are not batched, so all chains share this sort.
    order = jnp.argsort(labels)
    labels, wanted = labels[order], jnp.arange(count, dtype=labels.dtype)
    last = _last_at_most(labels, wanted)
    return jnp.where(
        (labels[last] == wanted)[None], _running(jnp.add, values[:, order], labels)[:, last], 0
    )
