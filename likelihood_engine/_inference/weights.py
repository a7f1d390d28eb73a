"""Importance weights."""

import numpy as np
from scipy.special import logsumexp

NEGLIGIBLE = 1e-3
"""A smaller share of anything is not pursued. It is a few of a result's usual 4,000 draws."""
DEFENSIVE_SHARE = 0.1
"""Of the draws, which go where a fit may be wrong. That bounds the weights there, and costs at most
this share of the efficiency. Hesterberg (1995) advises from a tenth to a half."""


def log_mean_exp(values: np.ndarray) -> float:
    return float(logsumexp(values) - np.log(values.size))


def effective_size(weights: np.ndarray) -> float:
    """Kish's: how many equally weighted points would estimate a mean as well."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def clipped(log_weights: np.ndarray, count: int | None = None) -> np.ndarray:
    """With the largest few made equal, or else the largest ``count`` (Koblents and Míguez, 2015).

    A few points could otherwise take over a fit. A few is the log of their number.
    """
    count = count or 1 + int(np.log(len(log_weights)))
    finite = np.sort(log_weights[log_weights > -np.inf])
    if not len(finite):
        return log_weights
    return np.minimum(log_weights, finite[-min(count, len(finite))])


def resample(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Systematic resampling. The indices rise, so the repeats of a point are adjacent."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (random.uniform() + np.arange(count)) / count * edges[-1])
