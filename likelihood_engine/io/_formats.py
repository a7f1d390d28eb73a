"""Telling a file's format from its content, and choosing one of its tables."""

import codecs
import functools
import gzip
import json
import os
import pathlib
import re
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._files import decode
from .._messages import choices, listing
from ._chains import with_sampler_columns
from ._layouts import find_tables
from ._nested import refuse_by_content, refuse_by_name
from ._table import (
    LARGEST_COLUMN,
    LARGEST_PARSED,
    Table,
    folded,
    naming_damage,
    optional,
    renamed,
    require_within,
)
from ._text import parse_text

Path = str | os.PathLike[str]
Label = str | Sequence[str] | None


def read_table(
    path: Path,
    *,
    columns: Iterable[str] | None = None,
    label: Label = None,
    names: Sequence[str] | None = None,
) -> dict[str, np.ndarray]:
    """The columns of a table in a file, whose format is told from its content.

    Args:
        columns: The columns to read, in any letter case. The default is all of them.
        label: Which table, in a file of several. Of a list, the first that the file has is used.
        names: The names of all the columns, for a file that has none.
    """
    return choose(open_tables(path, names), label, path).read(columns)


def open_tables(path: Path, names: Sequence[str] | None = None) -> dict[str, Table]:
    file = pathlib.Path(path)
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}. Check the path.")
    with naming_damage(file, unless_named=file):
        tables = _open(file, names)
    if not tables:
        raise ValueError(f"{file} holds no table of samples. Check that it is the right file.")
    if names is None:
        return tables
    if all(
        table.refusal or [*map(folded, table.columns)] == [*map(folded, names)]
        for table in tables.values()
    ):
        return {label: x if x.refusal else renamed(x, names) for label, x in tables.items()}
    if not all("column_0" in table.columns for table in tables.values()):
        raise ValueError(f"{file} names its own columns. Leave out names.")
    return {label: renamed(table, names) for label, table in tables.items()}


def _open(file: pathlib.Path, names: Sequence[str] | None) -> dict[str, Table]:
    import h5py

    from ._hdf5 import Group
    from ._hdf5_samplers import emcee_tables

    refuse_by_name(file)
    with file.open("rb") as stream:
        start = stream.read(8)
    if h5py.is_hdf5(file):
        with h5py.File(file, "r") as root:
            return emcee_tables(file, root) or find_tables(Group(file.resolve(), root), file)
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return find_tables(_numpy(file), file)
    if start.startswith((b"CDF\x01", b"CDF\x02")):
        return find_tables(_netcdf3(file), file)
    if start.startswith(b"SIMPLE  "):
        return _fits(file)
    if start.startswith(b"PAR1"):
        return _parquet(file)
    if start.startswith((b"ARROW1", b"FEA1")):
        return _feather(file)
    text = _text(file, zipped=start.startswith(b"\x1f\x8b"))
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    if not re.match(r"\s*((```|//).*\s*)?(\{|\[\s*\{)", text):
        table = parse_text(text, file, names)
        refuse_by_content(table, file)
        return {"": with_sampler_columns(table, file, text)}
    return find_tables(_by_column(json.loads(text, object_pairs_hook=_without_repeats)), file)


def _by_column(content: Any) -> Any:
    """pandas' layouts of JSON as lists of values. Any other is left as it is."""
    if isinstance(content, list):
        return pd.DataFrame(content, dtype=object).replace({np.nan: None}).to_dict("list")
    if {"columns", "data"} <= content.keys() <= {"columns", "data", "index"}:
        return pd.DataFrame(content["data"], columns=content["columns"], dtype=object).to_dict(
            "list"
        )
    is_table = content and all(
        isinstance(column, dict)
        and column
        and not any(isinstance(x, dict | list) for x in column.values())
        for column in content.values()
    )
    if not is_table:
        return content
    # The outer keys are the rows' numbers in the layout "index", and otherwise the columns.
    orient: Any = (
        "index"
        if all(key.isdigit() for key in content)
        and not next(iter(next(iter(content.values())))).isdigit()
        else "columns"
    )
    return (
        pd.DataFrame.from_dict(content, orient, dtype=object)
        .replace({np.nan: None})
        .to_dict("list")
    )


