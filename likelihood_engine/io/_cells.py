"""Cells of text as numbers, in Fortran's spellings and with decimal commas too."""

import contextlib
import re
from collections.abc import Callable

import numpy as np

BOUNDS = "<>=\u2264\u2265 "
"""What may stand before a number that is only a bound."""
_NUMBER = re.compile(
    r"[+\u2212-]?((\d+\.?|\d*[.,]\d+)(e[+\u2212-]?\d+|d[+-]\d+)?|\d*\.\d*d\d+|\d?\.\d+[+-]\d{3}"
    r"|inf(inity)?|nan)",
    re.IGNORECASE,
)
_FORTRAN_EXPONENT = re.compile(r"[dD]|(?<=\d)(?=[+-])")
"""It writes a D for double precision, and no letter at all before three digits."""
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def number_in(cell: str) -> float:
    return float(_FORTRAN_EXPONENT.sub("e", cell.replace(",", ".").replace("\u2212", "-")))


def typed(cells: np.ndarray, place: Callable[[int], str], has_decimal_commas: bool) -> np.ndarray:
    """Text as integers or floats, unless none of it is a number. ``place`` describes a row."""
    texts = cells.tolist()
    for kind in (int, float) if "_" not in "".join(texts) else ():  # To Python, 1_0 is ten.
        with contextlib.suppress(OverflowError, ValueError):
            return np.array(list(map(kind, texts)), kind)
    numeric = list(map(is_number, texts))
    if not any(numeric):
        return cells
    if not all(numeric):
        row = numeric.index(False)
        raise ValueError(
            f"{place(row)} holds {texts[row]!r} among numbers. Mend the cell, remove the row, or "
            "read only the other columns."
        )
    commas = [row for row, text in enumerate(texts) if "," in text]
    is_grouped = all(_GROUPED_THOUSANDS.fullmatch(texts[row]) for row in commas)
    if commas and ((is_grouped and not has_decimal_commas) or any("." in x for x in texts)):
        raise ValueError(
            f"{place(commas[0])} holds {texts[commas[0]]!r}, whose comma could mark decimals or "
            "thousands. Save the file with decimal points and no grouping."
        )
    return np.array(list(map(number_in, texts)))
