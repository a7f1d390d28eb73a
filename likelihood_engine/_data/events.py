"""Events, rows and injections, validated on the host."""

import copy
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import positive
from .._messages import choices
from .._store.pickles import restore
from .event_data import event_columns
from .joining import held
from .labels import Labelled, labelled
from .names import Owners, are_kept, event_names
from .sources import ChosenSource, HeldSource, LazySource, Source, are_weights, require_lazy_forms
from .tables import BARE, Columns, LogWeights, RefPrior, Tabular, length, split
from .weights import over_weights, totals_of


def _per_event(given: Any, what: str, names: Sequence[str]) -> Sequence[Any]:
    if isinstance(given, Mapping):
        by_name = {str(name): values for name, values in given.items()}
        return [by_name.get(name) for name in names]
    if isinstance(given, str) or (not isinstance(given, Sequence) and np.ndim(given) == 0):
        return [given] * len(names)
    if len(given) != len(names):
        raise ValueError(
            f"There are {len(names)} events, but {what} has {len(given)} entries. "
            "Give one array per event, one number, or a function of a table."
        )
    return list(given)


class Events:
    """Posterior samples of many events, any number for each.

    Args:
        samples: A sequence of tables, or a mapping from event name to table. A table is a dict
            of columns, a DataFrame, a structured array, or a plain ``(M,)`` or ``(M, D)`` array.
        log_ref_prior: The log density that the samples were drawn under: one array per event,
            one number, or a function of a table.
        names: The events' names. The default is the mapping's keys, or the positions.
        log_weights: The samples' log weights, as from a nested sampler: in the forms of
            ``log_ref_prior``, or the name of a column. They need not be normalised.
        event_data: A table with a row for each event. The model finds its columns in ``sample``.
            Rows are matched by name if the table has the names, and otherwise by position.
        exact: The samples are a quadrature or a set of discrete states, with no Monte Carlo error.
        ref_prior_columns: The columns that the reference prior is a density in. A model that
            leaves one of them out is then refused.
    """

    names: tuple[str, ...]
    exact: bool
    __setstate__ = restore

    def __init__(
        self,
        samples: Iterable[Tabular] | Mapping[str, Tabular],
        *,
        log_ref_prior: RefPrior | Sequence[ArrayLike],
        names: Sequence[str | int] | None = None,
        log_weights: LogWeights | Sequence[ArrayLike] = None,
        event_data: Tabular | None = None,
        exact: bool = False,
        ref_prior_columns: Sequence[str] = (),
    ) -> None:
        if hasattr(samples, "columns"):
            raise ValueError("samples is one table. Give a list of tables, one for each event.")
        if isinstance(samples, Mapping):
            if names is not None:
                raise ValueError("The mapping's keys already name the events. Leave out names.")
            names, samples = list(samples), samples.values()
        tables = list(samples)
        labels = event_names(names, len(tables))
        priors = _per_event(log_ref_prior, "log_ref_prior", labels)
        weights = (
            _per_event(log_weights, "log_weights", labels) if are_weights(log_weights) else None
        )
        source = held(Owners(labels), tables, priors, weights)
        if source.is_weighted:
            totals_of(source)  # This refuses an event with no weight at all.
        data = _matched(event_data, labels, names)
        self._hold(source, labels, data, exact, log_weights is not None)
        with_ref_prior_columns(self, ref_prior_columns)

    def _hold(
        self, source: Source, names: tuple[str, ...], data: Any, exact: bool, considered: bool
    ) -> None:
        if not isinstance(exact, bool | np.bool_):
            raise TypeError(f"exact is {exact!r}. Give True or False.")
        self.names, self._source, self._data, self.exact = names, source, data, bool(exact)
        self._weights_were_considered = considered

    @classmethod
    def from_padded(
        cls,
        samples: Tabular,
        *,
        log_ref_prior: RefPrior | Sequence[ArrayLike],
        names: Sequence[str | int] | None = None,
        log_weights: LogWeights | Sequence[ArrayLike] = None,
        event_data: Tabular | None = None,
        exact: bool = False,
        ref_prior_columns: Sequence[str] = (),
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
        with_gaps = np.flatnonzero(~present.all(axis=1)).tolist()

        def trimmed(entries: Any) -> list[Any]:
            entries = list(entries)
            for index in with_gaps:
                if np.shape(entries[index])[:1] == present.shape[1:]:
                    entries[index] = np.asarray(entries[index])[present[index]]
            return entries

        by_event = zip(*map(trimmed, columns.values()))
        tables = [x[0] if BARE in columns else dict(zip(columns, x)) for x in by_event]
        if are_weights(log_weights):
            log_weights = trimmed(_per_event(log_weights, "log_weights", labels))
        return cls(
            tables,
            log_ref_prior=trimmed(_per_event(log_ref_prior, "log_ref_prior", labels)),
            names=None if names is None else labels,
            log_weights=log_weights,
            event_data=event_data,
            exact=exact,
            ref_prior_columns=ref_prior_columns,
        )

    @classmethod
    def lazy(
        cls,
        counts: Sequence[int],
        read: Callable[[int, int, int], Any],
        *,
        log_ref_prior: RefPrior,
        names: Sequence[Any] | None = None,
        log_weights: LogWeights = None,
        event_data: Tabular | None = None,
        exact: bool = False,
        ref_prior_columns: Sequence[str] = (),
    ) -> Self:
        """Events that are read a piece at a time, each process reading only its share.

        ``read(event, start, stop)`` returns that range of samples of the event at that position.
        """
        labels = event_names(names, len(counts))
        source = LazySource(Owners(labels), counts, read, log_ref_prior, log_weights)
        data = _matched(event_data, labels, names)
        events = holding(cls, source, labels, data, exact, log_weights is not None)
        return with_ref_prior_columns(events, ref_prior_columns)

    @property
    def counts(self) -> np.ndarray:
        """The number of samples of each event."""
        return self._source.counts.copy()

    def without(self, names: str | Iterable[str | int]) -> Self:
        """The same events, less those of that name or those names. No sample is copied."""
        kept = np.flatnonzero(are_kept(self.names, names))
        events = copy.copy(self)
        source = ChosenSource(self._source, kept)
        data = {name: values[kept] for name, values in data_of(self).items()} or None
        labels = tuple(self.names[index] for index in kept)
        vars(events).update(names=labels, _source=source, _data=data)
        return events

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Events({len(self):,} events, {describe_samples(self)})"


def describe_samples(events: Events) -> str:
    kind = "exact " * events.exact + "weighted " * source_of(events).is_weighted
    return f"{events.counts.sum():,} {kind}samples"


def _matched(event_data: Any, labels: tuple[str, ...], names: Any) -> Columns | None:
    if event_data is None:
        return None
    return event_columns(event_data, labels, "event_data", names is not None)


class Rows:
    """Independent observations. The log likelihood is the sum of ``model(params, row)``.

    Args:
        table: A dict of columns, a DataFrame, a structured array, or a plain array. A column of
            text or categories indexes parameters, in sorted order or in that of its categories.
            A DataFrame's index names the rows, and its unused columns may hold anything.
    """

    _OWNERS = ("The table of rows",)

    def __init__(self, table: Tabular) -> None:
        found = labelled(table)
        self._hold(HeldSource(self._OWNERS, [found.table], [0.0]))
        self._labels = found._replace(table=None)

    def _hold(self, source: Source) -> None:
        self._source = source

    @classmethod
    def lazy(cls, count: int, read: Callable[[int, int], Any]) -> Self:
        """Rows that are read a piece at a time: ``read(start, stop)`` returns a table."""
        return holding(cls, LazySource(cls._OWNERS, [count], lambda _, *rows: read(*rows), 0.0))

    def __len__(self) -> int:
        return int(self._source.counts[0])

    def __repr__(self) -> str:
        return f"Rows({len(self):,} rows)"


class Injections:
    """The simulated signals that a search found, which measure its selection.

    Args:
        samples: One table of the found injections.
        log_ref_prior: The log density that they were drawn from: an array, one number, or a
            function of the table.
        total: How many were generated, found or not.
        time: The observing time, in the unit that rates are given in.
        log_weights: The log of how many times each injection counts: in the forms of
            ``log_ref_prior``, or the name of a column. They are not normalised.
        ref_prior_columns: As for ``Events``.
    """

    total: float
    time: float
    found_by: Mapping[str, int] = types.MappingProxyType({})
    """How many each search found, if a reader has chosen them."""
    _OWNERS = ("The injection set",)
    __setstate__ = restore

    def __init__(
        self,
        samples: Tabular,
        *,
        log_ref_prior: RefPrior,
        total: float,
        time: float = 1.0,
        log_weights: LogWeights = None,
        ref_prior_columns: Sequence[str] = (),
    ) -> None:
        prior = over_weights(log_ref_prior, log_weights, self._OWNERS[0])
        source = HeldSource(self._OWNERS, [samples], [prior])
        self._hold(source, total, time, log_weights is not None)
        with_ref_prior_columns(self, ref_prior_columns)

    def _hold(self, source: Source, total: float, time: float, considered: bool) -> None:
        self._source, self._weights_were_considered = source, considered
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
        log_weights: LogWeights = None,
        ref_prior_columns: Sequence[str] = (),
    ) -> Self:
        """Injections that are read a piece at a time: ``read(start, stop)`` returns a table."""
        require_lazy_forms(log_ref_prior, log_weights)
        prior = over_weights(log_ref_prior, log_weights, cls._OWNERS[0])
        source = LazySource(cls._OWNERS, [count], lambda _, *rows: read(*rows), prior)
        found = holding(cls, source, total, time, log_weights is not None)
        return with_ref_prior_columns(found, ref_prior_columns)

    def __len__(self) -> int:
        return int(self._source.counts[0])

    def __repr__(self) -> str:
        lead = f"Injections({len(self):,} found of {self.total:,.0f}, time={self.time:g})"
        return "\n  ".join([lead, *describe_searches(self)])


