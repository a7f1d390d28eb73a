"""Events and injections, validated on the host."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from . import _tables
from ._arguments import positive
from ._messages import listing
from ._tables import BARE, Columns, RefPrior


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


class HeldSource(Source):
    def __init__(self, owners: Sequence[str], tables: Sequence[Any], priors: Sequence[Any]) -> None:
        self._pieces: list[Piece] = []
        for owner, table, prior in zip(owners, tables, priors):
            columns = _tables.checked(table, owner)
            first = self._pieces[0].columns if self._pieces else columns
            _tables.require_alike(columns, owner, first, owners[0])
            _tables.require_alike(first, owners[0], columns, owner)
            self._pieces.append(Piece(columns, _tables.log_reference(prior, table, columns, owner)))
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
        columns = _tables.checked(table, owner, start)
        if _tables.length(columns) != stop - start:
            raise ValueError(
                f"{owner}: reading samples {start} to {stop} gave {_tables.length(columns)}. "
                "Make the counts agree with what read returns."
            )
        self._example = self._example or {name: rows[:1].copy() for name, rows in columns.items()}
        _tables.require_alike(columns, owner, self._example, "the first table read")
        return Piece(columns, _tables.log_reference(self._prior, table, columns, owner, start))

    def example(self) -> Columns:
        if not self._example:
            self.read(0, 0, 1)
        return self._example


def event_names(names: Sequence[Any] | None, count: int) -> tuple[str, ...]:
    if count == 0:
        raise ValueError("There are no events. Give at least one table of samples.")
    labels = tuple(map(str, range(count) if names is None else names))
    if len(labels) != count or isinstance(names, str):
        raise ValueError(f"There are {count} events, but names is {listing(labels)}. Name each.")
    repeated = [name for name, times in collections.Counter(labels).items() if times > 1]
    if repeated:
        raise ValueError(f"Duplicate event names: {listing(repeated)}. Make each name unique.")
    return labels


def _owners(names: Sequence[str]) -> list[str]:
    return [f"Event {name!r}" for name in names]


def _prior_per_event(prior: Any, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(prior, Mapping):
        by_name = {str(name): values for name, values in prior.items()}
        return [by_name.get(name) for name in names]
    if not isinstance(prior, Sequence) and np.ndim(prior) == 0:
        return [prior] * len(names)
    if len(prior) != len(names):
        raise ValueError(
            f"There are {len(names)} events, but log_ref_prior has {len(prior)} entries. "
            "Give one array per event, one number, or a function of a table."
        )
    return list(prior)


class Events:
    """Posterior samples of many events, any number for each.

    Args:
        samples: A sequence of tables, or a mapping from event name to table. A table is a dict
            of columns, a DataFrame, a structured array, or a plain ``(M,)`` or ``(M, D)`` array.
        log_ref_prior: The log density that the samples were drawn under: one array per event,
            one number, or a function of a table.
        names: The events' names. The default is the mapping's keys, or the positions.
    """

    names: tuple[str, ...]

    def __init__(
        self, samples: Any, *, log_ref_prior: Any, names: Sequence[Any] | None = None
    ) -> None:
        if hasattr(samples, "columns"):
            raise ValueError("samples is one table. Give a list of tables, one for each event.")
        if isinstance(samples, Mapping):
            if names is not None:
                raise ValueError("The mapping's keys already name the events. Leave out names.")
            names, samples = list(samples), samples.values()
        tables = list(samples)
        labels = event_names(names, len(tables))
        priors = _prior_per_event(log_ref_prior, labels)
        self._hold(labels, HeldSource(_owners(labels), tables, priors))

    def _hold(self, names: tuple[str, ...], source: Source) -> Self:
        self.names, self._source = names, source
        return self

    @classmethod
    def from_padded(
        cls, samples: Any, *, log_ref_prior: Any, names: Sequence[Any] | None = None
    ) -> Self:
        """Events from an ``(E, M)`` or ``(E, M, D)`` array, or a dict of such arrays.

        A sample that is NaN throughout is absent. One that is partly NaN is an error.
        """
        columns = _tables.split(samples, "The padded table")
        shapes = {name: values.shape for name, values in columns.items()}
        if len({shape[:2] for shape in shapes.values()}) > 1 or min(map(len, shapes.values())) < 2:
            raise ValueError(f"Padded arrays must share (events, samples), but have {shapes}.")
        labels = event_names(names, _tables.length(columns))
        gaps = [np.isnan(v).all(axis=tuple(range(2, v.ndim))) for v in columns.values()]
        present = ~np.all(gaps, axis=0)

        def trim(values: Any, keep: np.ndarray) -> Any:
            padded = np.shape(values)[:1] == keep.shape
            return np.asarray(values)[keep] if padded and not keep.all() else values

        tables = [
            {name: trim(values[index], keep) for name, values in columns.items()}
            for index, keep in enumerate(present)
        ]
        priors = list(map(trim, _prior_per_event(log_ref_prior, labels), present))
        return cls([t.get(BARE, t) for t in tables], log_ref_prior=priors, names=labels)

    @classmethod
    def lazy(
        cls,
        counts: Sequence[int],
        read: Callable[[int, int, int], Any],
        *,
        log_ref_prior: RefPrior,
        names: Sequence[Any] | None = None,
    ) -> Self:
        """Events that are read a piece at a time, each process reading only its share.

        ``read(event, start, stop)`` returns that range of samples of the event at that position.
        """
        labels = event_names(names, len(counts))
        source = LazySource(_owners(labels), counts, read, log_ref_prior)
        return cls.__new__(cls)._hold(labels, source)

    @property
    def counts(self) -> np.ndarray:
        """The number of samples of each event."""
        return self._source.counts.copy()

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Events({len(self):,} events, {self.counts.sum():,} samples)"


class Injections:
    """The simulated signals that a search found, which measure its selection.

    Args:
        samples: One table of the found injections.
        log_ref_prior: The log density that they were drawn from: an array, one number, or a
            function of the table.
        total: How many were generated, found or not.
        time: The observing time, in the unit that rates are given in.
    """

    total: float
    time: float
    _OWNERS = ("The injection set",)

    def __init__(
        self, samples: Any, *, log_ref_prior: RefPrior, total: float, time: float = 1.0
    ) -> None:
        self._hold(HeldSource(self._OWNERS, [samples], [log_ref_prior]), total, time)

    def _hold(self, source: Source, total: float, time: float) -> Self:
        self._source = source
        self.total, self.time = positive(total, "total"), positive(time, "time")
        if self.total < len(self):
            raise ValueError(
                f"total is {self.total:g}, but {len(self):,} injections were found. "
                "Give the number generated, found or not."
            )
        return self

    @classmethod
    def lazy(
        cls,
        count: int,
        read: Callable[[int, int], Any],
        *,
        log_ref_prior: RefPrior,
        total: float,
        time: float = 1.0,
    ) -> Self:
        """Injections that are read a piece at a time: ``read(start, stop)`` returns a table."""
        source = LazySource(cls._OWNERS, [count], lambda _, *rows: read(*rows), log_ref_prior)
        return cls.__new__(cls)._hold(source, total, time)

    def __len__(self) -> int:
        return int(self._source.counts[0])

    def __repr__(self) -> str:
        return f"Injections({len(self):,} found of {self.total:,.0f}, time={self.time:g})"
