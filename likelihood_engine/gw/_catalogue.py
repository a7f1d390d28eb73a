"""A table of events, which chooses them and says how to read each."""

import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._arguments import positive
from .._data import Events
from .._data.events import with_conventions
from .._data.names import are_kept
from .._messages import listing
from ..io._cells import BOUNDS, is_number, number_in
from ..io._event_files import Files, paths_of
from ..io._events import EventData
from ..io._formats import Path, choose, open_tables
from ..io._table import Table, labels_of
from ._samples import read_events


def read_catalogue(
    table: Path,
    files: Files,
    *,
    ifar_threshold: float | None = None,
    p_astro_threshold: float | None = None,
    mass_threshold: float | None = None,
    exclude: Sequence[str] = (),
    **options: Any,
) -> Events:
    """The events of a table that pass the thresholds. ``options`` are those of ``read_events``.

    Args:
        table: A file with a row for each event, and the column ``name``. It may have ``far`` (per
            year), ``p_astro``, ``label``, ``distance_prior`` and ``file``. ``p_astro`` becomes
            the events' data.
        files: A folder, a glob or a list. An event's file is the one that has its name in its
            own, or that the table names.
        ifar_threshold: In years. Keep the events whose false-alarm rate is below its inverse.
        p_astro_threshold: Keep those above it.
        mass_threshold: In solar masses. Keep those whose ``mass_2_source`` is above it.
        exclude: The names of events to leave out.
    """
    rows = choose(open_tables(table), None, table)
    names = np.char.strip(labels_of(rows, rows.require("name", "event", "commonName")).astype(str))
    if repeated := [
        name for name, count in zip(*np.unique(names, return_counts=True)) if count > 1
    ]:
        raise ValueError(
            f"{table} has several rows for {listing(map(str, repeated))}. Keep one of each."
        )
    kept = are_kept(names.tolist(), exclude)
    most_far = None if ifar_threshold is None else 1 / positive(ifar_threshold, "ifar_threshold")
    cuts = [
        ("far", "<", most_far),
        ("p_astro", ">", p_astro_threshold),
        ("mass_2_source", ">", mass_threshold),
    ]
    for column, side, limit in cuts:  # An event that one cut drops needs no value for the next.
        if limit is not None:
            kept[kept] = _passing(rows, column, names, kept, side, limit)
    if not kept.any():
        raise ValueError(f"No event of {table} passes the thresholds. Lower them.")

    def by_event(column: str) -> dict[str, str]:
        return dict(zip(names[kept].tolist(), labels_of(rows, rows.require(column), kept).tolist()))

    for key in ("label", "distance_prior"):
        if rows.find(key) and key in options:
            raise ValueError(f"{table} has a column {key!r}, and {key} is given too. Keep one.")
        options |= {key: by_event(key)} if rows.find(key) else {}
    if "distance_prior" not in options:
        raise ValueError(f"{table} has no column 'distance_prior'. Add it, or give distance_prior.")
    if rows.find("p_astro") and options.get("event_data") is None:
        values = np.array([value for *_, value in _values(rows, "p_astro", names, kept)])
        options["event_data"] = EventData({"event": names[kept], "p_astro": values}, rows.place)
    paths = [pathlib.Path(x) for x in paths_of(files)]
    stated = by_event("file") if rows.find("file") else {}
    chosen = {
        name: _file_of(name, stated.get(name), paths, names.tolist())
        for name in names[kept].tolist()
    }
    threshold = {} if ifar_threshold is None else {"ifar_threshold": float(ifar_threshold)}
    return with_conventions(read_events(chosen, **options), threshold)


def _values(
    rows: Table, column: str, names: np.ndarray, which: Any
) -> Iterator[tuple[str, str, float]]:
    """Each event's name, the sign of its bound if it has only that, and its number.

    Catalogues give extreme values as bounds, such as ``<1e-5`` and ``>0.99``.
    """
    cells = labels_of(rows, rows.require(column), which)
    for name, cell in zip(names[which].tolist(), map(str, cells)):
        digits = cell.lstrip(BOUNDS)
        if not (is_number(digits) and number_in(digits) >= 0):
            raise ValueError(
                f"{rows.place}: the {column} of event {name!r} is {cell!r}. Give a number or a "
                "bound, such as <1e-5, or remove its row."
            )
        yield name, {"\u2264": "<", "\u2265": ">"}.get(cell[0], cell[0]), number_in(digits)


def _passing(
    rows: Table, column: str, names: np.ndarray, which: Any, side: str, limit: float
) -> list[bool]:
    """Which values are on that side, ``<`` or ``>``, of the limit."""
    found = []
    for name, sign, value in _values(rows, column, names, which):
        passes = value < limit if side == "<" else value > limit
        if sign in "<>" and value != limit and passes != (sign == side):
            raise ValueError(
                f"{rows.place}: the {column} of event {name!r} is {sign}{value:g}, which may or "
                f"may not be {side}{limit:g}. Give its value, or choose another threshold."
            )
        found.append(sign == side if sign in "<>" else passes)
    return found


def _file_of(
    name: str, stated: str | None, paths: list[pathlib.Path], names: list[str]
) -> pathlib.Path:
    """A file that has a longer name of the table in its own is that event's: GW190521_074359."""
    longer = [other for other in names if name in other and other != name]
    if stated is None:
        found = [
            x for x in paths if name in x.name and not any(other in x.name for other in longer)
        ]
    else:
        found = [x for x in paths if x.name == pathlib.Path(stated).name]
    if not found:
        raise ValueError(
            f"Event {name!r} needs one file, but has none. If the table lists more catalogues than "
            "the files are of, give the list of their own release. Otherwise check files, or "
            "exclude the event."
        )
    if len(found) > 1:
        raise ValueError(
            f"Event {name!r} needs one file, but has {listing(x.name for x in found)}. Check "
            "files, or name its own in a column 'file'."
        )
    return found[0]