def describe_searches(found: Injections) -> list[str]:
    counts = ", ".join(f"{name} {count:,}" for name, count in found.found_by.items())
    return [f"found by: {counts}"] if counts else []


Samples = TypeVar("Samples", bound=Events | Rows | Injections)


def holding(kind: type[Samples], source: Source, *details: Any) -> Samples:
    """Events, rows or injections around a source. ``details`` are what their ``_hold`` takes."""
    made = object.__new__(kind)
    made._hold(source, *details)
    return made


def source_of(samples: Events | Rows | Injections) -> Source:
    return samples._source  # noqa: SLF001


def labels_of(events: Events | Rows) -> Labelled:
    return getattr(events, "_labels", None) or Labelled(None, {}, {}, None)


def data_of(events: Events | Rows) -> Columns:
    """The columns with a value for each event."""
    return getattr(events, "_data", None) or {}


def with_data(events: Events, columns: Columns) -> Events:
    """The same samples, with further values for each event."""
    data = data_of(events) | event_columns(columns, events.names, "event_data", named=False)
    made = holding(Events, source_of(events), events.names, data, events.exact, True)
    vars(made)["_coverage"] = coverage_of(events)
    return with_conventions(made, conventions_of(events))


def may_overlook_weights(samples: Events | Rows | Injections | None) -> bool:
    """Whether the samples could have weights, of which the user has said nothing."""
    return isinstance(samples, Events | Injections) and not samples._weights_were_considered  # noqa: SLF001


