"""Parameters that move a hard edge, so that the density changes in steps which no gradient shows.

The change along a line is compared with the integral of the slope, in which curvature cancels.
"""

import dataclasses

import numpy as np

from .. import _distributed
from .density import Density

_MOST_EDGES = 8
"""With more coordinates, Metropolis steps would cost more than the edges do."""
_LINES = 4
_ELEMENTS_OF_AN_ARRAY = 4
_FINE_PANELS = 12
_SHORT_OF_ANY_STEP = 1e-7
"""A share of the line."""
_SOFT_WALL = 3.0
"""A wall is no obstacle if the log density has already fallen so far in front of it."""


@dataclasses.dataclass
class EdgeSearch:
    """All processes use it together.

    Args:
        steps: The length of the line in each coordinate.
        with_gradients: Whether slopes are the model's own. Otherwise they come from values close
            together, which needs float64 but no other compiled program.
        with_walls: Whether a place counts beyond which the density is zero.
    """

    density: Density
    points: np.ndarray
    steps: np.ndarray
    with_gradients: bool
    with_walls: bool
    calls: int = 0

    def has_an_edge(self, name: str) -> bool:
        coordinates = range(self.density.prior.size)[self.density.prior.places[name]]
        # A narrow feature between two places on a line looks like a step, until it is resolved.
        return any(
            self._jumps(x, 1) and self._jumps(x, _FINE_PANELS)
            for x in coordinates[:_ELEMENTS_OF_AN_ARRAY]
        )

    def _along(self, coordinate: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's line, which goes up or down in turn, and the steps."""
        step = self.steps[coordinate] * np.resize([1, -1], len(self.points))
        line = np.repeat(self.points[None], len(places), axis=0)
        line[..., coordinate] += places[:, None] * step
        self.calls += len(places) * len(step)
        return line, step

    def _slopes(self, coordinate: int, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self.with_gradients:
            line, step = self._along(coordinate, places)
            return np.array([self.density.gradients(x)[:, coordinate] for x in line]) * step
        line = self._along(coordinate, places + _SHORT_OF_ANY_STEP)[0]
        beside = self.density.evaluate(np.concatenate(line)).log_density
        return (beside.reshape(values.shape) - values) / _SHORT_OF_ANY_STEP

    @np.errstate(invalid="ignore", over="ignore")
    def _jumps(self, coordinate: int, panels: int) -> bool:
        """By Simpson's rule, with its error from the same rule at half the places."""
        places = np.linspace(0, 1, 4 * panels + 1)
        evaluation = self.density.evaluate(np.concatenate(self._along(coordinate, places)[0]))
        values = evaluation.log_density.reshape(len(places), -1)
        slopes = self._slopes(coordinate, places, values)[4 * np.c_[:panels] + np.arange(5)]
        rules = np.array([[1, 4, 2, 4, 1], [2, 0, 8, 0, 2]]) / (12 * panels)
        fine, coarse = np.einsum("ri,pis->rps", rules, slopes)
        rounding = 8 * np.finfo(float).eps * np.abs(values[0]) / _SHORT_OF_ANY_STEP
        allowed = 0.02 + rounding + np.sum(0.02 * np.abs(fine) + 3 * np.abs(fine - coarse), axis=0)
        has_steps = np.abs(np.diff(values[::4], axis=0) - fine).sum(axis=0) > allowed
        at_a_wall = np.isneginf(values[1:]) & (values[:-1] > values[0] - _SOFT_WALL)
        is_free = np.ones(len(self.points), bool)
        # The variance limit is a wall in every parameter, and has a remedy of its own.
        for core, summary in zip(self.density.likelihood.cores, evaluation.summaries):
            variance = summary.variance.reshape(values.shape)
            limit = core.formula.max_variance or np.inf
            is_free &= ~((variance > limit) & (variance < np.inf)).any(axis=0)
        has_an_edge = is_free & (has_steps | self.with_walls & at_a_wall.any(axis=0))
        return _distributed.gather(bool(has_an_edge.any()))[0]


def hard_edges_near(
    density: Density,
    known: tuple[int, ...],
    points: np.ndarray,
    steps: np.ndarray,
    with_walls: bool,
) -> tuple[np.ndarray, int]:
    """The ``known`` coordinates and any more that move an edge there, and the calls made."""
    some = points[np.arange(_LINES) * len(points) // _LINES]
    with_gradients = density.likelihood.dtype != np.float64
    search = EdgeSearch(density, some, steps, with_gradients, with_walls)
    edges = list(known)
    for name, place in density.prior.places.items():
        coordinates = range(density.prior.size)[place]
        has_room = len(edges) + len(coordinates) <= _MOST_EDGES
        if has_room and coordinates[0] not in edges and search.has_an_edge(name):
            edges += coordinates
    return np.array(sorted(edges), int), search.calls


def prior_steps(draws: np.ndarray) -> np.ndarray:
    """A realistic step in each coordinate, where only draws of the prior are known."""
    return 0.2 * np.minimum(np.subtract(*np.nanquantile(draws, [0.84, 0.16], axis=0)) / 2, 2)
