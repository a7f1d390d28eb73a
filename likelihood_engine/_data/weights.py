"""Sample weights, in the form that the engine's sums need.

With weights ``u`` that sum to 1 in an event, ``Z = sum u w``, and the variance of ``log Z`` is
``sum p^2 - sum p * offset``. There ``p = u w / Z`` and ``offset = 2 u - sum u^2``, which is one
over the number of samples when the weights are equal.
"""

import weakref
from collections.abc import Container
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _distributed
from .sources import LARGEST_READ, Source
from .tables import (
    LogWeights,
    RefPrior,
    log_reference,
    log_sample_weights,
    looks_like_a_weight,
    split,
    unused_weights,
)


class Totals(NamedTuple):
    log_sum: np.ndarray
    """Of each table's weights, as they were given."""
    concentration: np.ndarray
    """``sum u^2``, once they sum to 1."""


_TOTALS: weakref.WeakKeyDictionary[Source, Totals] = weakref.WeakKeyDictionary()


def totals_of(source: Source) -> Totals:
    """The processes share out the reading of lazy tables, so all must call this together."""
    if source not in _TOTALS:
        if source.is_lazy:
            with _distributed.failing_together():
                own = _log_sums(source, jax.process_index(), jax.process_count())
            sums = np.logaddexp.reduce(_distributed.gather(own.tolist()), axis=0)
        else:
            sums = _log_sums(source, 0, 1)
        if (empty := sums[0] == -np.inf).any():
            raise ValueError(
                f"{source.owners[int(np.argmax(empty))]}: every sample has a weight of zero. "
                "Check its log_weights, or leave it out."
            )
        _TOTALS[source] = Totals(sums[0], np.exp(sums[1] - 2 * sums[0]))
    return _TOTALS[source]


def _log_sums(source: Source, share: int, shares: int) -> np.ndarray:
    """Of the weights and of their squares, over one share of all the samples."""
    sums, total = np.full((2, len(source.counts)), -np.inf), int(source.starts[-1])
    begin, end = total * share // shares, total * (share + 1) // shares
    for start in range(begin, end, LARGEST_READ):
        stop = min(start + LARGEST_READ, end)
        logs = np.asarray(source.read_run(start, stop).log_weights, np.float64)
        tables, bounds = source.overlaps(start, stop)
        parts = np.logaddexp.reduceat([logs, 2 * logs], bounds[:-1] - start, axis=1)
        sums[:, tables] = np.logaddexp(sums[:, tables], parts)
    return sums


def normalised(
    source: Source, logs: np.ndarray, table: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For samples of those tables, the log of each weight over its table's mean, and the offset.

    An offset of infinity marks a weight of zero, whose sample counts for nothing.
    """
    totals = totals_of(source)
    shares = logs - totals.log_sum[table]
    offsets = np.where(logs > -np.inf, 2 * np.exp(shares) - totals.concentration[table], np.inf)
    return shares + np.log(source.counts[table]), offsets


def over_weights(prior: RefPrior, weights: LogWeights, owner: str) -> RefPrior:
    """An injection that counts twice is one that was drawn half as often."""

    def log_ref_prior(table: Any) -> np.ndarray:
        given = table, split(table, owner), owner
        return log_reference(prior, *given) - log_sample_weights(weights, *given)

    return prior if weights is None else log_ref_prior


def refuse_unused_weights(source: Source, in_use: Container[str]) -> None:
    """Nothing says whether such a column holds the samples' weights, so the user must."""
    for name in filter(looks_like_a_weight, source.column_names):
        if name not in in_use:
            raise ValueError(unused_weights(source.owners[0], name))
