"""A triangular map from draws: an order of the coordinates, and then a regression for each.

Coordinates are rows here, and ``weights`` are those of the draws.
"""

import numpy as np

from ..weights import NEGLIGIBLE
from .maps import MOST_LOG_WIDTH
from .regression import SIGNIFICANT, Regression, solution
from .triangular import (
    CENTRE,
    FEATURES,
    LOG_WIDTH,
    PARTS,
    TriangularMap,
    are_lines,
    features_before,
    features_of,
)

_TURNS = 6
"""The mean and the width are each fitted so many times, given the other."""
_CLEAR_LEAD = 0.3
"""A coordinate moves to the front if its lead is significant, and over this share of the best."""
_MEAN_LOG_SIZE = 0.1579
_ITS_SLOPE = 0.5280
"""The mean of ``log(|e| + 0.5)`` for a standard normal, and its slope in the log of the width."""


def fit_triangular_map(x: np.ndarray, weights: np.ndarray) -> TriangularMap:
    """To points whose weights add up to the number of independent draws that they are worth."""
    independent = weights.sum()
    weights = weights / independent
    size = x.shape[1]
    centre = weights @ x
    spread = np.sqrt(weights @ (x - centre) ** 2) + 1e-12 * np.abs(centre) + 1e-150
    u = ((x - centre) / spread).T
    least_gain = SIGNIFICANT / independent
    order = _causes_first(u, weights, least_gain)
    u = np.ascontiguousarray(u[order])

    features = features_of(u)
    regression = Regression(features, (features * weights) @ features.T, weights, least_gain)
    coefficients = np.zeros((size, len(PARTS), len(features)))
    bounds = np.zeros((size, 2))
    for index in range(size):
        known = features_before(index)
        of_centre, of_width = _conditional(u[index], regression.on_the_first(known))
        coefficients[index, CENTRE, :known] = of_centre
        coefficients[index, LOG_WIDTH, :known] = of_width
        log_widths = of_width @ features[:known]
        bounds[index] = log_widths.min() - MOST_LOG_WIDTH, log_widths.max() + MOST_LOG_WIDTH
    return TriangularMap(order, centre[order], spread[order], coefficients, bounds)


def _conditional(u: np.ndarray, regression: Regression) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of one coordinate's mean, and those of its log width."""
    features = regression.features
    the_constant = np.arange(len(features)) == 0
    in_the_mean = the_constant | are_lines(len(features))
    log_widths = np.zeros(len(u))

    def log_scale(offsets: np.ndarray, log_widths: np.ndarray) -> float:
        """What all log widths need added, for the residuals to have a variance of 1."""
        return np.log(regression.weights @ (offsets * np.exp(-log_widths)) ** 2 + 1e-24) / 2

    for _ in range(_TURNS):
        precisions = np.exp(-2 * log_widths)
        of_mean = regression.coefficients(in_the_mean, u, precisions, eliminates=True)
        offsets = u - of_mean @ features
        log_widths += log_scale(offsets, log_widths)
        residuals = offsets * np.exp(-log_widths)
        in_the_mean = regression.selected(in_the_mean, residuals)

        # The first guesses fall short in a funnel's neck, so the features are chosen afresh.
        guesses = log_widths + _log_sizes(residuals)
        in_the_width = regression.selected(the_constant, guesses)
        of_width = regression.coefficients(in_the_width, guesses)
        log_widths = of_width @ features
    of_width[0] += log_scale(offsets, log_widths)
    return of_mean, of_width


def _log_sizes(residuals: np.ndarray) -> np.ndarray:
    """How much too small the log width seems from each. Unlike a square, this is never wild."""
    return (np.log(np.abs(residuals) + 0.5) - _MEAN_LOG_SIZE) / _ITS_SLOPE


def _causes_first(u: np.ndarray, weights: np.ndarray, least_lead: float) -> np.ndarray:
    """An order. A coordinate comes first if it tells unusually much of the others.

    The rest keep their order, in which a prior has its hyperparameters first.
    """
    told = _information(u, weights)
    leads = (told - told.T / 2).sum(axis=1)
    leads -= np.median(leads)
    is_clear = leads > max(_CLEAR_LEAD * leads.max(), least_lead)
    return np.argsort(-leads * is_clear, kind="stable")


def _information(u: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """About the nats that each row's coordinate tells of each column's, beyond a straight line."""

    def centred(rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ weights)[..., None]

    def standardised(rows: np.ndarray) -> np.ndarray:
        rows = centred(rows)
        return rows / (np.sqrt(rows**2 @ weights)[:, None] + 1e-300)

    def share_explained(features: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.sum(((features * weights) @ standardised(values).T) ** 2, axis=1)

    # Each coordinate's features are made uncorrelated, with the straight line first. The shares of
    # a variance that they explain then add up.
    features = centred(features_of(u)[1:].reshape(len(u), FEATURES, -1))
    covariances = (features * weights) @ features.swapaxes(1, 2) + 1e-9 * np.eye(FEATURES)
    features = np.linalg.inv(np.linalg.cholesky(covariances)) @ features

    # The precision matrix takes each coordinate to its residual, given all the others.
    residuals = standardised(solution((u * weights) @ u.T, u))
    of_means = share_explained(features[:, 1:], residuals)
    of_widths = share_explained(features, _log_sizes(residuals))
    information = of_widths - np.log(np.maximum(1 - of_means, NEGLIGIBLE)) / 2
    np.fill_diagonal(information, 0)
    return information
