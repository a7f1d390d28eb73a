"""Cells of text as numbers, in Fortran's spellings and with decimal commas too."""

import contextlib
import re
from collections.abc import Callable

import numpy as np

from .._data.tables import PartlyNumeric

BOUNDS = "<>=\u2264\u2265 "
"""What may stand before a number that is only a bound."""
_NUMBER = re.compile(
    r"[+\u2212-]?((\d+\.?|\d*[.,]\d+)(e[+\u2212-]?\d+|d[+-]\d+)?|\d*\.\d*d\d+|\d?\.\d+[+-]\d{3}"
    r"|inf(inity)?|nan)",
    re.IGNORECASE,
)
MISSING = re.compile(r"|n/?a|null|none|--?|\?|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)
"""What people and spreadsheets write in place of a number."""
_FORTRAN_EXPONENT = re.compile(r"[dD]|(?<=\d)(?=[+-])")
"""It writes a D for double precision, and no letter at all before three digits."""
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def number_in(cell: str) -> float:
    return float(_FORTRAN_EXPONENT.sub("e", cell.replace(",", ".").replace("\u2212", "-")))


def _are_names(texts: list[str]) -> bool:
    """Whether cells of which only some are numbers may be names, as 2011fe and 15234 are."""
    numbers = [text for text in texts if is_number(text)]
    words = [x for x in texts if not (is_number(x.lstrip(BOUNDS)) or MISSING.fullmatch(x))]
    if len(words) > len(numbers):
        return True
    has_a_name = len(set(words)) > 1 or any(re.search(r"\d", word) for word in words)
    return has_a_name and all(number.isdigit() for number in numbers)


def typed(cells: np.ndarray, place: Callable[[int], str], has_decimal_commas: bool) -> np.ndarray:
    """Text as integers or floats, unless it is names. ``place`` describes a row."""
    texts = cells.tolist()
    for kind in (int, float) if "_" not in "".join(texts) else ():  # To Python, 1_0 is ten.
        with contextlib.suppress(OverflowError, ValueError):
            return np.array(list(map(kind, texts)), kind)
    numeric = list(map(is_number, texts))
    if not any(numeric):
        return cells
    if not all(numeric):
        row = numeric.index(False)
        fault = (
            f"{place(row)} holds {texts[row]!r} among numbers. Mend the cell, remove the row, or "
            "read only the other columns."
        )
        if _are_names(texts):
            return PartlyNumeric.of(cells, fault)
        raise ValueError(fault)
    commas = [row for row, text in enumerate(texts) if "," in text]
    is_grouped = all(_GROUPED_THOUSANDS.fullmatch(texts[row]) for row in commas)
    if commas and ((is_grouped and not has_decimal_commas) or any("." in x for x in texts)):
        raise ValueError(
            f"{place(commas[0])} holds {texts[commas[0]]!r}, whose comma could mark decimals or "
            "thousands. Save the file with decimal points and no grouping."
        )
    return np.array(list(map(number_in, texts)))
