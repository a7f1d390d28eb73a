"""A square root of a covariance: its Cholesky factor, or with many coordinates a diagonal."""

import jax
import jax.numpy as jnp
import numpy as np

MOST_DENSE = 64
"""The most coordinates of a Cholesky factor. A warm-up has too few draws to fit a larger one."""
_SHORTENING = 10.0
"""Of all steps, if they were so long that no chain has moved."""


def unit_factor(size: int) -> np.ndarray:
    return np.eye(size) if size <= MOST_DENSE else np.ones(size)


def shortened(factor: np.ndarray) -> np.ndarray:
    return factor / _SHORTENING


def fit_factor(deviations: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Of the covariance of ``(..., size)`` deviations, which is shrunk towards its diagonal."""
    size = len(previous)
    rows = deviations.reshape(-1, size).astype(np.float64)
    widths = np.sqrt(np.mean(rows**2, axis=0))
    if not (widths > 0).all():
        return shortened(previous)
    if previous.ndim == 1:
        return widths
    standard = rows / widths
    # The prior has no correlations, and is worth two draws for each coordinate.
    prior_draws = 2 * size
    correlation = (standard.T @ standard + prior_draws * np.eye(size)) / (len(rows) + prior_draws)
    return widths[:, None] * np.linalg.cholesky(correlation)


def stretch(factor: jax.Array, z: jax.Array) -> jax.Array:
    """A deviation, from its whitened form."""
    return factor * z if factor.ndim == 1 else jnp.dot(factor, z, precision="highest")


def whiten(factor: jax.Array, deviation: jax.Array) -> jax.Array:
    if factor.ndim == 1:
        return deviation / factor
    return jax.scipy.linalg.solve_triangular(factor, deviation, lower=True)
