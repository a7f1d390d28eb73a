"""A triangular map's terms fitted to the density's values, by Levenberg and Marquardt's method.

In a funnel's neck, a mean that is off by the noise of the draws misses by many widths. The values
have no such noise, and do not depend on how well the draws have covered the posterior.
"""

import numpy as np

from .triangular import FEATURES, TriangularMap, features_of, pruned, solution

_STEPS, _MOST_TERMS, _POINTS = 16, 1200, 2000
_CERTAIN = 50.0
"""The chi-squared that a term of a mean needs. It is high, as the errors are not independent."""
_NECK = 3.0
"""A point counts less by a factor of e for so much more log volume around it."""


def refined(triangular: TriangularMap, x: np.ndarray, log_density: np.ndarray) -> TriangularMap:
    """One that has found no width to vary is left as it is."""
    free = triangular.coefficients != 0
    # A coordinate whose width varies gets a pull, from each straight line in its centre.
    is_straight = np.arange(free.shape[2]) % FEATURES == 1
    free[:, 2] = free[:, 1, 1:].any(axis=1)[:, None] & free[:, 0] & is_straight & ~free[:, 1]
    free[:, 2, 0] = free[:, 1, 1:].any(axis=1)
    where = coordinate, kind, feature = np.nonzero(free)
    if not free[:, 2].any() or len(feature) > _MOST_TERMS:
        return triangular
    chosen = np.unique(log_density, return_index=True)[1]
    chosen = chosen[:: max(len(chosen) // max(_POINTS, 4 * len(feature)), 1)]
    u = triangular.standardised(x[chosen])
    wanted = log_density[chosen]
    features = features_of(u)
    coefficients = np.zeros(free.shape)
    # Other parts of a proposal can fit a funnel's mouth, so this one attends to the neck.
    narrowness = triangular.forward(x[chosen])[1]
    weights = np.exp(np.minimum(narrowness - np.quantile(narrowness, 0.9), 0) / _NECK)

    def median(values: np.ndarray) -> float:
        return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))

    def misfits(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also the fit's derivatives by the terms, and by the constant that normalises it."""
        coefficients[where] = terms
        centres, log_widths, pulls = coefficients.swapaxes(0, 1) @ features
        widths = np.exp(log_widths := np.clip(log_widths, *triangular.bounds.T[..., None]))
        z = (u - centres) / widths - pulls * widths
        errors = wanted + np.sum(z**2 / 2 + log_widths, axis=0)
        slopes = np.stack([z / widths, z * (z + 2 * pulls * widths) - 1, z * widths])
        slopes = slopes[kind, coordinate] * features[feature]
        return errors - median(errors), np.vstack([slopes, np.ones(len(errors))])

    terms = triangular.coefficients[where]
    damping = 1e-4
    errors, slopes = misfits(terms)
    for _ in range(_STEPS):
        # These are the weights of Cauchy's law, under which a few large errors do no harm.
        scale = 2 * median(np.abs(errors)) + 1e-6
        weighted = slopes * (weights / (scale**2 + errors**2))
        curvature = weighted @ slopes.T
        damped = curvature + damping * np.diag(np.diag(curvature))
        tried = terms + solution(damped, weighted @ errors)[:-1]
        of_tried = misfits(tried)
        if (
            is_better := weights @ np.log((scale**2 + of_tried[0] ** 2) / (scale**2 + errors**2))
            < 0
        ):
            terms = tried
            errors, slopes = of_tried
        damping *= 0.1 if is_better else 30
    covariance = solution(curvature, np.eye(len(curvature)))[:-1, :-1]
    doubtful = np.flatnonzero((feature > 0) & (kind == 0))
    coefficients[where] = pruned(terms, covariance, doubtful, _CERTAIN)
    return triangular._replace(coefficients=coefficients)
