"""A start from the curvature at a maximum, which tells at once what a warm-up learns slowly.

The Hessian is never formed. Differences of gradients give its diagonal's scale, and then the
directions that this suits worst, by the block Lanczos method (Golub and Underwood, 1977).
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import optimize

from ... import _distributed
from ..._posterior import Centring, Density, quick_jit
from .geometry import Geometry
from .metric import RANKS, Metric

_MOST_CLIMBS, _CLIMBING_STEPS = 4, 150
_PROBES, _BLOCK = 32, 16
_MOST_DENSE, _MOST_PRODUCTS = 2560, 768
"""Up to the first size the Lanczos basis may be complete. Beyond it, it has at most the second."""
_GOOD_CONDITION = 4.0
_COST_OF_A_GRADIENT, _COST_OF_A_STEP, _COST_OF_AN_ENTRY = 3, 2**21, 20
"""In the units of ``Density.cost``. The last is for an entry of the metric's directions."""
_SHRINKING = (1.0, 0.5, 0.25)
"""A draw from the normal may lie behind a wall, and is then tried nearer to the maximum."""


class Slope(NamedTuple):
    lp: Any
    gradient: Any
    x: Any


@functools.partial(quick_jit, effort=0)
def _slope(density: Density, y: jax.Array, centring: Centring | None) -> Slope:
    (lp, x), gradient = jax.value_and_grad(density.in_centring, has_aux=True)(y, centring)
    return Slope(lp, gradient, x)


def slope_at(density: Density, y: np.ndarray, centring: Centring | None) -> Slope:
    """All processes call it together."""
    arrays = jax.tree.map(lambda a: a.astype(density.likelihood.dtype), (y, centring))
    found = _distributed.from_leader(jax.device_get(_slope(density, *density.everywhere(arrays))))
    return Slope(*(np.asarray(a, float) for a in found))


def start_from_curvature(
    density: Density, geometry: Geometry, starts: np.ndarray, random: np.random.Generator
) -> tuple[Geometry, np.ndarray, int]:
    """The geometry, new starts, and the gradients that this took. All processes call it together.

    Where the maximum tells nothing of the posterior, the starts and the coordinates stay as they
    are, and the metric has room for the directions that the warm-up will find.
    """
    unit = Metric.unit(len(geometry.moved), RANKS[-1])
    outcome: list[Any] = [geometry._replace(metric=unit), starts, 0]

    def search(slope: Callable[[Any], Slope], first: Any) -> Any:
        laplace = _Laplace(slope, geometry, density.cost, random)
        with np.errstate(all="ignore"):
            if (found := laplace.starts(starts)) is not None:
                outcome[:2] = laplace.geometry, found
        outcome[2] = laplace.calls
        return first

    first: Any = starts[0].astype(float), geometry.centring
    _distributed.led(search, lambda both: slope_at(density, *both), first)
    found, starts, calls = outcome
    rank, calls = _distributed.gather([len(found.metric.stretches), calls])[0]
    metric = found.metric if _distributed.is_leader() else Metric.unit(len(geometry.moved), rank)
    metric, centring, starts = _distributed.from_leader((metric, found.centring, starts))
    return geometry._replace(metric=metric, centring=centring), starts, calls


