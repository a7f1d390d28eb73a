"""Each chain's step size, learnt by dual averaging (Hoffman and Gelman, 2014, section 3.2)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import dual_averaging

_DAMPING = 0.05
"""The paper's gamma. Its wide swings find a step from far away, but end on too short a one."""
_DAMPING_IF_NORMAL = 0.25
"""For a posterior that is nearly normal the first guess is close, so they are damped."""


class StepSize(NamedTuple):
    log_step: Any
    mean_log_step: Any
    """It is the one that is used after the warm-up."""
    mean_shortfall: Any
    """Of the acceptance rate."""
    updates: Any
    log_step_aimed_at: Any

    @classmethod
    def fresh(cls, chains: int, size: int) -> "StepSize":
        """It suits a standard normal, whose step goes as the fourth root (Beskos et al., 2013)."""
        log_step = np.full(chains, -np.log(max(size, 1)) / 4 - 0.5)
        return cls(log_step, log_step, np.zeros(chains), np.zeros(chains), log_step + 1)

    def current(self, is_warm_up: jax.Array) -> jax.Array:
        return jnp.exp(jnp.where(is_warm_up, self.log_step, self.mean_log_step))

    def learnt(self, shortfall: jax.Array, is_normal: jax.Array) -> "StepSize":
        """After an iteration whose acceptance rate fell that far short of the target."""
        _, update = dual_averaging(gamma=jnp.where(is_normal, _DAMPING_IF_NORMAL, _DAMPING))
        return StepSize(*update(shortfall, tuple(self)))
