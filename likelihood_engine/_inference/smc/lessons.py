"""What a proposal is learnt from: points at which the density is known."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..mixture import clipped, effective_size

_MOST_KEPT, _MOST_FITTED = 2**16, 2**13
_FADING = 0.6


class Lessons(NamedTuple):
    x: np.ndarray
    log_density: np.ndarray
    weights: np.ndarray
    """As draws of the posterior. They add up to the number of independent ones that they are
    worth. A point that is no such draw has none."""

    @classmethod
    def of_values(cls, x: np.ndarray, log_density: np.ndarray) -> "Lessons":
        return cls(x, log_density, np.zeros(len(x)))

    @classmethod
    def of_draws(cls, x: np.ndarray, log_density: np.ndarray, log_weights: np.ndarray) -> "Lessons":
        """From independent draws, some of which have weight."""
        weights = softmax(clipped(log_weights, int(np.sqrt(len(x)) / 4)))
        return cls(x, log_density, weights * effective_size(weights))

    def joined(self, *new: "Lessons") -> "Lessons":
        """The old ones fade, since they may lack what has been found since."""
        faded = self._replace(weights=_FADING * self.weights)
        return Lessons(*(np.concatenate(x)[-_MOST_KEPT:] for x in zip(faded, *new)))

    def draws(self, random: np.random.Generator, most: int = _MOST_FITTED) -> "Lessons":
        """Those with weight. Of the lightest only some are kept, which then weigh more."""
        least = self.weights.sum() / most
        kept = self.weights > least * random.random(len(self.x))
        return Lessons(self.x[kept], self.log_density[kept], np.maximum(self.weights[kept], least))

    def chosen(self, count: int, power: float, random: np.random.Generator) -> np.ndarray:
        """Points that follow the posterior to that power."""
        x, log_density, weights = self.draws(random)
        logs = clipped(np.log(weights) + (power - 1) * log_density, count // 2)
        return random.choice(x, count, p=softmax(logs))

    def revalued(self, log_density: np.ndarray) -> "Lessons":
        """The same draws, under a density that has changed a little."""
        changes = np.nan_to_num(log_density - self.log_density, nan=0.0, posinf=0.0)
        weights = self.weights * np.exp(np.clip(changes - np.median(changes), -30, 1))
        return Lessons(self.x, log_density, weights)
