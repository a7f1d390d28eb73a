"""The search for modes that tempering would miss.

A narrow mode holds almost none of a tempered target until the very end, so no particle finds it.
But a point anywhere in its basin can climb to it. Some draws of the prior are followed all the way
to their maxima. Where calls are cheap, very many more are screened. Each maximum is then weighed by
importance sampling.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from ..._posterior import HELD_OUT, TRAINING, starts_in_boxes
from ..covariance import draws_for_a_covariance
from ..particles import Particles, Valued, are_parted
from ..proposals import em
from ..proposals.fitting import MOST_COMPONENTS, STANDS_OUT, one_component
from ..proposals.mixture import Mixture
from ..proposals.training import TrainingSet
from ..weights import NEGLIGIBLE, clipped, effective_size, log_mean_exp
from . import newton
from .newton import Maxima, Region
from .screening import stray_points
from .tuning import BATCH, Context

_FIRST_STEP = 0.1
"""Of the prior's width."""
_MOST_DISAPPOINTMENTS = 3
"""Maxima in a row that prove to be no new modes."""
_FITTING_ROUNDS = 12


class Optimised(NamedTuple):
    maxima: Maxima
    searched: int
    """How many draws of the prior have been followed to a maximum."""
    widths: np.ndarray
    """Of the prior."""


class Modes(NamedTuple):
    """All that are known."""

    mixture: Mixture
    log_mass: float
    draws: list[TrainingSet]
    """Of each. The weights of them all add up to 1."""
    tops: Valued
    added: int = 0
    """Those that the search has added, and that a valley parts from the rest."""


class Weighed(NamedTuple):
    """The part of the posterior that a component has more of than the known modes."""

    component: Mixture
    log_mass: float
    draws: TrainingSet
    efficiency: float


def optimise(drawn: Particles, context: Context, is_known: Region | None = None) -> Optimised:
    """From the first of those draws of the prior that have any likelihood.

    A climb that comes to a point which ``is_known`` stops, and gives no maximum.
    """
    tuning = context.tuning.search
    size = drawn.x.shape[1]
    budget = tuning.budget_with_subsets if context.evaluator.uses_subsets else tuning.budget
    affordable = budget / context.work_of_a_search_call / newton.usual_calls(size)
    count = min(max(int(affordable), tuning.fewest_starts), tuning.most_starts)
    # A climb from beyond a tapered variance limit would spend most of its calls on getting inside.
    ranked = drawn.at(np.argsort(drawn.distance > 0, kind="stable"))
    of_the_prior = ranked.x[ranked.log_density > -np.inf][:count]
    widths = np.subtract(*np.quantile(drawn.x, ndtr([1, -1]), axis=0)) / 2 + 1e-100
    maxima = _maximise(of_the_prior, np.diag(_FIRST_STEP * widths), context, is_known)
    searched = int(maxima.has_converged.sum())
    if is_known and len(maxima.x):
        maxima = maxima.at(~is_known(maxima.x))
    if 2 * searched < count and not context.evaluator.uses_subsets:
        # The draws of a vague prior can be too absurd to climb from.
        boxes = starts_in_boxes(2 * tuning.fewest_starts, size, context.random)
        more = _maximise(boxes, _FIRST_STEP * np.eye(size), context)
        maxima = Maxima(*map(np.concatenate, zip(maxima, more)))
    return Optimised(maxima, searched, widths)


def _maximise(
    starts: np.ndarray, roots: np.ndarray, context: Context, is_known: Region | None = None
) -> Maxima:
    eps = float(np.finfo(context.evaluator.density.likelihood.dtype).eps)
    return newton.maximise(context.evaluator.searching, starts, roots, eps, is_known)


def distant_posterior(maxima: Maxima, context: Context) -> Mixture | None:
    """A fit to the heaviest mode, if tempering from the prior would take very many stages."""
    maxima = maxima.at(maxima.has_converged)
    if not len(maxima.x):
        return None
    best = int(np.argmax(maxima.log_masses))
    log_likelihood = context.evaluator.surrogate(maxima.x[[best]]).log_likelihood[0]
    information = log_likelihood - maxima.x.shape[1] / 2 - maxima.log_masses[best]
    if information < context.tuning.search.most_information:
        return None
    weighed = _weighed(maxima.laplace(best), None, context)
    is_fair = weighed.efficiency > context.tuning.adaptation.fair_efficiency
    return weighed.component if is_fair else None


