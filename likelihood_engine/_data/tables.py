"""One table of samples, checked and turned into NumPy columns."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._messages import choices, listing

Columns = dict[str, np.ndarray]
RefPrior = float | np.ndarray | Callable[[Any], Any]

BARE = ""
"""The name of the only column of a table that is a plain array."""


def describe(column: str) -> str:
    return "the sample array" if column == BARE else f"column {column!r}"


def split(table: Any, owner: str) -> Columns:
    """The numeric columns of a table, of any length and with any values."""
    if isinstance(table, Mapping) or hasattr(table, "columns"):
        names = list(table.keys() if isinstance(table, Mapping) else table.columns)
    elif getattr(getattr(table, "dtype", None), "names", None):
        names = list(table.dtype.names)
    else:
        return {BARE: _numeric(table, owner, BARE)}
    if not names or len(set(names)) < len(names) or not all(isinstance(n, str) for n in names):
        raise ValueError(
            f"{owner} has the columns {listing(names)}. Give it columns named by distinct strings."
        )
    return {name: _numeric(table[name], owner, name) for name in names}


def _numeric(values: Any, owner: str, name: str) -> np.ndarray:
    problem = f"{owner}: {describe(name)}"
    if np.ma.is_masked(values):
        raise ValueError(f"{problem} has masked values. Remove those samples first.")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{problem} is ragged. Give every sample the same shape.") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{problem} is not numeric (its type is {array.dtype}). "
            "Convert it to real numbers, or leave it out."
        )
    if array.ndim == 0:
        raise ValueError(f"{problem} is a single number. Give an array with one row per sample.")
    return array


def length(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def checked(table: Any, owner: str, first_row: int = 0) -> Columns:
    """The columns of a table that has samples, all of them whole and finite."""
    columns = split(table, owner)
    if len({len(values) for values in columns.values()}) > 1:
        lengths = {name: len(values) for name, values in columns.items()}
        raise ValueError(f"{owner} has columns of different lengths, {lengths}. Make them equal.")
    if length(columns) == 0:
        raise ValueError(f"{owner} has no samples. Give it some, or leave it out.")
    for name, values in columns.items():
        if not np.isfinite(values).all():
            where = tuple(np.argwhere(~np.isfinite(values))[0])
            raise ValueError(
                f"{owner}: {describe(name)} is {values[where]} at sample {first_row + where[0]}. "
                "Remove that sample, or leave the column out."
            )
    return columns


def require_alike(columns: Columns, owner: str, reference: Columns, reference_owner: str) -> None:
    """Refuse ``columns`` unless it has every column of ``reference``, in the same shape."""
    for name, expected in reference.items():
        if name not in columns:
            raise ValueError(
                f"{owner} lacks {describe(name)} of {reference_owner}. It has "
                f"{', '.join(map(describe, columns))}. Give both the same columns."
            )
        if columns[name].shape[1:] != expected.shape[1:]:
            raise ValueError(
                f"{owner}: one sample of {describe(name)} has shape {columns[name].shape[1:]}, "
                f"but {expected.shape[1:]} in {reference_owner}. Make them equal."
            )


class MissingName(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


def missing_column(asker: str, name: object, present: Any) -> MissingName:
    return MissingName(
        f"{asker} asks for column {name!r}, which the samples lack. {choices(name, present)}"
    )


def log_reference(
    prior: RefPrior, table: Any, columns: Columns, owner: str, first_row: int = 0
) -> np.ndarray:
    """The log reference prior of each sample of one table."""
    if prior is None:
        raise ValueError(f"{owner} needs log_ref_prior. Give 0.0 for a flat reference prior.")
    if callable(prior):
        try:
            prior = prior(columns.get(BARE, table))
        except KeyError as error:
            raise missing_column(f"{owner}: log_ref_prior", error.args[0], columns) from error
    values, count = np.asarray(prior), length(columns)
    if values.dtype.kind not in "iuf" or values.shape not in ((), (count,)):
        raise ValueError(
            f"{owner} has {count} samples, but its log_ref_prior has shape {values.shape} and "
            f"type {values.dtype}. Give one number, or one for each sample."
        )
    if not np.isfinite(values).all():
        row = int(np.argmin(np.isfinite(values)))
        raise ValueError(
            f"{owner}: log_ref_prior is {values.ravel()[row]} at sample {first_row + row}. "
            "No sample can come from a reference prior that is zero or undefined: "
            "check the prior, and that you gave its logarithm."
        )
    return np.broadcast_to(values, (count,))
