"""The state of an ensemble of Markov chains."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._posterior import Centring
from .metric import Metric


class Chain(NamedTuple):
    """What each chain has to itself. For an ensemble, every field has a leading axis."""

    position: Any
    lp: Any
    averaging: Any
    """The state of the dual averaging that tunes its step size."""
    edge_steps: Any
    """The log of the step's length, for each hard edge."""
    gradient: Any = None
    """In whitened coordinates, if the sampler keeps it. It is NaN once it is out of date."""
    jump_reach: Any = None
    """The log of how far its Crank-Nicolson steps go."""


class Shared(NamedTuple):
    """What all chains have in common, and no iteration changes."""

    metric: Metric
    proposal: Any
    """The distribution that the sampler has fitted to the chains, if any."""
    is_warm_up: Any
    windows_to_come: Any
    centring: Centring | None = None
    is_normal: Any = False
    """Whether the metric makes the posterior nearly a standard normal, of many dimensions."""
    is_probe: Any = False
    """Whether the iteration is only to find the gradient where each chain is."""

    @property
    def deepest(self) -> Any:
        """A trajectory has at most two to this power of steps.

        Under the first, poor metrics a whole one can take a thousand. Shorter ones tell the next
        metric as much, so they are cut until the last two windows.
        """
        return jnp.where(self.windows_to_come > 1, 11 - self.windows_to_come, 30)


class Record(Mapping[str, np.ndarray]):
    """``(iterations, chains, ...)`` arrays, whose chunks are joined only when they are read."""

    def __init__(self, **arrays: np.ndarray) -> None:
        self._chunks: dict[str, list[np.ndarray]] = {}
        self.append(arrays)

    def append(self, chunk: Mapping[str, np.ndarray]) -> None:
        for name, array in chunk.items():
            self._chunks.setdefault(name, []).append(array)

    @property
    def iterations(self) -> int:
        return sum(map(len, self._chunks.get("position", ())))

    def __getitem__(self, name: str) -> np.ndarray:
        if len(chunks := self._chunks[name]) > 1:
            chunks[:] = [np.concatenate(chunks)]
        return chunks[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._chunks)

    def __len__(self) -> int:
        return len(self._chunks)


@dataclasses.dataclass
class ChainsState:
    starts: np.ndarray
    """Where the warm-up begins. These, and all that is recorded, are in the prior's coordinates."""
    calls_to_start: int
    """The values that no iteration has asked for."""
    gradients_to_start: int = 0
    edges: np.ndarray | None = None
    """The coordinates that move a hard edge, if the run is to find them itself."""
    warmup: Record = dataclasses.field(default_factory=Record)
    warmup_start: int = 0
    """The iterations of ``warmup`` that belong to an earlier tuning."""
    warmup_end: int | None = None
    """The length of the present warm-up, once the chains have been found to be tuned."""
    draws: Record = dataclasses.field(default_factory=Record)
    chains: Chain | None = None
    metric: Metric | None = None
    centring: Centring | None = None
    is_normal: bool = False
    proposal: Any = None
    chunk: int = 1
    """The iterations that take about a second."""

    @property
    def tuned(self) -> int:
        """The iterations of the present warm-up."""
        return self.warmup.iterations - self.warmup_start

    def recent(self, name: str, first: int) -> np.ndarray:
        """What the present warm-up has recorded, from that iteration of it on."""
        return self.warmup[name][self.warmup_start + first :]

    def total(self, name: str, draws: int) -> int:
        """Of a count, over the warm-up and that many draws."""
        return int(np.sum(self.warmup.get(name, 0)) + np.sum(self.draws.get(name, [])[:draws]))
