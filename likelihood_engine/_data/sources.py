"""Where samples come from: tables in memory, or a function that reads a range of one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._store.pickles import restore
from . import tables
from .tables import Columns, LogWeights, RefPrior

LARGEST_READ = 2**18


class Piece(NamedTuple):
    """Consecutive samples."""

    columns: Columns
    log_ref_prior: np.ndarray
    log_weights: np.ndarray | None = None

    def rows(self, which: slice) -> "Piece":
        rest = (x if x is None else x[which] for x in self[1:])
        return Piece({name: x[which] for name, x in self.columns.items()}, *rest)  # type: ignore[arg-type]


def checked_piece(
    table: Any, prior: RefPrior, weights: LogWeights, owner: str, weighted: bool, first_row: int = 0
) -> Piece:
    columns = tables.checked(
        table, owner, first_row, _column_of(weights, table) if weighted else None
    )
    given = table, columns, owner, first_row
    logs = tables.log_sample_weights(weights, *given) if weighted else None
    return Piece(columns, tables.log_reference(prior, *given), logs)


def _column_of(weights: LogWeights, table: Any) -> str | None:
    """The column that is itself the log weights, if there is one."""
    if weights is None or isinstance(weights, str):
        return weights
    names = [name for name in tables.column_names(table) or () if isinstance(name, str)]
    return next(filter(tables.looks_like_a_weight, names), None)


class Source:
    """Tables of known lengths, any range of which can be read."""

    is_weighted = False
    is_lazy = False
    """Whether a read is so costly that the processes share out any reading of it all."""

    def __init__(self, owners: Sequence[str], counts: np.ndarray) -> None:
        self.owners, self.counts = owners, counts

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where each table starts when all are laid end to end, and then their total length."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    def read(self, index: int, start: int, stop: int) -> Piece:
        raise NotImplementedError

    def overlaps(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The tables in a range of all the samples, and the bounds of their parts of it."""
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right") - 1
        return np.arange(first, last + 1), np.clip(self.starts[first : last + 2], start, stop)

    def read_run(self, start: int, stop: int) -> Piece:
        """A range of all the samples, laid end to end."""
        indices, bounds = self.overlaps(start, stop)
        ranges = np.stack([bounds[:-1], bounds[1:]], axis=1) - self.starts[indices, None]
        pieces = [self.read(i, *rows) for i, rows in zip(indices.tolist(), ranges.tolist())]
        if len(pieces) == 1:
            return pieces[0]
        columns = {n: np.concatenate([x.columns[n] for x in pieces]) for n in self.column_names}
        priors, weights = zip(*(piece[1:] for piece in pieces))
        joined_weights = np.concatenate(weights) if self.is_weighted else None
        return Piece(columns, np.concatenate(priors), joined_weights)

    @functools.cached_property
    def column_names(self) -> list[str]:
        return list(self.example())

    def example(self) -> Columns:
        """One sample, with types that hold every table's values."""
        raise NotImplementedError


def _own(array: Any) -> Any:
    """A copy, unless nothing can write to the array, as with a file mapped for reading."""
    base = array
    while isinstance(getattr(base, "base", None), np.ndarray):
        base = base.base
    if array is None or not base.flags.writeable:
        return array
    is_one_number = array.ndim == 1 and array.strides == (0,)
    return np.broadcast_to(array[0], array.shape) if is_one_number else array.copy()


class HeldSource(Source):
    """``priors`` and ``weights`` have an entry for each table."""

    def __init__(
        self,
        owners: Sequence[str],
        given: Sequence[Any],
        priors: Sequence[Any],
        weights: Sequence[Any] | None = None,
    ) -> None:
        self._pieces: list[Piece] = []
        self.is_weighted = weights is not None
        for index, (owner, table, prior) in enumerate(zip(owners, given, priors)):
            own_weights = None if weights is None else weights[index]
            columns, *rest = checked_piece(table, prior, own_weights, owner, self.is_weighted)
            first = self._pieces[0].columns if self._pieces else columns
            tables.require_alike(columns, owner, first, owners[0])
            tables.require_alike(first, owners[0], columns, owner)
            self._pieces.append(Piece({n: _own(x) for n, x in columns.items()}, *map(_own, rest)))
        super().__init__(owners, np.array([len(piece.log_ref_prior) for piece in self._pieces]))

    def read(self, index: int, start: int, stop: int) -> Piece:
        return self._pieces[index].rows(slice(start, stop))

    def example(self) -> Columns:
        return {
            name: rows.astype(np.result_type(*{p.columns[name].dtype for p in self._pieces}))
            for name, rows in self.read(0, 0, 1).columns.items()
        }


class JoinedSource(Source):
    """Many small tables, held end to end so that no work is done for each."""

    def __init__(self, owners: Sequence[str], counts: np.ndarray, whole: Piece) -> None:
        super().__init__(owners, counts)
        self._whole, self.is_weighted = whole, whole.log_weights is not None

    def read(self, index: int, start: int, stop: int) -> Piece:
        return self.read_run(self.starts[index] + start, self.starts[index] + stop)

    def read_run(self, start: int, stop: int) -> Piece:
        return self._whole.rows(slice(start, stop))

    def example(self) -> Columns:
        return self.read_run(0, 1).columns


class ChosenSource(Source):
    """Some of another source's tables, which are not copied."""

    def __init__(self, whole: Source, tables: np.ndarray) -> None:
        super().__init__([whole.owners[index] for index in tables], whole.counts[tables])
        self._whole = whole
        self._tables = tables
        self.is_weighted = whole.is_weighted
        self.is_lazy = whole.is_lazy

    def read(self, index: int, start: int, stop: int) -> Piece:
        return self._whole.read(int(self._tables[index]), start, stop)

    def example(self) -> Columns:
        return self._whole.example()


class LazySource(Source):
    is_lazy = True
    __setstate__ = restore

    def __init__(
        self,
        owners: Sequence[str],
        counts: Any,
        read: Callable[..., Any],
        prior: RefPrior,
        weights: LogWeights = None,
    ) -> None:
        for index, count in enumerate(counts):
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(
                    f"{owners[index]} has a count of {count!r}. Give a positive integer."
                )
        require_lazy_forms(prior, weights)
        super().__init__(owners, np.asarray(counts, np.int64))
        self._read, self._prior, self._weights = read, prior, weights
        self.is_weighted = are_weights(weights)
        self._example: Columns = {}

    def read(self, index: int, start: int, stop: int) -> Piece:
        owner, table = self.owners[index], self._read(index, start, stop)
        piece = checked_piece(table, self._prior, self._weights, owner, self.is_weighted, start)
        if tables.length(piece.columns) != stop - start:
            raise ValueError(
                f"{owner}: reading samples {start} to {stop} gave {tables.length(piece.columns)}. "
                "Make the counts agree with what read returns."
            )
        self._example = self._example or {n: x[:1].copy() for n, x in piece.columns.items()}
        tables.require_alike(piece.columns, owner, self._example, "the first table read")
        return piece

    def example(self) -> Columns:
        if not self._example:
            self.read(0, 0, 1)
        return self._example


def require_lazy_forms(prior: RefPrior, weights: LogWeights) -> None:
    for what, given in [("log_ref_prior", prior), ("log_weights", weights)]:
        if isinstance(given, list | tuple | dict) or getattr(given, "ndim", 0) > 0:
            raise ValueError(
                f"With lazy reading, {what} must be one number or a function of a table."
            )


def are_weights(given: Any) -> bool:
    """One finite number for all samples only says that they are equally weighted."""
    return given is not None and not (isinstance(given, int | float) and np.isfinite(given))
