"""The proposal for importance sampling, and how the likelihood's values improve it.

Where a mixture alone fits badly, many candidates are drawn from it for each likelihood call, and
an emulator sets the chance that each is kept. A kept point's weight is divided by that chance.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..fitting import fit, grow, refine
from ..mixture import Mixture, log_mean_exp, resample
from .emulator import Emulator
from .particles import Particles

_BLIND = 0.15
"""About this share of the calls ignores the emulator, which finds the places that it has missed."""
_COST_OF_A_CANDIDATE = 0.002
"""In likelihood calls. It is a constant, because a run must not depend on a clock."""
_TILT = 0.3
"""A point's weight in the last fit is its importance weight to this power."""
_MISSED = 300
"""This many calls of the largest weight are fitted beside the emulated draws."""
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


def improved(
    proposal: Proposal, seen: Particles, log_evidence: float | None, random: np.random.Generator
) -> Proposal:
    """Train the emulator on the calls so far, and fit the mixture to its posterior."""
    mixture = proposal.mixture
    log_weights = seen.log_density - mixture.log_density(seen.x)
    level = float(log_weights.max()) if log_evidence is None else log_evidence
    emulator = _retrained(proposal, seen, log_weights - level, level, random)

    # Where the likelihood itself has shown the mixture to be too thin, the emulator may well
    # be wrong too. Those points are fitted as they are, and its chains explore around them.
    missed = seen.at(np.argsort(-log_weights)[: min(_MISSED, np.isfinite(log_weights).sum())])
    emulated = _emulated_draws(emulator, mixture, missed.x, random)
    x = np.concatenate([missed.x, emulated])
    log_density = np.append(missed.log_density - level, emulator(emulated))
    weights, independent = np.ones(len(x)), len(x) / 2
    fitted = refine(proposal.fitted, x, weights, independent, steps=3)
    fitted = grow(fitted, x, weights, independent, patience=1)
    # Candidates are cheap, and the largest weights come from where the mixture is too thin.
    # So it is fitted again, with more weight for those places.
    for _ in range(2):
        thinness = np.exp(_TILT * _clipped(log_density - fitted.log_density(x), len(x) // 100))
        fitted = refine(fitted, x, thinness, independent, steps=3)
    broad = fit(x, weights, independent, most=1)
    refined = Proposal(fitted.widened(1.06), broad, proposal.anchor)
    return refined.screened(emulator, emulated, random)


def _retrained(
    proposal: Proposal,
    seen: Particles,
    log_weights: np.ndarray,
    level: float,
    random: np.random.Generator,
) -> Emulator:
    """It studies most the points of large weight, and those that it has underrated."""
    priorities, emulator = 1 + np.clip(log_weights, 0, 8) / 2, proposal.emulator
    if emulator is None:
        emulator = Emulator.untrained(proposal.broad.widened(1.2), random)
    else:
        shortfall = seen.log_density - level - emulator(seen.x) + proposal.log_mean_weight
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