def confirmed(optimised: Optimised, log_whole: float, context: Context) -> Optimised:
    """Without the climbs that ended where only a subset is high, which exact calls show.

    ``log_whole`` is a rough log of the posterior's mass.
    """
    maxima = optimised.maxima
    if not len(maxima.x):
        return optimised
    exact = maxima._replace(log_density=context.evaluator.exact(maxima.x).log_density)
    # One whose mass is about as the subset said stays, since a better subset may lead higher.
    is_real = _may_matter(exact.log_masses, np.minimum(maxima.log_masses, log_whole))
    misled = int(maxima.has_converged[~is_real].sum())
    return optimised._replace(maxima=exact.at(is_real), searched=optimised.searched - misled)


def all_modes(
    tempered: Particles, mixture: Mixture, optimised: Optimised, context: Context
) -> Modes:
    """Those of the tempered particles, which the ``mixture`` covers, and any others."""
    maxima = optimised.maxima
    if context.evaluator.uses_subsets and len(maxima.x):
        maxima = _under_subsets_that_suit(maxima, tempered, mixture, context)
    # If the mixture fits badly this mass comes out low, and no new mode is passed over for that.
    points = mixture.draw(2 * BATCH, context.random)
    log_mass = log_mean_exp(context.evaluator.searching(points) - mixture.log_density(points))
    draws = TrainingSet(
        tempered.x, tempered.log_density, np.full(len(tempered.x), 1 / len(tempered.x))
    )
    modes = Modes(mixture, max(log_mass, -1e300), [draws], (tempered.x, tempered.log_density))
    modes = _with_maxima(modes, maxima, optimised.widths, context)

    return modes if context.evaluator.uses_subsets else _screened(modes, optimised.widths, context)


def _screened(modes: Modes, widths: np.ndarray, context: Context) -> Modes:
    """With any that very many draws of the prior lead to."""
    points, values = stray_points(modes.mixture, context)
    # One new mode can take all the finalists, so the rest are ranked again once it is known.
    while len(points) and modes.added <= MOST_COMPONENTS:
        order = np.argsort(modes.mixture.log_density(points) - values)
        finalists, rest = np.split(order, [MOST_COMPONENTS])
        maxima = _maximise(points[finalists], np.diag(_FIRST_STEP * widths), context)
        before = modes.added
        modes = _with_maxima(modes, maxima, widths, context)
        if modes.added == before:
            break
        points = points[rest]
        values = values[rest]
    return modes


def _under_subsets_that_suit(
    maxima: Maxima, tempered: Particles, mixture: Mixture, context: Context
) -> Maxima:
    """The subsets suit the particles, and may lack the very samples that make another mode."""
    is_heavy = _may_matter(maxima.log_masses, maxima.log_masses.max())
    is_outside = mixture.log_density(maxima.x) < mixture.log_density(tempered.x).min()
    if len(outside := np.flatnonzero(is_heavy & is_outside)):
        half = (TRAINING + HELD_OUT) // 2
        random = context.random
        near = [maxima.laplace(int(index)).draw(1, random) for index in np.resize(outside, half)]
        points = np.concatenate([*near, random.choice(tempered.x, half)])
        context.evaluator.fit_subsets(random.permutation(points), 1.0, 0)
        again = _maximise(maxima.x[outside], maxima.roots[outside], context)
        maxima = Maxima(*map(np.concatenate, zip(maxima.at(~is_outside), again)))
    if not len(maxima.x):
        return maxima
    return maxima._replace(log_density=context.evaluator.searching(maxima.x))


