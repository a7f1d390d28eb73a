"""One self-contained page on several runs."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._inference.diagnostics import scalar_draws
from .._messages import listing
from ._comparison import cells_of, compare
from ._curve_figures import plot_curves
from ._draw_figures import plot_corner
from ._pages import image, write_page
from ._stored_checks import MOST_PANELS
from ._stored_curves import stored_curves

_MOST_IN_THE_CORNER = 8
_MOST_PARAMETERS = 300


def write_comparison(results: Mapping[str, xr.DataTree], path: str | os.PathLike[str]) -> None:
    """Write the table of ``compare`` and the overlaid figures as one HTML file.

    It also shows how far each parameter has moved from the first of the runs.
    """
    write_page(path, "comparison.html", lambda: _contents(results))


def _contents(results: Mapping[str, xr.DataTree]) -> dict[str, Any]:
    table = compare(results)
    draws = {name: scalar_draws(result) for name, result in results.items()}
    medians, widths = (
        pd.DataFrame({run: {n: of(x) for n, x in named.items()} for run, named in draws.items()})
        for of in (np.median, np.std)
    )
    widths = widths.where(widths > 0)
    moves = medians.sub(medians.iloc[:, 0], axis=0).div(widths.iloc[:, 0], axis=0)
    # A parameter that the first run lacks is new, and so comes first.
    sizes = moves.abs().max(axis=1).fillna(np.inf)[widths.notna().any(axis=1)]
    by_size = list(sizes.sort_values(ascending=False, kind="stable").index)
    shown = medians.index[medians.index.isin(by_size[:_MOST_PARAMETERS])]
    in_the_corner = list(medians.index[medians.index.isin(by_size[:_MOST_IN_THE_CORNER])])

    def cell(name: str, run: str) -> str:
        median = medians.at[name, run]
        move = moves.at[name, run]
        if pd.isna(median):
            return "-"
        is_first = run == medians.columns[0]
        return f"{median:.4g}" if is_first or pd.isna(move) else f"{move:+.2f} sd, {median:.4g}"

    curves = {name: stored_curves(result) for name, result in results.items()}
    panels = list(dict.fromkeys(name for named in curves.values() for name in named))[:MOST_PANELS]
    curves = {run: {n: x for n, x in named.items() if n in panels} for run, named in curves.items()}
    drawn = {run: named for run, named in curves.items() if named}
    left_out = by_size[_MOST_IN_THE_CORNER:]
    return {
        **table.attrs,
        "names": list(results),
        "cells": cells_of(table),
        "parameters": len(by_size),
        "moves": [(name, [cell(name, run) for run in results]) for name in shown],
        "corner": in_the_corner and image(plot_corner(results, in_the_corner)),
        "left_out": left_out and listing(left_out),
        "curves": drawn and image(plot_curves(drawn)),
        "without_curves": len(drawn) < len(curves) and listing(x for x in curves if x not in drawn),
    }
