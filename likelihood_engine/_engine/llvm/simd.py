"""What a CPU's vector and a GPU's warp must both do, so that one row loop serves the two."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from .ir import Function, Pointer, Value


class Tile(Protocol):
    """Some consecutive samples of a row, which go through the work a step at a time."""

    @property
    def in_row(self) -> Value | None:
        """Which lanes hold a sample, if some may be past the row's end."""

    def step(self) -> AbstractContextManager[Value]:
        """Loop over the tile. Gives the column of the first lane."""

    def keep(self, values: Value) -> Any:
        """Put a vector by for a later step."""

    def fetch(self, kept: Any) -> Value:
        """The vector that was put by for the samples in hand."""


class Simd(Protocol):
    """A SIMD back end: lanes that each weigh one sample at a time, and take the same branches."""

    out: Function
    dtype: np.dtype
    lanes: int
    """The lanes of one value. On a GPU that is one, since each thread sees only its own."""
    step_cost: float
    """How many instructions a step should have."""

    def tiles(self, width: int) -> AbstractContextManager[Tile]:
        """Loop along a row."""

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
