"""Rounds that improve the proposal, until it is efficient and walkers find no lack in it."""

import concurrent.futures
import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..fitting import fit, grow, refine
from ..mixture import Mixture, clipped, effective_size, log_mean_exp, resample
from .calls import Calls
from .flow import Flow
from .lessons import Lessons
from .polish import polished
from .proposal import Proposal
from .transport import Transport
from .walkers import walk

_FIRST_DRAWS, _PARTS, _MOST_GROWTH = 2304, 3, 3
_HOPEFUL, _GOOD = 0.15, 0.4
"""The efficiency from which the flow may prove needless, and one that will do."""
_GOOD_FOR_COSTLY_CALLS = 0.55
"""Calls that are worth a subset are worth more teaching too. Its last rounds trim the largest
weights, which decide how many exact calls the draws need."""
_LITTLE_UNREACHED, _IN_A_FUNNEL = 0.002, 0.02
_PLAIN_ROUNDS = 3
"""So many may go by without a flow, whose training takes seconds."""
_PAYING = 14_000
"""Teaching stops once its draws would have been worth this many from the present proposal."""
_MOST_SPENT = 45
"""In rounds of the largest size that a subset gets."""
_MOST_COMPONENTS, _DEFENCE = 16, 0.15
_BREADTHS = 0.4, 0.1
"""The flow's, at an efficiency of zero and at one that will do."""
_TRAINING_STEPS, _FLOOR, _ROOM = 1250, -5.0, 0.3
"""The flow is to leave that much room, in the log, for parts of the posterior not yet seen."""


class Trial(NamedTuple):
    """A round of draws from one proposal."""

    x: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray
    log_proposal: np.ndarray
    unreached: float
    """The share of the posterior whose weight is well above that of every draw."""


@dataclasses.dataclass
class Teaching:
    proposal: Proposal
    lessons: Lessons
    anchor: Mixture
    """It has every mode that has been found. Each refit starts from it and keeps a share of it."""
    rounds: int = 0
    spent: int = 0
    """The draws of all those."""
    efficiency: float = 0.0
    """That of the latest."""

    @classmethod
    def start(cls, anchor: Mixture, lessons: Lessons, random: np.random.Generator) -> "Teaching":
        """Tempered particles are too narrow as a rule. So the first round is drawn more broadly,
        and its draws soon outweigh them."""
        x, _, weights = draws = lessons.draws(random)
        mixture = anchor.blended(fit(x, weights, weights.sum(), most=1).widened(1.3), 0.5)
        proposal = Proposal(np.array([0.75, 0.25]), mixture, _transport_of(draws))
        return cls(proposal, lessons._replace(weights=lessons.weights / 4), anchor)

    def draws(self, is_rough: bool) -> int:
        """Of the next round. Rounds grow, as a posterior that needs many is a hard one. Where calls
        cost more than a refit, though, more rounds teach more than larger ones."""
        growth = min(1 + self.rounds, _MOST_GROWTH) if is_rough else 1 + self.rounds
        return _FIRST_DRAWS * (1 + self.proposal.mixture.size // 32) * growth

    def try_out(self, calls: Calls, random: np.random.Generator) -> tuple[Trial, bool]:
        """The round, and whether its proposal will do. If not, it is replaced."""
        parts, is_rough = [], calls.approximation.is_in_use
        sizes = [self.draws(is_rough) // _PARTS] * _PARTS
        for x, log_proposal in self.proposal.batches(sizes, random):
            log_density = (calls.rough(x) if is_rough else calls.exact(x, True)).log_density
            parts.append((x, log_density, log_density - log_proposal, log_proposal))
        trial = Trial._make([*map(np.concatenate, zip(*parts)), 1.0])
        self.rounds, self.spent = self.rounds + 1, self.spent + len(trial.x)
        is_last = self.spent >= _MOST_SPENT * self.draws(is_rough=True)
        if not (trial.log_weights > -np.inf).any():
            return trial, is_last
        new = Lessons.of_draws(*trial[:3])
        starts = self.lessons.joined(new).draws(random)
        walked, unreached = walk(self.proposal, starts, trial.log_weights.max(), calls, random)
        self.efficiency = efficiency = effective_size(softmax(trial.log_weights)) / len(trial.x)
        good = _GOOD_FOR_COSTLY_CALLS if is_rough else _GOOD
        is_efficient = efficiency >= min(good, _PAYING / self.spent)
        self.lessons = self.lessons.joined(*walked, new)
        will_do = (is_efficient and unreached <= _LITTLE_UNREACHED) or is_last
        if not will_do:
            # A funnel is followed a stretch at a time, and the transport does that best.
            can_wait = self.rounds <= _PLAIN_ROUNDS and (
                efficiency >= _HOPEFUL or unreached > _IN_A_FUNNEL
            )
            self.refit(log_mean_exp(clipped(trial.log_weights, 4)), not can_wait, random)
        return trial._replace(unreached=unreached), will_do

    def refit(self, log_evidence: float, needs_a_flow: bool, random: np.random.Generator) -> None:
        shares, _, _, flow = self.proposal
        x, _, weights = draws = self.lessons.draws(random)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            transport = pool.submit(_transport_of, draws)
            broad = fit(x, weights, weights.sum(), most=1)
            mixture = refine(self.anchor.blended(broad, 0.3), x, weights, weights.sum(), steps=5)
            if flow or needs_a_flow:
                flow = self._flow(
                    flow or Flow.untrained(broad, random), mixture, draws, log_evidence, random
                )
            else:
                mixture = grow(mixture, x, weights, weights.sum(), _MOST_COMPONENTS)
        mixture = mixture.blended(self.anchor.blended(broad.widened(1.3), 0.4), _DEFENCE)
        self.proposal = Proposal(shares, mixture, transport.result(), flow).shared_out(draws)

    def _flow(
        self,
        flow: Flow,
        mixture: Mixture,
        draws: Lessons,
        log_evidence: float,
        random: np.random.Generator,
    ) -> Flow:
        (x, _, weights), (points, log_density, _) = draws, self.lessons
        wanted = log_density - log_evidence - _ROOM
        # It studies most the points that the present proposal underrates.
        priorities = 1 + np.clip(wanted - self.proposal.log_density(points), 0, 6)
        values = points, wanted, mixture.log_density(points) + _FLOOR
        steps = _TRAINING_STEPS * min(1 + self.rounds // 4, _MOST_GROWTH)
        flow = flow._replace(breadth=float(np.interp(self.efficiency, [0, _GOOD], _BREADTHS)))
        return flow.trained(values, priorities, x[resample(weights, len(x), random)], steps, random)


def _transport_of(draws: Lessons) -> Transport:
    return polished(Transport.fitted(draws.x, draws.weights), draws.x, draws.log_density)
