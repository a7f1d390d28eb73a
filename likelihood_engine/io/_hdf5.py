"""An HDF5 file as nested mappings of arrays that are read a range at a time."""

import dataclasses
import functools
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from ._table import naming_damage

_BLOCK_ROWS = 2**14
_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """It opens the file for each read, so that thousands of events hold no file open."""

    path: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    field: str | None = None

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
            return (dataset if self.field is None else dataset.fields(self.field))[rows]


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
        self.attrs = group.attrs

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
                children[name] = Dataset(self._path, node.name, node.shape, node.dtype)
        return children

    def __getitem__(self, name: str) -> Any:
        return self._children[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def __len__(self) -> int:
        return len(self._children)
