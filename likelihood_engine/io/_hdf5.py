"""An HDF5 file as nested mappings of arrays that are read a range at a time."""

import dataclasses
import functools
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from ._hdf5_samplers import refusal_of
from ._table import naming_damage

_BLOCK_ROWS = 2**14
_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"
_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_GAPS = ("_FillValue", "missing_value")
_NEVER_WRITTEN = 9.969209968386869e36
"""What NetCDF puts in a float that has no value, unless the variable names a fill of its own."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """It opens the file for each read, so that thousands of events hold no file open."""

    path: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    field: str | None = None
    dims: tuple[str, ...] = ()
    """The names of its axes, in a NetCDF file."""
    packing: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """NetCDF's attributes that turn what is stored into the values."""
    gaps: tuple[Any, ...] = ()
    """What is stored where a value is missing."""

    @classmethod
    def of(cls, path: pathlib.Path, node: h5py.Dataset) -> "Dataset":
        attrs, dims = node.attrs, tuple[str, ...]()
        if "DIMENSION_LIST" in attrs:
            dims = tuple(axis[0].name.rpartition("/")[2] if len(axis) else "" for axis in node.dims)
        if node.dtype.kind not in "iuf":
            return cls(path, node.name, node.shape, node.dtype, None, dims)
        packing = {name: np.asarray(attrs[name]).squeeze() for name in _PACKING if name in attrs}
        gaps = [x for name in _GAPS if name in attrs for x in np.ravel(attrs[name])]
        dtype = _unpacked(np.zeros(0, node.dtype), packing).dtype
        gaps = gaps or [_NEVER_WRITTEN] * bool(dims)
        return cls(path, node.name, node.shape, dtype, None, dims, packing, tuple(gaps))

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, str):
            kind = self.dtype[rows]
            return Dataset(self.path, self.name, self.shape + kind.shape, kind.base, rows)
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(self.shape[0])
            block, offset = divmod(start, _BLOCK_ROWS)
            if self.shape[0] > _BLOCK_ROWS >= offset + stop - start:
                return _block(self, block)[offset : offset + stop - start]
        return self.read(rows)

    def read(self, rows: Any) -> Any:
        what = f"{self.path}: {self.name}"
        with naming_damage(what, unless_named=self.path), h5py.File(self.path, "r") as file:
            dataset = file[self.name]
            stored = (dataset if self.field is None else dataset.fields(self.field))[rows]
        if self.gaps and (missing := np.isin(stored, self.gaps)).any():
            row = (getattr(rows, "start", 0) or 0) + np.argwhere(np.atleast_1d(missing))[0, 0]
            raise ValueError(
                f"{what} has a missing value in row {row}. Remove that row, or read only the "
                "other columns."
            )
        return _unpacked(stored, self.packing)


def _unpacked(stored: Any, packing: Mapping[str, Any]) -> Any:
    if not packing:
        return stored
    import xarray as xr

    # With these in float64, so are the values.
    attrs = {n: x.astype(str if n == "_Unsigned" else float)[()] for n, x in packing.items()}
    variable = [f"axis_{axis}" for axis in range(np.ndim(stored))], stored, attrs
    return xr.decode_cf(xr.Dataset({"x": variable}))["x"].values


@functools.lru_cache(maxsize=32)
def _block(dataset: Dataset, index: int) -> np.ndarray:
    """Many small events in one long table then cost one read."""
    return dataset.read(slice(index * _BLOCK_ROWS, (index + 1) * _BLOCK_ROWS))


def _holds_values(node: Any) -> bool:
    is_array = isinstance(node, h5py.Dataset) and node.shape is not None
    return is_array and _PLACEHOLDER not in str(node.attrs.get("NAME", ""))


class Group(Mapping[str, Any]):
    """Links to other files are not followed."""

    def __init__(self, path: pathlib.Path, group: h5py.Group) -> None:
        self._path, self._group = path, group
        self.attrs, self.refusal = group.attrs, refusal_of(group, group.file)

    @functools.cached_property
    def _children(self) -> dict[str, Any]:
        children: dict[str, Any] = {}
        for name in self._group:
            if isinstance(self._group.get(name, getlink=True), h5py.ExternalLink):
                continue
            node = self._group.get(name)
            if isinstance(node, h5py.Group):
                children[name] = Group(self._path, node)
            elif _holds_values(node):
                children[name] = Dataset.of(self._path, node)
        return children

    def __getitem__(self, name: str) -> Any:
        return self._children[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)
