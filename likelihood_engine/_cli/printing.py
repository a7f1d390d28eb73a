"""The tables of ``analysis``, as the commands print them."""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

from .. import _distributed, analysis
from .._inference.diagnostics import MOST_PRINTED
from ..analysis._comparison import cells_of

_FORMS = {"bulk ESS": "11.0f", "tail ESS": "11.0f", "R-hat": "11.3f"}


def show(*lines: object) -> None:
    for line in lines if _distributed.is_leader() else ():
        print(line, flush=True)


def summary_lines(result: xr.DataTree, truth: Mapping[str, float]) -> list[str]:
    table = analysis.summary(result, brief=True)
    width = max(9, *map(len, table.index))
    titles = [*table.columns] + ["true"] * bool(truth)
    lines = [f"{'parameter':<{width}}" + "".join(f"{title:>11}" for title in titles)]
    for name, row in table.head(MOST_PRINTED).iterrows():
        numbers = "".join(format(x, _FORMS.get(str(title), "11.4g")) for title, x in row.items())
        true = f"{truth[str(name)]:11.4g}" if name in truth else ""
        lines.append(f"{name:<{width}}{numbers}{true}")
    if (more := table.attrs["parameters"] - MOST_PRINTED) > 0:
        lines.append(f"and {more:,} more")
    return [*lines, *_remarks(table)]


def comparison_lines(table: pd.DataFrame) -> list[str]:
    rows = cells_of(table)
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    return [*lines, *_remarks(table)]


def _remarks(table: pd.DataFrame) -> list[str]:
    return [*table.attrs["notes"], *(f"WARNING: {x}" for x in table.attrs["warnings"])]
