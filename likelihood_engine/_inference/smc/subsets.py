"""Keeping the subsets fit for the posterior, while the adaptation learns where that lies.

A function that may make new subsets gives the training set, whose values change with them.
``modes`` is a mixture that has every mode which has been found.
"""

import numpy as np

from ..._posterior import HELD_OUT, MOST_MISFIT, TRAINING
from ..proposals.mixture import Mixture
from ..proposals.training import TrainingSet
from .tuning import BATCH, Context

_WIDE = 0.7
"""A subset has to fit in the tails too, so it is made for the posterior to this power."""
REVALUED = 2 * BATCH
"""The draws that get new values when the density changes."""


def renewed(
    training: TrainingSet,
    modes: Mixture,
    strictness: int,
    context: Context,
    failed_at: np.ndarray | None = None,
) -> TrainingSet:
    """The points that the old ones have ``failed_at`` are spread among ordinary ones.

    The first few points choose the samples. If all of those were extreme, too few samples would be
    left for the rest of the posterior.
    """
    evaluator = context.evaluator
    points = training.spread(TRAINING + HELD_OUT, _WIDE, modes, context.random)
    if failed_at is not None:
        points[np.arange(len(failed_at)) * TRAINING // len(failed_at)] = failed_at
    evaluator.fit_subsets(points, 1.0, strictness)
    # The old subsets' values would mislead the flow.
    kept = training.thinned(REVALUED, context.random)
    return kept.revalued(evaluator.surrogate(kept.x).log_density)


def checked_after_a_round(training: TrainingSet, modes: Mixture, context: Context) -> TrainingSet:
    """Those of the tempering only guided, and are replaced in any case."""
    evaluator = context.evaluator
    if not evaluator.can_use_subsets or (evaluator.strictness and not evaluator.uses_subsets):
        return training
    points = training.spread(HELD_OUT, _WIDE, modes, context.random)
    if evaluator.uses_subsets:
        doubtful = doubtful_points(training, context)
        points[: len(doubtful)] = doubtful
    if evaluator.strictness and not _fail_at(points, context):
        return training
    return renewed(training, modes, max(evaluator.strictness, 1), context, points[: HELD_OUT // 2])


def checked_at_large_weights(
    training: TrainingSet, modes: Mixture, exact: TrainingSet, context: Context
) -> TrainingSet:
    """If the subsets are the cause of those, among the ``exact`` draws, they are made stricter."""
    evaluator = context.evaluator
    # An error that all the heaviest share shows only beside some ordinary points.
    heaviest = exact.x[np.argsort(-exact.weights)[: HELD_OUT // 2]]
    points = np.concatenate([heaviest, context.random.choice(exact.x, HELD_OUT // 2)])
    if evaluator.uses_subsets and _fail_at(points, context):
        return renewed(training, modes, evaluator.strictness + 1, context, heaviest)
    return training


def doubtful_points(training: TrainingSet, context: Context) -> np.ndarray:
    """The draws that would weigh most if the subsets were as far too low as they may be.

    Where a subset is too low no draw has much weight, so ordinary draws would never show that.
    """
    rows = np.flatnonzero((training.weights > 0) & np.isfinite(training.log_density))
    rows = rows[np.argsort(-training.weights[rows])[:REVALUED]]
    points, log_density, weights = (array[rows] for array in training)
    if not len(points):
        return points
    rises = context.evaluator.at_the_highest(points) - log_density
    return points[np.argsort(-rises - np.log(weights))[: HELD_OUT // 2]]


def _fail_at(points: np.ndarray, context: Context) -> bool:
    """These are their worst points, so they may have twice the misfit of new ones at any point."""
    return context.evaluator.misfit(points, 1.0) > 2 * MOST_MISFIT
