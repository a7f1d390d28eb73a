"""Ragged events cut into rows of one width, each row within one event. NumPy only."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_WIDEST_ROW, _WIDEST_WARP_ROW = 1024, 256
_ROW_COST = 12
"""The bookkeeping for one row, in units of the work on one sample."""
_LARGEST_READ = 2**18


class Span(NamedTuple):
    """Samples ``start:stop`` of a table, which go to a shard's slots from ``slot`` on.

    The last of them is repeated, with zero weight, over the next ``padding`` slots.
    """

    table: int
    start: int
    stop: int
    slot: int
    padding: int


def best_width(counts: Sequence[np.ndarray], shards: int, in_warps: bool) -> int:
    """The one width that leaves a device least work, over some sets of tables of those counts.

    ``in_warps`` is for a GPU, whose warps each take whole rows, 32 samples at a time.
    """
    tallies = [np.unique(each, return_counts=True) for each in counts]
    lanes, widest = (32, _WIDEST_WARP_ROW) if in_warps else (1, _WIDEST_ROW)

    def cost(width: int) -> int:
        rows = sum(-(-int(-(-sizes // width) @ repeats) // shards) for sizes, repeats in tallies)
        return rows * (-(-width // lanes) * lanes + _ROW_COST)

    return min([1, 2, 4, *range(8, widest + 1, 8)], key=cost)


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """Where every sample of some tables goes."""

    counts: np.ndarray
    shards: int
    width: int

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        """The first row of each table, then the number of rows in use."""
        return np.concatenate([[0], np.cumsum(-(-self.counts // self.width))])

    @property
    def rows(self) -> int:
        """Rows on each shard."""
        return -(-int(self.first_rows[-1]) // self.shards)

    @property
    def slots(self) -> int:
        return self.rows * self.width

    def row_labels(self, shard: int, normalisers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's table, and that table's normaliser on its last row (zero on the others).

        Spare rows belong to one more table, which has no weight and never ends.
        """
        rows = np.arange(shard * self.rows, (shard + 1) * self.rows)
        table = np.searchsorted(self.first_rows, rows, side="right") - 1
        real = np.minimum(table, len(self.counts) - 1)
        ends = rows == self.first_rows[real + 1] - 1
        return table.astype(np.int32), np.where(ends, normalisers[real], 0)

    def spans(self, shard: int) -> Iterator[Span]:
        """The reads that fill a shard, in order."""
        low, high = shard * self.slots, (shard + 1) * self.slots
        firsts, last = self.first_rows * self.width, len(self.counts) - 1
        table = min(int(np.searchsorted(firsts, low, side="right")) - 1, last)
        while table <= last and firsts[table] < high:
            first, count = int(firsts[table]), int(self.counts[table])
            end = high if table == last else min(int(firsts[table + 1]), high)
            begin, finish = max(low - first, 0), min(high - first, count)
            if begin >= count:  # A shard of spare rows still needs a sample to repeat.
                yield Span(table, count - 1, count, -1, self.slots)
            for start in range(begin, finish, _LARGEST_READ):
                stop = min(start + _LARGEST_READ, finish)
                padding = end - first - stop if stop == finish else 0
                yield Span(table, start, stop, first + start - low, padding)
            table += 1

    def samples_per_shard(self) -> np.ndarray:
        edges = np.arange(self.shards + 1)[:, None] * self.slots
        return np.diff(np.clip(edges - self.first_rows[:-1] * self.width, 0, self.counts).sum(1))

    def unpack(self, slots: np.ndarray) -> np.ndarray:
        """The entries of all shards' slots that belong to samples, in the order given."""
        starts = np.cumsum(self.counts) - self.counts
        offsets = np.repeat(self.first_rows[:-1] * self.width - starts, self.counts)
        return slots.ravel()[offsets + np.arange(len(offsets))]
