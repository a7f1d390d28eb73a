"""The model at points that are none of the placed samples, on this process's devices alone.

The points go through the likelihood's own loop, in tiles of one shape. So the curves, the rate and
the reach of the injections all share three small programs.
"""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._data.catalogue import Groups, Name
from .._data.params import Flat
from .._engine import RUN, Tiles, Weigher

SETS = 16
"""One launch takes so many parameter sets."""
_MOST_PREPARED = 2**24
"""The numbers of work on parameters alone that are kept from one tile to the next."""
_MOST_IN_FLIGHT = 32
_STRETCHES = 256

Table = Mapping[Any, np.ndarray]


class Populations:
    """A model at some parameter sets. A table may hold a log reference prior to divide it by."""

    def __init__(self, weigher: Weigher, sets: Flat) -> None:
        self._weigher = weigher
        self._tiles = Tiles(weigher)
        self.sets = sets
        self._prepared: dict[int, Any] = {}
        self._spread: dict[int, Populations] = {}

    def __len__(self) -> int:
        return len(self.sets.reals)

    @property
    def dtype(self) -> np.dtype:
        return self.sets.reals.dtype

    def spread(self, most: int) -> "Populations":
        """At most so many, from all over these."""
        if most >= len(self):
            return self
        if most not in self._spread:
            self._spread[most] = Populations(self._weigher, spread_sets(self.sets, most))
        return self._spread[most]

    def log_densities(self, table: Table) -> np.ndarray:
        """``(sets, points)``."""

        def read(points: np.ndarray) -> Table:
            return {name: values[points] for name, values in table.items()}

        return self._weighed(read, len(next(iter(table.values()))), 1)

    def log_sums(self, read: Callable[[np.ndarray], Table], runs: int) -> np.ndarray:
        """``(sets, runs)``: the log sums over that many runs of ``RUN`` points.

        ``read`` gives the points of some runs, as ``(RUN, runs)`` arrays.
        """
        return self._weighed(read, runs, RUN)

    def _weighed(self, read: Callable[[np.ndarray], Table], count: int, run: int) -> np.ndarray:
        size = self._tiles.slots // run
        logs = np.empty((len(self), count))
        in_flight = collections.deque[tuple[np.ndarray, jax.Array]]()

        def collect(most_left: int) -> None:
            while len(in_flight) > most_left:
                target, weighed = in_flight.popleft()
                target[:] = np.asarray(weighed)[: len(target), : target.shape[1]]

        with jax.set_mesh(None):
            for start in range(0, count, size):
                table = read(np.minimum(start + np.arange(size), count - 1))
                stored = self._tiles.stored(table, in_runs=run > 1)
                for first, prepared in self._batches():
                    singles, sums = self._tiles.log_weights(prepared, stored, SETS)
                    target = logs[first : first + SETS, start : start + size]
                    in_flight.append((target, sums if run > 1 else singles))
                    collect(_MOST_IN_FLIGHT)
            collect(0)
        return logs

    def _batches(self) -> Iterator[tuple[int, Any]]:
        for first in range(0, len(self), SETS):
            if (prepared := self._prepared.get(first)) is None:
                rows = np.minimum(first + np.arange(SETS), len(self) - 1)
                prepared = self._tiles.prepare(chosen_sets(self.sets, rows))
                if first * sum(x.size for x in jax.tree.leaves(prepared)) < SETS * _MOST_PREPARED:
                    self._prepared[first] = prepared
            yield first, prepared


def compile_populations(weigher: Weigher, example: Flat) -> Any:
    """Begin on the programs of ``Populations``, and give the future of that."""
    sets = jax.tree.map(lambda x: np.broadcast_to(x, (SETS, *x.shape)), example)
    return Tiles(weigher).compile_ahead(sets)


def log_densities(weigher: Weigher, sets: Flat, table: Table) -> np.ndarray:
    """``(sets, points)``, in which NaN counts as no density."""
    logs = Populations(weigher, sets).log_densities(table)
    return np.where(np.isnan(logs), -np.inf, logs)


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
