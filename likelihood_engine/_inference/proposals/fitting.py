"""Fitting a mixture to weighted points, and choosing how many components it has."""

import numpy as np
from scipy.special import digamma, softmax

from ..covariance import draws_for_a_covariance
from .mixture import Mixture, log_student, most_degrees

_EM_STEPS = 4
"""Of each refinement. A fit has several, and is only a proposal, so none need converge."""
_MOST_COMPONENTS = 16
HELD_OUT_SHARE = 0.25
_LEAST_MEMBERS = 0.2
"""A component whose members are worth fewer independent draws is dropped."""
_FEWER_DEGREES = (5.0, 3.0, 2.0)
"""The choices for a component whose tails are heavy."""
_POINTS_FOR_THE_TAILS = 512
"""About so many make that choice, to save time."""
_CLEAR_MODES = 2.2
"""The score in ``_split`` below which points are taken to have two modes."""
_SCORES_NOISE = 3.0
"""A score must be below its bound by this over the root of the number of draws."""
_MOST_MISSED_MODES = 3
_STANDS_OUT = 2.0
"""A point whose log weight is so far above the median marks a missed mode."""


def fit(x: np.ndarray, weights: np.ndarray, independent: float, most: int | None = None) -> Mixture:
    """With as many components as the points call for, which are worth ``independent`` draws."""
    most = most or _MOST_COMPONENTS
    x = x[weights > 0]
    weights = weights[weights > 0] / weights.sum()
    best = _maximise(x, weights[:, None], independent)
    # A mode of few points gains less on held-out points than its covariance costs, but it is the
    # one that most needs a component. So clear modes are parted first, and without that test.
    while len(best.weights) < most:
        members = _split(x, _memberships(best, x, weights)[0], independent, _CLEAR_MODES)
        parted = refine(_maximise(x, members, independent), x, weights, independent)
        if len(parted.weights) <= len(best.weights):
            break
        best = parted
    return grow(best, x, weights, independent, most)


def grow(
    best: Mixture,
    x: np.ndarray,
    weights: np.ndarray,
    independent: float,
    most: int | None = None,
) -> Mixture:
    """Split components in two for as long as that helps on points that are held out.

    A mixture judged on the points that it was fitted to flatters itself. The last points are
    held out, so related points, such as the steps of one chain, must be adjacent.
    """
    most = most or _MOST_COMPONENTS
    weights = weights / weights.sum()
    held = np.cumsum(weights) - weights / 2 > 1 - HELD_OUT_SHARE
    if 2 * len(best.weights) > most or held.all() or not held.any():
        return best
    training = x[~held]
    share = weights[~held] / weights[~held].sum()
    worth = (1 - HELD_OUT_SHARE) * independent
    grown = refine(best, training, share, worth, steps=2)
    best_score = weights[held] @ grown.log_density(x[held])
    misses = 0
    if len(grown.weights) < len(best.weights):  # All of some mode's points are held out.
        return best
    # One split can be of no use until the next, as with four modes in a square.
    while misses < 2 and 2 * len(grown.weights) <= most:
        members = _split(training, _memberships(grown, training, share)[0], worth, np.inf)
        if members.shape[1] <= len(grown.weights):
            break
        grown = refine(_maximise(training, members, worth), training, share, worth)
        score = weights[held] @ grown.log_density(x[held])
        misses = 0 if score > best_score else misses + 1
        if score > best_score:
            best = grown
            best_score = score
    return refine(best, x, weights, independent)


def refine(
    mixture: Mixture,
    x: np.ndarray,
    weights: np.ndarray,
    independent: float,
    steps: int | None = None,
) -> Mixture:
    """Steps of expectation-maximisation, which fit the tails too (Liu and Rubin, 1995)."""
    for _ in range(steps or _EM_STEPS):
        members, distances = _memberships(mixture, x, weights / weights.sum())
        # A Student-t takes far points to come from a large scale, and so gives them less influence.
        degrees = _likeliest_degrees(members, distances, mixture.size)
        influence = (degrees + mixture.size) / (degrees + distances)
        shares = members.sum(axis=0)
        alive = shares >= min(_LEAST_MEMBERS / independent, shares.max())
        mixture = _maximise(x, members[:, alive], independent, influence[:, alive])
        mixture = mixture._replace(degrees=degrees[alive])
    return mixture


def _likeliest_degrees(members: np.ndarray, distances: np.ndarray, size: int) -> np.ndarray:
    """Each choice is judged at the scale that puts the members' mean log distance where it should.

    Tails that are lighter than a posterior's give importance weights of infinite variance.
    """
    stride = 1 + len(members) // _POINTS_FOR_THE_TAILS
    members = members[::stride] + 1e-300
    distances = distances[::stride] + 1e-300
    choices = np.array([most_degrees(size), *_FEWER_DEGREES])[:, None, None]
    typical = digamma(size / 2) - digamma(choices / 2) + np.log(choices)
    log_scales = np.average(np.log(distances), axis=0, weights=members) - typical
    logs = log_student(distances * np.exp(-log_scales), choices, size) - size / 2 * log_scales
    return choices.ravel()[np.sum(logs * members, axis=1).argmax(axis=0)]


