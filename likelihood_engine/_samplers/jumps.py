"""Metropolis steps from a learnt Student-t distribution, for posteriors with walls.

A turn-on or a variance limit forces NUTS to take small steps, and its trajectories grow long even
under a good metric. A step that needs no gradient does not feel a wall until it lands behind it.
These are preconditioned Crank-Nicolson steps. They leave the Student-t distribution invariant, so
where that fits they can go far, and elsewhere they shrink to a random walk.
"""

import jax
import jax.numpy as jnp
import numpy as np

from . import metric
from .sampler import Arrays

MOST_COORDINATES = 64
_FREEDOM = 12
_SHORT_TRAJECTORY = 10
"""NUTS needs fewer gradients than this on a posterior that is nearly normal."""
_MOST_JUMPS, _LEAST_DRAWS_FOR_EACH_COORDINATE = 64, 4


def no_jumps(chains: int, size: int) -> Arrays:
    return {
        "jumps": np.zeros(()),
        "jump_center": np.zeros(size),
        "jump_factor": np.eye(size),
        "jump_reach": np.full(chains, -1.0),
    }


def fit_jumps(state: Arrays, draws: np.ndarray, trajectory_length: float) -> Arrays:
    """The distribution of recent ``(draws, chains, size)``, and how many jumps an iteration gets.

    A value costs under half of a gradient, so they add about a quarter to an iteration's work.
    """
    points = draws.reshape(-1, draws.shape[-1])
    is_known = len(points) >= _LEAST_DRAWS_FOR_EACH_COORDINATE * points.shape[1]
    if trajectory_length < _SHORT_TRAJECTORY or not is_known:
        return {"jumps": np.zeros(())}
    center = points.mean(axis=0)
    return {
        "jumps": np.array(min(trajectory_length * 2 // 3, _MOST_JUMPS)),
        "jump_center": center,
        "jump_factor": metric.fit_factor(points - center, state["jump_factor"]),
    }


def propose_jump(
    state: Arrays, x: jax.Array, log_reach: jax.Array, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A proposal, and the log of Hastings' ratio. At a reach of 1 it hardly depends on ``x``."""
    center, factor, size = state["jump_center"], state["jump_factor"], len(x)
    z, reach = metric.whiten(factor, x - center), jnp.exp(log_reach)
    noise, others = jnp.split(jax.random.normal(key, (2 * size + _FREEDOM,)), [size])
    # A Student-t distribution is a normal one with a random variance, drawn here given z.
    variance = (_FREEDOM + jnp.sum(z**2)) / jnp.sum(others**2)
    new = jnp.sqrt(1 - reach**2) * z + reach * jnp.sqrt(variance) * noise
    ratio = (_FREEDOM + jnp.sum(new**2)) / (_FREEDOM + jnp.sum(z**2))
    return center + metric.stretch(factor, new), (_FREEDOM + size) / 2 * jnp.log(ratio)
