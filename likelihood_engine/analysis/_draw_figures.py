"""Figures of the draws. See ``_curve_figures`` for what all figures do."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from .._inference.diagnostics import scalar_draws
from .._messages import choices
from ._draws import Drawn, as_result
from ._panels import add_legend, figure_or_new, panels, plain, style_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Draws = dict[str, np.ndarray]
_BINS = 20
_IN_A_CORNER = 8
_TRACED = 24


def _by_name(given: Drawn | Mapping[str, Drawn]) -> dict[str, Draws]:
    """A lone result has the empty name."""
    is_a_mapping = isinstance(given, Mapping) and not isinstance(given, xr.DataTree)
    values = list(given.values()) if is_a_mapping else []  # type: ignore[operator]
    has_several = values and all(
        isinstance(x, xr.DataTree | pd.DataFrame | Mapping) for x in values
    )
    named: Any = given if has_several else {"": given}
    return {str(name): scalar_draws(as_result(drawn)) for name, drawn in named.items()}


def _varies(values: np.ndarray) -> bool:
    finite = values[np.isfinite(values)]
    return bool(len(finite) and np.ptp(finite))


def _chosen(runs: Sequence[Draws], names: Sequence[str] | None, most: int) -> list[str]:
    """By default, those that vary in most of the runs come first."""
    known = dict.fromkeys(name for draws in runs for name in draws)
    for name in (name for name in names or () if name not in known):
        raise ValueError(f"The result has no parameter {name!r}. {choices(name, known)}")
    counts = {n: sum(n in draws and _varies(draws[n]) for draws in runs) for n in known}
    varying = sorted((name for name in known if counts[name]), key=lambda name: -counts[name])
    if not (names or varying):
        raise ValueError("No parameter varies, so there is nothing to draw. Give more draws.")
    return list(names or varying[:most])


def plot_corner(
    result: Drawn | Mapping[str, Drawn],
    names: Sequence[str] | None = None,
    *,
    truth: Mapping[str, float] | None = None,
    figure: "Figure | None" = None,
) -> np.ndarray:
    """The 50% and 90% regions of those parameters, or of the first eight. The axes are a square.

    ``result`` may be a DataFrame or a dict of draws. A dict of any of those is drawn with a colour
    for each, as densities, with a legend. Each is left out where it lacks a parameter.
    """
    with warnings.catch_warnings():
        # corner imports ArviZ, which once a day announces changes that do not concern it.
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
        import corner

    runs = _by_name(result)
    names = _chosen(list(runs.values()), names, _IN_A_CORNER)
    axes = _square(figure, names)
    earlier = max(len(panel.patches) for panel in axes.diagonal())
    for number, draws in enumerate(runs.values(), earlier):
        style = style_of(number)
        columns = {i: draws[n].ravel() for i, n in enumerate(names) if n in draws}
        columns = {index: x for index, x in columns.items() if _varies(x)}
        for index, values in columns.items():
            density, edges = np.histogram(values[np.isfinite(values)], _BINS, density=True)
            axes[index, index].stairs(density, edges, linewidth=1.2, **style)
        for (column, x), (row, y) in itertools.combinations(columns.items(), 2):
            is_known = np.isfinite(x) & np.isfinite(y)
            corner.hist2d(
                x[is_known],
                y[is_known],
                ax=axes[row, column],
                color=style["color"],
                levels=(0.5, 0.9),
                smooth=1.0,
                plot_datapoints=False,
                plot_density=False,
                no_fill_contours=True,
                contour_kwargs={"linewidths": [0.7, 1.3], "linestyles": style["linestyle"]},
                quiet=True,
            )
    _finish(axes, names, truth or {})
    if any(runs):
        from matplotlib.lines import Line2D

        lines = [Line2D([], [], **style_of(earlier + index)) for index in range(len(runs))]
        add_legend(axes[0, 0].figure, lines, list(runs), loc="upper right")
    return axes


def _square(figure: Any, names: Sequence[str]) -> np.ndarray:
    """Only the outer panels have ticks, which take most of a figure's time."""
    count = len(names)
    labels = [f"{row} against {column}" for row in names for column in names]
    if figure is not None and [panel.get_label() for panel in figure.axes] == labels:
        return np.reshape(figure.axes, (count, count))
    figure = figure_or_new(figure, figsize=[max(3.4, 0.9 + count)] * 2)
    width, height = figure.get_size_inches()
    margins = {"left": 0.85 / width, "bottom": 0.8 / height, "right": 0.98, "top": 0.98}
    grid = figure.add_gridspec(count, count, wspace=0.06, hspace=0.06, **margins)
    axes = np.array([figure.add_subplot(grid[index], label=x) for index, x in enumerate(labels)])
    for (row, column), panel in np.ndenumerate(square := axes.reshape(count, count)):
        panel.set_visible(column <= row)
        panel.xaxis.set_visible(row == count - 1)
        panel.yaxis.set_visible(column == 0 and row > 0)
    return square


def _finish(axes: np.ndarray, names: Sequence[str], truth: Mapping[str, float]) -> None:
    """One range for each parameter, which holds every run, and the labels."""
    marked = {"color": "0.15", "linewidth": 0.8, "linestyle": "dashed"}
    for index, name in enumerate(names):
        diagonal = axes[index, index]
        histograms = [patch.get_data() for patch in diagonal.patches]
        ends = [end for _, edges, _ in histograms for end in (edges[0], edges[-1])]
        ends += [truth[name]] if name in truth else []
        limits = (min(ends), max(ends)) if len(set(ends)) > 1 else None
        diagonal.set_ylim(0, 1.1 * max((density.max() for density, *_ in histograms), default=1))
        for panel in axes[index:, index]:
            panel.set_xlim(limits)
            if name in truth:
                panel.axvline(truth[name], **marked)
        for panel in axes[index, :index]:
            panel.set_ylim(limits)
            if name in truth:
                panel.axhline(truth[name], **marked)
        for panel, side in [(axes[-1, index], "x"), (axes[index, 0], "y")]:
            panel.locator_params(side, nbins=3, prune="lower")
            panel.tick_params(side, labelrotation=45, labelsize="small")
            panel.set(**{f"{side}label": plain(name)})


def plot_traces(
    result: xr.DataTree, names: Sequence[str] | None = None, *, figure: "Figure | None" = None
) -> np.ndarray:
    """Those parameters, or the first 24, along the chains."""
    draws = scalar_draws(as_result(result))
    names = _chosen([draws], names, _TRACED)
    axes = panels(figure, names, height=1.3)
    for index, (panel, name) in enumerate(zip(axes, names)):
        values = draws[name]
        every = max(1, values.shape[1] // 1000)
        steps = np.arange(values.shape[1])[::every]
        panel.plot(steps, values[:8, ::every].T, linewidth=0.5, alpha=0.7)
        panel.set(ylabel=plain(name), xlabel="draw")
        panel.locator_params(nbins=3)
        panel.xaxis.set_visible(index >= len(names) - 3)
    return axes
