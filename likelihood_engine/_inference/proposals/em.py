"""Expectation-maximisation for a mixture of Student-t's (Peel and McLachlan, 2000).

The points are weighted, and are worth ``independent`` draws. ``members`` has a row for each point,
in which its weight is shared out among the components.
"""

import numpy as np
from scipy.special import polygamma, softmax

from ..covariance import draws_for_a_covariance
from ..weights import NEGLIGIBLE
from .mixture import Mixture, most_degrees

_STEPS = 4
"""Of a refinement. A fit has several, and is only a proposal, so none need converge."""


def refine(mixture: Mixture, x: np.ndarray, weights: np.ndarray, independent: float) -> Mixture:
    for _ in range(_STEPS):
        mixture = step(mixture, x, weights, independent)
    return mixture


def step(mixture: Mixture, x: np.ndarray, weights: np.ndarray, independent: float) -> Mixture:
    """A component that is left with less than an average point's weight is dropped."""
    distances = mixture.distances(x)
    members = _shared_out(weights / weights.sum(), mixture, distances)
    shares = members.sum(axis=0)
    is_kept = shares >= min(1 / len(x), shares.max())
    members = members[:, is_kept]
    distances = distances[:, is_kept]
    degrees = _degrees_of_freedom(members, distances, mixture.size)
    # A Student-t takes far points to come from a large scale, and so gives them less influence.
    influence = (degrees + mixture.size) / (degrees + distances)
    return maximise(x, members, independent, influence)._replace(degrees=degrees)


def memberships(mixture: Mixture, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The expectation step, which gives the ``members``."""
    return _shared_out(weights, mixture, mixture.distances(x))


def _shared_out(weights: np.ndarray, mixture: Mixture, distances: np.ndarray) -> np.ndarray:
    return weights[:, None] * softmax(mixture.log_terms(distances), axis=1)


def _degrees_of_freedom(members: np.ndarray, distances: np.ndarray, size: int) -> np.ndarray:
    """From how much the log of the members' distances varies (Aeschliman, Park and Cox, 2010).

    For a Student-t that variance is ``trigamma(size / 2) + trigamma(degrees / 2)``, at any scale.
    Tails that are lighter than a posterior's would give importance weights of infinite variance.
    """
    logs = np.log(distances + 1e-12)
    means = np.average(logs, axis=0, weights=members)
    variances = np.average((logs - means) ** 2, axis=0, weights=members)
    choices = np.geomspace(most_degrees(size), 2)
    return np.interp(variances - polygamma(1, size / 2), polygamma(1, choices / 2), choices)


def maximise(
    x: np.ndarray, members: np.ndarray, independent: float, influence: np.ndarray | float = 1.0
) -> Mixture:
    """The components that best fit their members, shrunk where those are few.

    Shrinking towards the covariance of all points would smear narrow modes that are far apart.
    So a component keeps its own widths, and borrows the correlations that the others have.
    """
    shares = members.sum(axis=0)
    means, scatters = map(np.array, zip(*(_moments(x, pull) for pull in (members * influence).T)))
    covariances = scatters / shares[:, None, None]
    widths = _widths(means, covariances, shares, independent)
    correlations = covariances / (widths[:, :, None] * widths[:, None, :])
    correlations = np.where(np.eye(x.shape[1]), 1, correlations)
    correlations = _with_borrowed(correlations, shares, independent)
    factors = widths[:, :, None] * np.linalg.cholesky(correlations)
    return Mixture.of(shares / shares.sum(), means, factors)


def _moments(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean, and the weighted sum of the products of the offsets from it."""
    mean = weights @ x / weights.sum()
    counts = np.flatnonzero(weights > NEGLIGIBLE * weights.mean())  # The rest would only take time.
    offsets = (x[counts] - mean) * np.sqrt(weights[counts])[:, None]
    return mean, offsets.T @ offsets


def _widths(
    means: np.ndarray, covariances: np.ndarray, shares: np.ndarray, independent: float
) -> np.ndarray:
    """Of each component in each coordinate.

    One that has a single point would have none. So there is a floor, which is the usual width of
    the components for one with no members, and falls as it gains them.
    """
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    rounding = 1e-12 * (1 + np.abs(means).max(axis=0))
    usual = np.sqrt(shares @ variances + rounding**2)
    draws = independent * shares[:, None]
    return np.maximum(np.sqrt(variances), usual / (1 + draws))


def _with_borrowed(correlations: np.ndarray, shares: np.ndarray, independent: float) -> np.ndarray:
    """Each matrix averaged with that of all components, which counts as two draws a coordinate."""
    common = _shrunk(np.average(correlations, axis=0, weights=shares), independent)
    if len(shares) == 1:
        return common[None]
    draws = independent * shares[:, None, None]
    borrowed = 2 * len(common)
    return (draws * correlations + borrowed * common) / (draws + borrowed)


def _shrunk(correlation: np.ndarray, independent: float) -> np.ndarray:
    """Towards the identity, by the share that is noise (Schäfer and Strimmer, 2005).

    It stops short of filling in a narrow ridge, which few points suffice to show.
    """
    size = len(correlation)
    entries = correlation[~np.eye(size, dtype=bool)]
    noise = np.sum((1 - entries**2) ** 2) / independent
    share = noise / max(np.sum(entries**2), noise, 1e-300)
    if independent > 2 * draws_for_a_covariance(size):
        share = min(share, np.linalg.eigvalsh(correlation)[0])
    share = max(share, 1e-12)
    return (1 - share) * correlation + share * np.eye(size)
