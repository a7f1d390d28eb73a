"""The report's figures, as functions that return their axes.

They use no global state of Matplotlib. Each draws on the ``figure`` that it is given, or on a new
one, which is the ``figure`` attribute of any of the axes.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from .._inference.diagnostics import scalar_draws
from .._messages import choices
from ._curves import Curve, Surface
from ._predictive import Prediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BLUE, _ORANGE = "#1f6fb2", "#d9730d"


def _label(name: str) -> str:
    """A user's name as plain text: Matplotlib would read dollars as mathematics."""
    return (name or "sample").replace("$", r"\$")


def _figure(given: Any, **options: Any) -> Any:
    from matplotlib.figure import Figure

    return Figure(**options) if given is None else given


def _chosen(result: xr.DataTree, names: Sequence[str] | None, most: int) -> dict[str, np.ndarray]:
    draws = scalar_draws(result)
    for name in names or ():
        if name not in draws:
            raise ValueError(f"The result has no parameter {name!r}. {choices(name, draws)}")
    return {
        name: draws[name] for name in names or [n for n, x in draws.items() if np.ptp(x)][:most]
    }


def _panels(figure: Any, count: int, columns: int = 3, height: float = 2.8) -> np.ndarray:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = _figure(figure, figsize=(max(6, 3.6 * columns), height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return np.array(axes)


def plot_corner(
    result: xr.DataTree,
    names: Sequence[str] | None = None,
    *,
    truth: Mapping[str, float] | None = None,
    figure: "Figure | None" = None,
) -> np.ndarray:
    """The 50% and 90% regions of those parameters, or of the first eight. The axes are a square."""
    with warnings.catch_warnings():
        # corner imports ArviZ, which once a day announces changes that do not concern it.
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
        import corner

    draws = _chosen(result, names, 8)
    truth = truth or {}
    side = max(5, 1.35 * len(draws))
    drawn = corner.corner(
        np.stack([values.ravel() for values in draws.values()], axis=1),
        labels=list(map(_label, draws)),
        truths=[truth.get(name) for name in draws],
        fig=_figure(figure, figsize=(side, side)),
        color=_BLUE,
        truth_color=_ORANGE,
        levels=(0.5, 0.9),
        smooth=1.0,
        plot_datapoints=False,
        max_n_ticks=3,
        quiet=True,
    )
    return np.reshape(drawn.axes, (len(draws), -1))


def plot_traces(
    result: xr.DataTree, names: Sequence[str] | None = None, *, figure: "Figure | None" = None
) -> np.ndarray:
    """Those parameters, or the first 24, along the chains."""
    draws = _chosen(result, names, 24)
    axes = _panels(figure, len(draws), height=1.7)
    for panel, (name, values) in zip(axes, draws.items()):
        every = max(1, values.shape[1] // 1000)
        panel.plot(
            np.arange(values.shape[1])[::every], values[:8, ::every].T, linewidth=0.5, alpha=0.7
        )
        panel.set(ylabel=_label(name), xlabel="draw")
    return axes


def plot_curves(
    curves: Mapping[str, Curve],
    *,
    labels: Mapping[str, tuple[str, str]] | None = None,
    figure: "Figure | None" = None,
) -> np.ndarray:
    """Each curve's median and 90% band. ``labels`` has those of a curve's two axes."""
    axes = _panels(figure, len(curves))
    for panel, (name, curve) in zip(axes, curves.items()):
        low, median, high = curve.band()
        panel.fill_between(
            curve.x, low, high, color=_BLUE, alpha=0.25, linewidth=0, label="90% band"
        )
        panel.plot(curve.x, median, color=_BLUE, label="median")
        x_label, y_label = (labels or {}).get(name, (name, "density"))
        panel.set(xlabel=_label(x_label), ylabel=_label(y_label))
        visible = curve.x[high > 1e-5 * high.max()]
        if len(visible) > 1:
            panel.set_xlim(visible[0], visible[-1])
            # A long tail, such as a power law's, shows only on a logarithmic axis.
            if np.interp(np.mean(visible[[0, -1]]), curve.x, median) < 0.03 * median.max():
                panel.set(yscale="log", ylim=(1e-5 * high.max(), 2 * high.max()))
    axes[0].legend(frameon=False)
    return axes


def plot_surface(
    surface: Surface, labels: tuple[str, str] = ("x", "y"), *, figure: "Figure | None" = None
) -> Any:
    """The median of a joint density, on a logarithmic scale of colour."""
    (panel,) = _panels(figure, 1, height=4.5)
    median = surface.band()[1]
    shown = np.ma.masked_less_equal(median, 1e-5 * median.max()).T
    panel.figure.colorbar(
        panel.pcolormesh(surface.x, surface.y, shown, norm="log"), label="density"
    )
    panel.set(xlabel=_label(labels[0]), ylabel=_label(labels[1]))
    return panel


def plot_predictive(
    predictions: Mapping[str, Prediction], *, figure: "Figure | None" = None
) -> np.ndarray:
    """The 90% bands of the observed and the predicted catalogues of ``predictive_check``."""
    axes = _panels(figure, len(predictions))
    for panel, (name, prediction) in zip(axes, predictions.items()):
        shares = np.linspace(0, 1, min(prediction.observed.shape[1] + 1, 200))
        for label, catalogues, color in zip(
            ("observed", "predicted"), prediction, (_BLUE, _ORANGE)
        ):
            low, high = np.quantile(
                np.quantile(catalogues.astype(float), shares, axis=1), [0.05, 0.95], axis=1
            )
            panel.fill_betweenx(shares, low, high, color=color, alpha=0.4, linewidth=0, label=label)
        panel.set(xlabel=_label(name), ylabel="share of events below")
    axes[0].legend(frameon=False, loc="lower right")
    return axes
