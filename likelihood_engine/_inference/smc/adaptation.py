"""Adaptive importance sampling (Cappé et al., 2008): each round's draws improve the proposal."""

import concurrent.futures
import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..._posterior import HELD_OUT, MOST_MISFIT, TRAINING
from ..proposals.fitting import fit, grow, refine
from ..proposals.flow import Flow
from ..proposals.mixture import Mixture
from ..proposals.proposal import Proposal
from ..proposals.refinement import refined
from ..proposals.training import TrainingSet
from ..proposals.triangular import TriangularMap
from ..proposals.triangular_fit import fit_triangular_map
from ..weights import clipped, effective_size, log_mean_exp, resample
from .probes import probe
from .tuning import AdaptationTuning, Context

_BATCHES = 3
"""Of a round. Each is drawn while the devices weigh the one before."""
_COORDINATES_OF_A_ROUND = 32
"""A round has its usual draws again for every so many coordinates."""
_MOST_GROWTH = 3
"""Of a round with subsets, and of the flow's training, over their first sizes."""
_HOPEFUL = 0.15
_ROUNDS_WITHOUT_A_FLOW = 3
"""Training a flow takes seconds. From that efficiency, so many rounds may show it needless."""
_LITTLE_UNREACHED = 0.001
"""The share of the posterior that a proposal may lack, and still do."""
_IN_A_FUNNEL = 0.02
"""A proposal that lacks more is taken to end in a funnel."""
WIDENING = 1.3
"""Of a fit to draws that may be too narrow."""
_BROAD_SHARE = 0.4
"""That of one such component for all the draws, in the defensive mixture."""
_MAPS_SHARE = 0.25
"""That of the triangular map, in the first round."""
_TEMPERED_WORTH = 0.25
"""What a tempered particle counts for, beside a draw of a round."""
_MOST_BREADTH = 0.4
_LEAST_BREADTH = 0.1
"""The flow's, at an efficiency of zero and at one that will do."""
_TRAINING_STEPS = 1250
"""Of the flow, at first. It trains for longer as the rounds go on."""
_FLOOR = 5.0
"""Where the posterior is so far below the mixture, in the log, the flow need not follow it."""
_ROOM = 0.3
"""The flow is to leave that much room, in the log, for parts of the posterior not yet seen."""
_MOST_PRIORITY = 6.0
"""The flow trains on a point once more for each nat by which it is underrated, up to this."""
_WIDE = 0.7
"""A subset has to fit in the tails too, so it is made for the posterior to this power."""
REVALUED = 1024
"""The draws that get new values when the density changes."""


class Trial(NamedTuple):
    """A round of draws from one proposal, weighed by the surrogate."""

    x: np.ndarray
    log_density: np.ndarray
    log_proposal: np.ndarray
    unreached: float
    """The share of the posterior whose weight is well above that of every draw."""

    @property
    def log_weights(self) -> np.ndarray:
        return self.log_density - self.log_proposal


