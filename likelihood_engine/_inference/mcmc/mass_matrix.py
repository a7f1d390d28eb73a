"""The mass matrix of all chains, as a linear map under which the posterior is nearly N(0, 1)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..cholesky import cholesky_from_root

_MOST_DENSE = 64
RANKS = (64, 256)
"""The numbers of directions that a mass matrix may have room for, unless it has them all."""
_MOST_DRAWS = 768
"""Of a fit with many coordinates, whose time grows as their cube."""
_FAIR_FIT = 4.0
"""The misfit below which a mass matrix is corrected, and not fitted afresh."""
_REGULARISATION, _CUTOFF = 1e-5, 2.0
"""Those of nutpie's low-rank fit. A direction whose variance is within the second gets none."""
_ABSURD = 1e100
"""A coordinate's variance times its gradient's, which is about 1 in the posterior."""


class MassMatrix(NamedTuple):
    factor: Any
    """A Cholesky factor. With many coordinates it is only the diagonal of one."""
    directions: Any = None
    stretches: Any = None
    """Along a few orthonormal ``directions``, these correct a diagonal."""

    @classmethod
    def unit(cls, size: int, rank: int = RANKS[0]) -> "MassMatrix":
        if size <= _MOST_DENSE:
            return cls(unit_factor(size))
        # So few directions cost less than compiling the chains again for another number of them.
        rank = size if size <= RANKS[-1] else rank
        return cls(np.ones(size), np.zeros((size, rank)), np.ones(rank))

    @classmethod
    def of(
        cls, factor: Any, directions: Any, variances: Any, rank: int, least: float
    ) -> "MassMatrix":
        """With the directions whose variance is furthest from 1, if by the factor ``least``."""
        mass_matrix = cls.unit(len(factor), rank)
        departures = np.abs(np.log(variances))
        chosen = np.argsort(-departures)[: min(rank, np.sum(departures > np.log(least)))]
        mass_matrix.directions[:, : len(chosen)] = directions[:, chosen]
        mass_matrix.stretches[: len(chosen)] = np.sqrt(variances[chosen])
        return mass_matrix._replace(factor=factor)

    @property
    def is_dense(self) -> bool:
        return self.directions is None

    def _stretched(self, rows: Any, power: int, xp: Any) -> Any:
        """``xp`` is NumPy or JAX's."""
        if self.directions is None or (xp is np and (self.stretches == 1).all()):
            return rows
        with jax.default_matmul_precision("highest"):
            along = xp.dot(rows, self.directions) * (self.stretches**power - 1)
            return rows + xp.inner(along, self.directions)

    def displacement(self, z: Any, xp: Any = jnp) -> Any:
        """The change of position that a step of ``z`` in whitened coordinates makes."""
        return stretch(self.factor, self._stretched(z, 1, xp))

    def whitened(self, deviations: Any, xp: Any = np) -> Any:
        """The inverse of ``displacement``, for each row."""
        if self.factor.ndim == 2:
            return xp.linalg.solve(self.factor, deviations.T).T
        return self._stretched(deviations / self.factor, -1, xp)

    def whitened_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients with respect to ``z``, from some with respect to position."""
        if self.factor.ndim == 2:
            return gradients @ self.factor
        return self._stretched(gradients * self.factor, 1, np)

    def unwhitened_gradients(self, gradients: np.ndarray) -> np.ndarray:
        if self.factor.ndim == 2:
            return np.linalg.solve(self.factor.T, gradients.T).T
        return self._stretched(gradients, -1, np) / self.factor

    def bolder_along(self, is_chosen: np.ndarray, gradients: np.ndarray) -> "MassMatrix":
        """With longer steps in a few coordinates whose gradients are noisy, such as a roughness.

        The fit halves the difference between their width and what their gradients suggest, so they
        mix slowly. The step size follows the sum of the fourth powers of all the whitened slopes,
        and among thousands a few steep ones hardly count.
        """
        if self.is_dense or not is_chosen.any():
            return self
        along = np.sqrt(1 + self.directions[is_chosen] ** 2 @ (self.stretches**2 - 1))
        slopes = gradients[:, is_chosen].std(axis=0) * self.factor[is_chosen] * along
        steepest = (len(is_chosen) / (8 * is_chosen.sum())) ** 0.25
        factor = self.factor.copy()
        with np.errstate(all="ignore"):
            factor[is_chosen] *= np.fmax(np.minimum(1.25 * slopes, steepest / slopes), 1)
        return self._replace(factor=factor)

    @np.errstate(all="ignore")
    def misfit(self, deviations: np.ndarray, gradients: np.ndarray) -> float:
        """It is 1 if whitened gradients point straight back, as a standard normal's do, or more."""
        z = self.whitened(deviations)
        slopes = self.whitened_gradients(gradients)
        squares = [np.sum(a * b, axis=1) for a, b in [(z, z), (slopes, slopes), (z, slopes)]]
        return float(np.median(squares[0] * squares[1] / squares[2] ** 2))


def unit_factor(size: int) -> np.ndarray:
    return np.eye(size) if size <= _MOST_DENSE else np.ones(size)


