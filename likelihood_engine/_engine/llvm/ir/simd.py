"""What a CPU's vector and a GPU's warp must both do, so that one strip loop serves the two."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from .values import Builder, Pointer, Value


class Tile(Protocol):
    """Some consecutive samples of a strip, which go through the work a step at a time."""

    out: Builder
    dtype: np.dtype
    lanes: int
    span: int
    """The lanes of all its vectors together."""
    offset: Any
    column: Value
    """In a step, these two are where the first lane is in the tile and in the strip."""
    in_strip: Value | None
    """Which lanes hold a sample, if some may be past the strip's end."""

    def step(self) -> AbstractContextManager[None]:
        """Loop over the tile's vectors."""


class Simd(Protocol):
    """A SIMD back end: lanes that each weigh one sample at a time, and take the same branches."""

    out: Builder
    dtype: np.dtype
    lanes: int
    """The lanes of one value. On a GPU that is one, since each thread sees only its own."""
    step_cost: float
    """How many instructions a step should have."""
    longest_chain: float
    """How many of them may wait for one another, before what needs the last begins a new step."""
    most_scratch: int
    """The bytes of stack that a worker's arrays may take."""

    def tiles(self, width: int) -> AbstractContextManager[Tile]:
        """Loop along a strip."""

    def entries(self, count: int) -> AbstractContextManager[Value]:
        """Loop over a vector in memory, visiting each entry once."""

    def once(self) -> AbstractContextManager[None]:
        """Change memory on behalf of all lanes."""

    def any(self, condition: Value) -> Value:
        """Whether a condition holds in some lane."""

    def largest(self, values: Value) -> Value:
        """The largest of the lanes' values, none of which is NaN, as a scalar."""

    def total(self, values: Value) -> Value:
        """The lanes' sum, as a scalar."""

    def add_at(self, positions: Value, terms: list[tuple[Pointer, Value]]) -> None:
        """For each table and vector, add every lane's value at that lane's position."""
