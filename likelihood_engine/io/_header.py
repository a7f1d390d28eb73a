"""Where a text table's rows begin below any title and comments, and what its columns are called."""

import collections
import csv
import re
from typing import NamedTuple

from .._messages import listing
from ._cells import BOUNDS, MISSING, is_number
from ._table import folded

_LONGEST_PREAMBLE = 1000
_UNIT = re.compile(
    r"[(\[].*[)\]]|[mr]_?(sun|sol|earth|jup)|km(/s)?|kg|cm|au|days?|deg|rad|mas"
    r"|[kmg]?(pc|yrs?|hz|ev)",
    re.IGNORECASE,
)


class Line(NamedTuple):
    number: int
    text: str
    is_comment: bool

    def bare(self, separator: str) -> str:
        """Without the separators that trail it, or that repeat where they are spaces."""
        if separator != " ":
            return self.text.rstrip(separator + " ")
        # A no-break space is part of its cell, unless the line has nothing else between its cells.
        cells = filter(None, (cell.strip() for cell in re.split(r"[ \t]", self.text)))
        has_plain_spaces = re.search(r"[ \t]", self.text.strip())
        return " ".join(cells if has_plain_spaces else self.text.split())

    def cells(self, separator: str) -> list[str]:
        rows = csv.reader([self.bare(separator)], delimiter=separator, skipinitialspace=True)
        return [cell.strip() for cell in next(rows)]

    def has_a_figure(self, separator: str) -> bool:
        """A catalogue's row may hold only a name and bounds, such as ``<1e-5``."""
        return any(is_number(cell.lstrip(BOUNDS)) for cell in self.cells(separator))

    def names(self, separator: str) -> list[str]:
        """None, if it cannot be a header with that separator."""
        cells = self.cells(separator)
        is_split = not re.search("[,;|]", self.text) if separator == " " else len(cells) > 1
        is_text = not any(map(is_number, cells)) and not all(map(MISSING.fullmatch, cells))
        return cells if is_split and is_text else []


def _separator(lines: list[Line], row: Line, is_named: bool) -> str:
    """That of a row. A comma gives way where it may mark decimals, as in ``1,5 0,25``."""
    has_decimals = any(re.fullmatch(r"[+-]?\d+,\d+([eE]\S+)?", x) for x in row.cells(" "))
    if has_decimals and len(row.cells(" ")) == 1:
        has_decimals = not is_named and any(len(line.names(" ")) == 1 for line in lines)
        has_decimals &= not any(line.names(",") for line in lines)
    elif has_decimals:
        has_decimals = not any(len(x.names(",")) == len(row.cells(",")) for x in lines)
    # Columns may be lined up with both tabs and spaces. One space alone could group thousands.
    is_mixed = re.search(r"\d  +[-+.\d]", row.text) and "\t" in row.text
    if is_mixed and all(map(is_number, row.cells(" "))):
        return " "
    others = "\t;|" if has_decimals else "\t;,|"
    return next((x for x in others if x in row.text and row.has_a_figure(x)), " ")


def _header(above: list[Line], separator: str, width: int, path: object) -> list[str]:
    """``above`` is the line before the rows and any comments after it, with the nearest first."""
    fitting = [line for line in above if len(line.names(separator)) == width]
    if fitting and (near := fitting[0].names(separator)) != (far := fitting[-1].names(separator)):
        if any(map(_UNIT.fullmatch, near)):
            raise ValueError(
                f"{path} has the line {listing(near)}, which looks like units. Remove it."
            )
        if not fitting[-1].is_comment:
            raise ValueError(
                f"{path} could have the column names {listing(far)} or {listing(near)}. Remove "
                "the line that is not the header."
            )
    likely = [line for line in above[::-1] if line is above[0] or not line.is_comment]
    # One of the wrong length is taken, so that the first row can be reported. Failing that, it may
    # have another separator than the rows, as numpy.savetxt allows.
    found = [line.names(separator) for line in fitting + likely * (separator != " ")]
    found += [x.names(own) for x in likely for own in "\t;,| " if len(x.names(own)) == width]
    return next(filter(None, found), [])


def layout_of(lines: list[Line], is_named: bool, path: object) -> tuple[list[str], str, int]:
    """The columns' names, the separator, and where the rows start.

    Args:
        is_named: Whether the user has given names, so that the file need have none.
    """
    opening = lines[:_LONGEST_PREAMBLE]
    plain = [index for index, line in enumerate(opening) if not line.is_comment]
    last = max(
        (lines[i] for i in plain[:-4:-1]),
        key=lambda x: len(re.findall(r"\d+", x.text)),
        default=lines[0],
    )
    separator = _separator(opening, last, is_named)
    for before, start, after in zip([0, *plain], plain, [*plain[1:], *plain[-1:]]):
        row = lines[start].cells(separator)
        is_numeric = all(map(is_number, row))
        if is_numeric or all(lines[index].has_a_figure(separator) for index in (start, after)):
            above = [x for x in lines[before:start][::-1] if not (is_named and x.is_comment)]
            if header := _header(above, separator, len(row), path):
                return _plain_names(header, path), separator, start
            # Without names, "1,5" could be two numbers or one, and "name 2019" could be a header.
            is_clear = is_numeric and not re.fullmatch(r"[+-]?\d+,\d+", lines[start].text.strip())
            if start == plain[0] and (is_named or is_clear):
                return [f"column_{index}" for index in range(len(row))], separator, start
        if is_numeric:
            break
    for line in (lines[index] for index in plain if lines[index].text.count('"') % 2):
        raise ValueError(f"{path}, line {line.number}, has a line break within quotes. Remove it.")
    raise ValueError(
        f"{path} has no line of column names that is followed by rows with numbers. Add one, or "
        "give names, and remove any line between the names and the rows, such as one of units."
    )


def _plain_names(written: list[str], path: object) -> list[str]:
    """Names in lower case, but as written where only the case tells two apart."""
    written = [written[0] or "index", *written[1:]]
    plain = [folded(name) for name in written]
    counts = collections.Counter(plain)
    names = [own if counts[name] > 1 else name for own, name in zip(written, plain)]
    if len(set(names)) < len(names) or "" in names:
        raise ValueError(f"{path} has the column names {listing(written, 30)}. Name each, once.")
    return names
