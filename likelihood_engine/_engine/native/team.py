"""What a CPU's vector and a GPU's warp must both do, so that one loop serves the two."""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from .ir import Writer


class Team(Protocol):
    """Lanes that each weigh one sample at a time. All of them take the same branches."""

    out: Writer
    dtype: np.dtype

    def columns(self, width: int) -> AbstractContextManager[tuple[str, str | None]]:
        """Loop along a row. Gives the column, and a mask if some lanes can be past the end."""

    def entries(self, count: int) -> AbstractContextManager[str]:
        """Loop over a vector in memory, visiting each entry once."""

    def once(self) -> AbstractContextManager[None]:
        """Change memory on behalf of all lanes."""

    def any(self, condition: str) -> str:
        """Whether a condition holds in some lane."""

    def largest(self, values: str) -> str:
        """The lanes' largest value that is not NaN, as a scalar."""

    def total(self, values: str) -> str:
        """The lanes' sum, as a scalar."""

    def add_at(self, positions: str, terms: list[tuple[str, str]]) -> None:
        """For each table and vector, add every lane's value at that lane's position."""