def _fits(file: pathlib.Path) -> dict[str, Table]:
    fits = optional("astropy.io.fits", "a FITS file", file)

    @functools.cache
    def whole(index: int) -> Any:
        tables = optional("astropy.table", "a FITS file", file)
        return tables.Table.read(file, hdu=index, format="fits", unit_parse_strict="silent")

    def column(index: int, name: str) -> np.ndarray:
        return _filled(whole(index)[name]).copy()  # A view would keep the whole table in memory.

    with fits.open(file) as units:
        found = {
            i: x for i, x in enumerate(units) if isinstance(x, fits.BinTableHDU | fits.TableHDU)
        }
        return {
            (x.name or str(i)) if len(found) > 1 else "": Table(
                str(file),
                {name: functools.partial(column, i, name) for name in x.columns.names},
                scalars=dict(x.header),
            )
            for i, x in found.items()
        }


def _parquet(file: pathlib.Path) -> dict[str, Table]:
    parquet = optional("pyarrow.parquet", "a Parquet file", file)
    metadata = parquet.read_metadata(file)
    require_within(8 * metadata.num_rows, LARGEST_COLUMN, file)

    def read(name: str) -> Any:
        with parquet.ParquetFile(file, metadata=metadata) as opened:
            return opened.read([name])

    return _arrow(file, parquet.read_schema(file).names, read)


def _feather(file: pathlib.Path) -> dict[str, Table]:
    feather = optional("pyarrow.feather", "a Feather file", file)
    require_within(file.stat().st_size, LARGEST_COLUMN, file)
    names = feather.read_table(file, memory_map=True).column_names
    return _arrow(file, names, lambda name: feather.read_table(file, columns=[name]))


def _arrow(file: pathlib.Path, names: list[str], read: Any) -> dict[str, Table]:
    def column(name: str) -> np.ndarray:
        values = read(name)[name].to_numpy()
        return np.stack(values) if values.size and isinstance(values[0], np.ndarray) else values

    kept = [name for name in names if not name.startswith("__index_level_")]
    return {"": Table(str(file), {name: functools.partial(column, name) for name in kept})}


def _filled(x: Any) -> np.ndarray:
    """A missing number is NaN, which validation names."""
    is_missing = np.ma.is_masked(x) and x.dtype.kind in "iuf"
    return np.asarray(np.ma.filled(x.astype(float), np.nan) if is_missing else x)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is repeated among {listing(mapping)}")
    return mapping


def _text(file: pathlib.Path, zipped: bool) -> str:
    require_within(file.stat().st_size, LARGEST_PARSED, file)
    with gzip.open(file) if zipped else file.open("rb") as stream:
        pieces = [stream.read(2**24)]
        _require_text(pieces[0], file)
        while pieces[-1]:
            pieces.append(stream.read(2**24))
            require_within(sum(map(len, pieces)), LARGEST_PARSED, file)
    return decode(b"".join(pieces))


def _require_text(start: bytes, file: pathlib.Path) -> None:
    if re.match(rb"\x80[\x02-\x05]", start):
        raise ValueError(
            f"{file} is a pickle. Pickles can run code, so they are never opened: save the table "
            "as HDF5, NumPy or text."
        )
    if b"\0" in start and not start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(
            f"{file} has a zero at byte {start.index(0):,}, so it is in no binary format that is "
            "known, and is not plain text. Save the table as HDF5, NumPy or UTF-8 text."
        )


def _numpy(file: pathlib.Path) -> Any:
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            require_within(sum(item.file_size for item in archive.infolist()), LARGEST_COLUMN, file)
            if not all(name.endswith(".npy") for name in archive.namelist()):
                raise ValueError(
                    f"{file} is a spreadsheet or a zip archive of other files. Save the table as "
                    "CSV, or unpack it."
                )
        with np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    array = np.load(file, mmap_mode="r", allow_pickle=False)
    if array.dtype.names:
        return array
    if array.ndim > 2:
        raise ValueError(
            f"{file} has the shape {array.shape}, which is no table of samples by columns. If its "
            "first axis is the events, use Events.from_padded(numpy.load(...), ...), or save a "
            "file for each. If it is the chains, join them."
        )
    return {f"column_{i}": column for i, column in enumerate(array.reshape(len(array), -1).T)}


def _netcdf3(file: pathlib.Path) -> Any:
    import xarray as xr
    from scipy.io import netcdf_file

    require_within(file.stat().st_size, LARGEST_PARSED, file)
    with netcdf_file(file, mmap=False, maskandscale=True) as source:
        arrays = {name: variable[...] for name, variable in source.variables.items()}
        axes = {name: variable.dimensions for name, variable in source.variables.items()}
    return {name: xr.Variable(axes[name], _filled(x)) for name, x in arrays.items()}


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
