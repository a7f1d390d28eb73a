"""The draws and the evidence, by importance sampling from a proposal that is refined in rounds.

Only one round's draws are used. Its proposal was fixed before they were made, so their weights
are exact and the evidence is unbiased. Earlier rounds serve to teach it.

Where a mixture alone fits badly, many candidates are drawn from it for each likelihood call, and
an emulator sets the chance that each is kept. A kept point's weight is divided by that chance.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from ..mixture import (
    Mixture,
    effective_size,
    fit,
    grow,
    log_mean_exp,
    refine,
    resample,
    with_outposts,
)
from .emulator import Emulator
from .particles import Particles

FIRST_ROUND, _SHORTEST_ROUND = 1024, 3072
_GOOD_EFFICIENCY = 0.4
_BLIND = 0.15
"""About this share of the calls ignores the emulator, which finds the places that it has missed."""
_COST_OF_A_CANDIDATE = 0.002
"""In likelihood calls. It is a constant, because a run must not depend on a clock."""
_TILT, _MISSED = 0.3, 300
_CANDIDATES, _FITTED = 2**16, 2**13


class Proposal(NamedTuple):
    fitted: Mixture
    broad: Mixture
    """One component that spans all of the posterior."""
    anchor: Mixture
    """Fitted to the tempered particles, with a fair share for small modes. No refit loses those."""
    emulator: Emulator | None = None
    log_mean_weight: float = 0.0
    """Of the candidates, as the emulator has it."""
    ceiling: float = 1.0
    """A candidate that is guessed to weigh this many times the mean is always kept."""

    @property
    def mixture(self) -> Mixture:
        return self.fitted.blended(self.anchor.blended(self.broad.widened(1.3), 0.4), 0.15)

    def _guessed_weights(self, x: np.ndarray, log_mixture: np.ndarray) -> np.ndarray:
        assert self.emulator is not None
        return np.exp(np.minimum(self.emulator(x) - log_mixture - self.log_mean_weight, 30))

    def densities(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mixture's log density, and the log of the chance that a candidate is kept."""
        log_mixture = self.mixture.log_density(x)
        if self.emulator is None:
            return log_mixture, np.zeros(len(x))
        return log_mixture, np.log(_chance(self._guessed_weights(x, log_mixture), self.ceiling))

    def draw(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, int]:
        """Kept points, the log density of candidates that are kept, and how many were tried."""
        points, log_densities, tried = [], [], 0
        while count:
            x = self.mixture.draw(count if self.emulator is None else 4096, random)
            log_mixture, log_chance = self.densities(x)
            kept = np.flatnonzero(-random.standard_exponential(len(x)) <= log_chance)[:count]
            points.append(x[kept])
            log_densities.append((log_mixture + log_chance)[kept])
            count -= len(kept)
            tried += len(x) if count else int(kept[-1]) + 1
        return np.concatenate(points), np.concatenate(log_densities), tried

    def screened(
        self, emulator: Emulator, emulated: np.ndarray, random: np.random.Generator
    ) -> "Proposal":
        """With the ceiling at which an effective draw is expected to cost least.

        The calls depend on where the candidates fall, and the variance of the weights on the
        posterior's tails, which its ``emulated`` draws show better.
        """
        points = self.mixture.draw(_FITTED, random), emulated
        logs = [_clipped(emulator(x) - self.mixture.log_density(x), 10) for x in points]
        log_mean = log_mean_exp(logs[0])
        of_candidates, of_posterior = (np.exp(np.minimum(x - log_mean, 30)) for x in logs)

        def cost(ceiling: float) -> float:
            calls = _chance(of_candidates, ceiling).mean() + _COST_OF_A_CANDIDATE
            return calls * np.mean(of_posterior / _chance(of_posterior, ceiling))

        ceiling = min(2 ** np.arange(0, 7.5, 0.5), key=cost)
        return self._replace(emulator=emulator, log_mean_weight=log_mean, ceiling=ceiling)


def _chance(guessed_weights: np.ndarray, ceiling: float) -> np.ndarray:
    """In proportion to the guess, but more where that is low, since it may be far too low."""
    return np.minimum((guessed_weights + np.sqrt(guessed_weights) / 2 + _BLIND) / ceiling, 1)