def with_missed_modes(
    mixture: Mixture, x: np.ndarray, weights: np.ndarray, log_target: np.ndarray, independent: float
) -> Mixture:
    """With a new component wherever the target stands far above the mixture.

    The target's value shows a mode from a single point, where a fit needs dozens (Raftery and
    Bao's incremental mixture, 2010).
    """
    x, weights, log_target = (array[weights > 0] for array in (x, weights, log_target))
    distinct, copies = np.unique(x, axis=0, return_inverse=True)
    for _ in range(_MOST_MISSED_MODES):
        excess = log_target - mixture.log_density(x)
        worst = np.argmax(excess)
        if excess[worst] < np.median(excess) + _STANDS_OUT:
            break
        members = _memberships(mixture, x, weights)[0]
        around = Mixture.of(np.ones(1), x[[worst]], mixture.factors[[np.argmax(members[worst])]])
        nearest = np.argsort(around.distances(distinct)[:, 0])[
            : draws_for_a_covariance(mixture.size) // 2
        ]
        moved = np.isin(copies, nearest)
        members = np.column_stack([members * ~moved[:, None], weights * moved])
        mixture = _maximise(x, members[:, members.sum(axis=0) > 0], independent)
        mixture = refine(mixture, x, weights, independent, steps=2)
    return mixture


def reweighted(mixture: Mixture, x: np.ndarray, weights: np.ndarray) -> Mixture:
    """The same components, each with the share of these points that belongs to it."""
    shares = np.maximum(_memberships(mixture, x, weights)[0].sum(axis=0), 1e-200)
    return mixture._replace(weights=shares / shares.sum())


def _memberships(
    mixture: Mixture, x: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's weight, shared out among the components, and its distances from them."""
    distances = mixture.distances(x)
    return weights[:, None] * softmax(mixture.log_terms(distances), axis=1), distances


def _maximise(
    x: np.ndarray, members: np.ndarray, independent: float, influence: np.ndarray | float = 1.0
) -> Mixture:
    """The components that best fit their members, shrunk where those are few.

    Shrinking towards the covariance of all points would smear narrow modes that are far apart.
    So a component keeps its own widths, and borrows the correlations that the others have.
    """
    shares = members.sum(axis=0)
    pulls = members * influence
    size = x.shape[1]
    means = pulls.T @ x / pulls.sum(axis=0)[:, None]
    scatters = np.empty((len(shares), size, size))
    for index, pull in enumerate(pulls.T):
        near = np.flatnonzero(pull > 1e-4 * pull.mean())  # The rest would only take time.
        offsets = (x[near] - means[index]) * np.sqrt(pull[near] / shares[index])[:, None]
        scatters[index] = offsets.T @ offsets
    counts = (independent * shares)[:, None]
    variances = np.diagonal(scatters, axis1=1, axis2=2)
    pooled = shares @ variances + 1e-24 * (1 + np.abs(means).max(axis=0)) ** 2
    widths = np.sqrt(np.maximum(variances, pooled / (1 + counts) ** 2))
    outer = widths[:, :, None] * widths[:, None, :]
    correlations = scatters / outer
    correlations[:, np.arange(size), np.arange(size)] = 1
    common = _shrunk(np.tensordot(shares, correlations, 1) / shares.sum(), independent)
    trust = (counts / (counts + 2 * size))[..., None] * (len(shares) > 1)
    correlations = trust * correlations + (1 - trust) * common
    factors = widths[:, :, None] * np.linalg.cholesky(correlations)
    return Mixture.of(shares / shares.sum(), means, factors)


def _shrunk(correlation: np.ndarray, count: float) -> np.ndarray:
    """Towards the identity, by the share of the correlations that is noise (Schäfer and Strimmer).

    It stops short of filling in a narrow ridge, which few points suffice to show.
    """
    size = len(correlation)
    off = ~np.eye(len(correlation), dtype=bool)
    noise = np.sum((1 - correlation[off] ** 2) ** 2) / count
    share = noise / max(np.sum(correlation[off] ** 2), noise, 1e-300)
    shows_ridges = count > 2 * draws_for_a_covariance(size)
    narrowest = max(np.linalg.eigvalsh(correlation)[0], 0) if shows_ridges else 1.0
    share = max(min(share, narrowest), 1e-12)
    return (1 - share) * correlation + share * np.eye(size)


def _split(x: np.ndarray, members: np.ndarray, independent: float, below: float) -> np.ndarray:
    """Cut each component across its least normal direction, if that scores ``below`` a bound."""
    halves = []
    for member in members.T:
        if independent * member.sum() < draws_for_a_covariance(x.shape[1]):
            halves.append(member)
            continue
        share = member / member.sum()
        offsets = x - share @ x
        offsets /= np.sqrt(share @ offsets**2) + 1e-300
        along = np.hstack([offsets, offsets @ np.linalg.eigh((offsets.T * share) @ offsets)[1]])
        squares = along * along
        variance = share @ squares + 1e-100
        # Kurtosis less squared skewness is 3 for a normal, and falls to 1 for two separate modes.
        score = share @ (squares * squares) / variance**2
        score -= (share @ (squares * along)) ** 2 / variance**3
        score = np.where(variance > 1e-12, score, np.inf)
        if score.min() > below - _SCORES_NOISE / np.sqrt(independent * member.sum()):
            halves.append(member)
            continue
        line = along[:, np.argmin(score)]
        third_moment = share @ line**3
        # An eigenvector's sign can rest on rounding, and the order of the halves must not.
        line = line * np.copysign(1, third_moment)
        # For two modes of unequal weight, this is half way between them.
        side = line > abs(third_moment) / (2 * share @ line**2)
        halves += [half for half in (member * side, member * ~side) if half.sum() > 0]
    return np.stack(halves, axis=1)
