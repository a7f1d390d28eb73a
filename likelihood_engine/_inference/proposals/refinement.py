"""A triangular map's terms fitted to the density's values, by Levenberg and Marquardt's method.

In a funnel's neck, a mean that is off by the noise of the draws misses by many widths. The values
have no such noise, and do not depend on how well the draws have covered the posterior.

The map with a standard normal for its image is a density. This makes the log of that agree with the
posterior's, up to a constant. It changes only the terms that the fit to draws has found.
"""

from typing import NamedTuple

import numpy as np

from ..covariance import draws_for_a_covariance
from .regression import SIGNIFICANT, eliminated, solution
from .training import MOST_FITTED
from .triangular import CENTRE, LOG_WIDTH, PULL, TriangularMap, are_lines, features_of

_STEPS = 16
_FIRST_DAMPING = 1e-3
"""The usual one (Press et al., 2007, section 15.5)."""
_MARQUARDTS_FACTOR = 10.0
"""The damping falls by it after a step that gains, and else rises by it (Marquardt, 1963)."""
_IN_THE_NECK = 0.25
"""The fit takes this share of the points, which have the least volume around them.

Other parts of a proposal can fit a funnel's mouth.
"""


def refined(triangular: TriangularMap, x: np.ndarray, log_density: np.ndarray) -> TriangularMap:
    """One that has found no width to vary is left as it is, as is one with very many terms."""
    is_free = _free_terms(triangular.coefficients)
    needed = draws_for_a_covariance(is_free.sum())
    if not is_free[:, PULL].any() or needed > _IN_THE_NECK * MOST_FITTED:
        return triangular
    _, distinct = np.unique(log_density, return_index=True)
    _, log_jacobians = triangular.forward(x[distinct])
    count = max(int(_IN_THE_NECK * len(distinct)), needed)
    chosen = distinct[np.argsort(-log_jacobians)[:count]]
    u = triangular.standardised(x[chosen])
    problem = _Problem(triangular, is_free, u, features_of(u), log_density[chosen])
    terms, covariance = _least_squares(problem, triangular.coefficients[is_free])

    # A term that the noise of the draws brought in would go on as a wrong slope beyond them.
    _, parts, features = np.nonzero(is_free)
    doubtful = np.flatnonzero((parts == CENTRE) & (features > 0))
    return problem.with_terms(eliminated(terms, covariance, doubtful, SIGNIFICANT))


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

    def with_terms(self, terms: np.ndarray) -> TriangularMap:
        coefficients = np.zeros(self.is_free.shape)
        coefficients[self.is_free] = terms
        return self.triangular._replace(coefficients=coefficients)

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
        return errors - np.median(errors), np.vstack([by_term, np.ones(len(errors))])


def _least_squares(problem: _Problem, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Better terms, and their covariance.

    The errors are taken to follow Cauchy's law, under which a few large ones do no harm.
    """
    damping = _FIRST_DAMPING
    errors, derivatives = problem.errors(terms)
    for _ in range(_STEPS):
        scale = 2 * np.median(np.abs(errors)) + 1e-6
        weighted = derivatives / (scale**2 + errors**2)
        curvature = weighted @ derivatives.T
        damped = curvature + damping * np.diag(np.diag(curvature))
        new_terms = terms + solution(damped, weighted @ errors)[:-1]
        new_errors, new_derivatives = problem.errors(new_terms)
        if np.log((scale**2 + new_errors**2) / (scale**2 + errors**2)).sum() < 0:
            terms = new_terms
            errors = new_errors
            derivatives = new_derivatives
            damping /= _MARQUARDTS_FACTOR
        else:
            damping *= _MARQUARDTS_FACTOR
    return terms, solution(curvature, np.eye(len(curvature)))[:-1, :-1]
