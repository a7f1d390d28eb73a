"""The particle sampler from top to bottom. Each stage takes a step, and gives the stage to follow.

Only the leading process has them.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np

from ..._messages import listing
from ..._posterior import HELD_OUT, MOST_MISFIT, TRAINING, EarlierDraws
from ..diagnostics import MOST_PARETO_K
from ..particles import Particles
from ..proposals.fitting import MOST_COMPONENTS, fit, with_missed_modes
from ..proposals.mixture import WIDENING, Mixture
from ..proposals.training import MOST_KEPT, TrainingSet
from . import earlier, search
from .adaptation import Adaptation
from .importance import GOING_ON, LEAST_DRAWS, Round, best_ratio, ratio_to_dilute, weigh
from .probes import counted_calls
from .search import Optimised
from .subsets import REVALUED
from .tempering import PriorShare, Tempering, share_of_the_prior
from .tuning import BATCH, FIRST_BATCHES, Context

_AMPLE = 0.9
"""While calls are cheap, the last round goes on until its draws are worth this share."""
_LETDOWN = 0.3
"""The last round's proposal is fitted again if it has less than this share of what it promised."""
_CALLS_FOR_SUBSETS = TRAINING + 2 * HELD_OUT + REVALUED


class Findings(NamedTuple):
    """What the stages before the adaptation have to report."""

    prior_share: PriorShare
    searched: int
    has_modes_left: bool


class Outcome(NamedTuple):
    draws: Round
    findings: Findings


def first_subsets(context: Context) -> np.ndarray:
    """Fit them to the prior. Gives some of its draws, the nearest to being usable first."""
    evaluator = context.evaluator
    count = 2 * HELD_OUT
    points = context.prior_draws(2 * count)
    places = evaluator.density.prior.places
    if stuck := [name for name, place in places.items() if (points == points[0])[:, place].all()]:
        raise ValueError(
            f"The prior of {listing(stuck)} gives the same draw every time, and the particle "
            'sampler starts from its draws. Mend its sample method, or use sampler="nuts".'
        )
    points = points[np.argsort(evaluator.exact(points).distance, kind="stable")[:count]]
    if evaluator.can_use_subsets:
        evaluator.fit_subsets(context.random.permutation(points), 0.0, 0)
    return points


