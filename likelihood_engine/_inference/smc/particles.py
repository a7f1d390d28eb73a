"""Points, with what the likelihood gave there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import _distributed
from ..._posterior import Density, distance_from_usable


class Particles(NamedTuple):
    x: np.ndarray
    log_prior: np.ndarray
    log_likelihood: np.ndarray
    distance: np.ndarray
    """Zero where every event has support and the variance is within its limit."""
    unlimited: np.ndarray
    """The log likelihood as it would be with no variance limit."""
    log_variance: np.ndarray
    """The log of the largest ratio of a likelihood's variance to that at which it is cut off."""

    @property
    def log_density(self) -> np.ndarray:
        return self.log_prior + self.log_likelihood

    def at(self, index: Any) -> "Particles":
        return Particles(*(array[index] for array in self))

    def where(self, chosen: np.ndarray, other: "Particles") -> "Particles":
        """These where ``chosen`` is true, and the ``other`` elsewhere."""
        rest = (np.where(chosen, a, b) for a, b in zip(self[1:], other[1:]))
        return Particles(np.where(chosen[..., None], self.x, other.x), *rest)

    def shaped(self, *shape: int) -> "Particles":
        rest = (array.reshape(shape) for array in self[1:])
        return Particles(self.x.reshape(*shape, self.x.shape[-1]), *rest)


def joined(parts: Sequence[Particles], axis: int = 0) -> Particles:
    return Particles(*(np.concatenate(arrays, axis) for arrays in zip(*parts)))


def evaluate(density: Density, x: np.ndarray) -> tuple[Particles, int]:
    """The particles at the leading process's points, and at how many the likelihood is NaN.

    Such a likelihood counts as zero.
    """
    x, parts, faults = _distributed.from_leader(x), list[Any](), 0
    for evaluation in density.evaluations(x.astype(density.likelihood.dtype)):
        log_prior, value = evaluation.log_prior, evaluation.log_likelihood
        possible, is_number = np.isfinite(log_prior), value < np.inf
        faults += int(np.sum(possible & ~is_number))
        distance = distance_from_usable(density, evaluation)
        log_likelihood = np.where(possible & is_number, value, -np.inf)
        with np.errstate(all="ignore"):
            unlimited = sum(
                [*(x.unlimited for x in evaluation.summaries), *evaluation.factors.values()]
            )
            unlimited = np.where(possible & np.isfinite(unlimited), unlimited, -np.inf)
            pairs = zip(density.likelihood.cores, evaluation.summaries)
            ratio = np.fmax.reduce([x.variance / core.formula.cut_off for core, x in pairs])
            log_variance = np.log(np.fmax(ratio, 0))
        log_prior = np.where(possible, log_prior, -np.inf)
        parts.append([log_prior, log_likelihood, distance, unlimited, log_variance])
    return Particles(x, *np.concatenate(parts, axis=1).astype(np.float64)), faults
