"""Importance weights."""

import numpy as np
from scipy.special import logsumexp

_CLIPPED = 0.25
"""The number of weights that are clipped, over the root of the number of them all."""


def log_mean_exp(values: np.ndarray) -> float:
    return float(logsumexp(values) - np.log(values.size))


def effective_size(weights: np.ndarray) -> float:
    """Kish's: how many equally weighted points would estimate a mean as well."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def clipped(log_weights: np.ndarray, count: int | None = None) -> np.ndarray:
    """With the largest few made equal, or else the largest ``count`` (Koblents and Míguez, 2015).

    A few points could otherwise take over a fit.
    """
    count = count or max(int(_CLIPPED * np.sqrt(len(log_weights))), 1)
    finite = np.sort(log_weights[log_weights > -np.inf])
    if not len(finite):
        return log_weights
    return np.minimum(log_weights, finite[-min(count, len(finite))])


def resample(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Systematic resampling. The indices rise, so the repeats of a point are adjacent."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (random.uniform() + np.arange(count)) / count * edges[-1])
