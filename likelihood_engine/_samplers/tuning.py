"""What both samplers learn in warm-up: a step size for each chain and one shared metric."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import dual_averaging

_MOST_DENSE = 64


def fresh_step_sizes(chains: int, size: int) -> np.ndarray:
    """Each chain's state of dual averaging, at the step that suits a standard normal."""
    log_step = -0.25 * np.log(max(size, 1)) - 0.5
    return np.tile([log_step, log_step, 0, 0, log_step + 1], (chains, 1))


def step_size(averaging: jax.Array, tuning: jax.Array) -> jax.Array:
    return jnp.exp(jnp.where(tuning, averaging[0], averaging[1]))


def learn_step_size(averaging: jax.Array, shortfall: jax.Array, tuning: jax.Array) -> jax.Array:
    """Update one chain, whose acceptance rate fell that far short of the target."""
    updated = dual_averaging()[1](shortfall, tuple(averaging))
    return jnp.where(tuning, jnp.stack(updated), averaging)


def unit_factor(size: int) -> np.ndarray:
    """A metric is a Cholesky factor, or with many coordinates only its diagonal."""
    return np.eye(size) if size <= _MOST_DENSE else np.ones(size)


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
