"""Metropolis steps for parameters that set a hard edge, which a gradient cannot see."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._messages import choices
from .._posterior import Prior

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


def move_edges(
    log_density: Callable[[jax.Array], jax.Array],
    edges: tuple[int, ...],
    start: tuple[jax.Array, jax.Array, jax.Array],
    key: jax.Array,
    tuning: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Update one chain's position, its log density, and the log of each edge's step."""

    def step(count: jax.Array, current: Any) -> Any:
        x, value, log_steps = current
        edge = count % len(edges)
        for_move, for_choice = jax.random.split(jax.random.fold_in(key, count))
        move = jnp.exp(log_steps[edge]) * jax.random.normal(for_move)
        proposal = x.at[jnp.array(edges)[edge]].add(move)
        proposed = log_density(proposal)
        accept = jnp.log(jax.random.uniform(for_choice)) < proposed - value
        lesson = jnp.where(tuning, _LEARNING_RATE * (accept.astype(float) - _TARGET_ACCEPT), 0)
        x, value = jnp.where(accept, proposal, x), jnp.where(accept, proposed, value)
        return x, value, log_steps.at[edge].add(lesson)

    return lax.fori_loop(0, _SWEEPS * len(edges), step, start) if edges else start
