"""From the prior to the posterior, through targets that each differ little from the last.

The target is the prior, cut to the points within a ``threshold`` of being usable, times the
likelihood to the power of the inverse temperature. First the threshold falls to zero, as in subset
simulation (Au and Beck, 2001). That finds the part of the prior that the events' supports and the
variance limit leave, however small it is. Then the inverse temperature rises to one. Any other
density can take the prior's place: see ``Particles.relative_to``.

At each stage short Markov chains take Metropolis steps under a mixture. Every step is kept as a
particle for the next stage, as in waste-free SMC (Dau and Chopin, 2022).
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import rankdata

from ..._posterior import COST_OF_A_FAILURE
from ..covariance import draws_for_a_covariance
from ..particles import Particles, joined
from ..proposals import em
from ..proposals.fitting import fit, one_component, reweighted, with_missed_modes
from ..proposals.mixture import TARGET_ACCEPT, Mixture
from ..weights import effective_size, resample
from .tuning import CHAIN_STEPS, FIRST_BATCHES, TemperingTuning

_MOST_STALLS = 40
"""Stages in a row that come no nearer to a usable point, after which the run gives up."""


class PriorShare(NamedTuple):
    """What the variance limit keeps of the prior, where the likelihood is not zero anyway."""

    kept: float
    error: float


@dataclasses.dataclass
class Tempering:
    chains: Particles
    """Its arrays have the chain first, and then the step."""
    mixture: Mixture | None = None
    """The moves are reversible under it. The first stage fits it."""
    step: float = 0.5
    threshold: float = np.inf
    inverse_temperature: float = 0.0
    stages: int = 0
    stalls: int = 0
    """Stages in a row that found no point nearer to being usable."""
    is_regrowing: bool = False
    """Whether the chains began from very few points, so that the next stage keeps the target."""
    log_usable: float = 0.0
    """The log of the prior's share within the threshold."""
    log_supported: float = 0.0
    """The log of the prior's share in which no term of the likelihood is zero."""
    share_variance: float = 0.0
    """The variance of the difference of those two."""

    @classmethod
    def start(
        cls, drawn: Particles, tuning: TemperingTuning, random: np.random.Generator
    ) -> "Tempering":
        tempering = cls(drawn.shaped(-1, FIRST_BATCHES))
        tempering.next_stage(tuning, random)
        return tempering

    @property
    def steps(self) -> int:
        return self.chains.x.shape[1] - 1

    @property
    def moved(self) -> Particles:
        """Without the chains' starts, which hold repeats."""
        return self.chains.at(np.s_[:, 1:]).shaped(-1)

    def propose(self, random: np.random.Generator) -> np.ndarray:
        assert self.mixture
        mixture = self._evened(self.mixture)
        proposals = mixture.crank_nicolson_step(self.chains.x[:, -1], self.step, random)
        jumps = self._jumps()
        proposals[jumps] = mixture.draw(jumps.sum(), random)
        return proposals

    def _evened(self, mixture: Mixture) -> Mixture:
        """With equal weights for its components, on the way to the posterior.

        A narrow mode holds little of a tempered target, however much it holds in the end, and a
        mode that loses its last chain is gone. So moves are proposed under this mixture and judged
        under the fitted one. That multiplies the target by their ratio, which ``_favour`` gives.
        """
        return mixture if self.inverse_temperature == 1 else mixture.evened()

    def _favour(self, x: np.ndarray) -> np.ndarray:
        if self.mixture is None:
            return np.zeros(len(x))
        return self._evened(self.mixture).log_density(x) - self.mixture.log_density(x)

    def _jumps(self) -> np.ndarray:
        """The chains whose turn it is to try a fresh draw, which can take them to another mode."""
        return (np.arange(len(self.chains.x)) + self.steps) % 2 == 0

    def accept(self, proposed: Particles, random: np.random.Generator) -> None:
        current = self.chains.at(np.s_[:, -1])
        luck = random.standard_exponential(len(current.x))
        accepted = self._over_mixture(proposed) > self._over_mixture(current) - luck
        surplus = accepted[~self._jumps()].mean() / TARGET_ACCEPT - 1
        self.step = float(np.clip(self.step * np.exp(surplus), 1e-9, 1))
        moved = proposed.where(accepted, current)
        self.chains = joined([self.chains, moved.shaped(-1, 1)], axis=1)

    def revalue(self, starts: Particles) -> None:
        """Take a new subset's values at the start of a stage, unless they rule a chain out."""
        starts = starts.shaped(-1, 1)
        self.chains = starts.where(self._target(starts) > -np.inf, self.chains)

    def _target(self, particles: Particles) -> np.ndarray:
        target = particles.log_prior
        if self.inverse_temperature:
            target = target + self.inverse_temperature * particles.log_likelihood
        # A taper leaves some weight beyond the limit, which the last stage must reach.
        is_allowed = (particles.distance <= self.threshold) | (self.inverse_temperature == 1)
        return np.where(is_allowed, target, -np.inf)

    def _over_mixture(self, particles: Particles) -> np.ndarray:
        """Both kinds of move are reversible under the mixture, so this ratio decides."""
        assert self.mixture
        return self._target(particles) - self.mixture.log_density(particles.x)

    def _autocorrelation(self) -> float:
        """The largest correlation of a chain's present with its start, less what may be noise.

        It is taken for each coordinate, and for the likelihood within each component. Chains that
        lag behind the temperature in a small mode would lose their weight, and so the mode.
        """
        assert self.mixture
        ends = self.chains.at(np.s_[:, [0, -1]])
        correlations = [_correlation(ends.x).max()]
        components = self.mixture.components_of(ends.x[:, 0])
        for component in np.unique(components) if self.inverse_temperature else ():
            ranks = rankdata(ends.log_likelihood[components == component], axis=0)
            correlations.append(_correlation(ranks) - 1 / np.sqrt(len(ranks)))
        return float(max(correlations))

    def has_mixed(self, tuning: TemperingTuning) -> bool:
        if self.steps >= CHAIN_STEPS + self.chains.x.shape[-1] // 2:
            return True
        # The first proposal is fitted to the last stage, which therefore needs more particles.
        least = CHAIN_STEPS if self.inverse_temperature == 1 else 2
        if self.is_regrowing or self.steps < least:
            return False
        return self._autocorrelation() < tuning.most_correlation

    @property
    def has_stalled(self) -> bool:
        return self.stalls >= _MOST_STALLS

    @property
    def is_at_the_posterior(self) -> bool:
        return self.inverse_temperature == 1 and not self.is_regrowing

    def prior_share(self) -> PriorShare:
        kept = min(float(np.exp(self.log_usable - self.log_supported)), 1.0)
        return PriorShare(kept, float(kept * self.share_variance**0.5))

    def next_stage(self, tuning: TemperingTuning, random: np.random.Generator) -> None:
        """Move the target on, and start the chains from particles that are resampled for it."""
        count = len(self.chains.x)
        particles = self.chains.shaped(-1)
        self.stages += 1
        # The draws of the prior are independent. A chain's steps are worth about two.
        worth = 2 * count if self.mixture else len(particles.x)
        log_weights = np.zeros(len(particles.x))
        favour = self._favour(particles.x)
        if self.is_regrowing:
            self.is_regrowing = False
        else:
            if self.threshold:
                masses = softmax(-favour)
                log_weights = self._lower_threshold(particles.distance, masses, worth, tuning.kept)
            if np.sum(log_weights == 0) < 2 * draws_for_a_covariance(particles.x.shape[-1]):
                return self._regrow(particles, log_weights, random)
            if self.threshold == 0:
                log_weights = self._cool(particles.log_likelihood + log_weights, tuning.kept)
        # The shapes are fitted to the favoured particles, and the weights to the true target.
        shapes = self._fitted(particles, log_weights, worth)
        self.mixture = reweighted(shapes, particles.x, softmax(log_weights - favour))
        weights = softmax(log_weights - favour + self._favour(particles.x))
        self.chains = particles.at(resample(weights, count, random)).shaped(count, 1)

    def _fitted(self, particles: Particles, log_weights: np.ndarray, worth: int) -> Mixture:
        # Half way to the new target, more particles count, and show small modes better.
        weights = softmax(log_weights / 2)
        independent = min(effective_size(weights), worth)
        mixture = fit(particles.x, weights, independent)
        target = self._target(particles)
        mixture = with_missed_modes(mixture, particles.x, weights, target, independent)
        weights = softmax(log_weights)
        return em.step(mixture, particles.x, weights, min(effective_size(weights), worth))

    def _regrow(
        self, particles: Particles, log_weights: np.ndarray, random: np.random.Generator
    ) -> None:
        """Too few particles survive to fit a mixture to.

        They move in short steps under the mixture of the wider target, until they have spread out.
        """
        count = len(self.chains.x)
        chosen = random.permutation(resample(softmax(log_weights), count, random))
        self.mixture = one_component(particles.x, np.ones(len(particles.x)), count)
        self.chains = particles.at(chosen).shaped(count, 1)
        self.is_regrowing = True

    def _lower_threshold(
        self, distance: np.ndarray, mass: np.ndarray, worth: int, to_keep: float
    ) -> np.ndarray:
        """Gives the log weights. ``mass`` is each particle's share of the present target."""
        # Many particles can share one distance, such as those that miss the same events.
        nearer = np.sort(distance[distance < self.threshold])
        self.stalls = 0 if len(nearer) else self.stalls + 1
        if not len(nearer):
            return np.zeros(distance.shape)
        # Where only a few are nearer, a threshold at the last of them would overrate their share.
        thresholds = np.append(nearer, np.nextafter(self.threshold, 0))
        threshold = thresholds[min(int(to_keep * distance.size), len(nearer))]
        share = kept = float(mass[distance <= threshold].sum())
        supported = float(mass[distance < COST_OF_A_FAILURE].sum())
        if self.threshold >= COST_OF_A_FAILURE and supported:
            self.log_supported = self.log_usable + np.log(supported)
            kept = share / supported
        if threshold < COST_OF_A_FAILURE:
            self.share_variance += max(1 - kept, 0) / kept / worth
        self.threshold = float(threshold)
        self.log_usable += np.log(share)
        return np.where(distance <= threshold, 0.0, -np.inf)

    def _cool(self, values: np.ndarray, to_keep: float) -> np.ndarray:
        """As far as keeps that share of the particles with any likelihood. Gives log weights."""
        alive = np.mean(values > -np.inf)

        def surplus(log_rise: float) -> float:
            weights = softmax(np.exp(log_rise) * values)
            return effective_size(weights) / len(values) - to_keep * alive

        rest = np.log1p(-self.inverse_temperature)
        least = np.log(1e-300)
        rise = rest if surplus(rest) >= 0 else brentq(surplus, least, rest)
        self.inverse_temperature = (
            1.0 if rise == rest else min(float(self.inverse_temperature + np.exp(rise)), 1.0)
        )
        return np.exp(rise) * values


def share_of_the_prior(
    drawn: Particles,
    evaluate: Callable[[np.ndarray], Particles],
    tuning: TemperingTuning,
    random: np.random.Generator,
) -> PriorShare:
    """From its draws, by the first stages alone. It is NaN if they reach no usable point."""
    tempering = Tempering.start(drawn, tuning, random)
    while tempering.threshold and not tempering.has_stalled:
        tempering.accept(evaluate(tempering.propose(random)), random)
        if tempering.has_mixed(tuning):
            tempering.next_stage(tuning, random)
    return PriorShare(np.nan, np.nan) if tempering.threshold else tempering.prior_share()


def _correlation(pairs: np.ndarray) -> np.ndarray:
    """Between the two entries of the second axis, over the first."""
    pairs = pairs - pairs.mean(axis=0)
    spread = np.sqrt(np.prod(np.sum(pairs**2, axis=0), axis=0))
    return np.sum(np.prod(pairs, axis=1), axis=0) / (spread + 1e-300)
