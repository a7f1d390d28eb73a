"""Ragged events cut into strips of one width, each strip within one event. NumPy only."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._data.sources import LARGEST_READ

_WIDEST_STRIP, _WIDEST_WARP_STRIP = 1024, 256
_STRIP_COST = 12
"""The bookkeeping for one strip, in units of the work on one sample."""


class Span(NamedTuple):
    """Samples ``start:stop`` of all the tables, laid end to end, and the strips that they fill."""

    start: int
    stop: int
    strips: slice
    samples: np.ndarray
    """``(strips, width)``: each slot's sample, counted from ``start``. Padding repeats the last."""
    is_padding: np.ndarray


def best_width(counts: Sequence[np.ndarray], shards: int, in_warps: bool) -> int:
    """The one width that leaves a device least work, over some sets of tables of those counts.

    ``in_warps`` is for a GPU, whose warps each take whole strips, 32 samples at a time.
    """
    tallies = [np.unique(each, return_counts=True) for each in counts]
    lanes, widest = (32, _WIDEST_WARP_STRIP) if in_warps else (1, _WIDEST_STRIP)

    def cost(width: int) -> int:
        strips = sum(-(-int(-(-sizes // width) @ repeats) // shards) for sizes, repeats in tallies)
        return strips * (-(-width // lanes) * lanes + _STRIP_COST)

    return min([1, 2, 4, *range(8, widest + 1, 8)], key=cost)


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """Where every sample of some tables goes."""

    counts: np.ndarray
    shards: int
    width: int

    @functools.cached_property
    def first_strips(self) -> np.ndarray:
        """The first strip of each table, then the number of strips in use."""
        return np.concatenate([[0], np.cumsum(-(-self.counts // self.width))])

    @property
    def strips(self) -> int:
        """Strips on each shard."""
        return -(-int(self.first_strips[-1]) // self.shards)

    @property
    def slots(self) -> int:
        return self.strips * self.width

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    def _tables(self, strips: np.ndarray) -> np.ndarray:
        """Spare strips belong to one more table, which has no weight and never ends."""
        return np.searchsorted(self.first_strips, strips, side="right") - 1

    def _strips(self, shard: int) -> np.ndarray:
        return np.arange(shard * self.strips, (shard + 1) * self.strips)

    def real_tables(self, shard: int) -> np.ndarray:
        """Each strip's table, and the last table for a spare strip."""
        return np.minimum(self._tables(self._strips(shard)), len(self.counts) - 1)

    def strip_labels(self, shard: int, normalisers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each strip's table, and that table's normaliser on its last strip (else zero)."""
        strips, real = self._strips(shard), self.real_tables(shard)
        ends = strips == self.first_strips[real + 1] - 1
        return self._tables(strips).astype(np.int32), np.where(ends, normalisers[real], 0)

    def samples_in_strips(self, shard: int) -> np.ndarray:
        real = self.real_tables(shard)
        before = (self._strips(shard) - self.first_strips[real]) * self.width
        return np.clip(self.counts[real] - before, 0, self.width)

    @functools.cached_property
    def reach(self) -> int:
        """The most tables that have strips on one shard."""
        firsts = np.arange(self.shards) * self.strips
        return int(np.max(self._tables(firsts + self.strips - 1) - self._tables(firsts))) + 1

    def tables_in_reach(self, shard: int) -> np.ndarray:
        """``reach`` tables from the shard's first on. Those that it has no part of are -1."""
        first, last = self._tables(np.array([shard, shard + 1]) * self.strips - [0, 1])
        tables = first + np.arange(self.reach)
        return np.where(tables <= min(last, len(self.counts) - 1), tables, -1)

    def stretches(self, shard: int) -> Iterator[tuple[int, int, int]]:
        """Each table that has samples on a shard, and the range of the shard's slots they fill."""
        starts = self.first_strips[:-1] * self.width - shard * self.slots
        first, last = (np.clip(x, 0, self.slots) for x in (starts, starts + self.counts))
        return ((x, first[x], last[x]) for x in np.flatnonzero(last > first).tolist())

    def spans(self, shard: int) -> Iterator[Span]:
        """The reads that fill a shard, in order."""
        real, step = self.real_tables(shard), max(LARGEST_READ // self.width, 1)
        firsts = self.first_samples(shard)
        lasts = self._starts[real] + self.counts[real] - 1
        for strips in (slice(strip, strip + step) for strip in range(0, self.strips, step)):
            wanted = firsts[strips, None] + np.arange(self.width)
            samples = np.minimum(wanted, lasts[strips, None])
            start, stop = int(samples[0, 0]), int(samples[-1, -1]) + 1
            yield Span(start, stop, strips, samples - start, wanted > samples)

    def samples_per_shard(self) -> np.ndarray:
        edges = np.arange(self.shards + 1)[:, None] * self.slots
        return np.diff(np.clip(edges - self.first_strips[:-1] * self.width, 0, self.counts).sum(1))

    def own_shards(self, array: Any, axis: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """Of a JAX array with the strips along that axis. Each shard comes up in one process."""
        for piece in (x for x in array.addressable_shards if x.replica_id == 0):
            yield (piece.index[axis].start or 0) // self.strips, np.asarray(piece.data)

    def own_samples(self, array: Any) -> Iterator[tuple[int, np.ndarray]]:
        """For each of those shards, its first sample's number, and the entries of its samples."""
        counts = self.samples_per_shard()
        for shard, slots in self.own_shards(array):
            is_a_sample = np.arange(self.width) < self.samples_in_strips(shard)[:, None]
            yield int(counts[:shard].sum()), slots[is_a_sample]

    def first_samples(self, shard: int) -> np.ndarray:
        """The number of each strip's first sample, among those of all the tables."""
        real = self.real_tables(shard)
        return self._starts[real] + (self._strips(shard) - self.first_strips[real]) * self.width

    def unpack(self, slots: np.ndarray) -> np.ndarray:
        """The entries of all shards' slots that belong to samples, in the order given."""
        offsets = np.repeat(self.first_strips[:-1] * self.width - self._starts, self.counts)
        return slots.ravel()[offsets + np.arange(len(offsets))]
