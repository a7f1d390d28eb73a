"""The model at points that are none of the placed samples, in plain JAX on this process alone."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._data.catalogue import Groups, Name
from .._data.params import Flat
from .._engine import FrozenFunction, TracedModel, quick_jit

SETS = 16
_POINTS = 2**11
"""One compiled program takes so many points, for each of ``SETS`` parameter sets."""
_STRETCHES = 256


def log_densities(traced: TracedModel, sets: Flat, table: Mapping[Any, np.ndarray]) -> np.ndarray:
    """``(sets, points)``, less any log reference prior in the table. NaN counts as no density."""
    count, points = len(sets.reals), len(next(iter(table.values())))
    arguments = traced.arguments(table, -(-points // _POINTS) * _POINTS)
    pieces = [
        [x[start : start + _POINTS] for x in arguments] for start in range(0, points, _POINTS)
    ]
    rows = []
    with jax.set_mesh(None):
        for first in range(0, count, SETS):
            batch = chosen_sets(sets, np.minimum(first + np.arange(SETS), count - 1))
            rows.append(np.hstack([_on_a_piece(traced.function, batch, x) for x in pieces]))
    logs = np.concatenate(rows, dtype=np.float64)[:count, :points]
    return np.where(np.isnan(logs), -np.inf, logs)


@functools.partial(quick_jit, static_argnums=0)
def _on_a_piece(function: FrozenFunction, sets: Flat, arguments: list[jax.Array]) -> jax.Array:
    def of_one_set(flat: Flat) -> jax.Array:
        return jax.vmap(lambda *sample: function(*flat, *sample))(*arguments)

    return jax.lax.map(of_one_set, sets)


def chosen_sets(sets: Flat, rows: Any) -> Flat:
    return Flat(*(np.asarray(x)[rows] for x in sets))


def spread_sets(sets: Flat, most: int) -> Flat:
    count = len(sets.reals)
    return chosen_sets(sets, np.arange(min(most, count)) * count // min(most, count))


def spread_samples(groups: Groups, most: int) -> dict[Name, np.ndarray]:
    """All the samples, or about that many in stretches from all over them."""
    total = int(groups.source.starts[-1])
    if total <= most:
        return groups.read_with_data(0, total)
    starts = np.linspace(0, total - most // _STRETCHES, _STRETCHES).astype(int).tolist()
    parts = [groups.read_with_data(start, start + most // _STRETCHES) for start in starts]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
