"""A mixture of Student-t distributions."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from ..memory import IN_THE_CACHE

MOST_DEGREES = 10
"""Of freedom, in few dimensions. Heavier tails than a normal's keep the weights bounded."""
WIDENING = 1.25
"""Of a fit to draws that may be too narrow."""
TARGET_ACCEPT = 0.234
"""Of a Crank-Nicolson step. It is the best for a random walk (Roberts, Gelman and Gilks, 1997)."""


def most_degrees(size: int) -> float:
    """Of freedom. With fewer, most draws would miss the shell in which a normal has its mass."""
    return float(max(MOST_DEGREES, size // 2))


def log_student(distances: np.ndarray, degrees: np.ndarray, size: int) -> np.ndarray:
    """The log density at those squared distances, under a unit scale matrix."""
    peak = gammaln((degrees + size) / 2) - gammaln(degrees / 2) - size / 2 * np.log(degrees * np.pi)
    return peak - (degrees + size) / 2 * np.log1p(distances / degrees)


class Mixture(NamedTuple):
    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray
    """The Cholesky factor of each component's scale matrix."""
    degrees: np.ndarray
    """Each component's degrees of freedom."""

    @classmethod
    def of(cls, weights: np.ndarray, means: np.ndarray, factors: np.ndarray) -> "Mixture":
        """With the lightest tails that are allowed."""
        return cls(weights, means, factors, np.full(len(weights), most_degrees(means.shape[1])))

    @property
    def size(self) -> int:
        return self.means.shape[1]

    def distances(self, points: np.ndarray) -> np.ndarray:
        """The squared Mahalanobis distance of each point from each component."""
        inverses = np.linalg.inv(self.factors)
        centre = self.weights @ self.means
        offsets = np.einsum("kij,kj->ki", inverses, self.means - centre).ravel()
        matrix = inverses.reshape(-1, self.size).T
        parts = []
        chunks = 1 + len(points) * self.means.size // IN_THE_CACHE
        for chunk in np.array_split(points - centre, chunks):
            white = chunk @ matrix
            white -= offsets
            white = white.reshape(-1, *self.means.shape)
            parts.append(np.einsum("nki,nki->nk", white, white))
        return np.concatenate(parts)

    def log_terms(self, distances: np.ndarray) -> np.ndarray:
        """The log of each component's share of the density."""
        volumes = np.log(np.diagonal(self.factors, axis1=1, axis2=2)).sum(axis=1)
        return log_student(distances, self.degrees, self.size) + (np.log(self.weights) - volumes)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self.log_density_from(self.distances(points))

    def log_density_from(self, distances: np.ndarray) -> np.ndarray:
        terms = self.log_terms(distances)
        top = terms.max(axis=1)
        return top + np.log(np.exp(terms - top[:, None]).sum(axis=1))

    def components_of(self, points: np.ndarray) -> np.ndarray:
        """The likeliest for each point."""
        return self.log_terms(self.distances(points)).argmax(axis=1)

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        components = random.choice(len(self.weights), count, p=self.weights)
        degrees = self.degrees[components]
        scales = degrees / random.chisquare(degrees)
        return self.means[components] + self._noise(components, scales, random)

    def crank_nicolson_step(
        self, points: np.ndarray, step: float, random: np.random.Generator
    ) -> np.ndarray:
        """A proposal that is reversible under the mixture (Cotter et al., 2013).

        A Student-t is a normal of random scale. This draws a component and a scale given the
        point, and then replaces a share ``step`` of the point's offset in that normal with noise.
        """
        distances = self.distances(points)
        components = np.argmax(self.log_terms(distances) + random.gumbel(size=distances.shape), 1)
        degrees = self.degrees[components]
        distance = distances[np.arange(len(points)), components]
        scales = (degrees + distance) / random.chisquare(degrees + self.size)
        means = self.means[components]
        noise = self._noise(components, scales, random)
        return means + np.sqrt(1 - step**2) * (points - means) + step * noise

    def _noise(
        self, components: np.ndarray, scales: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        noise = random.standard_normal((len(components), self.size)) * np.sqrt(scales)[:, None]
        for index, factor in enumerate(self.factors):
            members = np.flatnonzero(components == index)
            noise[members] = noise[members] @ factor.T
        return noise

    def widened(self, by: float) -> "Mixture":
        return self._replace(factors=by * self.factors)

    def evened(self) -> "Mixture":
        """With the same weight for every component."""
        return self._replace(weights=np.full(len(self.weights), 1 / len(self.weights)))

    def blended(self, other: "Mixture", share: float) -> "Mixture":
        """With that share of ``other``."""
        parts = (
            self._replace(weights=(1 - share) * self.weights),
            other._replace(weights=share * other.weights),
        )
        return Mixture(*map(np.concatenate, zip(*parts)))
