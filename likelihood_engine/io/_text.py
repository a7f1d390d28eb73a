"""Delimited text, as people really save it. pandas parses the rows, once they have been found."""

import contextlib
import functools
import io
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .._messages import listing
from ._cells import typed
from ._chains import as_cosmosis, draws_among, with_plain_header, without_cosmosis_comments
from ._header import Line, layout_of
from ._table import Table

_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])#*")
"""A spreadsheet's errors, such as #N/A and #DIV/0!, begin no comment."""


def _parse(rows: list[Line], names: list[str], separator: str, path: object) -> pd.DataFrame:
    """The cells as text, since an event named 007 is not the number 7."""
    # pandas takes the width from the first line, so one of the right width goes in front.
    text = "\n".join([separator.join("0" * len(names)), *(row.bare(separator) for row in rows)])
    options = {"na_filter": False, "skipinitialspace": True, "skip_blank_lines": False}
    with contextlib.suppress(pd.errors.ParserError):
        frame = pd.read_csv(io.StringIO(text), sep=separator, header=None, dtype=str, **options)
        frame = frame[1:].set_axis(names, axis=1)
        # Between spaces, nothing shows which of its cells a short row lacks.
        if len(frame) == len(rows) and not (separator == " " and frame[names[-1]].eq("").any()):
            return frame
    for row in rows:
        count, place = len(row.cells(separator)), f"{path}, line {row.number},"
        if row.text.count('"') % 2:
            raise ValueError(f"{place} has a quotation mark that it does not close. Remove it.")
        if count > len(names) or (count < len(names) and separator == " "):
            raise ValueError(
                f"{place} has {count} cells for the {len(names)} columns {listing(names)}. Mend it."
            )
    raise ValueError("its rows differ in their number of cells")


def parse_text(text: str, path: pathlib.Path, given_names: Sequence[str] | None = None) -> Table:
    """``given_names`` only say that the file need have no header. The caller applies them."""
    lines = [
        Line(number, line[mark.end() if (mark := _COMMENT.match(line)) else 0 :], bool(mark))
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)
        if line.strip().strip('\t;,|#"`\x1a ')
    ]
    if not lines:
        raise ValueError(f"{path} is empty. Check that it was saved or fetched in full.")
    lines, sampler = without_cosmosis_comments(lines)
    lines, weights = with_plain_header(lines)
    names, separator, _ = layout = layout_of(lines, given_names is not None, path)
    rows = draws_among(lines, layout, text.endswith(("\n", "\r")), path)
    if re.match(r"\W*(grand )?totals?\b", rows[-1].text, re.IGNORECASE) and len(rows) > 1:
        raise ValueError(f"{path}, line {rows[-1].number}, is a row of totals. Remove it.")
    frame = _parse(rows, names, separator, path)

    def place(name: str, row: int) -> str:
        return f"{path}, line {rows[row].number}: column {name!r}"

    def written(name: str, which: Any = ...) -> np.ndarray:
        cells = frame[name].str.strip().str.replace("\xa0", " ").to_numpy(str)[which]
        for row in np.arange(len(rows))[which][cells == ""][:1]:
            raise ValueError(
                f"{place(name, row)} is empty. Fill the cell, remove the row, or read only the "
                "other columns."
            )
        return cells

    def column(name: str) -> np.ndarray:
        return typed(written(name), functools.partial(place, name), separator == ";")

    columns = {name: functools.partial(column, name) for name in names}
    table = Table(str(path), columns, as_text=written, weights=weights)
    return as_cosmosis(table, sampler, path) if sampler else table
