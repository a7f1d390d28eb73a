"""Delimited text, as people really save it."""

import csv
import functools
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd

from .._messages import listing
from ._chains import kept_stan_rows
from ._table import Table, folded

_SEPARATORS = ("\t", ";", ",", "|", None)
_LONGEST_PREAMBLE = 1000
_MISSING = {"", "na", "n/a", "null", "none", "-", "--", "?"}
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_UNIT = re.compile(
    r"[(\[].*[)\]]|m_?(sun|sol|earth|jup)|r_?(sun|earth|jup)|km(/s)?|kg|cm|au|[kmg]?pc|[kmg]?yrs?|days?|deg|rad|mas|[kmg]?hz|[kmg]?ev",
    re.IGNORECASE,
)


class Line(NamedTuple):
    number: int
    text: str
    is_comment: bool


def decode(content: bytes) -> str:
    # A table of numbers looks like noise to the detector, so noise must not count against it.
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    return str(
        charset_normalizer.from_bytes(content, threshold=1, cp_isolation=encodings).best() or ""
    )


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


def _has_figure(cells: list[str]) -> bool:
    """A catalogue's row may hold only a name and bounds, such as ``<1e-5``, and is no header."""
    return any(_is_number(cell.lstrip("<>=\u2264\u2265 ")) for cell in cells)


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
        if not _has_figure(row):
            continue
        above = opening[before : before + 1] if before >= 0 else []
        comments = opening[before + 1 : start][::-1]
        written, commented = (
            [x for _, x in group if len(x) == len(row) and _could_be_names(x, separator)]
            for group in (above, comments)
        )
        if len(commented) > 1 and any(map(_UNIT.fullmatch, commented[0])):
            raise ValueError(
                f"{path} has the line {listing(commented[0])}, which looks like units, under the "
                f"line {listing(commented[1])}. Remove it, or give the columns' names as names."
            )
        commented = commented[:1]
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
        if names and (only_numbers or _has_figure(opening[after][1])):
            return names, start
        if only_numbers:
            break
    return None


def _first_row(lines: list[Line], named: bool) -> tuple[str | None, int] | None:
    """The separator and the start of rows that have no line of names above them."""
    start = next((index for index, line in enumerate(lines) if not line.is_comment), None)
    for separator in _SEPARATORS if start is not None else ():
        cells = _cells(lines[start or 0], separator)
        if (len(cells) > 1 or separator is None) and all(map(_is_number, cells)):
            # Without names, "1,5" could be two numbers or one.
            is_decimal = (
                len(cells) == 2
                and separator == ","
                and all(x.lstrip("+-").isdigit() for x in cells)
            )
            return None if is_decimal and not named else (separator, start or 0)
    return None


def _layout(
    lines: list[Line], names: Sequence[str] | None, path: object
) -> tuple[list[str], str | None, int]:
    """The columns' names, the separator, and where the rows start."""
    bare = _first_row(lines, names is not None)
    if names is None or bare is None:
        for separator in _SEPARATORS:
            if header := _find_header(lines, separator, path):
                return _plain_names(header[0], path), separator, header[1]
    if bare is None:
        raise ValueError(
            f"{path} has no line of column names followed by as many numbers on each row. "
            "Add the names or the rows, and remove any line between them, such as one of units."
        )
    separator, start = bare
    count = len(_cells(lines[start], separator))
    # numpy.savetxt writes its header as it was given, whatever separates the numbers.
    above = re.split(r"\s*[,;]\s*|\s+", lines[start - 1].text.strip()) if start else []
    if names is None and len(above) == count and _could_be_names(above, None):
        return _plain_names(above, path), separator, start
    return [f"column_{index}" for index in range(count)], separator, start


def _split(body: list[Line], separator: str | None, path: object) -> np.ndarray:
    """The rows' cells as text. Short rows end in empty ones."""
    widest = 1 + max(x.text.count(separator) if separator else len(x.text.split()) for x in body)
    text = "\n".join(x.text if separator else " ".join(x.text.split()) for x in body)
    options = {
        "dtype": object,
        "keep_default_na": False,
        "skipinitialspace": True,
        "skip_blank_lines": False,
    }
    frame = pd.read_csv(io.StringIO(text), sep=separator or " ", names=range(widest), **options)
    if len(frame) != len(body):
        raise ValueError(f"{path} has a quotation mark that its line does not close. Remove it.")
    return frame.fillna("").map(str.strip).to_numpy()


def _plain_names(written: list[str], path: object) -> list[str]:
    """Names in lower case, but as written where only the case tells two apart."""
    written = [written[0] or "index", *written[1:]]
    plain = [folded(name) for name in written]
    names = [own if plain.count(name) > 1 else name for own, name in zip(written, plain)]
    if len(set(names)) < len(names) or "" in names:
        raise ValueError(f"{path} has the column names {listing(written, 30)}. Name each, once.")
    return names


def parse_text(text: str, path: object, given_names: Sequence[str] | None = None) -> Table:
    """``given_names`` only say that the file need have no header. The caller applies them."""
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull`.")
    if not (lines := _lines(text)):
        raise ValueError(f"{path} is empty. Check that it was saved or fetched in full.")
    names, separator, start = _layout(lines, given_names, path)
    body = [line for line in lines[start:] if not line.is_comment]
    if {"lp__", "accept_stat__"} <= {*names}:
        body = kept_stan_rows(lines, body, len(names), text.endswith(("\n", "\r")), path)
    rows = _split(body, separator, path)
    if re.match(r"(grand )?totals?\b", rows[-1, 0], re.IGNORECASE) and len(rows) > 1:
        raise ValueError(f"{path}, line {body[-1].number}, is a row of totals. Remove it.")
    lengths = np.max((rows != "") * np.arange(1, rows.shape[1] + 1), axis=1)
    for row in np.flatnonzero(
        (lengths > len(names)) | ((lengths < len(names)) & (separator is None))
    ):
        raise ValueError(
            f"{path}, line {body[row].number}, has {lengths[row]} cells for the {len(names)} "
            f"columns {listing(names)}. Mend that line."
        )

    def written(name: str) -> np.ndarray:
        index = names.index(name)
        cells = rows[:, index].tolist() if index < rows.shape[1] else [""]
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