@dataclasses.dataclass
class OptimisationStage:
    """Draws of the prior climb to their maxima, and the tempering's start is chosen."""

    name: ClassVar[str] = "optimisation"
    earlier_points: np.ndarray | None = None
    """Those that an earlier run has reached, to begin from in place of the prior."""
    prior_share: PriorShare | None = None
    """What that run has found."""
    earlier: EarlierDraws | None = None
    """Of a result that the user gave, which may be of another posterior."""

    def step(self, context: Context) -> "Stage":
        evaluator = context.evaluator
        random = context.random
        count = FIRST_BATCHES * context.particles
        drawn = evaluator.surrogate(context.prior_draws(count))
        # Where calls are cheap, a shorter way would save little and see less.
        if self.earlier and evaluator.uses_subsets:
            return self._from_earlier(self.earlier, drawn, context)
        optimised = search.optimise(drawn, context)
        start = self._start(optimised, context)
        if start is not None:
            if evaluator.can_use_subsets:
                evaluator.fit_subsets(start.draw(TRAINING + HELD_OUT, random), 1.0, 0)
            drawn = evaluator.surrogate(start.draw(count, random)).relative_to(start)
        tempering = Tempering.start(drawn, context.tuning.tempering, random)
        prior_share = self.prior_share or (PriorShare(1.0, 0.0) if start else None)
        return TemperingStage(tempering, optimised, start, prior_share, earlier=self.earlier)

    def _from_earlier(self, draws: EarlierDraws, drawn: Particles, context: Context) -> "Stage":
        """``drawn`` are from the prior, which the subsets still suit."""
        evaluator = context.evaluator
        tuning = context.tuning.tempering
        of_the_prior = evaluator.ledger.subset_fit
        prior_share = share_of_the_prior(drawn, evaluator.surrogate, tuning, context.random)
        optimised = search.optimise(drawn, context, earlier.region_of(draws, context))
        start = earlier.start_of_the_tempering(draws, context)
        if start is None or np.isnan(prior_share.kept):
            assert of_the_prior
            evaluator.fit_subsets(*of_the_prior)
            return OptimisationStage()
        points = start.draw(len(drawn.x) // 2, context.random)
        near = evaluator.surrogate(points).relative_to(start)
        tempering = Tempering.start(near, tuning, context.random)
        return TemperingStage(tempering, optimised, start, prior_share, earlier=draws)

    def _start(self, optimised: Optimised, context: Context) -> Mixture | None:
        if (points := self.earlier_points) is not None:
            distinct = len(np.unique(points, axis=0))
            return fit(points, np.ones(len(points)), distinct / 2).widened(WIDENING)
        if context.evaluator.density.likelihood.has_a_limit:
            return None  # Only the way from the prior shows how much of it the limit keeps.
        return search.distant_posterior(optimised.maxima, context)

    def most_calls(self, context: Context) -> int:
        """That the next step can make on all the samples."""
        return 2 * FIRST_BATCHES * context.particles + _for_subsets(context)

    def label(self, wanted: int) -> str:
        return "searching for modes"


@dataclasses.dataclass
class TemperingStage:
    name: ClassVar[str] = "tempering"
    tempering: Tempering
    optimised: Optimised
    start: Mixture | None = None
    """The density at an inverse temperature of zero, if that is not the prior."""
    prior_share: PriorShare | None = None
    """It is known beforehand in that case."""
    earlier: EarlierDraws | None = None

    def _evaluated(self, points: np.ndarray, context: Context) -> Particles:
        particles = context.evaluator.surrogate(points)
        return particles.relative_to(self.start) if self.start else particles

    def step(self, context: Context) -> "Stage":
        tempering = self.tempering
        tuning = context.tuning.tempering
        random = context.random
        proposed = self._evaluated(tempering.propose(random), context)
        tempering.accept(proposed, random)
        if not tempering.has_mixed(tuning):
            return self
        if tempering.is_at_the_posterior:
            return self._with_all_modes(context)
        tempering.next_stage(tuning, random)
        if context.evaluator.uses_subsets and tempering.has_stalled:
            # The way on may lie through samples that the subsets lack, so all starts again.
            context.evaluator.fit_subsets(proposed.x[:0], 0.0, 0)
            return OptimisationStage()
        if tempering.has_stalled:
            particles = tempering.chains.shaped(-1)
            reason = context.evaluator.blame(particles.x[np.argmin(particles.distance)])
            raise ValueError(f"No part of the prior is usable. At the best point tried, {reason}")
        if context.evaluator.ledger.subset_fit:
            self._keep_subsets_fit(context)
        return self

    def _keep_subsets_fit(self, context: Context) -> None:
        """At a new temperature, fit them again if they no longer suit the particles."""
        evaluator = context.evaluator
        tempering = self.tempering
        starts = tempering.chains.shaped(-1).x
        points = context.random.permutation(starts)[: TRAINING // 2 + HELD_OUT]
        if evaluator.uses_subsets:
            misfit = evaluator.misfit(points[:HELD_OUT], tempering.inverse_temperature)
            is_due = misfit > MOST_MISFIT
        else:  # None was good enough, so the next tries come ever more seldom.
            is_due = tempering.stages.bit_count() == 1
        if is_due:
            evaluator.fit_subsets(points, tempering.inverse_temperature, 0)
            tempering.revalue(self._evaluated(starts, context))

    def _with_all_modes(self, context: Context) -> "AdaptationStage":
        independent = 2 * len(self.tempering.chains.x)
        moved = self.tempering.moved
        weights = np.full(len(moved.x), 1 / len(moved.x))
        mixture = fit(moved.x, weights, independent)
        mixture = with_missed_modes(mixture, moved.x, weights, moved.log_density, independent)
        optimised = self.optimised
        if context.evaluator.can_use_subsets:
            log_whole = np.median(moved.log_density - mixture.log_density(moved.x))
            optimised = search.confirmed(optimised, log_whole, context)
        modes = search.all_modes(moved, mixture.evened(), optimised, context)

        findings = Findings(
            self.prior_share or self.tempering.prior_share(),
            optimised.searched,
            has_modes_left=modes.added > MOST_COMPONENTS,
        )
        training = TrainingSet.of_all(*modes.draws).scaled(independent)
        adaptation = Adaptation.start(modes.mixture, training, context)
        if self.earlier:
            earlier.inform(adaptation, self.earlier, context)
        return AdaptationStage(adaptation, findings)

    def most_calls(self, context: Context) -> int:
        of_earlier = len(self.earlier.x) if self.earlier else 0
        to_confirm = len(self.optimised.maxima.x) if context.evaluator.can_use_subsets else 0
        return 2 * context.particles + of_earlier + to_confirm + _for_subsets(context)

    def label(self, wanted: int) -> str:
        if not (inverse_temperature := self.tempering.inverse_temperature):
            return "exploring the prior"
        return f"tempering, at an inverse temperature of {inverse_temperature:.2g}"


@dataclasses.dataclass
class AdaptationStage:
    name: ClassVar[str] = "adaptation"
    adaptation: Adaptation
    findings: Findings
    best: Round | None = None
    """Of its rounds that had no subset, in case the calls run out."""

    def step(self, context: Context) -> "Stage":
        adaptation = self.adaptation
        evaluator = context.evaluator
        adaptation.keep_subsets_fit(context)
        trial = adaptation.trial(context)
        if not evaluator.uses_subsets:
            exact = Round.empty(trial.x.shape[1], trial.unreached)
            exact = exact.extended(trial.x, trial.log_density, trial.log_weights)
            self.best = better(self.best, exact)
        if not adaptation.will_do(trial, context):
            adaptation.improve(trial, context)
            return self
        if evaluator.can_use_subsets and not evaluator.strictness:
            return self
        ratio = 1.0
        if evaluator.uses_subsets and adaptation.efficiency:
            ratio = best_ratio(trial.log_weights, evaluator.surrogate_work)
        # None of the draws that have chosen this proposal count, or they would bias the evidence.
        return SamplingStage(self, Round.empty(trial.x.shape[1], trial.unreached), ratio)

    def most_calls(self, context: Context) -> int:
        draws = self.adaptation.draws(context, uses_subsets=False)
        return draws + counted_calls(context) + _for_subsets(context)

    def label(self, wanted: int) -> str:
        return "adapting the proposal"


@dataclasses.dataclass
class SamplingStage:
    """The last round. Nothing here depends on the draws asked for, so an extension is exact."""

    name: ClassVar[str] = "sampling"
    before: AdaptationStage
    draws: Round
    ratio: float
    """The candidates for each exact call, while no weight stands out."""
    review_at: int = LEAST_DRAWS // 2
    """The number of draws at which the proposal is next judged."""

    def step(self, context: Context) -> "Stage":
        adaptation = self.before.adaptation
        draws = self.draws
        if len(draws.x) < self.review_at:
            sizes = [_batch(context) // 2] * 2
            ratio = ratio_to_dilute(draws, self.ratio, context.evaluator.surrogate_work)
            self.draws = weigh(draws, adaptation.proposal, sizes, ratio, context)
            return self
        self.review_at = 2 * len(draws.x)
        # Exact calls that a faultless subset had chosen would all have one weight.
        promised = 1.0 if self.ratio > 1 else adaptation.efficiency
        if draws.effective and draws.efficiency < _LETDOWN * promised:
            # Only the draws to come are from the new proposal. To drop those so far, because they
            # have met a large weight, would leave the evidence too low.
            adaptation.learn_from(draws.training_set, draws.log_evidence, context)
            self.ratio = self.ratio if context.evaluator.uses_subsets else 1.0
        return self

    def is_enough(self, wanted: int, context: Context) -> bool:
        """While calls are quick beside the start-up, it goes on until no weight stands out."""
        if not self.draws.is_enough(wanted):
            return False
        cheap_calls = context.tuning.search.budget / context.evaluator.density.work
        has_a_heavy_tail = self.draws.pareto_k > MOST_PARETO_K
        if has_a_heavy_tail and len(self.draws.x) < min(cheap_calls, MOST_KEPT):
            return False
        is_long = len(self.draws.x) >= min(cheap_calls, GOING_ON * wanted)
        return is_long or self.draws.effective_among(wanted) >= _AMPLE * wanted

    def most_calls(self, context: Context) -> int:
        return max(_batch(context), _for_subsets(context))

    def label(self, wanted: int) -> str:
        label = f"{self.draws.effective_among(wanted):.0f} of {wanted} effective draws"
        if self.draws.effective and self.draws.is_led_by_one_weight:
            return f"{label}, while one large weight is diluted"
        return label


Stage = OptimisationStage | TemperingStage | AdaptationStage | SamplingStage


def outcome_of(stage: Stage, wanted: int) -> Outcome | None:
    """The last round if it is enough, and otherwise the best."""
    if isinstance(stage, SamplingStage):
        is_enough = stage.draws.is_enough(wanted)
        draws = stage.draws if is_enough else better(stage.before.best, stage.draws)
        return Outcome(draws, stage.before.findings) if draws else None
    if isinstance(stage, AdaptationStage) and stage.best:
        return Outcome(stage.best, stage.findings)
    return None


def better(*rounds: Round | None) -> Round | None:
    with_weight = [draws for draws in rounds if draws and draws.effective]
    return max(with_weight, key=lambda draws: draws.effective, default=None)


def _for_subsets(context: Context) -> int:
    return _CALLS_FOR_SUBSETS if context.evaluator.can_use_subsets else 0


def _batch(context: Context) -> int:
    """The exact calls of a step of the last round."""
    return FIRST_BATCHES * BATCH if context.has_cheap_calls else BATCH // 2
