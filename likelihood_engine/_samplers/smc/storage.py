"""Nested dataclasses and named tuples of arrays, as the flat dict that a checkpoint holds."""

import typing
from typing import Any

import numpy as np

from ..sampler import Arrays


def _fields(kind: Any) -> dict[str, Any]:
    """The type of each field, apart from ``None``. An array or a number has no fields."""
    hints = {} if kind in (np.ndarray, int, float) else typing.get_type_hints(kind)
    return {name: (typing.get_args(hint) or [hint])[0] for name, hint in hints.items()}


def to_arrays(value: Any, kind: Any, path: str = "") -> Arrays:
    if value is None:
        return {}
    if not _fields(kind):
        return {path: np.asarray(value)}
    parts = (to_arrays(getattr(value, n), x, f"{path}{n}/") for n, x in _fields(kind).items())
    return {name: array for part in parts for name, array in part.items()}


def from_arrays(arrays: Arrays, kind: Any, path: str = "") -> Any:
    if not any(name.startswith(path) for name in arrays):
        return None
    if not _fields(kind):
        return arrays[path] if kind is np.ndarray else kind(arrays[path])
    return kind(**{n: from_arrays(arrays, x, f"{path}{n}/") for n, x in _fields(kind).items()})
