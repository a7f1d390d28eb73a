"""Points, with what the likelihood gave there."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from .._posterior import Density, Evaluation, distance_from_usable
from .proposals.mixture import Mixture
from .weights import NEGLIGIBLE

Valued = tuple[np.ndarray, np.ndarray]
"""Points, and the log density at each."""


class Particles(NamedTuple):
    x: np.ndarray
    log_prior: np.ndarray
    log_likelihood: np.ndarray
    distance: np.ndarray
    """Zero where every event has support and the variance is within its limit."""

    @classmethod
    def of(cls, density: Density, x: np.ndarray, evaluation: Evaluation) -> "Particles":
        distance = distance_from_usable(density, evaluation).astype(np.float64)
        return cls._make([x, *usable_parts(evaluation), distance])

    @property
    def log_density(self) -> np.ndarray:
        return self.log_prior + self.log_likelihood

    def relative_to(self, start: Mixture) -> "Particles":
        """The same density, with ``start`` as its prior and all the rest as its likelihood."""
        log_start = start.log_density(self.x)
        return self._replace(log_prior=log_start, log_likelihood=self.log_density - log_start)

    def at(self, index: Any) -> "Particles":
        return Particles(*(array[index] for array in self))

    def where(self, chosen: np.ndarray, other: "Particles") -> "Particles":
        """These where ``chosen`` is true, and the ``other`` elsewhere."""
        rest = (np.where(chosen, a, b) for a, b in zip(self[1:], other[1:]))
        return Particles(np.where(chosen[..., None], self.x, other.x), *rest)

    def shaped(self, *shape: int) -> "Particles":
        rest = (array.reshape(shape) for array in self[1:])
        return Particles(self.x.reshape(*shape, self.x.shape[-1]), *rest)


def usable_parts(evaluation: Evaluation) -> np.ndarray:
    """The log prior and the log likelihood. An overflow to NaN counts as zero."""
    log_prior, value = parts = np.array([evaluation.log_prior, evaluation.log_likelihood], float)
    possible = np.isfinite(log_prior)
    return np.where([possible, possible & (value < np.inf)], parts, -np.inf)


def joined(parts: Sequence[Particles], axis: int = 0) -> Particles:
    return Particles(*(np.concatenate(arrays, axis) for arrays in zip(*parts)))


def are_parted(
    some: Valued, others: Valued, widths: np.ndarray, evaluate: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """For each point, whether the density falls to nearly nothing half way to the nearest other."""
    nearest = cdist(some[0] / widths, others[0] / widths).argmin(axis=1)
    middles = evaluate((some[0] + others[0][nearest]) / 2)
    return middles < np.minimum(some[1], others[1][nearest]) + np.log(NEGLIGIBLE)
