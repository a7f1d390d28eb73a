"""Short Markov chains from a round's draws, which show what its proposal lacks.

Importance weights cannot show a region that the proposal never visits. These chains follow the
posterior itself, and can. They favour the places where the proposal is thin, so that even a small
lack shows. Each step moves one coordinate of a map's image, which can lead straight down a funnel.

A map knows only the part of a funnel that draws have shown. Under a hierarchical prior, every
second step therefore changes a width in the non-centred form, which is exact in the neck (Yu and
Meng's interweaving, 2011).
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from ..._posterior import Centring, Prior, quick_jit
from ..evaluator import Evaluator
from ..proposals.proposal import Proposal
from ..proposals.training import TrainingSet
from ..weights import clipped, effective_size, resample

_FAVOUR = 0.5
"""The chains' target is the posterior times the importance weight to this power.

A weight counts only up to that at which a point is unreached. Chains would otherwise run on to
where the proposal is thinnest, and there stand for none of the posterior.
"""
_SHORTEST = 0.5
_LONGEST = 3.0
"""Of a step, in widths of its coordinate."""
_CHAINS = 256
_STEPS = 6
_CHEAP_WORK = 2**17
_CHEAP_STEPS = 16
"""Where a call has less work, there are twice the chains, and they take so many steps."""
_STEPS_OF_A_DRAW = 16
"""So many are worth one independent draw."""


class _Position(NamedTuple):
    x: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray
    """Up to their limit."""

    @property
    def log_target(self) -> np.ndarray:
        return self.log_density + _FAVOUR * self.log_weights


def counted_calls(evaluator: Evaluator) -> int:
    """Where calls are cheap the chains make many, which then count as the search's do."""
    return 0 if evaluator.density.work <= _CHEAP_WORK else _CHAINS * _STEPS


def probe(
    proposal: Proposal,
    known: TrainingSet,
    largest: float,
    evaluator: Evaluator,
    random: np.random.Generator,
) -> tuple[list[TrainingSet], float]:
    """What the chains met, and the share of the posterior that outweighs every draw by far.

    Args:
        known: Draws of the posterior. With earlier chains among them, these go on from there.
        largest: The largest log weight of the proposal's own draws.
    """
    is_cheap = not (counted_calls(evaluator) or evaluator.uses_subsets)
    chains = 2 * _CHAINS if is_cheap else _CHAINS
    steps = _CHEAP_STEPS if is_cheap else _STEPS
    limit = largest + 1

    def position(points: np.ndarray, log_density: np.ndarray) -> _Position:
        log_weights = log_density - proposal.log_density(points)
        return _Position(points, log_density, np.minimum(log_weights, limit))

    log_weights = position(known.x, known.log_density).log_weights
    favoured = clipped(np.log(known.weights) + _FAVOUR * log_weights)
    starts = resample(softmax(favoured), chains, random)
    here = _Position(known.x[starts], known.log_density[starts], log_weights[starts])
    tried = []
    path = []
    prior = evaluator.density.prior
    spreads = known.x.std(axis=0)
    turns = 2 if prior.sets_a_width.any() else 1
    for step in range(steps):
        if step % turns:
            points, log_hastings = _with_another_width(prior, here.x, spreads, random)
        else:
            points, log_hastings = _proposed(proposal, step // turns, here.x, random)
        if is_cheap:
            log_density = evaluator.searching(points)
        else:
            log_density = evaluator.surrogate(points).log_density
        there = position(points, log_density)
        gain = there.log_target - here.log_target + log_hastings
        accepted = gain > -random.standard_exponential(chains)
        here = _Position(*(np.where(accepted, new.T, old.T).T for new, old in zip(there, here)))
        tried.append(TrainingSet.of_values(points, log_density))
        path.append(here)
    visited = _Position(*map(np.concatenate, zip(*path[steps // 2 :])))
    weights = softmax(-_FAVOUR * visited.log_weights)
    worth = effective_size(weights) / len(weights) * chains * steps / _STEPS_OF_A_DRAW
    unreached = float(weights @ (visited.log_weights >= limit))
    return [*tried, TrainingSet(visited.x, visited.log_density, worth * weights)], unreached


def _proposed(
    proposal: Proposal, step: int, points: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """New points, and the log of Hastings' ratio. The maps take turns."""
    count = len(points)
    if not proposal.maps:
        moved = proposal.mixture.crank_nicolson_step(points, _SHORTEST, random)
        return moved, proposal.mixture.log_density(points) - proposal.mixture.log_density(moved)
    chosen_map = proposal.maps[step % len(proposal.maps)]
    images, log_jacobian = chosen_map.forward(points)
    chances = np.ones(len(images))
    if proposal.triangular and chosen_map is proposal.triangular:
        # The coordinates that set others' widths are the ones that a funnel makes slow.
        chances += proposal.triangular.influences
    coordinates = random.choice(len(images), count, p=chances / chances.sum())
    images[coordinates, np.arange(count)] += _steps(count, random)
    moved, new_log_jacobian = chosen_map.inverse(images)
    return moved, log_jacobian - new_log_jacobian


def _steps(count: int, random: np.random.Generator) -> np.ndarray:
    lengths = np.exp(random.uniform(np.log(_SHORTEST), np.log(_LONGEST), count))
    return lengths * random.standard_normal(count)


def _with_another_width(
    prior: Prior, points: np.ndarray, spreads: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """New points, and the log of Hastings' ratio. What a width governs is scaled along with it."""
    count = len(points)
    coordinates = random.choice(np.flatnonzero(prior.sets_a_width), count)
    shifts = np.zeros(points.shape)
    shifts[np.arange(count), coordinates] = spreads[coordinates] * _steps(count, random)
    arrays = jax.tree.map(
        lambda a: a.astype(prior.dtype), (Centring.none(prior.size), points, shifts)
    )
    moved, log_hastings = (np.asarray(x, float) for x in _shifted(prior, *arrays))
    is_finite = np.isfinite(moved).all(axis=1) & np.isfinite(log_hastings)
    return np.where(is_finite[:, None], moved, points), np.where(is_finite, log_hastings, -np.inf)


@functools.partial(quick_jit, effort=0, static_argnums=0)
def _shifted(
    prior: Prior, centring: Centring, points: jax.Array, shifts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def one(x: jax.Array, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, log_jacobian, _ = prior.to_centring(x, centring)
        moved, new_log_jacobian = prior.from_centring(y + shift, centring)
        return moved, new_log_jacobian - log_jacobian

    return jax.vmap(one)(points, shifts)
