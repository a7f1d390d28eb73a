"""What each Markov chain has to itself, and what is recorded of it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .step_size import StepSize

Array: TypeAlias = Any
"""NumPy's on the host, and JAX's in a compiled iteration."""


class TrajectoryLength(NamedTuple):
    """The state of its tuning by ChEES."""

    log_length: Array
    """Of the longest trajectory. Each iteration takes a share of it."""
    mean_square_slope: Array
    iterations: Array


class Chain(NamedTuple):
    """For several chains, every array has a leading axis."""

    position: Array
    """In the centring's coordinates."""
    lp: Array
    step_size: StepSize
    edge_steps: Array
    """The log of the step's length, for each hard edge."""
    jump_reach: Array
    """The log of how far its Crank-Nicolson steps go."""
    gradient: Array | None = None
    """In whitened coordinates, if the kernel keeps it. It is NaN once it is out of date."""
    trajectory_length: TrajectoryLength | None = None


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

    def part(self, start: int, stop: int | None = None) -> "Record":
        return Record(**{name: array[start:stop] for name, array in self.items()})

    def total(self, name: str) -> int:
        """Of a count, which is zero if it has not been recorded."""
        return int(np.sum(self.get(name, 0)))

    def __getitem__(self, name: str) -> np.ndarray:
        if len(chunks := self._chunks[name]) > 1:
            chunks[:] = [np.concatenate(chunks)]
        return chunks[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._chunks)

    def __len__(self) -> int:
        return len(self._chunks)
