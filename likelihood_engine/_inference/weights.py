"""Importance weights."""

import numpy as np
from scipy.special import logsumexp


def log_mean_exp(values: np.ndarray) -> float:
    return float(logsumexp(values) - np.log(values.size))


def effective_size(weights: np.ndarray) -> float:
    """Kish's: how many equally weighted points would estimate a mean as well."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def clipped(log_weights: np.ndarray, count: int) -> np.ndarray:
    """With the largest ``count`` made equal (Koblents and Míguez, 2015).

    A few points could otherwise take over a fit.
    """
    finite = np.sort(log_weights[log_weights > -np.inf])
    if not len(finite):
        return log_weights
    return np.minimum(log_weights, finite[-min(count, len(finite))])


def resample(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Systematic resampling. The indices rise, so the repeats of a point are adjacent."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (random.uniform() + np.arange(count)) / count * edges[-1])
