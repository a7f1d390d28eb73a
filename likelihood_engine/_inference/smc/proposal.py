"""The proposal for importance sampling. It has up to three parts, each a defence for the others.

A mixture holds separate modes, a transport follows funnels, and a flow fits all else most closely.
"""

import concurrent.futures
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..mixture import Mixture, clipped
from . import maps
from .flow import Flow
from .lessons import Lessons
from .transport import Transport

_LEAST_SHARE, _SHARING_STEPS = 0.06, 8


class Proposal(NamedTuple):
    shares: np.ndarray
    mixture: Mixture
    transport: Transport
    flow: Flow | None = None

    @property
    def maps(self) -> list[maps.Map]:
        return [self.transport, *([self.flow] if self.flow else [])]

    def _parts(self, x: np.ndarray) -> np.ndarray:
        return np.stack([self.mixture.log_density(x), *(maps.log_density(y, x) for y in self.maps)])

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return _blend(self.shares, self._parts(x))

    def shared_out(self, draws: Lessons) -> "Proposal":
        """With the shares at which the importance weights would vary least.

        Each step takes a share towards the part's own share of the weights' second moment.
        """
        parts = self._parts(draws.x)
        proposal = self._replace(shares=np.full(len(parts), 1 / len(parts)))
        for _ in range(_SHARING_STEPS):
            whole = _blend(proposal.shares, parts)
            moments = softmax(clipped(np.log(draws.weights) + draws.log_density - whole, 8))
            shares = np.maximum(
                proposal.shares * np.sqrt(np.exp(parts - whole) @ moments), _LEAST_SHARE
            )
            proposal = self._replace(shares=shares / shares.sum())
        return proposal

    def draw(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Independent points, and the log density of each."""
        plain, *mapped = random.multinomial(count, self.shares)
        x = [self.mixture.draw(plain, random)]
        x += [maps.draw(own, number, random) for own, number in zip(self.maps, mapped)]
        points = random.permutation(np.concatenate(x))
        return points, self.log_density(points)

    def batches(
        self, sizes: list[int], random: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Draws that another thread makes, while the caller has the devices weigh earlier ones."""
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            yield from pool.map(self.draw, sizes, random.spawn(len(sizes)))


def _blend(shares: np.ndarray, parts: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(parts + np.log(shares)[:, None], axis=0)
