"""What the figures share: their panels, their colours, and users' names as plain text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

COLOURS = "#1f6fb2", "#d9730d", "#009e73", "#cc79a7", "#7a5195", "#56b4e9", "#8c564b", "#6b6b6b"
"""Most are those of Okabe and Ito, which colour-blind readers can tell apart."""
_STYLES = "solid", "dashed", "dotted", "dashdot"
_COLUMN_WIDTH = 3.4
"""In inches, that of a journal's page."""


def plain(name: str) -> str:
    """Matplotlib would read dollars as mathematics."""
    return (name or "sample").replace("$", r"\$")


def style_of(number: int) -> dict[str, Any]:
    """Once the colours have run out, they come again with another kind of line."""
    turn, place = divmod(number, len(COLOURS))
    return {"color": COLOURS[place], "linestyle": _STYLES[turn % len(_STYLES)]}


def figure_or_new(given: Any, **options: Any) -> Any:
    from matplotlib.figure import Figure

    return Figure(**options) if given is None else given


def panels(figure: Any, names: Sequence[str], columns: int = 3, height: float = 2.6) -> np.ndarray:
    """One for each name. A figure that has them from an earlier call keeps those."""
    if figure is not None and (known := {x.get_label(): x for x in figure.axes}).keys() >= {*names}:
        return np.array([known[name] for name in names])
    columns = min(columns, len(names))
    rows = math.ceil(len(names) / columns)
    size = _COLUMN_WIDTH * columns, height * rows
    figure = figure_or_new(figure, figsize=size, layout="constrained")
    axes = [figure.add_subplot(rows, columns, index, label=x) for index, x in enumerate(names, 1)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return np.array(axes)


def add_legend(holder: Any, handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """To a panel or a figure. Older Matplotlib drops a name that begins with an underscore."""
    legend = holder.legend(handles, ["name"] * len(names), frameon=False, **options)
    for text, name in zip(legend.get_texts(), names):
        text.set_text(plain(name))
