"""Figures of curves, as functions that return their axes.

No figure uses Matplotlib's global state. Each draws on the ``figure`` that it is given, or on a new
one, which is the ``figure`` attribute of any of the axes.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import xarray as xr

from ._curve import Curve, Meaning, Surface
from ._panels import COLOURS, add_legend, panels, plain, style_of
from ._predictive import Prediction
from ._stored_curves import components_with_curves, relabelled, stored_curves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curves: TypeAlias = Mapping[str, Curve] | xr.DataTree
_FAINTEST = 1e-5
_LONG_TAIL = 0.03
"""Shares of a curve's peak: the least that is shown, and one that a linear axis would hide."""
_LONGEST_LABEL = 28
_MOST_BANDS = 4
"""With more sets of curves, only the first has its band."""


def _by_name(given: Curves | Mapping[str, Curves]) -> dict[str, Mapping[str, Curve]]:
    """A lone set of curves has the empty name."""
    if isinstance(given, xr.DataTree) and (components := components_with_curves(given)):
        parts = {name: stored_curves(given, component=name) for name in components}
        return {"all" if "all" not in parts else "the whole": stored_curves(given), **parts}
    is_lone = isinstance(given, xr.DataTree) or not isinstance(given, Mapping)
    is_lone = is_lone or any(isinstance(x, Curve) for x in given.values())  # type: ignore[operator]
    sets: Any = {"": given} if is_lone else given
    sets = {str(n): stored_curves(x) if isinstance(x, xr.DataTree) else x for n, x in sets.items()}
    for name, curves in sets.items() or [("", {})]:
        values = list(curves.values()) if isinstance(curves, Mapping) else []
        if not values or not all(isinstance(curve, Curve) for curve in values):
            raise ValueError(
                f"{f'{name!r} holds' if name else 'These are'} no curves. Make them with "
                "population_curves, which takes a result or a table of draws."
            )
    return sets


def plot_curves(
    curves: Curves | Mapping[str, Curves],
    *,
    labels: Mapping[str, tuple[str, str]] | None = None,
    figure: "Figure | None" = None,
) -> np.ndarray:
    """Each curve's median and 90% band, in a panel of its own.

    Args:
        curves: Curves by name, or a result that holds some. A dict of those is drawn with a colour
            for each, and a legend. Curves share a panel if they have one name and one quantity.
        labels: Those of a curve's two axes, in place of any that it knows.
    """
    sets = _by_name(curves)
    by_panel: dict[tuple[str, str], dict[int, Curve]] = {}
    for number, of_set in enumerate(sets.values()):
        for name, given in of_set.items():
            curve = relabelled(name, given, labels)
            # A density is one quantity, whether or not its unit is known.
            quantity = curve.meaning.quantity if curve.meaning else "density"
            key = name, "density" if quantity.startswith("density") else quantity
            by_panel.setdefault(key, {})[number] = curve
    axes = panels(figure, [": ".join(key) for key in by_panel])
    earlier = max(len(panel.lines) for panel in axes)
    for panel, ((name, _), members) in zip(axes, by_panel.items()):
        meaning = next((x.meaning for x in members.values() if x.meaning), None) or Meaning(name)
        limits = [panel.get_xlim(), panel.get_ylim()] if panel.lines else None
        bands: list[tuple[np.ndarray, ...]] = []
        for number, curve in members.items():
            style = style_of(earlier + number)
            low, median, high = curve.band()
            if len(sets) <= _MOST_BANDS or not number:
                panel.fill_between(curve.x, low, high, color=style["color"], alpha=0.22, lw=0)
            else:
                low = high = median
            panel.plot(curve.x, median, linewidth=1.3, **style)
            bands.append((curve.x, low, median, high))
        _frame(panel, meaning, bands)
        if limits:
            _keep_in_view(panel, *limits)
    _legend(axes[0], list(sets), earlier)
    return axes


def _label(text: str) -> str:
    """A unit in brackets at its end gets raised powers, and if need be a line of its own."""
    if not (parts := re.fullmatch(r"(.+) (\([^()]+\))", plain(text))):
        return plain(text)
    unit = re.sub(r"(?<=\w)\^(-?\d+)", r"$^{\1}$", parts[2])
    return parts[1] + ("\n" if len(text) > _LONGEST_LABEL else " ") + unit


