"""Passes over all the samples at many parameter sets, for what needs each sample's own weight.

All processes make them together, and each sees the weights of its own samples alone.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .. import _distributed
from .._data.params import Flat, default_dtype
from .._engine import Packing
from .._progress import in_progress
from .core import Core
from .diagnostics import Diagnostics
from .subset import PASSES, SUBSET_BATCH, TOGETHER

_BLOCK = 8
_MOST_WEIGHTS = 2**21
"""Those of one device that come to the host at once, unless one parameter set has more."""


class Passes:
    def __init__(self, core: Core, sets: Flat) -> None:
        self._core = core
        self._program = core.subset_program
        self._count = len(sets.reals)
        unit = TOGETHER * core.mesh.size
        size = -(-SUBSET_BATCH // unit) * unit
        parts = []
        with jax.set_mesh(None):
            for start in range(0, self._count, size):
                batch = _distributed.replicate(_rows(sets, start + np.arange(size)), core.mesh)
                parts.append(jax.tree.map(_distributed.to_host, self._program.prepare(batch)))
        self._prepared = jax.tree.map(lambda *x: np.concatenate(x)[: self._count], *parts)

    def _everywhere(self, arrays: Any, rows: np.ndarray) -> Any:
        return self._core.host.plan.beside_the_samples(_rows(arrays, rows))

    def blank(self) -> list[jax.Array]:
        """For each set of groups, a zero for each slot."""
        return self._program.blank(self._core.placed)

    def mean_shares(
        self, d: Diagnostics, factors: list[np.ndarray], rows: np.ndarray, against: Any
    ) -> tuple[list[jax.Array], np.ndarray]:
        """Each slot's share of its group's sum, times the group's factor, averaged over some sets.

        Also, for each set of groups, each of those sets' dot product of that with ``against``.

        Args:
            d: At all the sets.
            factors: For each set of groups, ``(sets, groups)``.
        """
        logs = d.event_log_likelihood, d.log_selection[:, None]
        all_groups = self._core.catalogue.groups
        log_sums = [np.log(groups.normalisers) + mean for groups, mean in zip(all_groups, logs)]
        totals = self.blank()
        products = []
        for start in in_progress("the samples' weights", range(0, len(rows), PASSES)):
            chosen = rows[start : start + PASSES]
            padded = np.resize(chosen, PASSES)
            share = (np.arange(PASSES) < len(chosen))[:, None] / len(rows)
            scaled = self._everywhere([x[padded] * share for x in factors], np.arange(PASSES))
            batch = *self._everywhere((self._prepared, log_sums), padded), scaled
            with jax.set_mesh(None):
                results = self._program.shares(batch, 1.0, totals, against, self._core.placed)
            totals = [total for total, _ in results]
            products.append(
                [_distributed.to_host(dots).sum(axis=0)[: len(chosen)] for _, dots in results]
            )
        return totals, len(rows) * np.hstack(products)

    def _log_weights(self, size: int) -> Iterator[list[jax.Array]]:
        """For so many sets at a time. The devices weigh the next while the host takes these."""
        launched = []
        for start in range(0, self._count, size):
            with jax.set_mesh(None):
                prepared = self._everywhere(self._prepared, start + np.arange(size))
                launched.append(self._program.of_placed(prepared, self._core.placed, size))
            if start:
                yield launched.pop(0)
        yield from launched

    def drawn(self, repeats: list[int], random: np.random.Generator) -> list[np.ndarray]:
        """For each set of groups, the ``(sets, draws)`` numbers of samples drawn by their weights.

        Args:
            repeats: For each set of groups, how many to draw from each group.
        """
        packings = self._core.host.placement.packings
        slots = sum(packing.slots for packing in packings)
        size = int(np.clip(_MOST_WEIGHTS // slots, 1, PASSES))
        shapes = [(self._count, len(x.counts) * count) for x, count in zip(packings, repeats)]
        keys = [np.full(shape, -np.inf) for shape in shapes]
        numbers = [np.zeros(shape, np.int64) for shape in shapes]
        seed = int(random.integers(2**63))
        starts = in_progress("the reweighted samples", range(0, self._count, size))
        for start, weighed in zip(starts, self._log_weights(size)):
            rows = slice(start, stop := min(start + size, self._count))
            for index, packing in enumerate(packings):
                for shard, logs in packing.own_shards(weighed[index], axis=1):
                    of_shard = np.random.default_rng([seed, start, index, shard])
                    draws, key, number = _draw(
                        logs[: stop - start], packing, shard, repeats[index], of_shard
                    )
                    best_key = keys[index][rows, draws]
                    best_number = numbers[index][rows, draws]
                    np.copyto(best_number, number, where=key >= best_key)
                    np.maximum(best_key, key, out=best_key)
        return list(map(_best_of_the_processes, keys, numbers))


def _rows(arrays: Any, rows: np.ndarray) -> Any:
    """Those beyond the last start again from the first."""
    return jax.tree.map(
        lambda x: np.take(x, rows, axis=0, mode="wrap").astype(default_dtype(x.dtype)), arrays
    )


def _draw(
    logs: np.ndarray, packing: Packing, shard: int, repeats: int, random: np.random.Generator
) -> tuple[slice, np.ndarray, np.ndarray]:
    """From each group's part of one shard, first a strip and then one of its samples.

    Gives the places of those groups' draws among all, and each draw's key and sample. The key is
    the log of the part's sum plus Gumbel noise. So where a group spans shards, the draw with the
    highest key is a draw from the whole group.
    """
    least = np.finfo(logs.dtype).min
    tops = np.fmax(logs.max(axis=2), least)
    # Single precision is ample for the chance of a draw, and takes half the time.
    with np.errstate(over="ignore", invalid="ignore"):
        weights = np.subtract(logs, tops[..., None], out=np.empty(logs.shape, np.float32))
    sums = np.nan_to_num(np.exp(weights, out=weights).sum(axis=2))
    tables = packing.real_tables(shard)
    groups, firsts, lengths = np.unique(tables, return_index=True, return_counts=True)
    shifts = np.maximum.reduceat(tops, firsts, axis=1)
    masses = sums * np.exp(tops - np.repeat(shifts, lengths, axis=1))
    running = np.pad(np.cumsum(masses, axis=1, dtype=float), [(0, 0), (1, 0)])

    firsts, lasts = np.repeat([firsts, firsts + lengths - 1], repeats, axis=1)
    low = running[:, firsts]
    high = running[:, lasts + 1]
    targets = random.uniform(low, high)
    strips = np.array([np.searchsorted(x[1:], y, "right") for x, y in zip(running, targets)])
    strips = np.clip(strips, firsts, lasts)
    # A running sum is slow, so a block of the strip is drawn first, and then a place in that.
    block = math.gcd(packing.width, _BLOCK)
    blocks = weights[np.arange(len(logs))[:, None], strips].reshape(*strips.shape, -1, block)
    chosen = _choice(blocks @ np.ones(block, np.float32), random)
    in_block = np.take_along_axis(blocks, chosen[..., None, None], axis=2)[:, :, 0]
    columns = block * chosen + _choice(in_block, random)
    # A group with no weight, which an event_term can allow, still gets one of its own samples.
    ends = np.repeat(np.cumsum(packing.counts)[groups], repeats)
    numbers = np.minimum(packing.first_samples(shard)[strips] + columns, ends - 1)
    with np.errstate(divide="ignore"):
        keys = np.log(high - low) + np.repeat(shifts, repeats, axis=1)
    keys = np.fmax(keys + random.gumbel(size=keys.shape), np.finfo(float).min)
    return slice(groups[0] * repeats, (groups[-1] + 1) * repeats), keys, numbers


def _choice(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A place along the last axis, by its weight."""
    running = np.cumsum(weights, axis=-1, dtype=float)
    targets = running[..., -1:] * random.random((*weights.shape[:-1], 1))
    return np.sum(running[..., :-1] <= targets, axis=-1)


def _best_of_the_processes(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    best = np.argmax(_distributed.gather_array(keys), axis=0)
    return np.take_along_axis(np.array(_distributed.gather_array(numbers)), best[None], axis=0)[0]
