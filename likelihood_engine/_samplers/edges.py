"""Metropolis steps where a gradient cannot lead: over a hard edge, and round a circle."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._messages import choices
from .._posterior import Density, Prior

_SWEEPS = 3
_TARGET_ACCEPT = 0.4
_LEARNING_RATE = 0.15


def edge_coordinates(prior: Prior, names: Sequence[str]) -> tuple[int, ...]:
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in prior.places:
            raise ValueError(
                f"hard_edges has {name!r}, which is not sampled. {choices(name, prior.places)}"
            )
    return tuple(sorted({i for name in names for i in range(prior.size)[prior.places[name]]}))


def calls_per_iteration(prior: Prior, edges: tuple[int, ...]) -> int:
    return _SWEEPS * len(edges) + len(prior.angles)


def move_edges(
    density: Density,
    edges: tuple[int, ...],
    start: tuple[jax.Array, jax.Array, jax.Array],
    key: jax.Array,
    tuning: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Update one chain's position, its log density, and the log of each edge's step.

    An angle's coordinate runs from -pi at minus infinity to pi at plus infinity, so no trajectory
    crosses between them. Its negative is the mirror image, just across that cut. One loop makes
    both kinds of step, so that the density is compiled once.
    """
    coordinates = jnp.array([*edges * _SWEEPS, *density.prior.angles])

    def step(count: jax.Array, current: Any) -> Any:
        x, value, log_steps = current
        is_edge, edge = count < _SWEEPS * len(edges), count % len(log_steps)
        for_move, for_choice = jax.random.split(jax.random.fold_in(key, count))
        move = jnp.exp(log_steps[edge]) * jax.random.normal(for_move)
        proposal = x.at[coordinates[count]].add(
            jnp.where(is_edge, move, -2 * x[coordinates[count]])
        )
        proposed, chance = density(proposal), jax.random.uniform(for_choice)
        # Barker's rule for the mirror, which would otherwise flip to and fro in every iteration.
        accept = jnp.log(jnp.where(is_edge, chance, chance / (1 - chance))) < proposed - value
        lesson = _LEARNING_RATE * (accept.astype(float) - _TARGET_ACCEPT)
        x, value = jnp.where(accept, proposal, x), jnp.where(accept, proposed, value)
        return x, value, log_steps.at[edge].add(jnp.where(tuning & is_edge, lesson, 0))

    if not len(coordinates):
        return start
    x, value, log_steps = start
    padded = log_steps if edges else jnp.zeros(1)
    x, value, padded = lax.fori_loop(0, len(coordinates), step, (x, value, padded))
    return x, value, padded[: len(edges)]
