"""The draws and the evidence, by importance sampling from a proposal that is refined in rounds.

Only one round's draws are used. Its proposal was fixed before they were made, so their weights
are exact and the evidence is unbiased. Earlier rounds serve to teach it.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

from ..convergence import MOST_PARETO_K, NEARLY_ALL
from ..fitting import fit, with_missed_modes
from ..mixture import effective_size
from .particles import Particles
from .proposal import Proposal, improved

_FIRST_ROUND, _SHORTEST_ROUND = 1024, 3072
_GOOD_EFFICIENCY = 0.4
_NEGLIGIBLE = 0.05
"""A share of the posterior."""


class Round(NamedTuple):
    """The draws from one proposal."""

    x: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray
    candidates: int
    tempered_log_weights: np.ndarray
    """What the tempered particles would weigh. They show whether the proposal covers them."""

    @classmethod
    def empty(cls, proposal: Proposal, tempered: Particles) -> "Round":
        log_weights = tempered.log_density - np.add(*proposal.densities(tempered.x))
        return cls(tempered.x[:0], np.zeros(0), np.zeros(0), 0, log_weights)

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
    def log_evidence(self) -> float:
        return float(logsumexp(self.log_weights) - np.log(self.candidates))

    @property
    def log_evidence_error(self) -> float:
        return float(np.sqrt(max(1 / self.effective - 1 / self.candidates, 0)))

    def effective_among(self, count: int) -> float:
        """What that many equally weighted draws are worth, once their repeats are allowed for."""
        if not self.effective:
            return 0.0
        part, whole = np.modf(count * self.weights)
        return count**2 / float(np.sum(whole**2 + (2 * whole + 1) * part))

    @property
    def pareto_k(self) -> float:
        """The shape of the weights' tail (Vehtari et al., 2024), or 0 where it cannot matter.

        Under a Pareto tail, the weights beyond the largest add up to about ``1 / (1 - k)`` of it.
        """
        weights = self.weights
        if 10 * weights.max() < _NEGLIGIBLE:
            return 0.0
        k = float(array_stats.pareto_khat(weights[None], r_eff=1.0, tail="right"))
        return 0.0 if weights.max() < _NEGLIGIBLE * (1 - k) else k

    def unreached(self) -> float:
        """The share of the tempered particles that lie where no draw has come near."""
        return float(np.mean(self.tempered_log_weights > self.log_weights.max() + 1))


@dataclasses.dataclass
class Importance:
    tempered: Particles
    proposal: Proposal
    latest: Round
    earlier: Round
    """The best of the earlier rounds, in case the calls run out just after a refit."""
    review_at: int = _FIRST_ROUND
    """The number of draws at which the proposal is next judged."""
    spent: int = 0
    """The calls of earlier rounds."""

    @classmethod
    def start(cls, tempered: Particles, independent: float) -> "Importance":
        x, weights = tempered.x, np.ones(len(tempered.x)) / len(tempered.x)
        fitted = fit(x, weights, independent, most=8)
        fitted = with_missed_modes(fitted, x, weights, tempered.log_density, independent)
        proposal = Proposal(fitted, fit(x, weights, independent, most=1), fitted.evened())
        empty = Round.empty(proposal, tempered)
        return cls(tempered, proposal, empty, empty)

    def add(self, drawn: Particles, log_proposal: np.ndarray, tried: int) -> None:
        before = self.latest
        self.latest = before._replace(
            x=np.concatenate([before.x, drawn.x]),
            log_density=np.append(before.log_density, drawn.log_density),
            log_weights=np.append(before.log_weights, drawn.log_density - log_proposal),
            candidates=before.candidates + tried,
        )

    def is_enough(self, wanted: int) -> bool:
        """Whether the latest round gives that many draws that are nearly independent."""
        draws = self.latest
        if len(draws.x) < _FIRST_ROUND or draws.effective_among(wanted) < NEARLY_ALL * wanted:
            return False
        # A heavy tail means that larger weights are still to come, so it is worth going on a while.
        return draws.effective >= 3 * max(wanted, 1000) or draws.pareto_k <= MOST_PARETO_K

    def best(self, wanted: int) -> Round | None:
        is_latest = self.is_enough(wanted) or self.latest.effective > self.earlier.effective
        best = self.latest if is_latest else self.earlier
        return best if best.effective else None

    def review(self, seen: Particles, random: np.random.Generator) -> None:
        """Keep a proposal that does well, and otherwise learn a better one and start a new round.

        Rounds grow, and faster once refits stop helping, so that one is at last long enough.
        Nothing here depends on the draws asked for, so an extended run is a longer run exactly.
        """
        if len(self.latest.x) < self.review_at:
            return
        if self.latest.efficiency >= _GOOD_EFFICIENCY:
            self.review_at *= 2
            return
        self.spent += len(self.latest.x)
        has_levelled = 0.1 < self.latest.efficiency < 1.2 * self.earlier.efficiency
        self.review_at = max(_SHORTEST_ROUND, self.spent // 4) * (3 if has_levelled else 1)
        self.earlier = max(self.earlier, self.latest, key=lambda each: each.effective)
        log_evidence = self.earlier.log_evidence if self.earlier.effective else None
        self.proposal = improved(self.proposal, seen, log_evidence, random)
        self.latest = Round.empty(self.proposal, self.tempered)
