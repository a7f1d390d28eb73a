"""The draws and the evidence, by importance sampling with exact calls.

Only the last round's draws are used. Each has a proposal that was fixed before it was made, so its
weight is exact. With subsets the sampling has two stages: the surrogate sets each candidate's
probability of getting an exact call, and its weight is divided by that (Horvitz and
Thompson, 1952).
"""

from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy.optimize import brentq, minimize_scalar
from scipy.special import logsumexp, softmax

from ..diagnostics import MOST_PARETO_K, NEARLY_ALL
from ..proposals.proposal import Proposal
from ..proposals.training import TrainingSet
from ..weights import DEFENSIVE_SHARE, effective_size, resample
from .tuning import BATCH, Context

LEAST_DRAWS = 2 * BATCH
"""Of a round, however few are asked for, since the evidence rests on it too."""
_AIM = 0.95
"""Above ``NEARLY_ALL``, since a long round meets larger weights than a short one has shown."""
GOING_ON = 3
"""A round with uneven weights goes on to so many times the draws that are asked for."""
_SMALL_TAIL = 0.05
"""One that holds less of the posterior gets no warning. It is the suite's limit for a mode."""
_OUTSTANDING = 5
"""A tail is fitted only if a weight is so many times their mean."""
_HEAVIEST_TAIL = 0.85
"""An estimate of Pareto's k that is nearer to 1 is too rough to say how much the tail holds."""
_COST_OF_A_DRAW = 0.002
"""That of the host's work on a candidate, in exact calls. No decision may depend on a clock."""


class Round(NamedTuple):
    """Draws with exact weights."""

    x: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray
    candidates: int
    log_squares: float
    """The log of the sum of squares from which the evidence's variance comes."""
    unreached: float
    """See ``Trial``."""

    @classmethod
    def empty(cls, size: int, unreached: float) -> "Round":
        return cls(np.zeros((0, size)), np.zeros(0), np.zeros(0), 0, -np.inf, unreached)

    def extended(
        self,
        x: np.ndarray,
        log_density: np.ndarray,
        log_weights: np.ndarray,
        inclusion: np.ndarray | None = None,
        candidates: int | None = None,
    ) -> "Round":
        """With those points. If they were chosen from candidates, ``inclusion`` is their chance."""
        chances = np.ones(len(x)) if inclusion is None else inclusion
        log_weights = log_weights - np.log(chances)
        top = np.nan_to_num(log_weights.max(), neginf=0)
        weights = np.exp(log_weights - top)
        doubts = 1 - chances
        # The first term is the candidates' own noise. The second is the choice's (Hájek, 1964).
        usual = doubts @ weights / max(doubts.sum(), 1e-300)
        squares = chances @ weights**2 + doubts @ (weights - usual) ** 2
        return Round(
            np.concatenate([self.x, x]),
            np.append(self.log_density, log_density),
            np.append(self.log_weights, log_weights),
            self.candidates + (candidates or len(x)),
            np.logaddexp(self.log_squares, 2 * top + np.log(squares) if squares else -np.inf),
            self.unreached,
        )

    @property
    def weights(self) -> np.ndarray:
        return softmax(self.log_weights)

    @property
    def effective(self) -> float:
        return effective_size(self.weights) if (self.log_weights > -np.inf).any() else 0.0

    @property
    def efficiency(self) -> float:
        return self.effective / max(len(self.x), 1)

    @property
    def training_set(self) -> TrainingSet:
        return TrainingSet.of_draws(self.x, self.log_density, self.log_weights)

    @property
    def is_led_by_one_weight(self) -> bool:
        """Whether the largest halves the effective size."""
        return bool(self.effective * self.weights.max() ** 2 > 1 / 2)

    @property
    def log_evidence(self) -> float:
        return float(logsumexp(self.log_weights) - np.log(self.candidates))

    @property
    def log_evidence_error(self) -> float:
        """The weights' noise, and the parts of the posterior that they lack.

        One is what the probe chains found. Another lies beyond the largest weight, if the tail is
        too heavy to have a variance. A Pareto tail holds about ``1 / (1 - k)`` of that weight.
        """
        squares = np.exp(self.log_squares - 2 * logsumexp(self.log_weights))
        k = min(self._tail_shape, _HEAVIEST_TAIL)
        lacking = self.unreached + (k > 0.5) * self.weights.max() / (1 - k)
        return float(np.sqrt(max(squares - 1 / self.candidates, 0) + lacking**2))

    def effective_among(self, count: int) -> float:
        """What that many equally weighted draws are worth, once their repeats are allowed for."""
        if not self.effective:
            return 0.0
        return count**2 / float(_mean_squares(count * self.weights).sum())

    @property
    def _tail_shape(self) -> float:
        """Pareto's k for the largest weights (Vehtari et al., 2024), or 0 if none stands out."""
        weights = self.weights
        if weights.max() < _OUTSTANDING * weights.mean():
            return 0.0
        with np.errstate(all="ignore"):  # Two stages can make many of the largest weights equal.
            k = array_stats.pareto_khat(weights[None], r_eff=1.0, tail="right")
        return float(np.nan_to_num(k))

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail, or 0 where that holds too little to matter."""
        largest = self.weights.max()
        if largest < _OUTSTANDING / LEAST_DRAWS:  # It would stand out in no round.
            return 0.0
        k = self._tail_shape
        return 0.0 if largest < _SMALL_TAIL * (1 - k) else k

    def is_enough(self, wanted: int) -> bool:
        """Whether it gives that many draws that are nearly independent."""
        if len(self.x) < LEAST_DRAWS or self.effective_among(wanted) < NEARLY_ALL * wanted:
            return False
        # A heavy tail means that larger weights are still to come, so it is worth going on a while.
        is_long = self.effective >= GOING_ON * max(wanted, LEAST_DRAWS)
        return is_long or self.pareto_k <= MOST_PARETO_K


def _mean_squares(expected: np.ndarray) -> np.ndarray:
    """Of the number of a point's copies, which is the expected number rounded up or down."""
    part, whole = np.modf(expected)
    return whole**2 + (2 * whole + 1) * part


