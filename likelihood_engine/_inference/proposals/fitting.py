"""Choosing how many components a mixture has, for weighted points worth ``independent`` draws."""

import numpy as np

from ..covariance import draws_for_a_covariance
from . import em
from .mixture import Mixture
from .splitting import TWO_MODES, split

MOST_COMPONENTS = 16
HELD_OUT_SHARE = 0.25
STANDS_OUT = 2.0
"""A point whose log weight is so far above the usual one marks a missed mode."""
_MOST_MISSED_MODES = 3


def one_component(x: np.ndarray, weights: np.ndarray, independent: float) -> Mixture:
    return em.maximise(x, weights[:, None] / weights.sum(), independent)


def fit(x: np.ndarray, weights: np.ndarray, independent: float) -> Mixture:
    """With as many components as the points call for."""
    x = x[weights > 0]
    weights = weights[weights > 0] / weights.sum()
    mixture = one_component(x, weights, independent)
    # A mode of few points gains less on held-out points than its covariance costs, but it is the
    # one that most needs a component. So clear modes are parted first, and without that test.
    while len(mixture.weights) < MOST_COMPONENTS:
        parted = _parted(mixture, x, weights, independent, TWO_MODES)
        if len(parted.weights) <= len(mixture.weights):
            break
        mixture = parted
    return grow(mixture, x, weights, independent)


def _parted(
    mixture: Mixture, x: np.ndarray, weights: np.ndarray, independent: float, below: float
) -> Mixture:
    members = split(x, em.memberships(mixture, x, weights), independent, below)
    if members.shape[1] == len(mixture.weights):
        return mixture
    return em.refine(em.maximise(x, members, independent), x, weights, independent)


def grow(mixture: Mixture, x: np.ndarray, weights: np.ndarray, independent: float) -> Mixture:
    """Split components in two for as long as that helps on points that are held out.

    A mixture judged on the points that it was fitted to flatters itself. The last points are
    held out, so related points, such as the steps of one chain, must be adjacent.
    """
    weights = weights / weights.sum()
    is_held = np.cumsum(weights) - weights / 2 > 1 - HELD_OUT_SHARE
    if is_held.all() or not is_held.any():
        return mixture
    rest = x[~is_held], weights[~is_held] / weights[~is_held].sum()
    worth = (1 - HELD_OUT_SHARE) * independent

    def score(candidate: Mixture) -> float:
        return weights[is_held] @ candidate.log_density(x[is_held])

    grown = em.refine(mixture, *rest, worth)
    if len(grown.weights) < len(mixture.weights):  # All of some mode's points are held out.
        return mixture
    best_score = score(grown)
    has_gained = True
    while 2 * len(grown.weights) <= MOST_COMPONENTS:
        parted = _parted(grown, *rest, worth, np.inf)
        if len(parted.weights) <= len(grown.weights):
            break
        grown = parted
        # One split can be of no use until the next, as with four modes in a square.
        had_gained = has_gained
        has_gained = (new_score := score(grown)) > best_score
        if has_gained:
            mixture = grown
            best_score = new_score
        elif not had_gained:
            break
    return em.refine(mixture, x, weights, independent)


def with_missed_modes(
    mixture: Mixture, x: np.ndarray, weights: np.ndarray, log_target: np.ndarray, independent: float
) -> Mixture:
    """With a new component wherever the target stands far above the mixture.

    The target's value shows a mode from a single point, where a fit needs dozens (Raftery and
    Bao's incremental mixture, 2010). The component begins with that point's nearest neighbours.
    """
    x, weights, log_target = (array[weights > 0] for array in (x, weights, log_target))
    distinct, copies = np.unique(x, axis=0, return_inverse=True)
    neighbours = draws_for_a_covariance(mixture.size) // 2
    for _ in range(_MOST_MISSED_MODES):
        excess = log_target - mixture.log_density(x)
        worst = np.argmax(excess)
        if excess[worst] < np.median(excess) + STANDS_OUT:
            break
        members = em.memberships(mixture, x, weights)
        around = Mixture.of(np.ones(1), x[[worst]], mixture.factors[[np.argmax(members[worst])]])
        is_near = np.isin(copies, np.argsort(around.distances(distinct)[:, 0])[:neighbours])
        members = np.column_stack([members * ~is_near[:, None], weights * is_near])
        mixture = em.maximise(x, members[:, members.sum(axis=0) > 0], independent)
        mixture = em.step(mixture, x, weights, independent)
    return mixture


def reweighted(mixture: Mixture, x: np.ndarray, weights: np.ndarray) -> Mixture:
    """The same components, each with the share of these points that belongs to it."""
    shares = np.maximum(em.memberships(mixture, x, weights).sum(axis=0), 1e-200)
    return mixture._replace(weights=shares / shares.sum())
