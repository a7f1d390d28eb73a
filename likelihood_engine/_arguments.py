"""Checks of single arguments."""

import math
from typing import Any

import numpy as np


def positive(value: Any, name: str) -> float:
    array = np.squeeze(np.asarray(value))  # HDF5 files often hold one number as an array.
    if array.ndim or array.dtype.kind not in "iuf" or not 0 < array < math.inf:
        raise ValueError(f"{name} is {value!r}. Give one positive, finite number.")
    return float(array)


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def rate(value: Any, name: str) -> None:
    if positive(value, name) >= 1:
        raise ValueError(f"{name} is {value}. Give a rate below 1.")
