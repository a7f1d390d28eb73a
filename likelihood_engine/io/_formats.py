"""Telling a file's format from its content, and choosing one of its tables."""

import gzip
import json
import os
import pathlib
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._messages import choices, listing
from ._layouts import find_tables
from ._table import LARGEST_COLUMN, LARGEST_PARSED, Table, naming_damage, require_within
from ._text import decode, parse_text

Path = str | os.PathLike[str]
Label = str | Sequence[str] | None


def read_table(
    path: Path, *, columns: Iterable[str] | None = None, label: Label = None
) -> dict[str, np.ndarray]:
    """The columns of a table in a text, HDF5, NumPy, NetCDF, bilby, PESummary or GWTC-1 file.

    Args:
        columns: The columns to read, in any letter case. The default is all of them.
        label: Which table, in a file of several. Of a list, the first that the file has is used.
    """
    return choose(open_tables(path), label, path).read(columns)


def open_tables(path: Path) -> dict[str, Table]:
    file = pathlib.Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. Check the path.")
    with naming_damage(file, unless_named=file):
        tables = _open(file)
    if not tables:
        raise ValueError(f"{file} holds no table of samples. Check that it is the right file.")
    return tables


def _open(file: pathlib.Path) -> dict[str, Table]:
    import h5py

    from ._hdf5 import Group

    with file.open("rb") as stream:
        start = stream.read(8)
    if h5py.is_hdf5(file):
        with h5py.File(file, "r") as root:
            return find_tables(Group(file.resolve(), root), file)
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return find_tables(_numpy(file), file)
    if start.startswith((b"CDF\x01", b"CDF\x02")):
        return find_tables(_netcdf3(file), file)
    text = _text(file, zipped=start.startswith(b"\x1f\x8b"))
    if not text.lstrip().startswith("{"):
        return {"": parse_text(text, file)}
    return find_tables(json.loads(text, object_pairs_hook=_without_repeats), file)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is repeated among {listing(mapping)}")
    return mapping


def _text(file: pathlib.Path, zipped: bool) -> str:
    require_within(file.stat().st_size, LARGEST_PARSED, file)
    with gzip.open(file) if zipped else file.open("rb") as stream:
        pieces = [stream.read(2**24)]
        if pieces[0][:1] == b"\x80" or "\0" in decode(pieces[0][:4096]):
            raise ValueError(
                f"{file} is a pickle or an unknown binary format. Pickles can run code, so they "
                "are never opened: save the table as HDF5, NumPy or text."
            )
        while pieces[-1]:
            pieces.append(stream.read(2**24))
            require_within(sum(map(len, pieces)), LARGEST_PARSED, file)
    return decode(b"".join(pieces))


def _numpy(file: pathlib.Path) -> Any:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            require_within(sum(item.file_size for item in archive.infolist()), LARGEST_COLUMN, file)
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    array = np.load(file, mmap_mode="r", allow_pickle=False)
    if array.dtype.names:
        return array
    return {f"column_{i}": column for i, column in enumerate(array.reshape(len(array), -1).T)}


def _netcdf3(file: pathlib.Path) -> Any:
    from scipy.io import netcdf_file

    require_within(file.stat().st_size, LARGEST_PARSED, file)
    with netcdf_file(file, mmap=False, maskandscale=True) as source:
        arrays = {name: variable[...] for name, variable in source.variables.items()}
    return {
        name: np.ma.filled(x.astype(float), np.nan) if np.ma.is_masked(x) else np.asarray(x)
        for name, x in arrays.items()
    }


def choose(tables: dict[str, Table], label: Label, path: Path) -> Table:
    """The table with that label, or the only one that holds posterior samples."""
    posteriors = [name for name in tables if not name.endswith("prior")] or list(tables)
    if label is None and len(posteriors) > 1:
        raise ValueError(
            f"{path} holds several tables: {listing(posteriors, 30)}. Give one as label."
        )
    if label is None or list(tables) == [""]:
        return tables[posteriors[0]]
    wanted = [label] if isinstance(label, str) else list(label)
    for name in wanted:
        if name in tables:
            return tables[name]
    raise ValueError(
        f"{path} has no table labelled {listing(wanted)}. {choices(wanted[0], tables)}"
    )
