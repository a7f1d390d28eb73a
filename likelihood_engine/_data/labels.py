"""A table as people hold it: with labels, and with columns that no model is meant to read."""

from typing import Any, NamedTuple

import numpy as np

from .tables import column_names, fault_of


class Labelled(NamedTuple):
    table: Any
    """With each label as its number, and zeros for a column that is of no use."""
    labels: dict[str, np.ndarray]
    """Those of each column of categories or text, in the order of their numbers."""
    faults: dict[str, str]
    """Why a column cannot be used. That matters only to a model that asks for it."""
    names: tuple[str, ...] | None
    """The rows' names, if they have others than their positions."""
    typos: dict[str, str] | None = None
    """For labels of which some are numbers, where in their file the first other one is."""


def labelled(table: Any) -> Labelled:
    names = column_names(table) or []
    is_frame = hasattr(table, "index") and hasattr(table, "columns")
    has_text = any(_is_text(table[name]) for name in names)
    if not (is_frame or has_text) or len(set(names)) < len(names):
        return Labelled(table, {}, {}, None)
    import pandas as pd  # It is slow to import, and plain arrays have no need of it.

    index = table.index if is_frame else None
    is_named = index is not None and index.is_unique and not index.equals(pd.RangeIndex(len(index)))
    typos = {str(key): fault for key in names if (fault := fault_of(table[key]))}
    found = Labelled({}, {}, {}, tuple(map(str, table.index)) if is_named else None, typos)
    for key in names:
        name, column = str(key), table[key]
        if not (is_frame or _is_text(column)):
            found.table[name] = column
            continue
        column = pd.Series(column).infer_objects()
        is_number, is_missing = column.dtype.kind in "biuf", column.isna().to_numpy()
        if is_number:
            is_missing = ~np.isfinite(column.to_numpy(float, na_value=np.nan))
        elif pd.api.types.is_string_dtype(column.dropna()):
            is_missing = is_missing | column.astype(str).str.strip().eq("").to_numpy(bool)
        elif column.dtype != "category":
            found.faults[name] = f"holds {column.dtype}. Convert it to numbers, or to categories."
        if is_missing.any():
            what, row = "finite number" if is_number else "label", column.index[is_missing.argmax()]
            found.faults.setdefault(
                name, f"has no {what} in row {row}. Fill it in, or drop that row."
            )
        if name in found.faults:
            found.table[name] = np.zeros(len(column), int)
        elif is_number:
            found.table[name] = column.to_numpy(getattr(column.dtype, "numpy_dtype", None))
        else:
            categories = pd.Categorical(column)
            found.table[name] = categories.codes.astype(int)
            found.labels[name] = np.array(list(map(str, categories.categories)))
    return found


def _is_text(column: Any) -> bool:
    dtype = getattr(column, "dtype", None)
    is_listed = isinstance(column, list | tuple) and any(isinstance(x, str) for x in column[:1])
    return is_listed or (
        getattr(dtype, "kind", None) in ("U", "O")
        and np.ndim(column) == 1
        and len(column) > 0
        and (dtype == "category" or isinstance(next(iter(column)), str))
    )
