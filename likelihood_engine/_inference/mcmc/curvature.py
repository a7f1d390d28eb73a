"""A start from Laplace's approximation, which tells at once what a warm-up learns slowly.

The Hessian is never formed. Differences of gradients at a maximum give the scale of each
coordinate, and then the few directions that those scales suit worst.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import optimize

from . import lanczos
from .evaluator import ChainEvaluator, Slope
from .geometry import Geometry
from .mass_matrix import LARGE_RANK, USUAL_RANK, MassMatrix
from .mass_matrix_fit import CUTOFF

_CLIMBING_STEPS = 150
"""The most gradients of one climb."""
_FLAT = 0.02
"""The whitened slope at which a climb ends. That is so many widths from a normal's maximum."""
_PROBES = 32
"""The random steps from which the scales come."""
_TRIES_OF_A_DRAW = 3
"""One may lie behind a wall. Each further try is half as far from the maximum."""
_SMALL_RANK = 8
_COST_OF_A_GRADIENT = 3
"""In calls for the value. That is usual for reverse mode (Griewank and Walther, 2008)."""
_COST_OF_A_STEP = 2**21
_COST_OF_AN_ENTRY = 20
"""A leapfrog step's own work, and that for each entry of the directions, as ``Density.cost``."""

Probe = Callable[[np.ndarray], tuple[Slope, np.ndarray]]
"""For a whitened step from some point: what is found there, and its whitened gradient."""


@dataclasses.dataclass
class Laplace:
    """The normal distribution at a maximum. Its methods improve the ``geometry``."""

    evaluator: ChainEvaluator
    geometry: Geometry
    random: np.random.Generator
    calls: int = 0
    """The gradients that it has taken."""

    @property
    def _size(self) -> int:
        return len(self.geometry.moved)

    @property
    def _short_step(self) -> float:
        """A whitened one, over which the curvature is even, and rounding is small."""
        return float(np.finfo(self.geometry.prior.dtype).eps ** 0.25)

    def _around(self, x: np.ndarray) -> Probe:
        _, moved, mass_matrix, centring = self.geometry
        y = self.geometry.y_of(x).astype(float)

        def probe(z: np.ndarray) -> tuple[Slope, np.ndarray]:
            self.calls += 1
            point = y.copy()
            point[moved] += mass_matrix.displacement(z, np)
            slope = self.evaluator.slope(point, centring)
            return slope, mass_matrix.whitened_gradients(slope.gradient[moved])

        return probe

    def climbed(self, x: np.ndarray, is_free: np.ndarray | bool = True) -> np.ndarray:
        """A point nearer to a maximum, by L-BFGS in the coordinates that are free."""
        probe = self._around(x)
        origin = np.zeros(self._size)
        first_height = float(probe(origin)[0].lp)

        def depth(z: np.ndarray) -> tuple[float, np.ndarray]:
            slope, gradient = probe(z)
            if np.isfinite(slope.lp) and np.isfinite(gradient).all():
                return first_height - float(slope.lp), -gradient * is_free
            # The line search can back away from a wall only if its height is finite.
            return 1 + abs(first_height), np.zeros(self._size)

        options = {"maxfun": _CLIMBING_STEPS, "gtol": _FLAT, "ftol": 1e-9}
        end = optimize.minimize(depth, origin, jac=True, method="L-BFGS-B", options=options)
        return probe(end.x)[0].x if end.fun < 0 else x

    def equilibrate(self, x: np.ndarray) -> None:
        """Fit the centring, and scale the coordinates to give the Hessian's rows one length.

        Under steps of random signs, a coordinate's gradient varies as the length of its row
        (Dauphin, de Vries and Bengio, 2015).
        """
        probe = self._around(x)
        steps = self._short_step * self.random.choice([-1.0, 1.0], (_PROBES, self._size))
        found = [probe(step)[0] for step in steps]
        slopes = Slope(*map(np.array, zip(*found)))
        if not (np.isfinite(slopes.lp).all() and np.isfinite(slopes.gradient).all()):
            return
        in_x = self.geometry.gradients_in_x(slopes.x, slopes.gradient)
        geometry, y, in_y = self.geometry.recentred(slopes.x, in_x)
        scales = np.sqrt(y.std(axis=0) / in_y.std(axis=0))[geometry.moved]
        is_usable = (scales > 0) & (scales < np.inf)
        factor = np.where(is_usable, scales, geometry.mass_matrix.factor)
        self.geometry = geometry._replace(mass_matrix=geometry.mass_matrix._replace(factor=factor))

    def find_directions(self, x: np.ndarray) -> bool:
        """Stretch the mass matrix along the Hessian's outlying directions, if they can be found."""
        probe = self._around(x)
        _, gradient = probe(np.zeros(self._size))
        # A unit vector's entries are small, so its step is longer, to stay clear of rounding.
        length = self._short_step * self._size**0.25

        def hessian_times(vector: np.ndarray) -> np.ndarray:
            return (gradient - probe(length * vector)[1]) / length

        spectrum = lanczos.spectrum(hessian_times, self._size, self.random)
        if spectrum is None:
            return False
        diagonal = self.geometry.mass_matrix.factor * np.sqrt(spectrum.typical)
        variances = spectrum.variances / spectrum.typical
        rank = min(self._ranks(spectrum), key=lambda rank: self._cost_of_a_draw(variances, rank))
        fitted = MassMatrix.low_rank(diagonal, spectrum.directions, variances, rank, CUTOFF**0.5)
        self.geometry = self.geometry._replace(mass_matrix=fitted)
        return True

    def _ranks(self, spectrum: lanczos.Spectrum) -> list[int]:
        """The numbers of directions to choose from."""
        if self._size <= LARGE_RANK:
            return [self._size]
        ranks = [USUAL_RANK, LARGE_RANK]
        if spectrum.is_whole:
            ranks.append(self._size)
        # The chains are being compiled for the usual rank, so a smaller one must save much.
        if _COST_OF_AN_ENTRY * USUAL_RANK * self._size > 2 * _COST_OF_A_STEP:
            ranks.append(_SMALL_RANK)
        return ranks

    def _cost_of_a_draw(self, variances: np.ndarray, rank: int) -> float:
        """More directions shorten a trajectory, but make each of its steps dearer."""
        uncorrected = variances[np.argsort(-np.abs(np.log(variances)))[rank:]]
        # A trajectory's steps go as the widest direction over the narrowest. No posterior is normal
        # enough to gain from variances that are nearer to 1 than the cutoff.
        steps = np.sqrt(uncorrected.max(initial=CUTOFF) / uncorrected.min(initial=1 / CUTOFF))
        of_the_gradient = _COST_OF_A_GRADIENT * self.evaluator.density.cost
        of_the_directions = _COST_OF_AN_ENTRY * rank * self._size
        return steps * (of_the_gradient + _COST_OF_A_STEP + of_the_directions)

    def drawn_near(self, top: np.ndarray) -> np.ndarray:
        """A draw at which the normal foretells the gradient, or NaN, as in a funnel's neck."""
        probe = self._around(top)
        for attempt in range(_TRIES_OF_A_DRAW):
            z = self.random.standard_normal(self._size) / 2**attempt
            slope, gradient = probe(z)
            # A standard normal's gradient there is -z.
            if np.isfinite(slope.lp) and np.linalg.norm(gradient + z) < np.linalg.norm(z):
                return slope.x
        return np.full(len(top), np.nan)
