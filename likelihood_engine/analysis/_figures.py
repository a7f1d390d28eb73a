"""The report's figures. They use no global state of Matplotlib."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ._curves import Curve
from ._predictive import Prediction

_BLUE, _ORANGE = "#1f6fb2", "#d9730d"


def _label(name: str) -> str:
    """A user's name as plain text: Matplotlib would read dollars as mathematics."""
    return (name or "sample").replace("$", r"\$")


def _panels(count: int, columns: int = 3, height: float = 2.8) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(6, 3.6 * columns), height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def corner_plot(draws: Mapping[str, np.ndarray], truth: Mapping[str, float]) -> Figure:
    import corner

    side = max(5, 1.35 * len(draws))
    return corner.corner(
        np.stack([values.ravel() for values in draws.values()], axis=1),
        labels=list(map(_label, draws)),
        truths=[truth.get(name) for name in draws],
        fig=Figure(figsize=(side, side)),
        color=_BLUE,
        truth_color=_ORANGE,
        levels=(0.5, 0.9),
        smooth=1.0,
        plot_datapoints=False,
        max_n_ticks=3,
        quiet=True,
    )


def trace_plot(draws: Mapping[str, np.ndarray]) -> Figure:
    figure, axes = _panels(len(draws), height=1.7)
    for panel, (name, values) in zip(axes, draws.items()):
        every = max(1, values.shape[1] // 1000)
        panel.plot(
            np.arange(values.shape[1])[::every], values[:8, ::every].T, linewidth=0.5, alpha=0.7
        )
        panel.set(ylabel=_label(name), xlabel="draw")
    return figure


def curve_plot(curves: Mapping[str, Curve]) -> Figure:
    figure, axes = _panels(len(curves))
    for panel, (name, curve) in zip(axes, curves.items()):
        low, median, high = curve.band()
        panel.fill_between(
            curve.x, low, high, color=_BLUE, alpha=0.25, linewidth=0, label="90% band"
        )
        panel.plot(curve.x, median, color=_BLUE, label="median")
        panel.set(xlabel=_label(name), ylabel="density")
        visible = curve.x[high > 1e-5 * high.max()]
        if len(visible) > 1:
            panel.set_xlim(visible[0], visible[-1])
            # A long tail, such as a power law's, shows only on a logarithmic axis.
            if np.interp(np.mean(visible[[0, -1]]), curve.x, median) < 0.03 * median.max():
                panel.set(yscale="log", ylim=(1e-5 * high.max(), 2 * high.max()))
    axes[0].legend(frameon=False)
    return figure


def predictive_plot(predictions: Mapping[str, Prediction]) -> Figure:
    figure, axes = _panels(len(predictions))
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
    return figure
