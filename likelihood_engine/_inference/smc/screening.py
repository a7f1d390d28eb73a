"""A cheap test of very many starting points, for the few that lead to an unknown mode.

Each point takes Newton's steps with the nearest known mode's covariance in place of its own
Hessian. If it belongs to that mode it arrives in a few steps, and is dropped, as in the clustering
methods of global optimisation (Törn and Žilinskas, 1989). Those that are left deserve a full climb.
"""

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import norm

from ..particles import Valued
from ..proposals.mixture import Mixture
from .newton import LENGTHS, SPACING
from .tuning import BATCH, FIRST_BATCHES, Context

_STEPS_FOR_ALL = 2
"""After these, each step keeps at most half of the points, which bounds the cost."""


def stray_points(known: Mixture, context: Context) -> Valued:
    """Draws of the prior that have climbed a while, and have not come to a ``known`` mode."""
    tuning = context.tuning.search
    random = context.random
    calls = (_STEPS_FOR_ALL + 1) * (known.size + len(LENGTHS))
    count = min(tuning.most_screened, int(tuning.budget / calls / context.work_of_a_search_call))
    together = FIRST_BATCHES * BATCH
    fewest = BATCH // 2
    if count < together:
        return np.zeros((0, known.size)), np.zeros(0)
    # So many draws of a Gamma or a Dirichlet would take longer than the climb, so a few are mixed.
    rows = random.integers(together, size=(count, known.size))
    points = np.take_along_axis(context.prior_draws(together), rows, axis=0)
    values = context.evaluator.searching(points)
    edge = known.log_density(known.draw(fewest, random)).min()

    steps = 0
    while count >= fewest:
        # A narrow mode's points are the lowest on the way, so their height must not decide. This
        # is how far each stands above the normal density of the nearest known mode.
        distances = known.distances(points)
        surprise = values + distances.min(axis=1) / 2
        is_stray = np.isfinite(values) & (known.log_density_from(distances) < edge)
        order = np.argsort(-surprise)
        kept = order[is_stray[order]][:count]
        if not len(kept):
            return points[:0], values[:0]
        batches = np.array_split(kept, 1 + len(kept) // together)
        moved = [_step(points[rows], values[rows], known, context) for rows in batches]
        points, values = map(np.concatenate, zip(*moved))
        steps += 1
        if steps >= _STEPS_FOR_ALL:
            count //= 2
    return points, values


@np.errstate(all="ignore")
def _step(points: np.ndarray, values: np.ndarray, known: Mixture, context: Context) -> Valued:
    """It is taken in the bounded parameters themselves. Far from a mode, probits flatten out."""
    density = context.evaluator.density
    count, size = points.shape
    is_probit = np.array(density.prior.is_probit)

    def after(steps: np.ndarray) -> Valued:
        """For several steps from each point. None goes over half way to a bound."""
        moved = points[:, None] + steps
        shares = ndtr(points[:, None, is_probit])
        inside = np.clip(shares + steps[..., is_probit], shares / 2, (1 + shares) / 2)
        moved[..., is_probit] = ndtri(inside)
        moved = np.nan_to_num(moved)
        return moved, context.evaluator.searching(moved.reshape(-1, size)).reshape(count, -1)

    slopes = np.where(is_probit, norm.pdf(known.means), 1)
    roots = (slopes[:, :, None] * known.factors)[known.components_of(points)]
    rises = after(SPACING * roots.swapaxes(1, 2))[1] - values[:, None]
    gradient = np.where(np.isfinite(rises), rises, 0) / SPACING
    step = np.einsum("nij,nj->ni", roots, gradient)
    tried, heights = after(LENGTHS[:, None] * step[:, None])
    best = np.arange(count), heights.argmax(axis=1)
    is_better = heights[best] > values
    return np.where(is_better[:, None], tried[best], points), np.maximum(heights[best], values)