@dataclasses.dataclass
class _Laplace:
    """The normal distribution at a maximum. Only the leading process has one."""

    slope: Callable[[Any], Slope]
    geometry: Geometry
    cost: float
    random: np.random.Generator
    calls: int = 0

    def starts(self, points: np.ndarray) -> np.ndarray | None:
        """A draw near the maximum that each leads to, or None if that is of no use."""
        prior, moved = self.geometry.prior, self.geometry.moved
        # A prior's width has no maximum until the centring has been fitted, so it is held at first.
        top = self._climbed(points[0], ~prior.sets_a_width[moved])
        for _ in range(2):
            self._equilibrate(top)
            top = self._climbed(top)
        self._equilibrate(top)
        if not self._find_directions(top):
            return None
        # Several climbs may reach several modes, which R-hat can then tell apart.
        is_new = np.append(True, (points[1:] != points[:-1]).any(axis=1))
        distinct, drawn = points[is_new], list[Any]()
        for group in np.array_split(distinct, min(len(distinct), _MOST_CLIMBS)):
            top = self._climbed(group[0] if drawn else top)
            drawn += [self._drawn_near(top) for _ in group]
        if 2 * sum(x is None for x in drawn) > len(drawn):
            return None
        found = np.array([old if new is None else new for old, new in zip(distinct, drawn)])
        return found[np.cumsum(is_new) - 1].astype(points.dtype)

    def _from(self, x: np.ndarray) -> Callable[[np.ndarray], tuple[Slope, np.ndarray]]:
        """For a whitened step from there, what is found and the whitened gradient."""
        (_, moved, metric, centring), y = self.geometry, self.geometry.y_of(x).astype(float)

        def at(z: np.ndarray) -> tuple[Slope, np.ndarray]:
            point, self.calls = y.copy(), self.calls + 1
            point[moved] += metric.displacement(z, np)
            found = self.slope((point, centring))
            return found, metric.whitened_gradients(found.gradient[moved])

        return at

    def _climbed(self, x: np.ndarray, is_free: Any = True) -> np.ndarray:
        at, origin = self._from(x), np.zeros(len(self.geometry.moved))
        first = float(at(origin)[0].lp)

        def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
            found, gradient = at(z)
            if np.isfinite(found.lp) and np.isfinite(gradient).all():
                return first - float(found.lp), -gradient * is_free
            return 1 + abs(first), origin  # A line search can back away from a wall of some height.

        options = {"maxfun": _CLIMBING_STEPS, "gtol": 0.02, "ftol": 1e-9}
        end = optimize.minimize(objective, origin, jac=True, method="L-BFGS-B", options=options)
        return at(end.x)[0].x if end.fun < 0 else x

    @property
    def _short(self) -> float:
        """A whitened step over which the curvature is even, and rounding is small."""
        return float(np.finfo(self.geometry.prior.dtype).eps ** 0.25)

    def _equilibrate(self, x: np.ndarray) -> None:
        """Fit the centring, and scale the coordinates to give the Hessian's rows one length."""
        at, moved = self._from(x), self.geometry.moved
        steps = self._short * self.random.choice([-1.0, 1.0], (_PROBES, len(moved)))
        found = Slope(*map(np.array, zip(*(at(z)[0] for z in steps))))
        if np.isfinite(found.lp).all() and np.isfinite(found.gradient).all():
            in_x = self.geometry.gradients_in_x(found.x, found.gradient)
            geometry, y, in_y = self.geometry.recentred(found.x, in_x)
            scales = np.sqrt(y.std(axis=0) / in_y.std(axis=0))[moved]
            factor = np.where((scales > 0) & (scales < np.inf), scales, geometry.metric.factor)
            self.geometry = geometry._replace(metric=geometry.metric._replace(factor=factor))

    def _find_directions(self, x: np.ndarray) -> bool:
        at, size = self._from(x), len(self.geometry.moved)
        here, most = at(np.zeros(size))[1], size if size <= _MOST_DENSE else _MOST_PRODUCTS
        basis, products = np.zeros((2, most, size))
        block, step = self.random.standard_normal((_BLOCK, size)), self._short * size**0.25
        for start, stop in itertools.pairwise([*range(0, most, _BLOCK), most]):
            # The noise supplies new directions where the products have none left.
            block = block + 1e-6 * self.random.standard_normal(block.shape)
            for _ in range(2):
                block = (
                    block[: stop - start] - block[: stop - start] @ basis[:start].T @ basis[:start]
                )
                block = np.linalg.qr(block.T)[0].T
            basis[start:stop] = block
            products[start:stop] = block = np.array([here - at(step * z)[1] for z in block]) / step
            if not np.isfinite(block).all():
                return False
            # The latest blocks show the spectrum of what has not been found yet.
            recent = np.s_[max(stop - 3 * _BLOCK, 0) : stop]
            rest = np.abs(np.linalg.eigvalsh(basis[recent] @ products[recent].T))
            if stop >= 4 * _BLOCK and rest.max() < _GOOD_CONDITION * rest.min():
                break
        projected = basis[:stop] @ products[:stop].T
        curvatures, vectors = np.linalg.eigh((projected + projected.T) / 2)
        variances = 1 / np.maximum(np.abs(curvatures), 1e-10)
        typical = float(np.median(variances) if stop == size else 1 / np.median(rest))
        ranks = [size] if size <= RANKS[-1] else [*RANKS, *[size] * (stop == size)]
        rank = min(ranks, key=lambda rank: self._price(np.log(variances / typical), rank))
        factor = self.geometry.metric.factor * np.sqrt(typical)
        metric = Metric.of(factor, basis[:stop].T @ vectors, variances / typical, rank, 1.2)
        self.geometry = self.geometry._replace(metric=metric)
        return True

    def _price(self, departures: np.ndarray, rank: int) -> float:
        """Of a draw. More directions shorten a trajectory, but make each of its steps dearer."""
        left = np.append(departures[np.argsort(-np.abs(departures))[rank:]], [-0.7, 0.7])
        of_metric = _COST_OF_AN_ENTRY * rank * len(self.geometry.moved)
        return np.exp(np.ptp(left) / 2) * (
            _COST_OF_A_GRADIENT * self.cost + _COST_OF_A_STEP + of_metric
        )

    def _drawn_near(self, top: np.ndarray) -> np.ndarray | None:
        """One at which the normal foretells the gradient. In a funnel's neck it does not."""
        at = self._from(top)
        for share in _SHRINKING:
            z = share * self.random.standard_normal(len(self.geometry.moved))
            found, gradient = at(z)
            if np.isfinite(found.lp) and np.sum((gradient + z) ** 2) < np.sum(z**2):
                return found.x
        return None
