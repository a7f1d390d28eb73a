"""One table of samples, checked and turned into NumPy columns."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._messages import choices, column_name, listing

Columns = dict[str, np.ndarray]
Tabular = ArrayLike | Mapping[str, ArrayLike]
"""A dict of columns, a DataFrame, a structured array or a plain one."""
RefPrior = float | np.ndarray | Callable[[Any], Any]
LogWeights = RefPrior | str | None

BARE = ""
"""The name of the only column of a table that is a plain array."""
_WEIGHT = re.compile(
    r"(?:(?:sample|importance|posterior|mixture|nested)[ _]?)?"
    r"(?:(?:log|ln)[ _]?(?:w|wt|wgt|weight)|wt|wgt|weight)s?"
)


class PartlyNumeric(np.ndarray):
    """Text of which some cells are numbers. It serves as names, and a model cannot compute with it.

    Attributes:
        fault: Where in its file the first other cell is, for when a model tries to.
    """

    fault: str | None = None

    @classmethod
    def of(cls, cells: np.ndarray, fault: str) -> "PartlyNumeric":
        text = cells.view(cls)
        text.fault = fault
        return text

    def __array_finalize__(self, source: Any) -> None:
        self.fault = getattr(source, "fault", None)


def fault_of(column: Any) -> str | None:
    return column.fault if isinstance(column, PartlyNumeric) else None


def describe(column: str) -> str:
    return "the sample array" if column == BARE else column_name(column)


def column_names(table: Any) -> list[Any] | None:
    """None for a plain array."""
    if isinstance(table, Mapping) or hasattr(table, "columns"):
        return list(table.keys() if isinstance(table, Mapping) else table.columns)
    return list(getattr(getattr(table, "dtype", None), "names", None) or ()) or None


def split(table: Any, owner: str) -> Columns:
    """The numeric columns of a table, of any length and with any values."""
    if (names := column_names(table)) is None:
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
            fault_of(values)
            or f"{problem} is not numeric (its type is {array.dtype}). "
            "Convert it to real numbers, or leave it out."
        )
    if array.ndim == 0:
        raise ValueError(f"{problem} is a single number. Give an array with one row per sample.")
    return array


def length(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def checked(table: Any, owner: str, first_row: int = 0, weights: str | None = None) -> Columns:
    """The columns of a table that has samples, all of them whole and finite."""
    columns = split(table, owner)
    if len({len(values) for values in columns.values()}) > 1:
        lengths = {name: len(values) for name, values in columns.items()}
        raise ValueError(f"{owner} has columns of different lengths, {lengths}. Make them equal.")
    if length(columns) == 0:
        raise ValueError(f"{owner} has no samples. Give it some, or leave it out.")
    for name, values in columns.items():
        # A log weight is -inf for a weight of zero, and is checked by itself.
        if name != weights and not np.isfinite(values).all():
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


def _per_sample(given: Any, what: str, table: Any, columns: Columns, owner: str) -> np.ndarray:
    """One number, an array, or what a function makes of the table."""
    if callable(given):
        try:
            given = given(columns.get(BARE, table))
        except KeyError as error:
            raise missing_column(f"{owner}: {what}", error.args[0], columns) from error
    values, count = np.asarray(given), length(columns)
    if values.dtype.kind not in "iuf" or values.shape not in ((), (count,)):
        raise ValueError(
            f"{owner} has {count} samples, but its {what} has shape {values.shape} and "
            f"type {values.dtype}. Give one number, or one for each sample."
        )
    return np.broadcast_to(values, (count,))


def log_reference(
    prior: RefPrior, table: Any, columns: Columns, owner: str, first_row: int = 0
) -> np.ndarray:
    """The log reference prior of each sample of one table."""
    if prior is None:
        raise ValueError(f"{owner} needs log_ref_prior. Give 0.0 for a flat reference prior.")
    values = _per_sample(prior, "log_ref_prior", table, columns, owner)
    if not np.isfinite(values).all():
        row = int(np.argmin(np.isfinite(values)))
        raise ValueError(
            f"{owner}: log_ref_prior is {values[row]} at sample {first_row + row}. "
            "No sample can come from a reference prior that is zero or undefined: "
            "check the prior, and that you gave its logarithm."
        )
    return values


def log_sample_weights(
    given: LogWeights, table: Any, columns: Columns, owner: str, first_row: int = 0
) -> np.ndarray:
    """The log weight of each sample of one table. Text names the column that holds them."""
    if given is None:
        raise ValueError(f"{owner} has no log_weights, as the others do. Give 0.0 for equal ones.")
    function = operator.itemgetter(given) if isinstance(given, str) else given
    with np.errstate(divide="ignore", invalid="ignore"):  # The log of a weight of zero, or below.
        values = _per_sample(function, "log_weights", table, columns, owner)
    if not (values < np.inf).all():
        row = int(np.argmin(values < np.inf))
        raise ValueError(
            f"{owner}: log_weights is {values[row]} at sample {first_row + row}. A weight must "
            "be a finite number that is not negative: mend it, or remove that sample."
        )
    return values


def looks_like_a_weight(name: str) -> bool:
    return bool(_WEIGHT.fullmatch(name.lower().strip()))


def unused_weights(holder: str, name: str) -> str:
    """The refusal of a column that ``looks_like_a_weight``."""
    given = repr(name) if is_logarithm(name) else f"lambda table: np.log(table[{name!r}])"
    return (
        f"{holder} has a column {name!r}, which nothing uses. If it holds the samples' weights, "
        f"give log_weights={given}. If they count equally, give log_weights=0.0."
    )


def is_logarithm(weights_name: str) -> bool:
    return bool(re.search("log|ln", weights_name.lower()))
