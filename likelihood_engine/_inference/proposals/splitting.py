"""Cutting a mixture's components in two, across the direction in which each is least normal.

A direction is judged by its kurtosis less its squared skewness. That is 3 for a normal, and falls
to 1 for two separate modes, whatever their weights. See ``em.py`` for ``members``.
"""

import numpy as np

from ..covariance import draws_for_a_covariance

TWO_MODES = 1.8
"""A uniform distribution's score. A lower one is Sarle's sign of two modes."""


def split(x: np.ndarray, members: np.ndarray, independent: float, below: float) -> np.ndarray:
    """With two columns for each component that has enough draws, and a score ``below`` a bound."""
    columns = list[np.ndarray]()
    for member in members.T:
        has_enough = independent * member.sum() >= draws_for_a_covariance(x.shape[1])
        columns += _halves(x, member, below) if has_enough else [member]
    return np.stack(columns, axis=1)


def _halves(x: np.ndarray, member: np.ndarray, below: float) -> list[np.ndarray]:
    weights = member / member.sum()
    projections = _projections(x, weights)
    if not projections.size:
        return [member]
    squares = projections * projections
    skewness = weights @ (squares * projections)
    scores = weights @ (squares * squares) - skewness**2
    best = np.argmin(scores)
    if scores[best] > below:
        return [member]
    # An eigenvector's sign can rest on rounding, and the order of the halves must not.
    positions = projections[:, best] * np.copysign(1, skewness[best])
    # For two modes of unequal weight, half the skewness is half way between them.
    is_beyond = positions > abs(skewness[best]) / 2
    return [half for half in (member * is_beyond, member * ~is_beyond) if half.sum() > 0]


def _projections(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The points along each coordinate and each principal axis, with a variance of 1."""
    offsets = x - weights @ x
    offsets /= np.sqrt(weights @ offsets**2) + 1e-300
    _, axes = np.linalg.eigh((offsets.T * weights) @ offsets)
    projections = np.hstack([offsets, offsets @ axes])
    variances = weights @ projections**2
    varies = variances > 1e-12
    return projections[:, varies] / np.sqrt(variances[varies])