def _with_maxima(modes: Modes, maxima: Maxima, widths: np.ndarray, context: Context) -> Modes:
    """The heaviest first, until several in a row have proved to be no new modes."""
    disappointments = 0
    log_masses = maxima.log_masses
    while disappointments < _MOST_DISAPPOINTMENTS and modes.added <= MOST_COMPONENTS:
        excess = maxima.log_density - modes.mixture.log_density(maxima.x) - modes.log_mass
        is_open = (excess > STANDS_OUT) & _may_matter(log_masses, modes.log_mass)
        if not is_open.any():
            break
        best = int(np.argmax(np.where(is_open, log_masses, -np.inf)))
        weighed = _weighed(maxima.laplace(best), modes, context)
        log_masses[_are_of_one_mode(maxima, best)] = -np.inf
        before = modes.added
        if weighed.log_mass > modes.log_mass + np.log(NEGLIGIBLE):
            top = maxima.x[[best]], maxima.log_density[[best]]
            modes = _with_a_mode(modes, weighed, top, widths, context)
        disappointments = 0 if modes.added > before else disappointments + 1
    return modes


def _may_matter(rough_log_mass: Any, log_whole: Any) -> Any:
    """A rough estimate, such as Laplace's, can be too low by as much as makes a mass negligible."""
    return rough_log_mass > log_whole + 2 * np.log(NEGLIGIBLE)


def _are_of_one_mode(maxima: Maxima, index: int) -> np.ndarray:
    """Whether each lies among that one's draws, and is not far higher, as a core would be."""
    is_near = maxima.laplace(index).distances(maxima.x)[:, 0] < 2 * maxima.x.shape[1]
    is_near[index] = True
    return is_near & (maxima.log_density < maxima.log_density[index] + STANDS_OUT)


def _with_a_mode(
    modes: Modes, new: Weighed, top: Valued, widths: np.ndarray, context: Context
) -> Modes:
    log_mass = float(np.logaddexp(modes.log_mass, new.log_mass))
    old_share, new_share = np.exp([modes.log_mass - log_mass, new.log_mass - log_mass])
    if not _may_matter(modes.log_mass, log_mass):
        # The particles have stayed in a phase that holds nothing of the posterior.
        return Modes(new.component, new.log_mass, [new.draws], top, modes.added + 1)
    # A part of a known mode, such as a funnel's neck, is kept but calls for no more search.
    is_new = bool(are_parted(top, modes.tops, widths, context.evaluator.searching)[0])
    return Modes(
        modes.mixture.blended(new.component, 1 / (1 + len(modes.mixture.weights))),
        log_mass,
        [*(draws.scaled(old_share) for draws in modes.draws), new.draws.scaled(new_share)],
        (np.concatenate([modes.tops[0], top[0]]), np.append(modes.tops[1], top[1])),
        modes.added + is_new,
    )


def _weighed(component: Mixture, known: Modes | None, context: Context) -> Weighed:
    """By population Monte Carlo (Cappé et al., 2008), from a first guess of the component."""
    count = BATCH * (1 + context.batches_for_a_covariance)
    for number in range(_FITTING_ROUNDS):
        points = component.draw(count, context.random)
        log_density = context.evaluator.searching(points)
        log_proposal = component.log_density(points)
        if known:
            log_proposal = np.logaddexp(log_proposal, known.mixture.log_density(points))
        log_weights = log_density - log_proposal
        if not (log_weights > -np.inf).any():
            weighed = Weighed(component, -np.inf, TrainingSet.of_values(points, log_density), 0.0)
            component = component.widened(1 / 2)
            continue
        log_weights = clipped(log_weights)
        draws = TrainingSet(points, log_density, softmax(log_weights))
        efficiency = effective_size(draws.weights) / count
        weighed = Weighed(component, log_mean_exp(log_weights), draws, efficiency)
        is_hopeless = known and number > 1 and not _may_matter(weighed.log_mass, known.log_mass)
        if efficiency > context.tuning.adaptation.good_efficiency or is_hopeless:
            break
        # So many of the largest weights are made equal that a fit has enough draws.
        weights = softmax(clipped(log_weights, 2 * draws_for_a_covariance(component.size)))
        component = _refitted(component, points, weights)
    return weighed


def _refitted(component: Mixture, points: np.ndarray, weights: np.ndarray) -> Mixture:
    """In its own coordinates, so that few points shrink the fit towards its present shape."""
    mean = component.means[0]
    factor = component.factors[0]
    white = np.linalg.solve(factor, (points - mean).T).T
    independent = effective_size(weights)
    fitted = em.refine(one_component(white, weights, independent), white, weights, independent)
    return fitted._replace(means=mean + fitted.means @ factor.T, factors=factor @ fitted.factors)
