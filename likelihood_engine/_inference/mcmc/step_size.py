"""Each chain's step size, learnt by dual averaging (Hoffman and Gelman, 2014)."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import dual_averaging

from .state import Shared


def first_log_step(size: int) -> float:
    """It suits a standard normal."""
    return -0.25 * np.log(max(size, 1)) - 0.5


def fresh(chains: int, size: int) -> np.ndarray:
    """Each chain's state of dual averaging."""
    log_step = first_log_step(size)
    return np.tile([log_step, log_step, 0, 0, log_step + 1], (chains, 1))


def current(averaging: jax.Array, is_warm_up: jax.Array) -> jax.Array:
    return jnp.exp(jnp.where(is_warm_up, averaging[0], averaging[1]))


def learn(averaging: jax.Array, shortfall: jax.Array, shared: Shared) -> jax.Array:
    """Update one chain, whose acceptance rate fell that far short of the target.

    The usual wide swings find a step from far away, but end on one that is too short. For a
    posterior that is nearly normal the first guess is close, so they are damped.
    """
    damping = jnp.where(shared.is_normal, 0.25, 0.05)
    updated = dual_averaging(gamma=damping)[1](shortfall, tuple(averaging))
    return jnp.where(shared.is_warm_up, jnp.stack(updated), averaging)


def pooled(averaging: np.ndarray) -> np.ndarray:
    """After a short warm-up, with the median step size for the chains that are near it.

    A short tuning is noisy. A chain that is far off may be in another mode, and keeps its own.
    """
    logs = averaging[:, 1]
    is_near = np.abs(logs - np.median(logs)) < np.log(2)
    return np.c_[averaging[:, :1], np.where(is_near, np.median(logs), logs), averaging[:, 2:]]
