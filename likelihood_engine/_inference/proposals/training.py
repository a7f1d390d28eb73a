"""What a proposal is fitted to: points at which the posterior's density is known."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..weights import clipped, effective_size
from .fitting import fit, one_component
from .mixture import Mixture

MOST_KEPT = 2**16
"""The latest points. It bounds the size of a checkpoint."""
MOST_FITTED = 2**13
"""The draws that a fit takes. It bounds the time of that."""
FADING = 0.5
"""The share of its weight that a draw keeps whenever newer ones join it."""


class TrainingSet(NamedTuple):
    x: np.ndarray
    log_density: np.ndarray
    weights: np.ndarray
    """As draws of the posterior. They add up to the number of independent ones that they are
    worth. A point that is no such draw has none."""

    @classmethod
    def of_values(cls, points: np.ndarray, log_density: np.ndarray) -> "TrainingSet":
        return cls(points, log_density, np.zeros(len(points)))

    @classmethod
    def of_draws(
        cls, points: np.ndarray, log_density: np.ndarray, log_weights: np.ndarray
    ) -> "TrainingSet":
        """From independent draws, some of which have weight."""
        weights = softmax(clipped(log_weights))
        return cls(points, log_density, weights * effective_size(weights))

    @classmethod
    def of_all(cls, *sets: "TrainingSet") -> "TrainingSet":
        return cls(*(np.concatenate(parts)[-MOST_KEPT:] for parts in zip(*sets)))

    def scaled(self, factor: float) -> "TrainingSet":
        return self._replace(weights=factor * self.weights)

    def joined(self, *newer: "TrainingSet") -> "TrainingSet":
        """The old draws fade, since they may lack what has been found since."""
        return TrainingSet.of_all(self.scaled(FADING), *newer)

    def mixture(self) -> Mixture:
        return fit(self.x, self.weights, self.weights.sum())

    def one_component(self) -> Mixture:
        return one_component(self.x, self.weights, self.weights.sum())

    def draws(self, random: np.random.Generator) -> "TrainingSet":
        """As many of those with weight as a fit takes."""
        return self.thinned(MOST_FITTED, random)

    def thinned(self, most: int, random: np.random.Generator) -> "TrainingSet":
        """To about that many. Of the lightest only some are kept, which then weigh more."""
        least = self.weights.sum() / most
        kept = self.weights > least * random.random(len(self.x))
        weights = np.maximum(self.weights[kept], least)
        return TrainingSet(self.x[kept], self.log_density[kept], weights)

    def spread(
        self, count: int, power: float, modes: Mixture, random: np.random.Generator
    ) -> np.ndarray:
        """Points that follow the posterior to that power, with more of them in its small modes."""
        points, log_density, weights = self.draws(random)
        chances = softmax(clipped(np.log(weights) + (power - 1) * log_density, count // 2))
        components = modes.components_of(points)
        shares = np.bincount(components, chances)
        chances /= np.sqrt(shares[components] + 1e-300)
        return random.choice(points, count, p=chances / chances.sum())

    def revalued(self, log_density: np.ndarray) -> "TrainingSet":
        """The same draws, under a density that has changed a little."""
        changes = np.nan_to_num(log_density - self.log_density, nan=0.0, posinf=0.0)
        # No draw gains much, as it could take over, and none loses all of its weight.
        factors = np.exp(np.minimum(changes - np.median(changes), 1))
        weights = self.weights * np.maximum(factors, 1e-13)
        return TrainingSet(self.x, log_density, weights)