def fit_mass_matrix(
    deviations: np.ndarray, gradients: np.ndarray, previous: MassMatrix
) -> MassMatrix:
    """From draws, less their chain's mean, and the gradients there.

    For a normal posterior the draws' covariance is the inverse of the gradients'. The geometric
    mean of those two is exact in every direction that the draws span, however few they are and
    however little they have mixed (Seyboldt, Carlson and Carpenter's nutpie).
    """
    stride = 1 if previous.directions is None else -(-len(deviations) // _MOST_DRAWS) | 1
    deviations, gradients = (rows[::stride].astype(float) for rows in (deviations, gradients))
    if not deviations.any(axis=0).all():  # No chain has moved, so the steps were far too long.
        return previous._replace(factor=previous.factor / 10)
    with np.errstate(over="ignore", invalid="ignore"):
        mismatch = np.mean(deviations**2, axis=0) * np.mean(gradients**2, axis=0)
    if not (mismatch < _ABSURD).all():  # The chains are still falling, and the fit would overflow.
        return previous
    if previous.directions is not None and previous.misfit(deviations, gradients) < _FAIR_FIT:
        return _refined(deviations, gradients, previous)
    scale = _scales(deviations, gradients)
    start = MassMatrix(scale, np.zeros((len(scale), 0)), np.zeros(0))
    variances, directions = _geometric_mean(deviations, gradients, start, _REGULARISATION)
    if previous.directions is None:
        root = np.eye(len(scale)) + (directions * (np.sqrt(variances) - 1)) @ directions.T
        return MassMatrix(scale[:, None] * cholesky_from_root(root))
    # The diagonal is a compromise between the widest directions and the rest. Those get their own
    # stretches, so it is scaled to suit the rest.
    typical = np.median(variances)
    rank = len(previous.stretches)
    return MassMatrix.of(scale * np.sqrt(typical), directions, variances / typical, rank, _CUTOFF)


def _refined(deviations: np.ndarray, gradients: np.ndarray, previous: MassMatrix) -> MassMatrix:
    """Few draws in many dimensions know less than a fair mass matrix, so they only correct it."""
    z = previous.whitened(deviations)
    slopes = previous.whitened_gradients(gradients)
    logs = np.log(scales := _scales(z, slopes))
    common = np.median(logs)
    stiffness = np.maximum(previous.stretches, 1 / previous.stretches) ** 2
    # A change of the diagonal turns the directions, and a narrow ridge can bear little of that.
    leak = np.max((logs - common) ** 2 @ previous.directions**2 * stiffness)
    factor = previous.factor * np.exp(common + (logs - common) / np.sqrt(1 + 2 * leak))
    noise = np.median(np.linalg.svdvals(z / scales + slopes * scales)) ** 2 / len(z)
    start = previous._replace(factor=factor)
    variances, directions = _geometric_mean(
        deviations, gradients, start, max(2 * noise, _REGULARISATION)
    )
    return MassMatrix.of(factor, directions, variances, len(previous.stretches), 1.4)


def _scales(deviations: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    spreads = [np.sqrt(np.mean(rows**2, axis=0)) for rows in (deviations, gradients)]
    return np.sqrt(spreads[0] / np.where(spreads[1] > 0, spreads[1], 1 / spreads[0]))


def _geometric_mean(
    deviations: np.ndarray, gradients: np.ndarray, start: MassMatrix, trust: float
) -> tuple[np.ndarray, np.ndarray]:
    """Its variances and directions, under the diagonal of ``start``, which has that weight."""
    deviations = deviations / start.factor
    gradients = gradients * start.factor
    known = start.directions[:, start.stretches != 1].T
    basis = np.linalg.qr(np.concatenate([deviations, gradients, known]).T)[0]
    along = basis.T @ start.directions
    unit = np.eye(basis.shape[1])
    of_draws, of_gradients = (
        rows.T @ rows / len(rows) + trust * (unit + along * (start.stretches**power - 1) @ along.T)
        for rows, power in [(deviations @ basis, 2), (gradients @ basis, -2)]
    )
    root = _power(of_gradients, 0.5)
    inverse_root = _power(of_gradients, -0.5)
    variances, vectors = np.linalg.eigh(
        inverse_root @ _power(root @ of_draws @ root, 0.5) @ inverse_root
    )
    return np.maximum(variances, 1e-12), basis @ vectors


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-14) ** exponent) @ vectors.T


def fit_factor(deviations: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """The factor of the covariance of ``(..., size)`` deviations, shrunk towards its diagonal."""
    size = len(previous)
    flat = deviations.reshape(-1, size).astype(np.float64)
    spread = np.sqrt(np.mean(flat**2, axis=0))
    if not (spread > 0).all():  # No chain has moved, so the steps were far too long.
        return previous / 10
    if previous.ndim == 1:
        return spread
    trust = len(flat) / (len(flat) + 2 * size)
    standard = flat / spread
    correlation = trust * standard.T @ standard / len(flat) + (1 - trust) * np.eye(size)
    return spread[:, None] * np.linalg.cholesky(correlation)


def stretch(factor: jax.Array, z: jax.Array) -> jax.Array:
    return factor * z if factor.ndim == 1 else jnp.dot(factor, z, precision="highest")


def whiten(factor: jax.Array, deviation: jax.Array) -> Any:
    if factor.ndim == 1:
        return deviation / factor
    return jax.scipy.linalg.solve_triangular(factor, deviation, lower=True)