def weigh(
    draws: Round, proposal: Proposal, sizes: list[int], ratio: float, context: Context
) -> Round:
    """The round with batches of those sizes more, each chosen from ``ratio`` times as many."""
    batches = proposal.batches([round(ratio * size) for size in sizes], context.random)
    for size, (points, log_proposal) in zip(sizes, batches):
        if len(points) > size:
            guess = context.evaluator.surrogate(points).log_density
            draws = _in_two_stages(draws, points, log_proposal, guess, size, context)
        else:
            log_density = context.evaluator.exact(points, True).log_density
            draws = draws.extended(points, log_density, log_density - log_proposal)
    return draws


def _in_two_stages(
    draws: Round,
    candidates: np.ndarray,
    log_proposal: np.ndarray,
    guess: np.ndarray,
    count: int,
    context: Context,
) -> Round:
    """The round with that many of the candidates more. ``guess`` is the surrogate's log density."""
    inclusion = _inclusion_probabilities(guess - log_proposal, count)
    kept = resample(inclusion, count, context.random)  # None is above 1, so none comes up twice.
    points = candidates[kept]
    log_density = context.evaluator.exact(points, True).log_density
    log_weights = log_density - log_proposal[kept]
    return draws.extended(points, log_density, log_weights, inclusion[kept], len(candidates))


def _inclusion_probabilities(log_weights: np.ndarray, count: int) -> np.ndarray:
    """They add up to ``count``, and follow the weights as far as a chance can."""
    scores = softmax(log_weights) if log_weights.max() > -np.inf else np.zeros(len(log_weights))
    # The subset is sometimes wrong, as where a few samples carry an event, and such a point's
    # weight is then one over its chance. So the lowest are all raised to one floor.
    lowest = np.cumsum(np.sort(scores))
    scores = np.maximum(scores, np.min((lowest + DEFENSIVE_SHARE) / np.arange(1, len(scores) + 1)))
    # If the largest so many are certain, the others share what is left at this rate.
    rests = np.cumsum(np.sort(scores))[::-1][:count]
    return np.minimum(scores * np.max((count - np.arange(count)) / rests), 1)


def best_ratio(log_weights: np.ndarray, cost: float) -> float:
    """The candidates for each exact call at which an effective draw is expected to cost least.

    ``log_weights`` are those of some candidates on a subset, whose calls have that relative cost.
    """
    weights = softmax(log_weights)

    def price(log_ratio: float) -> float:
        ratio = np.exp(log_ratio)
        chances = _inclusion_probabilities(log_weights, int(len(weights) / ratio))

        def repeats(count: float) -> float:
            return float(chances @ _mean_squares(count * weights / chances)) / count - 1 / _AIM

        # The root is the number of nearly independent draws that these candidates would give.
        return (cost + _COST_OF_A_DRAW + 1 / ratio) / brentq(repeats, 1e-9, 2 * len(weights))

    bounds = 0, -np.log(_COST_OF_A_DRAW)
    return float(np.exp(minimize_scalar(price, bounds=bounds).x))


def ratio_to_dilute(draws: Round, usual: float, cost: float) -> float:
    """The candidates for each of the next exact calls, whose relative ``cost`` is 1 with no subset.

    A large weight is diluted by more candidates, however few of them get an exact call. So where
    an effective draw has taken very many, the ratio rises, until they cost as much as that call.
    """
    if not draws.effective:
        return usual
    # The half keeps the new weights below the old ones, so the ratio falls back as those fade.
    wanted = draws.candidates / draws.effective / 2
    return max(usual, min(wanted, 1 / (cost + _COST_OF_A_DRAW)))
