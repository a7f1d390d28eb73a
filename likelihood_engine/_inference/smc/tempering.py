"""From the prior to the posterior, with two populations of walkers that share only a schedule.

The target is the prior, cut to the points within ``level`` of being usable, times the likelihood
to the ``power``. First the level falls to zero, which finds the part of the prior that the events'
supports and the variance limit leave, however small it is. Then the power rises to one.

At each stage the walkers take Metropolis steps under a mixture. Every step is kept as a particle
for the next stage, as in waste-free SMC (Dau and Chopin, 2022).
"""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import rankdata

from ..._posterior import COST_OF_A_FAILURE
from ..fitting import fit, refine, reweighted, with_missed_modes
from ..mixture import Mixture, effective_size, resample
from .particles import Particles, are_parted, joined

PRIOR_BATCHES = 4
_KEPT = 0.35
"""The share of the particles' effective size that each stage keeps."""
_TARGET_ACCEPT = 0.3
_MEMORY = 0.45
"""A stage ends once no coordinate has more than this correlation with where its walker began."""
_MOST_COMPONENTS = 8
_REGROWING_STAGES = 2
_PAIRS = 32


@dataclasses.dataclass
class Tempering:
    """Arrays have the population first, then the walker, then the step."""

    walk: Particles
    first: Mixture
    second: Mixture
    """Each population's own mixture."""
    step: float = 0.5
    level: float = np.inf
    power: float = 0.0
    stages: int = 0
    stalls: int = 0
    """Stages in a row that found no point nearer to being usable."""
    repeats: int = 0
    """Further stages that keep the same target."""
    log_usable: float = 0.0
    """The log of the prior's share within the level."""
    log_supported: float = 0.0
    """The log of the prior's share in which no term of the likelihood is zero."""
    share_variance: float = 0.0
    """The variance of the difference of those two."""

    @classmethod
    def start(cls, drawn: Particles, random: np.random.Generator) -> "Tempering":
        """From ``PRIOR_BATCHES`` draws of the prior for each walker."""
        unfitted = Mixture(*[np.zeros(0)] * 3)
        tempering = cls(drawn.shaped(2, -1, PRIOR_BATCHES), unfitted, unfitted)
        tempering.next_stage(random)
        return tempering

    @property
    def mixtures(self) -> tuple[Mixture, Mixture]:
        return self.first, self.second

    @property
    def steps(self) -> int:
        return self.walk.x.shape[2] - 1

    @property
    def moved(self) -> Particles:
        """Each population's particles, without the walkers' starts, which hold repeats."""
        return self.walk.at(np.s_[:, :, 1:]).shaped(2, -1)

    def propose(self, random: np.random.Generator) -> np.ndarray:
        proposals, jumps = [], self._jumps()
        for mixture, x in zip(self.mixtures, self.walk.x[:, :, -1]):
            mixture = self._evened(mixture)
            proposals.append(mixture.nudge(x, self.step, random))
            proposals[-1][jumps] = mixture.draw(jumps.sum(), random)
        return np.concatenate(proposals)

    def _evened(self, mixture: Mixture) -> Mixture:
        """With more weight for its small components, on the way to the posterior.

        A narrow mode holds little of a tempered target, however much it holds in the end, and a
        mode that loses its last walker is gone. So moves are proposed under this mixture and judged
        under the fitted one. That multiplies the target by their ratio, which ``_favour`` gives.
        """
        return mixture if self.power == 1 else mixture.evened()

    def _favour(self, mixture: Mixture, x: np.ndarray) -> np.ndarray:
        if not mixture.weights.size:
            return np.zeros(len(x))
        return self._evened(mixture).log_density(x) - mixture.log_density(x)

    def _jumps(self) -> np.ndarray:
        """The walkers whose turn it is to try a fresh draw, which can take them to another mode."""
        return (np.arange(self.walk.x.shape[1]) + self.steps) % 3 == 0

    def accept(self, proposed: Particles, random: np.random.Generator) -> None:
        current, proposed = self.walk.at(np.s_[:, :, -1]), proposed.shaped(2, -1)
        threshold = self._over_mixture(current) - random.standard_exponential(
            current.distance.shape
        )
        accepted = self._over_mixture(proposed) > threshold
        surplus = accepted[:, ~self._jumps()].mean() - _TARGET_ACCEPT
        self.step = float(np.clip(self.step * np.exp(3 * surplus), 1e-9, 1))
        moved = proposed.where(accepted, current)
        self.walk = joined([self.walk, moved.at(np.s_[:, :, None])], axis=2)

    def revalue(self, walkers: Particles) -> None:
        """Take a new subset's values at the start of a stage, unless they rule a walker out."""
        walkers = walkers.shaped(2, -1, 1)
        self.walk = walkers.where(self._target(walkers) > -np.inf, self.walk)

    def _target(self, particles: Particles) -> np.ndarray:
        target = particles.log_prior + (self.power and self.power * particles.log_likelihood)
        # A taper leaves some weight beyond the limit, which the last stage must reach.
        return np.where((particles.distance <= self.level) | (self.power == 1), target, -np.inf)

    def _over_mixture(self, particles: Particles) -> np.ndarray:
        """Both kinds of move are reversible under the mixture, so this ratio decides."""
        proposal = [mixture.log_density(x) for mixture, x in zip(self.mixtures, particles.x)]
        return self._target(particles) - proposal

    def memory(self) -> float:
        """The largest correlation of a walker's present with its start, less what may be noise.

        It is taken for each coordinate, and for the likelihood within each component. Walkers that
        lag behind the temperature in a small mode would lose their weight, and so the mode.
        """
        ends = self.walk.at(np.s_[:, :, [0, -1]])
        found = [_correlation(ends.x.reshape(-1, 2, ends.x.shape[-1])).max()]
        for mixture, x, values in zip(self.mixtures, ends.x, ends.log_likelihood):
            components = mixture.log_terms(mixture.distances(x[:, 0])).argmax(axis=1)
            for component in np.unique(components) if self.power else ():
                ranks = rankdata(values[components == component], axis=0)
                found.append(_correlation(ranks) - 1 / np.sqrt(len(ranks)))
        return float(max(found))

    def has_mixed(self) -> bool:
        if self.steps >= 8 + self.walk.x.shape[-1] // 2:
            return True
        least = 6 if self.power == 1 else 2  # The last stage's particles teach the first proposal.
        return not self.repeats and self.steps >= least and self.memory() < _MEMORY

    @property
    def is_at_the_posterior(self) -> bool:
        return self.power == 1 and not self.repeats

    def prior_share(self) -> dict[str, float]:
        """What the variance limit keeps of the prior, where the likelihood is not zero anyway."""
        kept = min(float(np.exp(self.log_usable - self.log_supported)), 1.0)
        return {"prior_share_kept": kept, "prior_share_error": kept * self.share_variance**0.5}

    def found_by_one(self, x: np.ndarray) -> np.ndarray:
        """Whether each point is near one population and several widths away from the other."""
        gap = np.abs(self.first.log_density(x) - self.second.log_density(x))
        return gap > 0.7 * (self.first.degrees + self.first.size)

    def is_split(self, evaluate: Callable[[np.ndarray], np.ndarray]) -> bool:
        """Whether a valley parts some particles of one population from all of the other's.

        If none does, one has merely lagged behind the other in the same mode.
        """
        parted = list[bool]()
        for own, other in itertools.permutations(map(self.moved.at, (0, 1))):
            if len(lone := np.flatnonzero(self.found_by_one(own.x))):
                some, widths = own.at(lone[:: 1 + len(lone) // _PAIRS]), own.x.std(axis=0) + 1e-150
                ends = (some.x, some.log_density), (other.x, other.log_density)
                parted += list(are_parted(*ends, widths, evaluate))
        return bool(sum(parted) > len(parted) / 4)

    def next_stage(self, random: np.random.Generator) -> None:
        """Move the target on, and draw each population's walkers from its own particles."""
        walkers, particles = self.walk.x.shape[1], self.walk.shaped(2, -1)
        self.stages += 1
        # The draws of the prior are independent. A walker's steps are worth about two.
        worth = 2 * walkers if self.first.weights.size else particles.distance.shape[1]
        log_weights = np.zeros(particles.distance.shape)
        favours = np.array([self._favour(*pair) for pair in zip(self.mixtures, particles.x)])
        if self.repeats:
            self.repeats -= 1
        else:
            if self.level:
                log_weights = self._lower_level(particles.distance, softmax(-favours), worth)
            survivors = np.sum(log_weights == 0, axis=1).min()
            if survivors < 2 * particles.x.shape[-1] + 8:
                return self._regrow(particles.shaped(-1), log_weights.ravel(), random)
            if self.level == 0:
                log_weights = self._raise_power(particles.log_likelihood + log_weights)
        starts, mixtures = [], []
        for half, (x, own, favour) in enumerate(zip(particles.x, log_weights, favours)):
            # The shapes are fitted to the favoured particles, and the weights to the true target.
            # Half way to the new target, more particles count, and show small modes better.
            weights = softmax(own / 2)
            fitted = fit(x, weights, min(effective_size(weights), worth), _MOST_COMPONENTS)
            target = self._target(particles.at(half))
            fitted = with_missed_modes(
                fitted, x, weights, target, min(effective_size(weights), worth)
            )
            weights = softmax(own)
            fitted = refine(fitted, x, weights, min(effective_size(weights), worth), steps=1)
            mixtures.append(reweighted(fitted, x, softmax(own - favour)))
            weights = softmax(own - favour + self._favour(mixtures[-1], x))
            starts.append(particles.at(np.s_[half, resample(weights, walkers, random)]))
        self.walk, (self.first, self.second) = joined(starts).shaped(2, walkers, 1), mixtures

    def _regrow(
        self, particles: Particles, log_weights: np.ndarray, random: np.random.Generator
    ) -> None:
        """Too few particles survive to fit a mixture to, so both populations start from them all.

        They move in short steps under the mixture of the wider target, until they have spread out.
        """
        count = 2 * self.walk.x.shape[1]
        chosen = random.permutation(resample(softmax(log_weights), count, random))
        self.first = self.second = fit(particles.x, np.ones(len(particles.x)), count, most=1)
        self.walk, self.repeats = particles.at(chosen).shaped(2, -1, 1), _REGROWING_STAGES

    def _lower_level(self, distance: np.ndarray, mass: np.ndarray, worth: int) -> np.ndarray:
        """Gives the log weights. ``mass`` is each particle's share of the present target."""
        # Many particles can share one distance, such as those that miss the same events.
        nearer = np.sort(distance[distance < self.level])
        self.stalls = 0 if len(nearer) else self.stalls + 1
        if not len(nearer):
            return np.zeros(distance.shape)
        is_in_reach = np.mean(distance == 0) >= _KEPT / 4
        # Where only a few are nearer, a level at the last of them would overrate their share.
        levels = np.append(nearer, np.nextafter(self.level, 0))
        level = 0.0 if is_in_reach else levels[min(int(_KEPT * distance.size), len(nearer))]
        share = kept = float(mass[distance <= level].sum())
        supported = float(mass[distance < COST_OF_A_FAILURE].sum())
        if self.level >= COST_OF_A_FAILURE and supported:
            self.log_supported = self.log_usable + np.log(supported)
            kept = share / supported
        if level < COST_OF_A_FAILURE:
            self.share_variance += max(1 - kept, 0) / kept / (2 * worth)
        self.level, self.log_usable = float(level), self.log_usable + np.log(share)
        return np.where(distance <= level, 0.0, -np.inf)

    def _raise_power(self, values: np.ndarray) -> np.ndarray:
        """As far as keeps enough of each population's effective size. Gives the log weights."""
        alive = np.mean(values > -np.inf, axis=1).min()

        def surplus(log_rise: float) -> float:
            weights = softmax(np.exp(log_rise) * values, axis=1)
            return min(map(effective_size, weights)) / values.shape[1] - min(_KEPT, 0.8 * alive)

        rest = np.log1p(-self.power)
        rise = rest if surplus(rest) >= 0 else brentq(surplus, -700.0, rest, xtol=1e-3)
        self.power = 1.0 if rise == rest else min(self.power + np.exp(rise), 1.0)
        return np.exp(rise) * values


def _correlation(pairs: np.ndarray) -> np.ndarray:
    """Between the two entries of the second axis, over the first."""
    pairs = pairs - pairs.mean(axis=0)
    spread = np.sqrt(np.prod(np.sum(pairs**2, axis=0), axis=0))
    return np.sum(np.prod(pairs, axis=1), axis=0) / (spread + 1e-300)