def _frame(panel: Any, meaning: Meaning, bands: list[tuple[np.ndarray, ...]]) -> None:
    unit = f" ({meaning.unit})" if meaning.unit else ""
    panel.set(xlabel=_label(meaning.column + unit), ylabel=_label(meaning.quantity))
    x, low, _, high = (np.concatenate(arrays) for arrays in zip(*bands))
    if meaning.shown:
        is_shown = (x >= meaning.shown[0]) & (x <= meaning.shown[1])
    else:
        is_shown = high > _FAINTEST * np.nanmax(high, initial=0)
    if is_shown.sum() < 2 or not (top := high[is_shown].max()) > 0:
        return
    ends = meaning.shown or (x[is_shown].min(), x[is_shown].max())
    panel.set_xlim(ends)
    # A long tail, such as a power law's, shows only on a logarithmic axis.
    first_x, _, median, _ = bands[0]
    if (
        meaning.is_logarithmic
        or np.interp(np.mean(ends), first_x, median) < _LONG_TAIL * median.max()
    ):
        bottom = max(low[is_shown].min() / 2, _FAINTEST * top)
        panel.set(yscale="log", ylim=(bottom, 2 * top))
        if top > 1e3 * bottom:
            panel.yaxis.minorticks_off()
    else:
        panel.set_ylim(0, 1.08 * top)


def _keep_in_view(panel: Any, x: tuple[float, float], y: tuple[float, float]) -> None:
    """What an earlier call has drawn within those limits."""
    xs = [*x, *panel.get_xlim()]
    ys = [end for end in (*y, *panel.get_ylim()) if end > 0 or panel.get_yscale() == "linear"]
    panel.set(xlim=(min(xs), max(xs)), ylim=(min(ys), max(ys)))


def _legend(panel: Any, names: list[str], earlier: int) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    if names == [""]:
        handles = [Patch(color=COLOURS[0], alpha=0.22, linewidth=0), Line2D([], [], **style_of(0))]
        if not earlier:
            add_legend(panel, handles, ["90% band", "median"], fontsize="small")
        return
    lines = [Line2D([], [], **style_of(earlier + index)) for index in range(len(names))]
    if len(names) > _MOST_BANDS:
        columns = 1 + int(panel.figure.get_figwidth() / 3)
        add_legend(panel.figure, lines, names, loc="outside upper center", ncols=columns)
    else:
        add_legend(panel, lines, names, fontsize="small")


def plot_surface(
    surface: Surface, labels: tuple[str, str] = ("x", "y"), *, figure: "Figure | None" = None
) -> Any:
    """The median of a joint density, on a logarithmic scale of colour."""
    (panel,) = panels(figure, ["surface"], height=3.0)
    median = surface.band()[1]
    shown = np.ma.masked_less_equal(median, 1e-5 * median.max()).T
    panel.figure.colorbar(
        panel.pcolormesh(surface.x, surface.y, shown, norm="log"), label="density"
    )
    panel.set(xlabel=plain(labels[0]), ylabel=plain(labels[1]))
    return panel


def plot_predictive(
    predictions: Mapping[str, Prediction], *, figure: "Figure | None" = None
) -> np.ndarray:
    """The 90% bands of the observed and the predicted catalogues of ``predictive_check``."""
    axes = panels(figure, list(predictions))
    for panel, (name, prediction) in zip(axes, predictions.items()):
        shares = np.linspace(0, 1, min(prediction.observed.shape[1] + 1, 200))
        for label, catalogues, color in zip(("observed", "predicted"), prediction, COLOURS):
            low, high = np.quantile(
                np.quantile(catalogues.astype(float), shares, axis=1), [0.05, 0.95], axis=1
            )
            panel.fill_betweenx(shares, low, high, color=color, alpha=0.4, linewidth=0, label=label)
        panel.set(xlabel=plain(name), ylabel="share of events below")
    axes[0].legend(frameon=False, loc="lower right")
    return axes
