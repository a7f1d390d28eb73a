"""Adaptive importance sampling (Cappé et al., 2008): each round's draws improve the proposal."""

import concurrent.futures
import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..proposals import em
from ..proposals.fitting import grow
from ..proposals.flow import Flow
from ..proposals.flow_fit import Examples, trained
from ..proposals.mixture import WIDENING, Mixture
from ..proposals.proposal import Proposal
from ..proposals.refinement import refined
from ..proposals.training import FADING, TrainingSet
from ..proposals.triangular import TriangularMap
from ..proposals.triangular_fit import fit_triangular_map
from ..weights import DEFENSIVE_SHARE, NEGLIGIBLE, clipped, effective_size, log_mean_exp
from . import subsets
from .probes import probe
from .tuning import BATCH, FIRST_BATCHES, AdaptationTuning, Context

_EARLY_ROUNDS = 3
"""Most posteriors need no more. For the others, a flow and its longer training pay."""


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
        mixture = _defence(defensive, draws.one_component())
        triangular = _triangular_map(draws, context.tuning.adaptation)
        # The modes, the broad component and the map each get the same share.
        shares = np.array([2.0, 1.0] if triangular else [2.0])
        proposal = Proposal(shares / shares.sum(), mixture, triangular)
        return cls(proposal, training.scaled(FADING), defensive)

    def begin_from(self, earlier: TrainingSet, context: Context) -> None:
        """Before the first round, take in the reweighted draws of an earlier run."""
        self.training = self.training.joined(earlier)
        self.has_earlier_draws = True
        draws = self.training.draws(context.random)
        # They may hold a mode that this run's own search has missed.
        self.defensive = self.defensive.blended(draws.mixture(), 1 / 2)
        triangular = _triangular_map(draws, context.tuning.adaptation)
        self.proposal = Proposal(self.proposal.shares, self.defensive, triangular)

    def draws(self, context: Context, uses_subsets: bool) -> int:
        """Of the next round. Rounds grow, as a posterior that needs many is a hard one.

        Where calls cost more than a refit, though, more rounds gain more than larger ones.
        """
        growth = min(1 + self.rounds, _EARLY_ROUNDS) if uses_subsets else 1 + self.rounds
        return BATCH * (FIRST_BATCHES + context.batches_for_a_covariance) * growth

    def is_spent(self, context: Context) -> bool:
        most_rounds = context.tuning.adaptation.most_rounds
        return self.spent >= most_rounds * self.draws(context, uses_subsets=True)

    def trial(self, context: Context) -> Trial:
        """The next round. Its draws, and what chains from them meet, join the training set."""
        evaluator = context.evaluator
        random = context.random
        size = self.draws(context, evaluator.uses_subsets) // FIRST_BATCHES
        batches = [
            (points, evaluator.surrogate(points).log_density, log_proposal)
            for points, log_proposal in self.proposal.batches([size] * FIRST_BATCHES, random)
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
            probed, unreached = probe(self.proposal, starts, largest, context)
        self.training = self.training.joined(*probed, drawn)
        return trial._replace(unreached=unreached)

    def will_do(self, trial: Trial, context: Context) -> bool:
        """Whether the proposal is efficient, and no chain has found a lack in it."""
        tuning = context.tuning.adaptation
        needed = min(tuning.good_efficiency, tuning.paying_draws / self.spent)
        is_good = self.efficiency >= needed and trial.unreached <= NEGLIGIBLE
        return is_good or self.is_spent(context)

    def improve(self, trial: Trial, context: Context) -> None:
        if not self.efficiency:
            return
        fair = context.tuning.adaptation.fair_efficiency
        needs_a_flow = self.rounds > _EARLY_ROUNDS or self.efficiency < fair
        needs_a_flow |= self.has_earlier_draws
        self._refit(log_mean_exp(clipped(trial.log_weights)), needs_a_flow, context)

    def learn_from(self, exact: TrainingSet, log_evidence: float, context: Context) -> None:
        """From exact calls that have met weights which neither subsets nor chains foresaw."""
        self.training = self.training.joined(exact)
        self._refit(log_evidence, True, context)
        self.training = subsets.checked_at_large_weights(
            self.training, self.defensive, exact, context
        )

    def keep_subsets_fit(self, context: Context) -> None:
        """Those that choose the draws wait for the first round, which spans more of the posterior.

        Later rounds may span still more.
        """
        if self.rounds or context.evaluator.strictness:
            self.training = subsets.checked_after_a_round(self.training, self.defensive, context)

    def _refit(self, log_evidence: float, needs_a_flow: bool, context: Context) -> None:
        tuning = context.tuning.adaptation
        flow = self.proposal.flow
        draws = self.training.draws(context.random)
        independent = draws.weights.sum()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            triangular = pool.submit(_triangular_map, draws, tuning)
            broad = draws.one_component()
            defence = _defence(self.defensive, broad)
            mixture = em.refine(defence, draws.x, draws.weights, independent)
            if flow or (needs_a_flow and tuning.uses_flow):
                flow = flow or Flow.untrained(broad, context.random)
                flow = self._trained(flow, mixture, log_evidence, context)
            else:
                mixture = grow(mixture, draws.x, draws.weights, independent)
        mixture = mixture.blended(defence, DEFENSIVE_SHARE)
        proposal = Proposal(self.proposal.shares, mixture, triangular.result(), flow)
        self.proposal = proposal.with_best_shares(draws)

    def _trained(self, flow: Flow, mixture: Mixture, log_evidence: float, context: Context) -> Flow:
        points = self.training.x
        # Where the posterior is negligible beside the mixture, the flow need not follow it.
        floor = mixture.log_density(points) + np.log(NEGLIGIBLE)
        examples = Examples(points, self.training.log_density - log_evidence, floor)
        priorities = _priorities(examples.log_density - self.proposal.log_density(points))
        epochs = min(1 + self.has_earlier_draws + self.rounds // (_EARLY_ROUNDS + 1), _EARLY_ROUNDS)
        flow = trained(flow, examples, priorities, epochs, context.random)
        return flow._replace(breadth=_breadth(self.efficiency, context.tuning.adaptation))


def _priorities(log_weights: np.ndarray) -> np.ndarray:
    """The flow trains on a point once more for each nat by which the proposal underrates it."""
    return 1 + np.clip(log_weights, 0, -np.log(NEGLIGIBLE))


def _breadth(efficiency: float, tuning: AdaptationTuning) -> float:
    """The worse the proposal has been, the more of the flow's draws explore."""
    return max(tuning.good_efficiency - efficiency, DEFENSIVE_SHARE)


def _defence(modes: Mixture, broad: Mixture) -> Mixture:
    """It covers every mode that has been found, and what lies between and around them."""
    return modes.blended(broad.widened(WIDENING), 1 / 2)


def _triangular_map(draws: TrainingSet, tuning: AdaptationTuning) -> TriangularMap | None:
    if not tuning.uses_triangular_map:
        return None
    fitted = fit_triangular_map(draws.x, draws.weights)
    return refined(fitted, draws.x, draws.log_density) if tuning.refines_the_map else fitted
