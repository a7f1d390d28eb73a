"""The metric that all chains share: a linear map under which the posterior is nearly N(0, 1)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_MOST_DENSE, _MOST_DIRECTIONS = 64, 256
_WORTH_A_DIRECTION = 2.0
"""A variance that is within this factor of the diagonal's is left alone."""


class Metric(NamedTuple):
    factor: Any
    """A Cholesky factor. With many coordinates it is only the diagonal of one."""
    directions: Any = None
    stretches: Any = None
    """Along a few orthonormal ``directions``, these correct a diagonal."""

    @classmethod
    def unit(cls, size: int) -> "Metric":
        if size <= _MOST_DENSE:
            return cls(unit_factor(size))
        rank = min(size, _MOST_DIRECTIONS)
        return cls(np.ones(size), np.zeros((size, rank)), np.ones(rank))

    def displacement(self, z: jax.Array) -> jax.Array:
        """The change of position that a step of ``z`` in whitened coordinates makes."""
        if self.directions is not None:
            along = jnp.dot(z, self.directions, precision="highest")
            z += jnp.dot(self.directions, (self.stretches - 1) * along, precision="highest")
        return stretch(self.factor, z)

    def unwhitened_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients with respect to position, from some with respect to ``z``."""
        if self.directions is not None:
            along = gradients @ self.directions * (1 / self.stretches - 1)
            gradients = gradients + along @ self.directions.T
        if self.factor.ndim == 1:
            return gradients / self.factor
        return np.linalg.solve(self.factor.T, gradients.T).T


def unit_factor(size: int) -> np.ndarray:
    return np.eye(size) if size <= _MOST_DENSE else np.ones(size)


def fit_metric(deviations: np.ndarray, gradients: np.ndarray, previous: Metric) -> Metric:
    """From draws, less their chain's mean, and the gradients there.

    For a normal posterior the draws' covariance is the inverse of the gradients'. The geometric
    mean of those two is exact in every direction that the draws span, however few they are and
    however little they have mixed (Seyboldt, Carlson and Carpenter's nutpie).
    """
    deviations, gradients = deviations.astype(np.float64), gradients.astype(np.float64)
    spreads = [np.sqrt(np.mean(rows**2, axis=0)) for rows in (deviations, gradients)]
    if not np.all(spreads[0] > 0):  # No chain has moved, so the steps were far too long.
        return previous._replace(factor=previous.factor / 10)
    scale = np.sqrt(spreads[0] / np.where(spreads[1] > 0, spreads[1], 1 / spreads[0]))
    deviations, gradients = deviations / scale, gradients * scale
    basis = np.linalg.qr(np.concatenate([deviations, gradients]).T)[0]
    ridge = 1e-5 * np.eye(basis.shape[1])
    of_draws, of_gradients = (
        (rows @ basis).T @ (rows @ basis) / len(rows) + ridge for rows in (deviations, gradients)
    )
    root, inverse_root = _power(of_gradients, 0.5), _power(of_gradients, -0.5)
    mean = inverse_root @ _power(root @ of_draws @ root, 0.5) @ inverse_root
    variances, vectors = np.linalg.eigh(mean)
    variances, directions = np.maximum(variances, 1e-12), basis @ vectors
    if previous.directions is None:
        covariance = np.eye(len(scale)) + (directions * (variances - 1)) @ directions.T
        return Metric(scale[:, None] * np.linalg.cholesky(covariance))
    # The diagonal is a compromise between the widest directions and the rest. Those get their own
    # stretches, so it is scaled to suit the rest.
    typical = np.median(variances)
    metric, variances = Metric.unit(len(scale)), variances / typical
    departures = np.abs(np.log(variances))
    chosen = np.argsort(-departures)[: len(metric.stretches)]
    chosen = chosen[departures[chosen] > np.log(_WORTH_A_DIRECTION)]
    metric.directions[:, : len(chosen)] = directions[:, chosen]
    metric.stretches[: len(chosen)] = np.sqrt(variances[chosen])
    return metric._replace(factor=scale * np.sqrt(typical))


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


def within_chains(draws: np.ndarray) -> np.ndarray:
    """Deviations of ``(draws, chains, size)`` from each chain's own mean."""
    return draws - draws.mean(axis=0)


def stretch(factor: jax.Array, z: jax.Array) -> jax.Array:
    return factor * z if factor.ndim == 1 else jnp.dot(factor, z, precision="highest")


def whiten(factor: jax.Array, deviation: jax.Array) -> Any:
    if factor.ndim == 1:
        return deviation / factor
    return jax.scipy.linalg.solve_triangular(factor, deviation, lower=True)