def with_ref_prior_columns(
    samples: Samples, columns: Sequence[str], remedies: Mapping[str, str] | None = None
) -> Samples:
    """Note what the reference prior is a density in. A reader may know a remedy for each column."""
    names = [columns] if isinstance(columns, str) else list(columns)
    for name in names:
        if name not in (present := source_of(samples).column_names):
            raise ValueError(
                f"ref_prior_columns has {name!r}, which the samples lack. {choices(name, present)}"
            )
    vars(samples)["_coverage"] = {name: (remedies or {}).get(name) for name in names}
    return samples


def coverage_of(samples: Any) -> dict[str, str | None]:
    """The columns of the reference prior, each with any reader's remedy for leaving it out."""
    return getattr(samples, "_coverage", {})


def with_conventions(samples: Samples, conventions: Mapping[str, Any]) -> Samples:
    """Note the options of a reader that the events and the injections must have in common."""
    vars(samples)["_conventions"] = conventions_of(samples) | dict(conventions)
    return samples


def conventions_of(samples: Any) -> dict[str, Any]:
    return getattr(samples, "_conventions", {})


def require_one_convention(events: Events | Rows, injections: Injections | None) -> None:
    """A selection in other coordinates or at another threshold would be wrong in silence."""
    theirs = conventions_of(injections)
    for name, value in conventions_of(events).items():
        if theirs.get(name, value) != value:
            raise ValueError(
                f"The events were read with {name}={value!r}, and the injections with "
                f"{name}={theirs[name]!r}. Read both with the same."
            )
