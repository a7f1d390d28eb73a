"""Events from files, read lazily."""

import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arguments import whole_number
from .._data.event_data import event_columns
from .._data.events import Events, holding, with_ref_prior_columns
from .._data.names import are_kept, event_names
from .._data.sources import LazySource
from .._data.tables import Columns, LogWeights, RefPrior, looks_like_a_weight, unused_weights
from ._event_files import Files, tables_of_events
from ._formats import Label, choose, open_tables
from ._table import Column, Table, labels_of, read_rows

_FEWEST_WEIGHTS = 20
_OWN_WEIGHTS = "log_sample_weight"
"""The column that is made from the weights of a sampler's own file."""


class Reading(NamedTuple):
    """The columns that an event needs from its table, and what to make of their rows."""

    columns: dict[str, Column]
    convert: Callable[[Columns], Columns] = dict


class _Event(NamedTuple):
    name: str
    place: str
    reading: Reading
    rows: range | np.ndarray


def read_events(
    files: Files,
    *,
    log_ref_prior: RefPrior,
    columns: Iterable[str] | None = None,
    label: Label = None,
    event_column: str | None = None,
    subsample: int | None = None,
    seed: int | None = None,
    log_weights: LogWeights = None,
    event_data: Any = None,
    exact: bool = False,
    names: Sequence[str] | None = None,
    burn_in: float | None = None,
    ref_prior_columns: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> Events:
    """Events from files. Samples of binary files are read when a likelihood places them.

    Args:
        files: A glob, a folder, a list of files, or a mapping from event name to a file or to
            a list of chains; one file with a group for each event; or, with ``event_column``,
            long tables.
        log_ref_prior: One number, or a function of a table of the columns read.
        columns: The columns to read. The default is all of them.
        label: Which table of each file, as for ``read_table``.
        event_column: The column that names each row's event.
        subsample: Keep at most this many samples of each event, chosen by ``seed``.
        log_weights: The column of the samples' log weights, or a function of a table of the
            columns read. ``0.0`` says that they count equally, whatever columns there are.
        event_data: A table, or a file of one, with a row for each event. A column ``event`` or
            ``name`` says which event a row is of.
        exact: As for ``Events``.
        names: The names of all the columns, for files that have none.
        burn_in: The share of each chain to leave out, from its first row on.
        ref_prior_columns: As for ``Events``.
        exclude: The names of events to leave out. Their columns and samples are not looked at.
    """
    wanted = columns if columns is None or isinstance(columns, str) else list(columns)

    def plan(_: str, table: Table) -> Reading:
        naming = table.require(event_column) if event_column else None
        chosen = table.select(wanted or [name for name in table.columns if name != naming])
        if log_weights is None:
            refuse_weights(table, chosen if wanted else ())
        return Reading(chosen | (table.select(log_weights) if isinstance(log_weights, str) else {}))

    events = events_from(
        files,
        plan,
        log_ref_prior,
        label=label,
        subsample=subsample,
        seed=seed,
        event_column=event_column,
        log_weights=log_weights,
        data=data_from(event_data),
        exact=exact,
        column_names=names,
        burn_in=burn_in,
        exclude=exclude,
        # Only the likelihood can tell whether its model uses a column that has been asked for.
        weights_are_settled=log_weights is not None,
    )
    return with_ref_prior_columns(events, ref_prior_columns)


def refuse_weights(
    table: Table, in_use: Iterable[str] = (), message: Callable[[str, str], str] = unused_weights
) -> None:
    """Refuse a column that may hold weights, where the user has said nothing of weights."""
    known = {table.find(name) for name in in_use}
    for name in () if table.weights else table.columns:
        if name not in known and (looks_like_a_weight(name) or _leads_and_sums_to_one(table, name)):
            raise ValueError(message(table.place, name))


def _leads_and_sums_to_one(table: Table, name: str) -> bool:
    """So do the weights in MultiNest's and PolyChord's text, which has no names."""
    if table.as_text is None or len(table.columns) < 3 or name != next(iter(table.columns)):
        return False
    try:
        values = table.read([name])[name]
    except ValueError:  # It may be a column that nobody reads.
        return False
    is_long = values.dtype.kind == "f" and len(values) >= _FEWEST_WEIGHTS
    return bool(is_long and values.min() >= 0 and abs(values.sum() - 1) < 1e-3)


class EventData(NamedTuple):
    table: Any
    owner: str
    """What an error calls it."""


def data_from(given: Any) -> EventData | None:
    """From a table, or from a file with all its columns."""
    if given is None or isinstance(given, EventData):
        return given
    if not isinstance(given, str | os.PathLike):
        return EventData(given, "event_data")
    table = choose(open_tables(given), None, given)
    return data_in(table, table.read(None))


def data_in(table: Table, columns: Columns, naming: str | None = None) -> EventData:
    """The events' names are taken as they were written, so that ``007`` is not the number 7."""
    own = table.require(naming) if naming else table.find("event", "name", "event_name")
    if own is None:
        return EventData(columns, table.place)
    rest = {name: values for name, values in columns.items() if name != own}
    return EventData({"event": labels_of(table, own)} | rest, table.place)


def events_from(
    files: Files,
    plan: Callable[[str, Table], Reading],
    log_ref_prior: RefPrior,
    *,
    label: Label | Mapping[str, Label] = None,
    subsample: int | None = None,
    seed: int | None = None,
    event_column: str | None = None,
    log_weights: LogWeights = None,
    data: EventData | None = None,
    exact: bool = False,
    column_names: Sequence[str] | None = None,
    burn_in: float | None = None,
    exclude: Sequence[str] = (),
    weights_are_settled: bool = True,
) -> Events:
    if exact and subsample is not None:
        raise ValueError("A subsample of an exact sum is not exact. Leave out one of the two.")
    events = []
    unwanted = {exclude} if isinstance(exclude, str) else set(map(str, exclude))
    left_out = []
    for name, table in tables_of_events(files, label, column_names, event_column, burn_in):
        if name in unwanted and not event_column:
            left_out.append(name)
            continue
        reading = plan(name, table)
        if table.weights and log_weights is None:
            reading = _with_own_weights(reading, table)
        count = next(iter(reading.columns.values())).shape[0]
        groups = _groups(table, event_column) if event_column else {name: range(count)}
        if sum(map(len, groups.values())) != count:
            raise ValueError(f"{table.place}: {event_column!r} differs in length from the samples.")
        events += [_Event(event, table.place, reading, rows) for event, rows in groups.items()]
    if unwanted:
        kept = are_kept([*(event.name for event in events), *left_out], exclude)
        events = list(itertools.compress(events, kept))
    if any(_OWN_WEIGHTS in event.reading.columns for event in events):
        log_weights, weights_are_settled = _OWN_WEIGHTS, True
    if subsample is not None:
        most = whole_number(subsample, "subsample", 1)
        seed = whole_number(seed, "The subsample's seed", 0)
        events = [event._replace(rows=_thinned(event, most, seed)) for event in events]

    # A column may happen to hold only whole numbers in one event's file.
    floats = {
        n for x in events for n, column in x.reading.columns.items() if column.dtype.kind == "f"
    }

    def read(index: int, start: int, stop: int) -> Columns:
        reading, rows = events[index].reading, events[index].rows[start:stop]
        span = slice(rows[0], rows[-1] + 1)
        keep = slice(None) if isinstance(rows, range) else rows - rows[0]
        table = {name: read_rows(column, span)[keep] for name, column in reading.columns.items()}
        whole = [name for name in floats & table.keys() if table[name].dtype.kind in "iu"]
        return reading.convert(table | {name: table[name].astype(float) for name in whole})

    names = event_names([event.name for event in events], len(events))
    owners = [f"Event {event.name!r} of {event.place}" for event in events]
    counts = [len(event.rows) for event in events]
    source = LazySource(owners, counts, read, log_ref_prior, log_weights)
    matched = data and event_columns(data.table, names, data.owner, by_position=False)
    return holding(Events, source, names, matched, exact, weights_are_settled)


def _with_own_weights(reading: Reading, table: Table) -> Reading:
    def convert(rows: Columns) -> Columns:
        with np.errstate(divide="ignore", invalid="ignore"):  # Validation names the sample.
            logs = np.log(rows.pop(_OWN_WEIGHTS))
        return reading.convert(rows) | {_OWN_WEIGHTS: logs}

    (weights,) = table.select([str(table.weights)]).values()
    return Reading(reading.columns | {_OWN_WEIGHTS: weights}, convert)


def _groups(table: Table, event_column: str) -> dict[str, range | np.ndarray]:
    """Each event's rows, with the events in the order that they first appear."""
    labels = labels_of(table, table.require(event_column))
    labels = np.char.strip(labels) if labels.dtype.kind == "U" else labels
    names, firsts, counts = np.unique(labels, return_index=True, return_counts=True)
    together = np.count_nonzero(labels[1:] != labels[:-1]) + 1 == len(names)
    scattered = [] if together else np.split(np.argsort(labels, kind="stable"), np.cumsum(counts))
    return {
        str(names[i]): range(firsts[i], firsts[i] + counts[i]) if together else scattered[i]
        for i in np.argsort(firsts)
    }


def _thinned(event: _Event, most: int, seed: int) -> range | np.ndarray:
    if len(event.rows) <= most:
        return event.rows
    # Seeded by name, so that adding an event leaves the others' samples as they were.
    random = np.random.default_rng([seed, zlib.crc32(event.name.encode())])
    return np.sort(random.choice(np.asarray(event.rows), most, replace=False))
