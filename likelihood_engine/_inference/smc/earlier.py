"""What the draws of an earlier result save a run. They never count among the new draws.

No weight of theirs can show a region that the old posterior lacked, as where an outlier has gone or
a prior is wider. So particles move under the new density, and draws of the prior still climb in
search of other modes. The old draws spare most of the way from the prior, the end of each climb
that comes among them, and the rounds in which the proposal would learn the posterior's shape.
"""

import numpy as np

from ..._posterior import HELD_OUT, TRAINING, EarlierDraws
from ..covariance import draws_for_a_covariance
from ..proposals.fitting import fit
from ..proposals.mixture import Mixture
from ..proposals.training import TrainingSet
from .adaptation import Adaptation
from .newton import Region
from .subsets import REVALUED, renewed
from .tuning import Context

_OUTLYING = 0.01
"""The share of the old draws that counts as outside their region."""


def _reweighted(earlier: EarlierDraws, context: Context) -> TrainingSet | None:
    """By the ratio of the likelihoods, if they are then worth enough to fit a density to.

    The old prior is not known. A change in its shape only leaves more for the later stages to do.
    """
    new = context.evaluator.surrogate(earlier.x)
    log_ratios = np.where(np.isnan(old := earlier.log_likelihood), 0.0, new.log_likelihood - old)
    log_weights = np.where(new.log_density > -np.inf, log_ratios, -np.inf)
    if not np.isfinite(log_weights).any():
        return None
    draws = TrainingSet.of_draws(new.x, new.log_density, log_weights)
    return draws if draws.weights.sum() > draws_for_a_covariance(new.x.shape[1]) else None


def region_of(earlier: EarlierDraws, context: Context) -> Region:
    """Tells whether each of some points lies among the old draws."""
    x = earlier.spread(REVALUED).x
    mixture = fit(x, np.ones(len(x)), len(x))
    least = np.quantile(mixture.log_density(x), _OUTLYING)
    return lambda points: mixture.log_density(points) > least


def start_of_the_tempering(earlier: EarlierDraws, context: Context) -> Mixture | None:
    """A fit to the old draws under the new density, if they are of use. Subsets then suit them."""
    points = context.random.choice(earlier.x, TRAINING + HELD_OUT)
    context.evaluator.fit_subsets(points, 1.0, 1)
    draws = _reweighted(earlier.spread(REVALUED), context)
    return draws and draws.mixture()


def inform(adaptation: Adaptation, earlier: EarlierDraws, context: Context) -> None:
    """Fit the first proposal to the old draws too."""
    if context.evaluator.can_use_subsets and not context.evaluator.strictness:
        adaptation.training = renewed(adaptation.training, adaptation.defensive, 1, context)
    if draws := _reweighted(earlier, context):
        adaptation.begin_from(draws, context)
