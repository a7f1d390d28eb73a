"""A mixture of Student-t distributions, which is the learnt proposal."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp

_EVENING = 0.3
_CHUNK = 2**16
"""Distances are found this many numbers at a time, so that they stay in the processor's cache."""


def log_mean_exp(values: np.ndarray) -> float:
    return float(logsumexp(values) - np.log(values.size))


def effective_size(weights: np.ndarray) -> float:
    """Kish's: how many equally weighted points would estimate a mean as well."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def clipped(log_weights: np.ndarray, count: int) -> np.ndarray:
    """With the largest ``count`` made equal, so that a few points cannot take over a fit."""
    finite = np.sort(log_weights[log_weights > -np.inf])
    return np.minimum(log_weights, finite[-min(count, len(finite))]) if len(finite) else log_weights


def resample(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Systematic resampling. The indices rise, so the repeats of a point are adjacent."""
    edges = np.cumsum(weights)
    return np.searchsorted(edges, (random.uniform() + np.arange(count)) / count * edges[-1])


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    """The Cholesky factor of each component's scale matrix."""

    @property
    def size(self) -> int:
        return self.means.shape[1]

    @property
    def degrees(self) -> int:
        """Of freedom. With a fixed number, most draws in many dimensions would miss the shell
        in which a nearly normal target has its mass."""
        return max(10, self.size // 2)

    def distances(self, x: np.ndarray) -> np.ndarray:
        """The squared Mahalanobis distance of each point from each component."""
        inverses, centre = np.linalg.inv(self.factors), self.weights @ self.means
        offsets = np.einsum("kij,kj->ki", inverses, self.means - centre).ravel()
        matrix, parts = inverses.reshape(-1, self.size).T, []
        for chunk in np.array_split(x - centre, 1 + len(x) * self.means.size // _CHUNK):
            white = chunk @ matrix
            white -= offsets
            white = white.reshape(-1, *self.means.shape)
            parts.append(np.einsum("nki,nki->nk", white, white))
        return np.concatenate(parts)

    def log_terms(self, distances: np.ndarray) -> np.ndarray:
        """The log of each component's share of the density."""
        nu, size = self.degrees, self.size
        constant = gammaln((nu + size) / 2) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)
        volumes = np.log(np.diagonal(self.factors, axis1=1, axis2=2)).sum(axis=1)
        peaks = constant + np.log(self.weights) - volumes
        return peaks - (nu + size) / 2 * np.log1p(distances / nu)

    def log_density(self, x: np.ndarray) -> np.ndarray:
        terms = self.log_terms(self.distances(x))
        top = terms.max(axis=1)
        return top + np.log(np.exp(terms - top[:, None]).sum(axis=1))

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        components = random.choice(len(self.weights), count, p=self.weights)
        scales = self.degrees / random.chisquare(self.degrees, count)
        return self.means[components] + self._noise(components, scales, random)

    def nudge(self, x: np.ndarray, step: float, random: np.random.Generator) -> np.ndarray:
        """A preconditioned Crank-Nicolson step, which is reversible under the mixture.

        A Student-t is a normal of random scale. This draws a component and a scale given the
        point, and then replaces a share ``step`` of the point's offset in that normal with noise.
        """
        distances = self.distances(x)
        components = np.argmax(self.log_terms(distances) + random.gumbel(size=distances.shape), 1)
        own = distances[np.arange(len(x)), components]
        scales = (self.degrees + own) / random.chisquare(self.degrees + self.size, len(x))
        means, noise = self.means[components], self._noise(components, scales, random)
        return means + np.sqrt(1 - step**2) * (x - means) + step * noise

    def _noise(
        self, components: np.ndarray, scales: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        noise = random.standard_normal((len(components), self.size)) * np.sqrt(scales)[:, None]
        for index, factor in enumerate(self.factors):
            own = np.flatnonzero(components == index)
            noise[own] = noise[own] @ factor.T
        return noise

    def widened(self, by: float) -> "Mixture":
        return self._replace(factors=by * self.factors)

    def evened(self) -> "Mixture":
        """With more weight for the small components."""
        weights = self.weights**_EVENING
        return self._replace(weights=weights / weights.sum())

    def blended(self, other: "Mixture", share: float) -> "Mixture":
        """With that share of ``other``."""
        parts = (
            self._replace(weights=(1 - share) * self.weights),
            other._replace(weights=share * other.weights),
        )
        return Mixture(*map(np.concatenate, zip(*parts)))
