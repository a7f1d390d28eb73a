"""A density in one column or two, for each of some draws."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


def _band(values: np.ndarray, probability: float) -> np.ndarray:
    return np.quantile(values, [(1 - probability) / 2, 0.5, (1 + probability) / 2], axis=0)


class Meaning(NamedTuple):
    """What a curve shows, for its figure and its numbers."""

    column: str
    quantity: str = "density"
    """With its unit."""
    unit: str = ""
    """That of the column."""
    is_logarithmic: bool = False
    shown: tuple[float, float] | None = None
    """The range of the column that the data reach, if the curve goes much further."""
    quoted_at: float | None = None
    """The value of the column at which papers quote it."""


class _Points(NamedTuple):
    x: np.ndarray
    density: np.ndarray


class Curve(_Points):
    """A pair of ``x`` and ``density``, which is ``(draws, len(x))``. It may know its labels."""

    meaning: Meaning | None = None

    def meant(self, meaning: Meaning | None) -> "Curve":
        curve = Curve(*self)
        curve.meaning = meaning
        return curve

    def band(self, probability: float = 0.9) -> np.ndarray:
        """The lower edge, the median and the upper edge of a pointwise credible band."""
        return _band(self.density, probability)

    def at(self, x: ArrayLike) -> np.ndarray:
        """For each draw, the density there."""
        return np.array([np.interp(np.asarray(x), self.x, row) for row in self.density])

    def integral(self, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        """For each draw, the area between two values."""
        if not low <= high:
            raise ValueError(f"The range is from {low} to {high}. Give the lower end first.")
        edges, running = _running(self)
        return np.array([np.diff(np.interp([low, high], edges, row))[0] for row in running])

    def percentile(self, percent: ArrayLike) -> np.ndarray:
        """For each draw, the value below which that percentage of the population lies."""
        if not np.all((np.asarray(percent) > 0) & (np.asarray(percent) < 100)):
            raise ValueError(f"percent is {percent!s}. Give a number between 0 and 100.")
        edges, running = _running(self)
        return np.array(
            [np.interp(np.asarray(percent) / 100 * row[-1], row, edges) for row in running]
        )


def cells_of(x: np.ndarray) -> np.ndarray:
    """The edges of the cells that a curve's points stand for."""
    x = np.concatenate([[2 * x[0] - x[1]], x, [2 * x[-1] - x[-2]]])
    return (x[1:] + x[:-1]) / 2


def _running(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """The cells' edges, and the area up to each."""
    edges = cells_of(curve.x)
    return edges, np.pad(np.cumsum(curve.density * np.diff(edges), axis=1), [(0, 0), (1, 0)])


def evenly_spaced(curve: Curve, points: int) -> Curve:
    """The means over equal cells of the same range, so that plain sums give its areas."""
    edges, running = _running(curve)
    cells = np.linspace(edges[0], edges[-1], points + 1)
    areas = np.diff([np.interp(cells, edges, row) for row in running])
    return Curve((cells[1:] + cells[:-1]) / 2, areas / np.diff(cells))


class Surface(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    density: np.ndarray
    """``(draws, len(x), len(y))``."""

    def band(self, probability: float = 0.9) -> np.ndarray:
        """As for a ``Curve``."""
        return _band(self.density, probability)
