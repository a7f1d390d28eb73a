"""A row of values for each event, matched to the events by name or by position."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._messages import listing
from .tables import Columns, column_names, describe, length, split

_NAMING = ("event", "name", "event_name")


def event_columns(
    table: Any, names: Sequence[str], owner: str, named: bool = True, by_position: bool = True
) -> Columns:
    """The numeric columns, in the order of the events.

    Args:
        named: Whether the events' names are the user's, and not just their positions.
        by_position: Whether the user knows their order, so that a table need not name them.
    """
    labels, table = _labelled(table, names, named, owner)
    columns = split(table, owner) if column_names(table) != [] or labels is None else {}
    if len({len(values) for values in columns.values()}) > 1:
        lengths = {name: len(values) for name, values in columns.items()}
        raise ValueError(f"{owner} has columns of different lengths, {lengths}. Make them equal.")
    if labels is None and not by_position:
        raise ValueError(
            f"{owner} does not say which event each row is of. Add a column 'event' with their "
            f"names, such as {names[0]!r}."
        )
    if labels is None and length(columns) != len(names):
        raise ValueError(
            f"There are {len(names):,} events, but {owner} has {length(columns):,} rows. Give one "
            "for each, in order, or name each row's event in a column 'event'."
        )
    rows = np.arange(len(names)) if labels is None else _rows(labels, names, owner)
    columns = {name: values[rows] for name, values in columns.items()}
    for name, values in columns.items():
        if not np.isfinite(values).all():
            where = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
            raise ValueError(
                f"{owner}: {describe(name)} is {values[where]} for event {names[where[0]]!r}. "
                "Give it a number, or leave the column or the event out."
            )
    return columns


def _labelled(table: Any, names: Sequence[str], named: bool, owner: str) -> tuple[Any, Any]:
    """Each row's event if the table says, and the table without its text."""
    if isinstance(table, Mapping) and table and all(isinstance(x, Mapping) for x in table.values()):
        keys = list(next(iter(table.values())))
        for label, row in table.items():
            if set(row) != set(keys):
                raise ValueError(
                    f"{owner} has {listing(row)} for event {label!r}, but {listing(keys)} for the "
                    "first. Give every event the same values."
                )
        return list(table), {key: [row[key] for row in table.values()] for key in keys}
    if column_names(table) is None:
        return None, table
    keys = column_names(table) or []
    text = [key for key in keys if _is_text(table[key])]
    naming = [key for key in keys if str(key).strip().lower() in _NAMING]
    index = getattr(table, "index", None) if hasattr(table, "columns") else None
    if naming:
        labels = table[naming[0]]
    elif index is not None and (_is_text(index) or (named and set(names) <= set(map(str, index)))):
        labels = index
    else:
        # A column of text that has any event's name is meant to name them all.
        naming = [key for key in text if not set(names).isdisjoint(_as_names(table[key]))]
        labels = table[naming[0]] if naming else None
        if text and named and not naming:
            raise ValueError(
                f"{owner} has text in {listing(text)}, but none of it is an event's name, such "
                f"as {names[0]!r}. Use the same names, or leave the text out to match by position."
            )
    return labels, {key: table[key] for key in keys if key not in (*text, *naming[:1])}


def _is_text(values: Any) -> bool:
    return len(np.shape(values)) == 1 and isinstance(next(iter(values), None), str | bytes)


def _as_names(labels: Any) -> list[str]:
    whole = (int(x) if isinstance(x, float) and x.is_integer() else x for x in labels)
    return [(x.decode() if isinstance(x, bytes) else str(x)).strip() for x in whole]


def _rows(labels: Any, names: Sequence[str], owner: str) -> np.ndarray:
    labels = _as_names(labels)
    rows = {label: row for row, label in enumerate(labels)}
    if missing := [name for name in names if name not in rows]:
        raise ValueError(
            f"{owner} has no row for the events {listing(missing)}. It names {listing(rows, 4)}. "
            "Add them, or leave those events out."
        )
    times = collections.Counter(labels)
    if repeated := [name for name in names if times[name] > 1]:
        raise ValueError(f"{owner} has several rows for {listing(repeated)}. Keep one of each.")
    return np.array([rows[name] for name in names])
