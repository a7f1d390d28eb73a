"""What a CPU's vector and a GPU's warp must both do, so that one loop serves the two."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from .ir import Writer


class Tile(Protocol):
    """Some consecutive samples of a row, which go through the work a stage at a time."""

    @property
    def in_row(self) -> str | None:
        """Which lanes hold a sample, if some may be past the row's end."""

    def stage(self) -> AbstractContextManager[str]:
        """Loop over the tile. Gives the column of the first lane."""

    def keep(self, values: str, dtype: Any) -> Any:
        """Put a vector by for a later stage."""

    def fetch(self, kept: Any) -> str:
        """The vector that was put by for the samples in hand."""


class Team(Protocol):
    """Lanes that each weigh one sample at a time. All of them take the same branches."""

    out: Writer
    dtype: np.dtype
    stage_cost: float
    """How many instructions a stage should have."""

    def tiles(self, width: int) -> AbstractContextManager[Tile]:
        """Loop along a row."""

    def entries(self, count: int) -> AbstractContextManager[str]:
        """Loop over a vector in memory, visiting each entry once."""

    def once(self) -> AbstractContextManager[None]:
        """Change memory on behalf of all lanes."""

    def any(self, condition: str) -> str:
        """Whether a condition holds in some lane."""

    def largest(self, values: str) -> str:
        """The largest of the lanes' values, none of which is NaN, as a scalar."""

    def total(self, values: str) -> str:
        """The lanes' sum, as a scalar."""

    def add_at(self, positions: str, terms: list[tuple[str, str]]) -> None:
        """For each table and vector, add every lane's value at that lane's position."""
