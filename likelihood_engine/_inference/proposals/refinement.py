"""A triangular map's terms fitted to the density's values, by Levenberg and Marquardt's method.

In a funnel's neck, a mean that is off by the noise of the draws misses by many widths. The values
have no such noise, and do not depend on how well the draws have covered the posterior.

The map with a standard normal for its image is a density. This makes the log of that agree with the
posterior's, up to a constant. It changes only the terms that the fit to draws has found.
"""

from typing import NamedTuple

import numpy as np

from .regression import eliminated, solution
from .triangular import CENTRE, LOG_WIDTH, PULL, TriangularMap, are_lines, features_of

_STEPS = 16
_FIRST_DAMPING = 1e-4
_EASING = 10.0
_STIFFENING = 30.0
"""The damping falls by the first factor after a step that gains, and else rises by the second."""
_MOST_TERMS = 1200
"""A step's time grows as their square, so a map with more is left as it is."""
_POINTS = 2000
_POINTS_FOR_A_TERM = 4
"""The points are thinned to whichever of these is more."""
_CERTAIN = 50.0
"""The chi-squared that a term of a mean needs. It is high, as the errors are not independent."""
_IN_THE_NECK = 0.1
"""This share of the points, with the least volume around them, counts in full."""
_FADING = 3.0
"""Any other counts less by a factor of e for so much more log volume."""


def refined(triangular: TriangularMap, x: np.ndarray, log_density: np.ndarray) -> TriangularMap:
    """One that has found no width to vary is left as it is."""
    is_free = _free_terms(triangular.coefficients)
    if not is_free[:, PULL].any() or is_free.sum() > _MOST_TERMS:
        return triangular
    _, distinct = np.unique(log_density, return_index=True)
    enough = max(_POINTS, _POINTS_FOR_A_TERM * is_free.sum())
    chosen = distinct[:: max(len(distinct) // enough, 1)]
    problem = _Problem.of(triangular, is_free, x[chosen], log_density[chosen])
    terms, covariance = _least_squares(problem, triangular.coefficients[is_free])

    # A term that the noise of the draws brought in would go on as a wrong slope beyond them.
    _, parts, features = np.nonzero(is_free)
    doubtful = np.flatnonzero((parts == CENTRE) & (features > 0))
    return problem.with_terms(eliminated(terms, covariance, doubtful, _CERTAIN))


def _free_terms(coefficients: np.ndarray) -> np.ndarray:
    """Those in use. A coordinate whose width varies gets a pull too.

    That is a constant, and a term for each straight line that is in its centre but not its width.
    """
    is_free = coefficients != 0
    width_varies = is_free[:, LOG_WIDTH, 1:].any(axis=1)
    may_pull = is_free[:, CENTRE] & ~is_free[:, LOG_WIDTH] & are_lines(is_free.shape[2])
    may_pull[:, 0] = True
    is_free[:, PULL] = may_pull & width_varies[:, None]
    return is_free


class _Problem(NamedTuple):
    triangular: TriangularMap
    is_free: np.ndarray
    u: np.ndarray
    features: np.ndarray
    log_density: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(
        cls, triangular: TriangularMap, is_free: np.ndarray, x: np.ndarray, log_density: np.ndarray
    ) -> "_Problem":
        # Other parts of a proposal can fit a funnel's mouth, so this one attends to the neck.
        log_volumes = -triangular.forward(x)[1]
        beyond_the_neck = np.maximum(log_volumes - np.quantile(log_volumes, _IN_THE_NECK), 0)
        weights = np.exp(-beyond_the_neck / _FADING)
        u = triangular.standardised(x)
        return cls(triangular, is_free, u, features_of(u), log_density, weights)

    def with_terms(self, terms: np.ndarray) -> TriangularMap:
        coefficients = np.zeros(self.is_free.shape)
        coefficients[self.is_free] = terms
        return self.triangular._replace(coefficients=coefficients)

    def median(self, values: np.ndarray) -> float:
        return float(np.quantile(values, 0.5, weights=self.weights, method="inverted_cdf"))

    def errors(self, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the map's log density at each point, and its derivatives.

        Those have a row for each term, and a last one for the constant that normalises it.
        """
        centres, log_widths, pulls = self.with_terms(terms).parts(self.features)
        widths = np.exp(log_widths)
        z = (self.u - centres) / widths - pulls * widths
        errors = self.log_density + np.sum(z**2 / 2 + log_widths, axis=0)

        by_centre = z / widths
        by_log_width = z * (z + 2 * pulls * widths) - 1
        by_pull = z * widths
        coordinates, parts, features = np.nonzero(self.is_free)
        by_part = np.stack([by_centre, by_log_width, by_pull])
        by_term = by_part[parts, coordinates] * self.features[features]
        return errors - self.median(errors), np.vstack([by_term, np.ones(len(errors))])


def _least_squares(problem: _Problem, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Better terms, and their covariance.

    The errors are taken to follow Cauchy's law, under which a few large ones do no harm.
    """
    damping = _FIRST_DAMPING
    errors, derivatives = problem.errors(terms)
    for _ in range(_STEPS):
        scale = 2 * problem.median(np.abs(errors)) + 1e-6
        weighted = derivatives * (problem.weights / (scale**2 + errors**2))
        curvature = weighted @ derivatives.T
        damped = curvature + damping * np.diag(np.diag(curvature))
        new_terms = terms + solution(damped, weighted @ errors)[:-1]
        new_errors, new_derivatives = problem.errors(new_terms)
        loss = problem.weights @ np.log((scale**2 + new_errors**2) / (scale**2 + errors**2))
        if loss < 0:
            terms = new_terms
            errors = new_errors
            derivatives = new_derivatives
            damping /= _EASING
        else:
            damping *= _STIFFENING
    return terms, solution(curvature, np.eye(len(curvature)))[:-1, :-1]
