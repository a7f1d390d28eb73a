"""Metropolis steps where a gradient cannot lead: over a hard edge, round a circle, along a wall."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._messages import choices
from .._posterior import Density, Prior
from .jumps import propose_jump
from .sampler import Arrays

_SWEEPS = 3
_TARGET_ACCEPT, _TARGET_FOR_JUMPS = 0.4, 0.25
_LEARNING_RATE, _RATE_FOR_JUMPS = 0.15, 0.05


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


def metropolis_steps(
    density: Density, edges: tuple[int, ...], state: Arrays, key: jax.Array, tuning: jax.Array
) -> Arrays:
    """One chain's new position and log density, and the logs of the lengths of its steps.

    The edges move first, then the angles, and then come any ``jumps``. An angle's coordinate runs
    from -pi at minus infinity to pi at plus infinity, so no trajectory crosses between them. Its
    negative is the mirror image, just across that cut. One loop makes all three kinds of step, so
    that the density is compiled once.
    """
    planned, has_jumps = [*edges * _SWEEPS, *density.prior.angles], "jumps" in state
    if not planned and not has_jumps:
        return {}
    coordinates = jnp.array(planned or [0])

    def step(count: jax.Array, current: Any) -> Any:
        x, value, log_steps, log_reach = current
        is_edge, edge = count < _SWEEPS * len(edges), count % len(log_steps)
        is_jump = count >= len(planned)
        for_move, for_choice = jax.random.split(jax.random.fold_in(key, count))
        move = jnp.exp(log_steps[edge]) * jax.random.normal(for_move)
        proposal = x.at[coordinates[count]].add(
            jnp.where(is_edge, move, -2 * x[coordinates[count]])
        )
        chance = jax.random.uniform(for_choice)
        # Barker's rule for the mirror, which would otherwise flip to and fro in every iteration.
        needed = jnp.log(jnp.where(is_edge | is_jump, chance, chance / (1 - chance)))
        if has_jumps:
            far, log_hastings = propose_jump(state, x, log_reach, for_move)
            proposal = jnp.where(is_jump, far, proposal)
            needed -= jnp.where(is_jump, log_hastings, 0)
        proposed = density(proposal)
        accept = needed < proposed - value
        lesson = _LEARNING_RATE * (accept.astype(float) - _TARGET_ACCEPT)
        longer = log_reach + _RATE_FOR_JUMPS * (accept.astype(float) - _TARGET_FOR_JUMPS)
        return (
            jnp.where(accept, proposal, x),
            jnp.where(accept, proposed, value),
            log_steps.at[edge].add(jnp.where(tuning & is_edge, lesson, 0)),
            jnp.where(tuning & is_jump, jnp.minimum(longer, 0), log_reach),
        )

    log_steps = state["edge_steps"] if edges else jnp.zeros(1)
    start = state["position"], state["lp"], log_steps, state.get("jump_reach", jnp.zeros(()))
    steps = len(planned) + (state["jumps"].astype(int) if has_jumps else 0)
    x, value, log_steps, log_reach = lax.fori_loop(0, steps, step, start)
    after = {"position": x, "lp": value, "edge_steps": log_steps[: len(edges)]}
    return after | ({"jump_reach": log_reach} if has_jumps else {})
