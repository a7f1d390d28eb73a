"""Short Markov chains from a round's draws, which show what its proposal lacks.

Importance weights cannot show a region that the proposal never visits. These chains follow the
posterior itself, and can. They favour the places where the proposal is thin, so that even a small
lack shows. Each step moves one coordinate of a map's image, which can lead straight down a funnel.
Its length follows the logistic law, which has both short and long ones.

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
from ..proposals.proposal import Proposal
from ..proposals.training import TrainingSet
from ..weights import clipped, effective_size, resample
from .tuning import BATCH, CHAIN_STEPS, Context

_FAVOUR = 0.5
"""The chains' target is the posterior times the importance weight to this power.

A weight counts only up to that at which a point is unreached. Chains would otherwise run on to
where the proposal is thinnest, and there stand for none of the posterior.
"""


class _Position(NamedTuple):
    x: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray
    """Up to their limit."""

    @property
    def log_target(self) -> np.ndarray:
        return self.log_density + _FAVOUR * self.log_weights


def counted_calls(context: Context) -> int:
    """Where calls are cheap the chains make many, which then count as the search's do."""
    return 0 if context.has_cheap_calls else BATCH // 2 * CHAIN_STEPS


def probe(
    proposal: Proposal,
    known: TrainingSet,
    largest: float,
    context: Context,
) -> tuple[list[TrainingSet], float]:
    """What the chains met, and the share of the posterior that outweighs every draw by far.

    Args:
        known: Draws of the posterior. With earlier chains among them, these go on from there.
        largest: The largest log weight of the proposal's own draws.
    """
    evaluator = context.evaluator
    random = context.random
    chains = BATCH if context.has_cheap_calls else BATCH // 2
    steps = 2 * CHAIN_STEPS if context.has_cheap_calls else CHAIN_STEPS
    limit = largest + 1

    def position(points: np.ndarray, log_density: np.ndarray) -> _Position:
        log_weights = log_density - proposal.log_density(points)
        return _Position(points, log_density, np.minimum(log_weights, limit))

    candidates = position(known.x, known.log_density)
    favoured = clipped(np.log(known.weights) + _FAVOUR * candidates.log_weights)
    starts = resample(softmax(favoured), chains, random)
    here = _Position(*(array[starts] for array in candidates))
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
        is_lost = proposal.has_run_away(points) | ~np.isfinite(log_hastings)
        points[is_lost] = here.x[is_lost]
        log_hastings[is_lost] = -np.inf
        if context.has_cheap_calls:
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
    # A chain's steps are together worth at most one independent draw.
    worth = chains * effective_size(weights) / len(weights)
    unreached = float(weights @ (visited.log_weights >= limit))
    return [*tried, TrainingSet(visited.x, visited.log_density, worth * weights)], unreached


@np.errstate(all="ignore")  # See ``Proposal.has_run_away``.
def _proposed(
    proposal: Proposal, step: int, points: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """New points, and the log of Hastings' ratio. The maps take turns."""
    count = len(points)
    if not proposal.maps:
        moved = proposal.mixture.crank_nicolson_step(points, 1 / 2, random)
        return moved, proposal.mixture.log_density(points) - proposal.mixture.log_density(moved)
    chosen_map = proposal.maps[step % len(proposal.maps)]
    images, log_jacobian = chosen_map.forward(points)
    chances = np.ones(len(images))
    if proposal.triangular and chosen_map is proposal.triangular:
        # The coordinates that set others' widths are the ones that a funnel makes slow.
        chances += proposal.triangular.influences
    coordinates = random.choice(len(images), count, p=chances / chances.sum())
    images[coordinates, np.arange(count)] += random.logistic(size=count)
    moved, new_log_jacobian = chosen_map.inverse(images)
    return moved, log_jacobian - new_log_jacobian


def _with_another_width(
    prior: Prior, points: np.ndarray, spreads: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """New points, and the log of Hastings' ratio. What a width governs is scaled along with it."""
    count = len(points)
    coordinates = random.choice(np.flatnonzero(prior.sets_a_width), count)
    shifts = np.zeros(points.shape)
    shifts[np.arange(count), coordinates] = spreads[coordinates] * random.logistic(size=count)
    arrays = points.astype(prior.dtype), shifts.astype(prior.dtype)
    moved, log_hastings = _shifted(prior, *arrays)
    return np.array(moved, float), np.array(log_hastings, float)


@functools.partial(quick_jit, effort=0, static_argnums=0)
def _shifted(prior: Prior, points: jax.Array, shifts: jax.Array) -> tuple[jax.Array, jax.Array]:
    centring = jax.tree.map(lambda zeros: zeros.astype(prior.dtype), Centring.none(prior.size))

    def one(x: jax.Array, shift: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, log_jacobian, _ = prior.to_centring(x, centring)
        moved, new_log_jacobian = prior.from_centring(y + shift, centring)
        return moved, new_log_jacobian - log_jacobian

    return jax.vmap(one)(points, shifts)
