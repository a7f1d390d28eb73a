"""A table in a file, whose columns are read only when asked for."""

import contextlib
import csv
import dataclasses
import functools
import importlib
import math
import pathlib
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._data.tables import PartlyNumeric
from .._messages import byte_size, choices, listing

LARGEST_PARSED = 2 * 10**9
"""Bytes of a text or JSON file, which is read whole."""
LARGEST_COLUMN = 16 * 10**9
"""Bytes of one column of a binary file."""

Column = Any
"""Anything with a shape and a dtype that a slice reads rows from."""


_DAMAGE = (
    *(AttributeError, EOFError, LookupError, NotImplementedError, OSError, OverflowError),
    *(RuntimeError, SyntaxError, TypeError, ValueError),
    *(csv.Error, struct.error, zipfile.BadZipFile, zlib.error),
)


@contextlib.contextmanager
def naming_damage(what: object, unless_named: object) -> Iterator[None]:
    """Turn whatever a format's library raises on a broken file into an error that names it."""
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, ValueError) and str(error).startswith(str(unless_named)):
            raise
        raise ValueError(
            f"{what} cannot be read ({error}). Mend that, or check that it was saved whole."
        ) from error


def optional(module: str, what: str, path: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{path} is {what}, which needs {module.split('.')[0]}. "
            "Install it, or the 'formats' extra."
        ) from error


def folded(name: str) -> str:
    """A name with its letter case and spacing made plain."""
    return "_".join(name.lower().split())


def require_within(size: int, limit: int, what: object) -> None:
    if size > limit:
        raise ValueError(
            f"{what} is larger than the limit of {byte_size(limit)}. Split it, or save the "
            "columns that you need as HDF5."
        )


class Run(NamedTuple):
    """The run of a sampler that writes a file for each chain."""

    root: pathlib.Path
    """What the names of its files have in common."""
    chain: str | None
    """Tells this file's chain from the run's others, if anything does."""
    is_certain: bool
    """Whether the format says that files of one root are chains of one fit."""


@dataclasses.dataclass
class Table:
    place: str
    """The file, and where in it the table is."""
    columns: Mapping[str, Callable[[], Column]]
    layout: str = ""
    """"bilby", "pesummary" or "gwtc1", where the file has that program's layout."""
    scalars: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    as_text: Callable[[str, Any], np.ndarray] | None = None
    """Some rows of a column as they were written, where the file is text."""
    weights: str | None = None
    """The column of the rows' weights, where the file's format says that it has one."""
    run: Run | None = None
    log_density: Callable[[], np.ndarray] | None = None
    """That of each row, where the rows are a Markov chain whose burn-in may have been left in."""
    refusal: str | None = None
    """Why it cannot be read, which matters only if it is the table that is wanted."""

    chains: Callable[[], np.ndarray] | None = None
    """The chain that each row is of, where several have been laid end to end."""

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.columns:
            spellings.setdefault(folded(name), []).append(name)
        return spellings

    def require_readable(self) -> None:
        if self.refusal:
            raise ValueError(f"{self.place} {self.refusal}")

    def find(self, *names: str) -> str | None:
        """The table's spelling of the first of these names that it has."""
        self.require_readable()
        for name in names:
            matches = self._spellings.get(folded(name), [])
            if name in matches or len(matches) == 1:
                return name if name in matches else matches[0]
            if matches:
                raise ValueError(
                    f"{self.place}: {name!r} could be {listing(matches)}. Name one exactly."
                )
        return None

    def require(self, *names: str) -> str:
        own = self.find(*names)
        if own is None:
            raise ValueError(
                f"{self.place} has no column {names[0]!r}. {choices(names[0], self.columns)}"
            )
        return own

    def _open(self, name: str) -> Column:
        own = self.require(name)
        with naming_damage(f"{self.place}: column {own!r}", unless_named=self.place.split(" (")[0]):
            return self.columns[own]()

    def select(self, names: Iterable[str] | None) -> dict[str, Column]:
        """Columns of one length, under the names that were asked for."""
        self.require_readable()
        names = self.columns if names is None else [names] if isinstance(names, str) else names
        chosen = {name: self._open(name) for name in names}
        for name, column in chosen.items():
            size = math.prod(column.shape) * column.dtype.itemsize
            require_within(size, LARGEST_COLUMN, f"{self.place}: column {name!r}")
        lengths = {name: column.shape[0] for name, column in chosen.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(
                f"{self.place} has columns of different lengths, {lengths}. Choose some."
            )
        if not any(lengths.values()):
            raise ValueError(f"{self.place} has no rows. Check that it was saved in full.")
        return chosen

    def read(self, names: Iterable[str] | None) -> dict[str, np.ndarray]:
        return {name: read_rows(column, slice(None)) for name, column in self.select(names).items()}


def renamed(table: Table, names: Sequence[str], source: str = "names has") -> Table:
    """The table with new names for its columns, in order."""
    if isinstance(names, str) or len(names) != len(table.columns) or len(set(names)) < len(names):
        raise ValueError(
            f"{table.place} has {len(table.columns)} columns, but {source} {listing(names)}. "
            "Name each, once."
        )
    old, as_text = dict(zip(names, table.columns)), table.as_text
    return dataclasses.replace(
        table,
        columns={name: table.columns[own] for name, own in old.items()},
        as_text=as_text and (lambda name, rows: as_text(old[name], rows)),
        weights=next((name for name, own in old.items() if own == table.weights), None),
    )


def joined(tables: Sequence[Table]) -> Table:
    """The rows of several chains of one fit."""
    first, *others = tables
    for other in others:
        if other.columns.keys() != first.columns.keys():
            raise ValueError(
                f"{first.place} and {other.place} have different columns, so they are not chains "
                "of one fit. Give each its own event."
            )

    def column(name: str) -> np.ndarray:
        return np.concatenate([table.read([name])[name] for table in tables])

    columns = {name: functools.partial(column, name) for name in first.columns}
    place = f"{first.place} (and {len(others)} more)"
    return (
        dataclasses.replace(first, place=place, columns=columns, as_text=None) if others else first
    )


def read_rows(column: Column, rows: slice) -> np.ndarray:
    """Rows in memory, with numbers in this machine's byte order and bytes as text."""
    if isinstance(column, PartlyNumeric):
        return column[rows]
    values = np.asarray(column[rows])
    if values.dtype.kind in "SO" and all(isinstance(x, bytes | str) for x in values.flat):
        return np.array(
            [x.decode(errors="replace") if isinstance(x, bytes) else x for x in values.flat], str
        ).reshape(values.shape)
    return values.astype(values.dtype.newbyteorder("="))


def labels_of(table: Table, column: str, rows: Any = ...) -> np.ndarray:
    return table.as_text(column, rows) if table.as_text else table.read([column])[column][rows]