def _clipped(log_weights: np.ndarray, count: int) -> np.ndarray:
    """With the largest ``count`` made equal, so that a few points cannot take over a fit."""
    finite = np.sort(log_weights[log_weights > -np.inf])
    return np.minimum(log_weights, finite[-min(count, len(finite))])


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
    review_at: int = FIRST_ROUND
    """The number of draws at which the proposal is next judged."""
    spent: int = 0
    """The calls of earlier rounds."""

    @classmethod
    def start(cls, tempered: Particles, independent: float) -> "Importance":
        x, weights = tempered.x, np.ones(len(tempered.x)) / len(tempered.x)
        fitted = fit(x, weights, independent, most=8)
        fitted = with_outposts(fitted, x, weights, tempered.log_density, independent)
        proposal = Proposal(fitted, fit(x, weights, independent, most=1), fitted.evened())
        empty = Round.empty(proposal, tempered)
        return cls(tempered, proposal, empty, empty)

    def add(self, drawn: Particles, log_proposal: np.ndarray, tried: int) -> None:
        new = drawn.x, drawn.log_density, drawn.log_density - log_proposal
        x, log_density, log_weights = map(np.concatenate, zip(self.latest, new))
        self.latest = self.latest._replace(
            x=x,
            log_density=log_density,
            log_weights=log_weights,
            candidates=self.latest.candidates + tried,
        )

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
        self.proposal = self._refined(seen, random)
        self.earlier = max(self.earlier, self.latest, key=lambda each: each.effective)
        self.latest = Round.empty(self.proposal, self.tempered)

    def _refined(self, seen: Particles, random: np.random.Generator) -> Proposal:
        mixture = self.proposal.mixture
        best = max(self.earlier, self.latest, key=lambda each: each.effective)
        log_weights = seen.log_density - mixture.log_density(seen.x)
        level = best.log_evidence if best.effective else float(log_weights.max())
        emulator = self._retrained(seen, log_weights - level, level, random)

        # Where the likelihood itself has shown the mixture to be too thin, the emulator may well
        # be wrong too. Those points are fitted as they are, and its chains explore around them.
        missed = seen.at(np.argsort(-log_weights)[: min(_MISSED, np.isfinite(log_weights).sum())])
        emulated = _emulated_draws(emulator, mixture, missed.x, random)
        x = np.concatenate([missed.x, emulated])
        log_density = np.append(missed.log_density - level, emulator(emulated))
        weights, independent = np.ones(len(x)), len(x) / 2
        fitted = refine(self.proposal.fitted, x, weights, independent, steps=3)
        fitted = grow(fitted, x, weights, independent, patience=1)
        # Candidates are cheap, and the largest weights come from where the mixture is too thin.
        # So it is fitted again, with more say for those places.
        for _ in range(2):
            thinness = np.exp(_TILT * _clipped(log_density - fitted.log_density(x), len(x) // 100))
            fitted = refine(fitted, x, thinness, independent, steps=3)
        broad = fit(x, weights, independent, most=1)
        refined = Proposal(fitted.widened(1.06), broad, self.proposal.anchor)
        return refined.screened(emulator, emulated, random)

    def _retrained(
        self, seen: Particles, log_weights: np.ndarray, level: float, random: np.random.Generator
    ) -> Emulator:
        """It studies most the points of large weight, and those that it has underrated."""
        priorities, emulator = 1 + np.clip(log_weights, 0, 8) / 2, self.proposal.emulator
        if emulator is None:
            emulator = Emulator.untrained(self.proposal.broad.widened(1.2), random)
        else:
            shortfall = seen.log_density - level - emulator(seen.x) + self.proposal.log_mean_weight
            priorities += (log_weights > -1) * np.clip(shortfall, 0, 4) ** 2
        return emulator.trained(seen, priorities, level, random)


def _emulated_draws(
    emulator: Emulator, mixture: Mixture, starts: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Draws of the emulated posterior. Metropolis steps take them into tails that few reach."""
    candidates = mixture.draw(_CANDIDATES, random)
    log_weights = _clipped(emulator(candidates) - mixture.log_density(candidates), 100)
    chosen = resample(softmax(log_weights), _FITTED - 3 * len(starts), random)
    x = random.permutation(np.concatenate([candidates[chosen], starts, starts, starts]))
    log_weights = emulator(x) - mixture.log_density(x)
    for step in (0.3, 0.5, 0.8) * 4:
        proposed = mixture.nudge(x, step, random)
        found = emulator(proposed) - mixture.log_density(proposed)
        accepted = found > log_weights - random.standard_exponential(len(x))
        x[accepted], log_weights[accepted] = proposed[accepted], found[accepted]
    return x
