"""The metric that all chains share: a linear map under which the posterior is nearly N(0, 1).

In a sampler's state it is ``"factor"``, a Cholesky factor. With many coordinates that is only
its diagonal, and the ``"stretches"`` along a few orthonormal ``"directions"`` correct it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .sampler import Arrays

_MOST_DENSE, _MOST_DIRECTIONS = 64, 256
_WORTH_A_DIRECTION = 2.0
"""A variance that is within this factor of the diagonal's is left alone."""


def unit_factor(size: int) -> np.ndarray:
    return np.eye(size) if size <= _MOST_DENSE else np.ones(size)


def unit_metric(size: int) -> Arrays:
    if size <= _MOST_DENSE:
        return {"factor": unit_factor(size)}
    rank = min(size, _MOST_DIRECTIONS)
    return {
        "factor": np.ones(size),
        "directions": np.zeros((size, rank)),
        "stretches": np.ones(rank),
    }


def displacement(metric: Arrays, z: jax.Array) -> jax.Array:
    """The change of position that a step of ``z`` in whitened coordinates makes."""
    if "directions" in metric:
        along = jnp.dot(z, metric["directions"], precision="highest")
        z += jnp.dot(metric["directions"], (metric["stretches"] - 1) * along, precision="highest")
    return stretch(metric["factor"], z)


def unwhitened_gradients(metric: Arrays, gradients: np.ndarray) -> np.ndarray:
    """Gradients with respect to position, from rows of those with respect to ``z``."""
    if "directions" in metric:
        along = gradients @ metric["directions"] * (1 / metric["stretches"] - 1)
        gradients = gradients + along @ metric["directions"].T
    factor = metric["factor"]
    return gradients / factor if factor.ndim == 1 else np.linalg.solve(factor.T, gradients.T).T


def fit_metric(deviations: np.ndarray, gradients: np.ndarray, previous: Arrays) -> Arrays:
    """From rows of draws, less their chain's mean, and the gradients there.

    For a normal posterior the draws' covariance is the inverse of the gradients'. The geometric
    mean of those two is exact in every direction that the draws span, however few they are and
    however little they have mixed (Seyboldt, Carlson and Carpenter's nutpie).
    """
    deviations, gradients = deviations.astype(np.float64), gradients.astype(np.float64)
    spreads = [np.sqrt(np.mean(rows**2, axis=0)) for rows in (deviations, gradients)]
    if not np.all(spreads[0] > 0):  # No chain has moved, so the steps were far too long.
        return {"factor": previous["factor"] / 10}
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
    if "directions" not in previous:
        covariance = np.eye(len(scale)) + (directions * (variances - 1)) @ directions.T
        return {"factor": scale[:, None] * np.linalg.cholesky(covariance)}
    # The diagonal is a compromise between the widest directions and the rest. Those get their own
    # stretches, so it is scaled to suit the rest.
    typical = np.median(variances)
    metric, variances = unit_metric(len(scale)), variances / typical
    metric["factor"], departures = scale * np.sqrt(typical), np.abs(np.log(variances))
    chosen = np.argsort(-departures)[: len(metric["stretches"])]
    chosen = chosen[departures[chosen] > np.log(_WORTH_A_DIRECTION)]
    metric["directions"][:, : len(chosen)] = directions[:, chosen]
    metric["stretches"][: len(chosen)] = np.sqrt(variances[chosen])
    return metric


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-14) ** exponent) @ vectors.T


def fit_factor(deviations: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """The factor of the covariance of ``(..., size)`` deviations, shrunk towards its diagonal."""
    size = len(previous)
    if size == 0:
        return previous
    flat = deviations.reshape(-1, size).astype(np.float64)
    spread = np.sqrt(np.mean(flat**2, axis=0))
    if not (spread > 0).all():  # No chain has moved, so the steps were far too long.
        return previous / 10
    if previous.ndim == 1:
        return spread
    trust = len(flat) / (len(flat) + 2 * size)
    correlation = trust * (flat / spread).T @ (flat / spread) / len(flat) + (1 - trust) * np.eye(
        size
    )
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
