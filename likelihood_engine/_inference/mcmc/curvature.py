"""A start from the curvature at a maximum, which tells at once what a warm-up learns slowly.

The Hessian is never formed. Differences of gradients give its diagonal's scale, and then the
directions that this suits worst, by the block Lanczos method (Golub and Underwood, 1977).
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from .evaluator import ChainEvaluator, Slope
from .geometry import Geometry
from .mass_matrix import RANKS, MassMatrix

_CLIMBING_STEPS = 150
_PROBES, _BLOCK = 32, 16
_MOST_DENSE, _MOST_PRODUCTS = 2560, 768
"""Up to the first size the Lanczos basis may be complete. Beyond it, it has at most the second."""
_GOOD_CONDITION, _FEWEST_DIRECTIONS = 4.0, 8
_COST_OF_A_GRADIENT, _COST_OF_A_STEP, _COST_OF_AN_ENTRY = 3, 2**21, 20
"""In the units of ``Density.cost``. The last is for an entry of the mass matrix's directions."""
_SHRINKING = (1.0, 0.5, 0.25)
"""A draw from the normal may lie behind a wall, and is then tried nearer to the maximum."""


@dataclasses.dataclass
class Laplace:
    """The normal distribution at a maximum. Its methods improve the ``geometry``."""

    evaluator: ChainEvaluator
    geometry: Geometry
    random: np.random.Generator
    calls: int = 0
    """The gradients that it has taken."""

    def _from(self, x: np.ndarray) -> Callable[[np.ndarray], tuple[Slope, np.ndarray]]:
        """For a whitened step from there, what is found and the whitened gradient."""
        _, moved, mass_matrix, centring = self.geometry
        y = self.geometry.y_of(x).astype(float)

        def at(z: np.ndarray) -> tuple[Slope, np.ndarray]:
            point = y.copy()
            self.calls += 1
            point[moved] += mass_matrix.displacement(z, np)
            slope = self.evaluator.slope(point, centring)
            return slope, mass_matrix.whitened_gradients(slope.gradient[moved])

        return at

    def climbed(self, x: np.ndarray, is_free: Any = True) -> np.ndarray:
        at = self._from(x)
        origin = np.zeros(len(self.geometry.moved))
        first = float(at(origin)[0].lp)

        def objective(z: np.ndarray) -> tuple[float, np.ndarray]:
            slope, gradient = at(z)
            if np.isfinite(slope.lp) and np.isfinite(gradient).all():
                return first - float(slope.lp), -gradient * is_free
            return 1 + abs(first), origin  # A line search can back away from a wall of some height.

        options = {"maxfun": _CLIMBING_STEPS, "gtol": 0.02, "ftol": 1e-9}
        end = optimize.minimize(objective, origin, jac=True, method="L-BFGS-B", options=options)
        return at(end.x)[0].x if end.fun < 0 else x

    @property
    def _short(self) -> float:
        """A whitened step over which the curvature is even, and rounding is small."""
        return float(np.finfo(self.geometry.prior.dtype).eps ** 0.25)

    def equilibrate(self, x: np.ndarray) -> None:
        """Fit the centring, and scale the coordinates to give the Hessian's rows one length."""
        at = self._from(x)
        moved = self.geometry.moved
        steps = self._short * self.random.choice([-1.0, 1.0], (_PROBES, len(moved)))
        slopes = Slope(*map(np.array, zip(*(at(z)[0] for z in steps))))
        if np.isfinite(slopes.lp).all() and np.isfinite(slopes.gradient).all():
            in_x = self.geometry.gradients_in_x(slopes.x, slopes.gradient)
            geometry, y, in_y = self.geometry.recentred(slopes.x, in_x)
            scales = np.sqrt(y.std(axis=0) / in_y.std(axis=0))[moved]
            factor = np.where((scales > 0) & (scales < np.inf), scales, geometry.mass_matrix.factor)
            self.geometry = geometry._replace(
                mass_matrix=geometry.mass_matrix._replace(factor=factor)
            )

    def find_directions(self, x: np.ndarray) -> bool:
        at = self._from(x)
        size = len(self.geometry.moved)
        here = at(np.zeros(size))[1]
        most = size if size <= _MOST_DENSE else _MOST_PRODUCTS
        basis, products = np.zeros((2, most, size))
        block = self.random.standard_normal((_BLOCK, size))
        step = self._short * size**0.25
        for start, stop in itertools.pairwise([*range(0, most, _BLOCK), most]):
            # The noise supplies new directions where the products have none left.
            block = block + 1e-6 * self.random.standard_normal(block.shape)
            block = block[: stop - start]
            for _ in range(2):  # Twice is enough to make it orthogonal in spite of rounding.
                block = block - block @ basis[:start].T @ basis[:start]
                block = np.linalg.qr(block.T)[0].T
            basis[start:stop] = block
            block = np.array([here - at(step * z)[1] for z in block]) / step
            products[start:stop] = block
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
        # With very many coordinates the usual rank costs more than compiling the chains again.
        if _COST_OF_AN_ENTRY * RANKS[0] * size > 2 * _COST_OF_A_STEP:
            ranks.append(_FEWEST_DIRECTIONS)
        rank = min(ranks, key=lambda rank: self._price(np.log(variances / typical), rank))
        factor = self.geometry.mass_matrix.factor * np.sqrt(typical)
        mass_matrix = MassMatrix.of(
            factor, basis[:stop].T @ vectors, variances / typical, rank, 1.2
        )
        self.geometry = self.geometry._replace(mass_matrix=mass_matrix)
        return True

    def _price(self, departures: np.ndarray, rank: int) -> float:
        """Of a draw. More directions shorten a trajectory, but make each of its steps dearer."""
        left = np.append(departures[np.argsort(-np.abs(departures))[rank:]], [-0.7, 0.7])
        of_directions = _COST_OF_AN_ENTRY * rank * len(self.geometry.moved)
        of_a_gradient = _COST_OF_A_GRADIENT * self.evaluator.density.cost
        steps = np.exp(np.ptp(left) / 2)  # The widest direction over the narrowest.
        return steps * (of_a_gradient + _COST_OF_A_STEP + of_directions)

    def drawn_near(self, top: np.ndarray) -> np.ndarray:
        """One at which the normal foretells the gradient, or NaN, as in a funnel's neck."""
        at = self._from(top)
        for share in _SHRINKING:
            z = share * self.random.standard_normal(len(self.geometry.moved))
            slope, gradient = at(z)
            if np.isfinite(slope.lp) and np.sum((gradient + z) ** 2) < np.sum(z**2):
                return slope.x
        return np.full(len(top), np.nan)