@dataclasses.dataclass
class Adaptation:
    proposal: Proposal
    training: TrainingSet
    defensive: Mixture
    """It has every mode that has been found. Each refit starts from it and keeps a share of it."""
    rounds: int = 0
    spent: int = 0
    """The draws of all those."""
    efficiency: float = 0.0
    """That of the latest."""
    has_earlier_draws: bool = False
    """With so many from the start, further rounds would not mend a mixture that fits badly."""

    @classmethod
    def start(cls, defensive: Mixture, training: TrainingSet, context: Context) -> "Adaptation":
        """Tempered particles are too narrow as a rule.

        So the first round is drawn more broadly, and its draws soon outweigh them.
        """
        draws = training.draws(context.random)
        mixture = _defence(defensive, _broad(draws))
        triangular = _triangular_map(draws, context.tuning.adaptation)
        shares = np.array([1 - _MAPS_SHARE, _MAPS_SHARE] if triangular else [1.0])
        proposal = Proposal(shares, mixture, triangular)
        return cls(proposal, training.scaled(_TEMPERED_WORTH), defensive)

    def begin_from(self, earlier: TrainingSet, context: Context) -> None:
        """Before the first round, take in the reweighted draws of an earlier run."""
        self.training = self.training.joined(earlier)
        self.has_earlier_draws = True
        draws = self.training.draws(context.random)
        # They may hold a mode that this run's own search has missed.
        most = context.tuning.tempering.most_components
        fitted = fit(draws.x, draws.weights, draws.weights.sum(), most)
        self.defensive = self.defensive.blended(fitted, 1 / 2)
        triangular = _triangular_map(draws, context.tuning.adaptation)
        self.proposal = Proposal(self.proposal.shares, self.defensive, triangular)

    def draws(self, tuning: AdaptationTuning, uses_subsets: bool) -> int:
        """Of the next round. Rounds grow, as a posterior that needs many is a hard one.

        Where calls cost more than a refit, though, more rounds gain more than larger ones.
        """
        growth = min(1 + self.rounds, _MOST_GROWTH) if uses_subsets else 1 + self.rounds
        return tuning.first_draws * (1 + self.defensive.size // _COORDINATES_OF_A_ROUND) * growth

    def is_spent(self, tuning: AdaptationTuning) -> bool:
        return self.spent >= tuning.most_rounds * self.draws(tuning, uses_subsets=True)

    def trial(self, context: Context) -> Trial:
        """The next round. Its draws, and what chains from them meet, join the training set."""
        evaluator = context.evaluator
        random = context.random
        size = self.draws(context.tuning.adaptation, evaluator.uses_subsets) // _BATCHES
        batches = [
            (points, evaluator.surrogate(points).log_density, log_proposal)
            for points, log_proposal in self.proposal.batches([size] * _BATCHES, random)
        ]
        trial = Trial._make([*map(np.concatenate, zip(*batches)), 1.0])
        self.rounds += 1
        self.spent += len(trial.x)
        if not (trial.log_weights > -np.inf).any():
            self.efficiency = 0.0
            return trial
        self.efficiency = effective_size(softmax(trial.log_weights)) / len(trial.x)
        drawn = TrainingSet.of_draws(trial.x, trial.log_density, trial.log_weights)
        probed = list[TrainingSet]()
        unreached = 0.0
        if context.tuning.adaptation.uses_probes:
            starts = self.training.joined(drawn).draws(random)
            largest = trial.log_weights.max()
            probed, unreached = probe(self.proposal, starts, largest, evaluator, random)
        self.training = self.training.joined(*probed, drawn)
        return trial._replace(unreached=unreached)

    def will_do(self, trial: Trial, context: Context) -> bool:
        """Whether the proposal is efficient, and no chain has found a lack in it."""
        tuning = context.tuning.adaptation
        good = tuning.good_efficiency
        if context.evaluator.uses_subsets:
            good = tuning.good_efficiency_with_subsets
        is_efficient = self.efficiency >= min(good, tuning.paying_draws / self.spent)
        return (is_efficient and trial.unreached <= _LITTLE_UNREACHED) or self.is_spent(tuning)

    def improve(self, trial: Trial, context: Context) -> None:
        if not self.efficiency:
            return
        # A funnel is followed a stretch at a time, and the triangular map does that best.
        is_promising = self.efficiency >= _HOPEFUL or trial.unreached > _IN_A_FUNNEL
        needs_a_flow = self.rounds > _ROUNDS_WITHOUT_A_FLOW or not is_promising
        needs_a_flow |= self.has_earlier_draws and self.efficiency >= _HOPEFUL / 2
        self._refit(log_mean_exp(clipped(trial.log_weights)), needs_a_flow, context)

    def learn_from(self, exact: TrainingSet, log_evidence: float, context: Context) -> None:
        """From exact calls that have met weights which neither subsets nor chains foresaw."""
        self.training = self.training.joined(exact)
        self._refit(log_evidence, True, context)
        evaluator = context.evaluator
        heaviest = exact.x[np.argsort(-exact.weights)[:HELD_OUT]]
        if evaluator.uses_subsets and evaluator.misfit(heaviest, 1.0) > 2 * MOST_MISFIT:
            self.fit_subsets(evaluator.strictness + 1, context)

    def keep_subsets_fit(self, context: Context) -> None:
        """Those that choose the draws wait for the first round, which spans more of the posterior.

        Later rounds may span still more.
        """
        evaluator = context.evaluator
        if evaluator.can_use_subsets and self.rounds and not evaluator.strictness:
            self.fit_subsets(1, context)
        elif evaluator.strictness and evaluator.uses_subsets:
            points = self.training.spread(HELD_OUT, _WIDE, self.defensive, context.random)
            # A new subset may be near the limit, and noise alone must not have it made again.
            if evaluator.misfit(points, 1.0) > np.sqrt(2) * MOST_MISFIT:
                self.fit_subsets(evaluator.strictness, context)

    def fit_subsets(self, strictness: int, context: Context) -> None:
        evaluator = context.evaluator
        random = context.random
        is_stricter = strictness > evaluator.strictness
        points = self.training.spread(TRAINING + HELD_OUT, _WIDE, self.defensive, random)
        evaluator.fit_subsets(points, 1.0, strictness)
        if is_stricter:  # The old subsets' values would mislead the flow.
            kept = self.training.draws(random, REVALUED)
            self.training = kept.revalued(evaluator.surrogate(kept.x).log_density)

    def _refit(self, log_evidence: float, needs_a_flow: bool, context: Context) -> None:
        tuning = context.tuning.adaptation
        flow = self.proposal.flow
        draws = self.training.draws(context.random)
        independent = draws.weights.sum()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            triangular = pool.submit(_triangular_map, draws, tuning)
            broad = _broad(draws)
            defence = _defence(self.defensive, broad)
            mixture = refine(defence, draws.x, draws.weights, independent)
            if flow or (needs_a_flow and tuning.uses_flow):
                flow = flow or Flow.untrained(broad, context.random)
                flow = self._trained(flow, mixture, draws, log_evidence, context)
            else:
                mixture = grow(mixture, draws.x, draws.weights, independent)
        mixture = mixture.blended(defence, tuning.defensive_share)
        proposal = Proposal(self.proposal.shares, mixture, triangular.result(), flow)
        self.proposal = proposal.with_best_shares(draws)

    def _trained(
        self,
        flow: Flow,
        mixture: Mixture,
        draws: TrainingSet,
        log_evidence: float,
        context: Context,
    ) -> Flow:
        points = self.training.x
        random = context.random
        wanted = self.training.log_density - log_evidence - _ROOM
        # It is trained most on the points that the present proposal underrates.
        priorities = 1 + np.clip(wanted - self.proposal.log_density(points), 0, _MOST_PRIORITY)
        values = points, wanted, mixture.log_density(points) - _FLOOR
        growth = 1 + self.has_earlier_draws + self.rounds // (_ROUNDS_WITHOUT_A_FLOW + 1)
        steps = _TRAINING_STEPS * min(growth, _MOST_GROWTH)
        good = context.tuning.adaptation.good_efficiency
        breadth = np.interp(self.efficiency, [0, good], [_MOST_BREADTH, _LEAST_BREADTH])
        flow = flow._replace(breadth=float(breadth))
        resampled = draws.x[resample(draws.weights, len(draws.x), random)]
        return flow.trained(values, priorities, resampled, steps, random)


def _broad(draws: TrainingSet) -> Mixture:
    return fit(draws.x, draws.weights, draws.weights.sum(), most=1)


def _defence(modes: Mixture, broad: Mixture) -> Mixture:
    """It covers every mode that has been found, and what lies between and around them."""
    return modes.blended(broad.widened(WIDENING), _BROAD_SHARE)


def _triangular_map(draws: TrainingSet, tuning: AdaptationTuning) -> TriangularMap | None:
    if not tuning.uses_triangular_map:
        return None
    fitted = fit_triangular_map(draws.x, draws.weights)
    return refined(fitted, draws.x, draws.log_density) if tuning.refines_the_map else fitted
