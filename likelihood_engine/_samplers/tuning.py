"""Each chain's step size, which it learns in warm-up."""

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import dual_averaging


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
