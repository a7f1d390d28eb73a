"""The proposal for importance sampling. It has up to three parts, each a defence for the others.

A mixture holds separate modes, a triangular map follows funnels, and a normalising flow fits all
else most closely.
"""

import concurrent.futures
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..weights import DEFENSIVE_SHARE, clipped
from . import maps
from .flow import Flow
from .mixture import Mixture
from .training import TrainingSet
from .triangular import TriangularMap

_SHARING_STEPS = 8


class Proposal(NamedTuple):
    shares: np.ndarray
    mixture: Mixture
    triangular: TriangularMap | None = None
    flow: Flow | None = None

    @property
    def maps(self) -> list[maps.Map]:
        return [part for part in (self.triangular, self.flow) if part]

    def _log_parts(self, points: np.ndarray) -> np.ndarray:
        of_maps = [maps.log_density(part, points) for part in self.maps]
        return np.stack([self.mixture.log_density(points), *of_maps])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return _blend(self.shares, self._log_parts(points))

    def with_best_shares(self, draws: TrainingSet) -> "Proposal":
        """Those at which the importance weights would vary least (Douc et al., 2007).

        Each step takes a share towards the part's own share of the weights' second moment. Every
        part keeps some, which bounds each weight by a multiple of what the best alone would give.
        """
        log_parts = self._log_parts(draws.x)
        shares = np.full(len(log_parts), 1 / len(log_parts))
        for _ in range(_SHARING_STEPS):
            whole = _blend(shares, log_parts)
            moments = softmax(clipped(np.log(draws.weights) + draws.log_density - whole))
            shares *= np.sqrt(np.exp(log_parts - whole) @ moments)
            shares = np.maximum(shares, DEFENSIVE_SHARE / 2)
            shares /= shares.sum()
        return self._replace(shares=shares)

    def draw(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Independent points, and the log density of each.

        One that ``has_run_away`` still counts as a draw, but has no weight: a harmless point takes
        its place, with an infinite density.
        """
        of_mixture, *of_maps = random.multinomial(count, self.shares)
        parts = [self.mixture.draw(of_mixture, random)]
        parts += [maps.draw(part, number, random) for part, number in zip(self.maps, of_maps)]
        points = random.permutation(np.concatenate(parts))
        is_lost = self.has_run_away(points)
        points[is_lost] = self.mixture.means[0]
        return points, np.where(is_lost, np.inf, self.log_density(points))

    def has_run_away(self, points: np.ndarray) -> np.ndarray:
        """Whether each is not finite, or so far out that rounding would spoil a map's density.

        A map builds each coordinate on those before it, so one far out can throw the rest further.
        """
        widths = np.linalg.norm(self.mixture.factors, axis=2)
        reach = np.abs(self.mixture.means) + widths / np.sqrt(np.finfo(float).eps)
        return ~(np.abs(points) < reach.max(axis=0)).all(axis=1)

    def batches(
        self, sizes: list[int], random: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Draws that another thread makes, while the caller has the devices weigh earlier ones."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            yield from pool.map(self.draw, sizes, random.spawn(len(sizes)))


def _blend(shares: np.ndarray, log_parts: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(log_parts + np.log(shares)[:, None], axis=0)
