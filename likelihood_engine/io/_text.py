"""Delimited text, as people really save it."""

import codecs
import csv
import functools
import re
from typing import NamedTuple

import numpy as np

from .._messages import listing
from ._table import Table, folded

_SEPARATORS = ("\t", ";", ",", "|", None)
_LONGEST_PREAMBLE = 1000
_MISSING = {"", "na", "n/a", "null", "none", "-", "--", "?"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Line(NamedTuple):
    number: int
    text: str
    is_comment: bool


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def _lines(text: str) -> list[Line]:
    lines = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        is_comment = line.lstrip().startswith("#") and not _SPREADSHEET_ERROR.match(line.lstrip())
        if line.strip().strip('\t;,|#"\x1a '):
            lines.append(
                Line(number, line.lstrip().lstrip("#") if is_comment else line, is_comment)
            )
    return lines


def _cells(line: Line, separator: str | None) -> list[str]:
    """A line's cells, without the empty ones that trailing separators leave."""
    if '"' in line.text:
        text = line.text if separator else " ".join(line.text.split())
        cells = next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))
    else:
        cells = line.text.split(separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return "_" not in cell


def _could_be_names(cells: list[str], separator: str | None) -> bool:
    if separator is None and any(mark in "".join(cells) for mark in ",;"):
        return False
    filled = any(cell.lower() not in _MISSING for cell in cells)
    return filled and len(cells) > bool(separator) and not any(map(_is_number, cells))


def _find_header(
    lines: list[Line], separator: str | None, path: object
) -> tuple[list[str], int] | None:
    """The names, and where the rows start. A title above them is never a row of numbers."""
    opening = [(line, _cells(line, separator)) for line in lines[:_LONGEST_PREAMBLE]]
    plain = [index for index, (line, _) in enumerate(opening) if not line.is_comment]
    for before, start, after in zip([-1, *plain], plain, [*plain[1:], *plain[-1:]]):
        row = opening[start][1]
        if not any(map(_is_number, row)):
            continue
        above = opening[before : before + 1] if before >= 0 else []
        comments = opening[before + 1 : start][::-1]
        written, commented = (
            [x for _, x in group if len(x) == len(row) and _could_be_names(x, separator)][:1]
            for group in (above, comments)
        )
        if written and commented and written != commented:
            raise ValueError(
                f"{path} could have the column names {listing(written[0])} or "
                f"{listing(commented[0])}. Remove the line that is not the header."
            )
        # With a real separator, a first row of the wrong length is reported as that.
        others = [cells for _, cells in above + comments[:1] if separator]
        names = next(
            (x for x in written + commented + others if _could_be_names(x, separator)), None
        )
        only_numbers = all(map(_is_number, row))
        if names and (only_numbers or any(map(_is_number, opening[after][1]))):
            return names, start
        if only_numbers:
            break
    return None


def _plain_names(written: list[str], path: object) -> list[str]:
    """Names in lower case, but as written where only the case tells two apart."""
    written = [written[0] or "index", *written[1:]]
    plain = [folded(name) for name in written]
    names = [own if plain.count(name) > 1 else name for own, name in zip(written, plain)]
    if len(set(names)) < len(names) or "" in names:
        raise ValueError(f"{path} has the column names {listing(written, 30)}. Name each, once.")
    return names


def parse_text(text: str, path: object) -> Table:
    lines = _lines(text)
    for separator in _SEPARATORS:
        if header := _find_header(lines, separator, path):
            break
    else:
        raise ValueError(
            f"{path} has no line of column names followed by as many numbers on each row. "
            "Add the names or the rows, and remove any line between them, such as one of units."
        )
    names, body = _plain_names(header[0], path), [x for x in lines[header[1] :] if not x.is_comment]
    rows = [_cells(line, separator) for line in body]
    for line, row in zip(body, rows):
        if len(row) > len(names) or (separator is None and len(row) < len(names)):
            raise ValueError(
                f"{path}, line {line.number}, has {len(row)} cells for the {len(names)} columns "
                f"{listing(names)}. Mend that line."
            )

    def written(name: str) -> np.ndarray:
        index = names.index(name)
        cells = [row[index] if index < len(row) else "" for row in rows]
        if "" in cells:
            raise ValueError(
                f"{path}, line {body[cells.index('')].number}: column {name!r} is empty. Fill the "
                "cell, remove the row, or read only the other columns."
            )
        return np.array(cells)

    def column(name: str) -> np.ndarray:
        cells = written(name).tolist()
        numeric = list(map(_is_number, cells))
        if not any(numeric):
            return np.array(cells)
        if not all(numeric):
            row = numeric.index(False)
            raise ValueError(
                f"{path}, line {body[row].number}: column {name!r} holds {cells[row]!r} among "
                "numbers. Mend the cell, remove the row, or read only the other columns."
            )
        commas = [cell for cell in cells if "," in cell]
        grouped = separator != ";" and all(map(_GROUPED_THOUSANDS.fullmatch, commas))
        if commas and (grouped or any("." in cell for cell in cells)):
            raise ValueError(
                f"{path}: in column {name!r}, the comma of {commas[0]!r} could mark decimals or "
                "thousands. Save the file with decimal points and no grouping."
            )
        return np.array([float(cell.replace(",", ".")) for cell in cells])

    return Table(
        str(path), {name: functools.partial(column, name) for name in names}, as_text=written
    )
