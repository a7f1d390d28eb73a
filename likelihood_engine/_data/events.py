"""Events and injections, validated on the host."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from .._arguments import positive
from .._messages import listing
from .sources import HeldSource, LazySource, Source
from .tables import BARE, RefPrior, length, split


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
        self._hold(HeldSource(_owners(labels), tables, priors), labels)

    def _hold(self, source: Source, names: tuple[str, ...]) -> None:
        self.names, self._source = names, source

    @classmethod
    def from_padded(
        cls, samples: Any, *, log_ref_prior: Any, names: Sequence[Any] | None = None
    ) -> Self:
        """Events from an ``(E, M)`` or ``(E, M, D)`` array, or a dict of such arrays.

        A sample that is NaN throughout is absent. One that is partly NaN is an error.
        """
        columns = split(samples, "The padded table")
        shapes = {name: values.shape for name, values in columns.items()}
        if len({shape[:2] for shape in shapes.values()}) > 1 or min(map(len, shapes.values())) < 2:
            raise ValueError(f"Padded arrays must share (events, samples), but have {shapes}.")
        labels = event_names(names, length(columns))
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
        return read_lazily(cls, _owners(labels), counts, read, log_ref_prior, names=labels)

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

    def _hold(self, source: Source, total: float, time: float) -> None:
        self._source = source
        self.total, self.time = positive(total, "total"), positive(time, "time")
        if self.total < len(self):
            raise ValueError(
                f"total is {self.total:g}, but {len(self):,} injections were found. "
                "Give the number generated, found or not."
            )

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
        source = cls._OWNERS, [count], lambda _, *rows: read(*rows), log_ref_prior
        return read_lazily(cls, *source, total=total, time=time)

    def __len__(self) -> int:
        return int(self._source.counts[0])

    def __repr__(self) -> str:
        return f"Injections({len(self):,} found of {self.total:,.0f}, time={self.time:g})"


Samples = TypeVar("Samples", bound=Events | Injections)


def read_lazily(
    kind: type[Samples],
    owners: Sequence[str],
    counts: Sequence[int],
    read: Callable[[int, int, int], Any],
    log_ref_prior: RefPrior,
    **details: Any,
) -> Samples:
    """Events or injections whose samples stay where they are until a likelihood places them.

    ``owners`` are what an error calls each table. ``details`` are the events' ``names``, or the
    injections' ``total`` and ``time``.
    """
    made = object.__new__(kind)
    made._hold(LazySource(owners, counts, read, log_ref_prior), **details)
    return made


def source_of(samples: Events | Injections) -> Source:
    return samples._source  # noqa: SLF001
