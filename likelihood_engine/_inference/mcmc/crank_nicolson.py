"""Jumps under a learnt Student-t distribution, for posteriors with walls.

A turn-on or a variance limit forces NUTS to take small steps, and its trajectories grow long even
under a good mass matrix. A step with no gradient does not feel a wall until it lands behind it.

These are preconditioned Crank-Nicolson steps (Cotter et al., 2013). They leave the Student-t
distribution invariant, so where that fits they go far, and elsewhere they shrink to a random walk.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..covariance import draws_for_a_covariance
from ..proposals.mixture import MOST_DEGREES, TARGET_ACCEPT
from . import factors
from .chain import Chain
from .metropolis import LEARNING_RATE

_SHORT_TRAJECTORY = 10
"""NUTS needs fewer gradients than this on a posterior that is nearly normal."""
_JUMPS_FOR_A_GRADIENT = 0.67
"""A value costs under half of a gradient, so they add about a quarter to an iteration's work."""


class Jumps(NamedTuple):
    number: Any
    center: Any
    factor: Any

    @classmethod
    def none(cls, size: int) -> "Jumps":
        return cls(np.zeros(()), np.zeros(size), np.eye(size))

    @property
    def count(self) -> Any:  # type: ignore[override]
        return self.number.astype(int)

    def fitted(self, draws: np.ndarray, trajectory_length: float) -> "Jumps":
        """To recent ``(draws, chains, size)``, with as many jumps as such trajectories call for."""
        points = draws.reshape(-1, draws.shape[-1])
        is_known = len(points) >= 2 * draws_for_a_covariance(points.shape[1])
        if trajectory_length < _SHORT_TRAJECTORY or not is_known:
            return self._replace(number=np.zeros(()))
        number = np.floor(_JUMPS_FOR_A_GRADIENT * trajectory_length)
        center = points.mean(axis=0)
        return Jumps(np.array(number), center, factors.fit_factor(points - center, self.factor))

    def propose(self, chain: Chain, index: Any, key: jax.Array, chance: Any) -> tuple[Any, Any]:
        """At a reach of 1 the point hardly depends on where the chain is."""
        z = factors.whiten(self.factor, chain.position - self.center)
        reach = jnp.exp(chain.jump_reach)
        noise, others = jnp.split(jax.random.normal(key, (2 * len(z) + MOST_DEGREES,)), [len(z)])
        # A Student-t distribution is a normal one with a random variance, drawn here given z.
        variance = (MOST_DEGREES + jnp.sum(z**2)) / jnp.sum(others**2)
        new = jnp.sqrt(1 - reach**2) * z + reach * jnp.sqrt(variance) * noise
        ratio = (MOST_DEGREES + jnp.sum(new**2)) / (MOST_DEGREES + jnp.sum(z**2))
        log_hastings = (MOST_DEGREES + len(z)) / 2 * jnp.log(ratio)
        return self.center + factors.stretch(self.factor, new), jnp.log(chance) - log_hastings

    def learn(self, chain: Chain, index: Any, accepted: Any) -> Chain:
        longer = chain.jump_reach + LEARNING_RATE * (accepted - TARGET_ACCEPT)
        return chain._replace(jump_reach=jnp.minimum(longer, 0))
