"""Weighted least squares that keeps only the terms which matter: stepwise regression.

A term's worth is its chi-squared, which is the square of its coefficient over that one's variance.
"""

from typing import NamedTuple

import numpy as np

from .triangular import FEATURES

SIGNIFICANT = 12.0
"""A term's least worth. Noise gives that once in 2,000 times, and a map has about so many terms."""


def solution(products: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Of the normal equations. A slight ridge keeps them from being singular."""
    return np.linalg.solve(products + np.diag(1e-10 * np.diag(products) + 1e-300), moments)


def eliminated(
    terms: np.ndarray, covariance: np.ndarray, doubtful: np.ndarray, least: float
) -> np.ndarray:
    """Backward elimination: the weakest ``doubtful`` term goes while its worth is below ``least``.

    The others are then as if they had been fitted without it.
    """
    rest = list(doubtful)
    while rest:
        worths = terms[rest] ** 2 / covariance[rest, rest]
        if not worths.min() < least:
            break
        weakest = rest.pop(np.argmin(worths))
        slopes = covariance[weakest] / covariance[weakest, weakest]
        terms = terms - slopes * terms[weakest]
        covariance = covariance - np.outer(slopes, covariance[weakest])
        covariance[weakest] = covariance[:, weakest] = terms[weakest] = 0
    return terms


class Regression(NamedTuple):
    """On a triangular map's features. ``used`` marks those that are in the fit."""

    features: np.ndarray
    products: np.ndarray
    """The weighted mean of the product of each two."""
    weights: np.ndarray
    """Of the points. They add up to 1."""
    least_gain: float
    """The share of the residuals' variance that a significant term explains."""

    def on_the_first(self, count: int) -> "Regression":
        return self._replace(features=self.features[:count], products=self.products[:count, :count])

    def coefficients(
        self,
        used: np.ndarray,
        values: np.ndarray,
        precisions: np.ndarray | float = 1.0,
        eliminates: bool = False,
    ) -> np.ndarray:
        """One for every feature. If it ``eliminates``, those that are not significant are zero."""
        features = self.features[used]
        weighted = features * (self.weights * precisions)
        covariance = solution(weighted @ features.T, np.eye(len(features)))
        terms = covariance @ (weighted @ values)
        if eliminates:
            residuals = values - terms @ features
            least = self.least_gain * self.weights @ (precisions * residuals**2)
            all_but_the_constant = np.arange(1, len(terms))
            terms = eliminated(terms, covariance, all_but_the_constant, least)
        coefficients = np.zeros(len(used))
        coefficients[used] = terms
        return coefficients

    def selected(self, used: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Forward selection: those features, and at most a coordinate's worth of others."""
        used = used.copy()
        moments = self.features @ (self.weights * values)
        mean_square = self.weights @ values**2
        for _ in range(FEATURES):
            # Both the values and every other feature are fitted by those in use.
            rows = self.products[used]
            fits = solution(rows[:, used], np.column_stack([rows, moments[used]]))
            of_features = fits[:, :-1]
            of_values = fits[:, -1]
            unexplained = max(mean_square - of_values @ moments[used], 1e-24)
            novelties = np.diag(self.products) - np.sum(of_features * rows, axis=0)
            gains = (moments - of_values @ rows) ** 2 / np.maximum(novelties, 1e-6)
            gains[used] = 0
            best = np.argmax(gains)
            if not gains[best] > self.least_gain * unexplained:
                break
            # A straight line is the safer guess beyond the draws, so a curve brings its own in.
            its_line = best - (best - 1) % FEATURES
            used[[best, its_line]] = True
        return used
