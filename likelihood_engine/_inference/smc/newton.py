"""Local maxima from many starting points at once, by Newton's method with finite differences.

The differences are taken in coordinates that the last Hessian has whitened, over a good part of a
standard deviation. So the parameters' scales do not matter, and neither do small steps in the
density, as at a hard edge (Kelley's implicit filtering, 2011). No gradient has to be compiled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..covariance import cholesky_from_root
from ..memory import MOST_NUMBERS
from ..proposals.mixture import Mixture
from ..weights import NEGLIGIBLE

LogDensity = Callable[[np.ndarray], np.ndarray]
Region = Callable[[np.ndarray], np.ndarray]
"""Tells whether each point is in it."""
SPACING = 0.3
"""Of the differences, in standard deviations."""
_LENGTHS_EACH_WAY = 4
LENGTHS = 4.0 ** np.arange(-_LENGTHS_EACH_WAY, _LENGTHS_EACH_WAY)
"""Those of Newton's step that are tried."""
_MOST_NARROWING = 1000.0
_MOST_WIDENING = 10.0
"""Of a direction, in one iteration."""
_PATIENCE = 5
"""A climb ends after so many small gains in a row, or after one if it is whitened."""
_USUAL_ITERATIONS = 25
"""A climb may take twice as many."""


class Maxima(NamedTuple):
    x: np.ndarray
    log_density: np.ndarray
    roots: np.ndarray
    """Each times its transpose is the covariance of Laplace's approximation."""
    has_converged: np.ndarray

    def at(self, index: np.ndarray) -> "Maxima":
        return Maxima(*(array[index] for array in self))

    @property
    def log_masses(self) -> np.ndarray:
        """By Laplace's method. A mode's height alone says nothing of its mass."""
        volumes = np.linalg.slogdet(self.roots)[1] + self.x.shape[1] / 2 * np.log(2 * np.pi)
        return self.log_density + volumes

    def laplace(self, index: int) -> Mixture:
        factor = cholesky_from_root(self.roots[index])
        return Mixture.of(np.ones(1), self.x[[index]], factor[None])


def usual_calls(size: int) -> int:
    """For one starting point."""
    return _USUAL_ITERATIONS * (len(_stencil(size)) + len(LENGTHS))


@np.errstate(all="ignore")
def maximise(
    log_density: LogDensity,
    starts: np.ndarray,
    roots: np.ndarray,
    eps: float,
    is_known: Region | None = None,
) -> Maxima:
    """``roots`` are first guesses of each start's, and ``eps`` is the density's rounding error.

    A climb ends at a point which ``is_known``.
    """
    count, size = starts.shape
    points = starts.copy()
    values = log_density(points) if count else np.zeros(0)
    roots = np.broadcast_to(roots, (count, size, size)).copy()
    idle = np.zeros(count, int)
    batch = max(MOST_NUMBERS // _stencil(size).size, 1)
    for _ in range(2 * _USUAL_ITERATIONS):
        active = np.flatnonzero((idle < _PATIENCE) & np.isfinite(values))
        for first in range(0, len(active), batch):
            rows = active[first : first + batch]
            before = values[rows]
            points[rows], values[rows], roots[rows], is_whitened = _iteration(
                log_density, points[rows], before, roots[rows], eps
            )
            # Along a ridge nothing is gained until the coordinates have stretched to its length.
            waiting = np.where(is_whitened, _PATIENCE, idle[rows] + 1)
            # A gain is small if it is less than that of a normal's last standard deviation.
            idle[rows] = np.where(values[rows] - before < 1 / 2, waiting, 0)
        if is_known and len(active):
            idle[active[is_known(points[active])]] = _PATIENCE
        if len(active) and idle[best := np.argmax(values)]:
            # Those within the highest one's own width would only follow it, so they stop there.
            offsets = np.linalg.pinv(roots[best], rtol=0) @ (points[active] - points[best]).T
            near = active[np.sum(offsets**2, axis=0) < 2 * size]
            near = near[near != best]
            points[near] = points[best]
            values[near] = values[best]
            roots[near] = roots[best]
            idle[near] = _PATIENCE
    return Maxima(points, values, roots, idle >= _PATIENCE).at(np.isfinite(values))


def _stencil(size: int) -> np.ndarray:
    """A step forwards and backwards along each axis, and one along each pair of them."""
    axes = np.eye(size)
    first, second = np.triu_indices(size, 1)
    return np.concatenate([axes, -axes, axes[first] + axes[second]])


def _iteration(
    log_density: LogDensity, points: np.ndarray, values: np.ndarray, roots: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The new points, values and roots, and whether the old roots were about right."""
    count, size = points.shape
    # The spacing is wider where rounding would otherwise show in the second differences.
    rounding = eps * np.abs(values)
    spacing = np.maximum(SPACING, np.sqrt(rounding / NEGLIGIBLE))[:, None, None]
    around = points[:, None] + _stencil(size) @ (spacing * roots).swapaxes(1, 2)
    nearby = log_density(around.reshape(-1, size)).reshape(count, -1)
    gradient, hessian = _derivatives((nearby - values[:, None]) / spacing[:, 0] ** 2, size)

    # With the absolute curvatures a saddle repels, as it should (Dauphin et al., 2014).
    curvatures, axes = np.linalg.eigh(hessian)
    scales = np.clip(np.abs(curvatures) ** -0.5, 1 / _MOST_NARROWING, _MOST_WIDENING)
    turn = axes * scales[:, None]
    roots = roots @ turn
    step = np.einsum("nij,nkj,nk->ni", roots, turn, gradient * spacing[:, 0])
    along = np.nan_to_num(points[:, None] + LENGTHS[:, None] * step[:, None])
    ahead = log_density(along.reshape(-1, size)).reshape(count, -1)

    tried = np.hstack([points[:, None], along, around])
    heights = np.column_stack([values, ahead, nearby])
    best = np.arange(count), heights.argmax(axis=1)
    return tried[best], heights[best], roots, (np.abs(np.log(scales)) < np.log(2)).all(axis=1)


def _derivatives(rises: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian, from the rises over the stencil."""
    # A step to where the density is zero counts as a fall of one nat.
    rises = np.where(rises > -np.inf, rises, -1 / SPACING**2).clip(-1e100, 1e100)
    forwards, backwards, pairs = np.split(rises, [size, 2 * size], axis=1)
    first, second = np.triu_indices(size, 1)
    hessian = (forwards + backwards)[:, None] * np.eye(size)
    hessian[:, first, second] = pairs - forwards[:, first] - forwards[:, second]
    hessian[:, second, first] = hessian[:, first, second]
    return (forwards - backwards) / 2, hessian
