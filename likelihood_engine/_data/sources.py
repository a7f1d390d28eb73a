"""Where samples come from: tables in memory, or a function that reads a range of one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import tables
from .tables import Columns, RefPrior


class Piece(NamedTuple):
    """Consecutive samples of one table."""

    columns: Columns
    log_ref_prior: np.ndarray


class Source:
    """Tables of known lengths, any range of which can be read."""

    def __init__(self, owners: Sequence[str], counts: np.ndarray) -> None:
        self.owners, self.counts = owners, counts

    def read(self, index: int, start: int, stop: int) -> Piece:
        raise NotImplementedError

    def example(self) -> Columns:
        """One sample, with types that hold every table's values."""
        raise NotImplementedError


def _own(array: np.ndarray) -> np.ndarray:
    """A copy, unless nothing can write to the array, as with a file mapped for reading."""
    base = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    if not base.flags.writeable:
        return array
    is_one_number = array.ndim == 1 and array.strides == (0,)
    return np.broadcast_to(array[0], array.shape) if is_one_number else array.copy()


class HeldSource(Source):
    def __init__(self, owners: Sequence[str], given: Sequence[Any], priors: Sequence[Any]) -> None:
        self._pieces: list[Piece] = []
        for owner, table, prior in zip(owners, given, priors):
            columns = tables.checked(table, owner)
            first = self._pieces[0].columns if self._pieces else columns
            tables.require_alike(columns, owner, first, owners[0])
            tables.require_alike(first, owners[0], columns, owner)
            logs = tables.log_reference(prior, table, columns, owner)
            self._pieces.append(Piece({name: _own(x) for name, x in columns.items()}, _own(logs)))
        super().__init__(owners, np.array([len(piece.log_ref_prior) for piece in self._pieces]))

    def read(self, index: int, start: int, stop: int) -> Piece:
        columns, prior = self._pieces[index]
        return Piece({name: rows[start:stop] for name, rows in columns.items()}, prior[start:stop])

    def example(self) -> Columns:
        return {
            name: rows.astype(np.result_type(*{p.columns[name].dtype for p in self._pieces}))
            for name, rows in self.read(0, 0, 1).columns.items()
        }


class LazySource(Source):
    def __init__(
        self, owners: Sequence[str], counts: Any, read: Callable[..., Any], prior: RefPrior
    ) -> None:
        for owner, count in zip(owners, counts):
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{owner} has a count of {count!r}. Give a positive integer.")
        if not callable(prior) and np.ndim(prior) != 0:
            raise ValueError(
                "With lazy reading, log_ref_prior must be one number or a function of a table."
            )
        super().__init__(owners, np.asarray(counts, np.int64))
        self._read, self._prior = read, prior
        self._example: Columns = {}

    def read(self, index: int, start: int, stop: int) -> Piece:
        owner, table = self.owners[index], self._read(index, start, stop)
        columns = tables.checked(table, owner, start)
        if tables.length(columns) != stop - start:
            raise ValueError(
                f"{owner}: reading samples {start} to {stop} gave {tables.length(columns)}. "
                "Make the counts agree with what read returns."
            )
        self._example = self._example or {name: rows[:1].copy() for name, rows in columns.items()}
        tables.require_alike(columns, owner, self._example, "the first table read")
        return Piece(columns, tables.log_reference(self._prior, table, columns, owner, start))

    def example(self) -> Columns:
        if not self._example:
            self.read(0, 0, 1)
        return self._example
