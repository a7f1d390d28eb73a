"""Room for what one step leaves to others, which is used again so that it stays in the cache."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

from ...trace.graph import Op, Var
from ..ir.arrays import StackMemory
from ..ir.simd import Tile


class StackAllocator:
    """A value's room is free once all its users have been written as parts of steps.

    Any other user, such as a loop or a reshape, may refer to it for longer, and so keeps it.
    """

    def __init__(self, tile: Tile, users: Mapping[Var, set[Any]]) -> None:
        self._tile, self._users, self._written = tile, users, set[Op]()
        self._held: dict[Var, StackMemory] = {}
        self._free = collections.defaultdict[Any, list[StackMemory]](list)

    def take(self, value: Var) -> StackMemory:
        free = self._free[value.dtype, value.size]
        self._held[value] = (
            free.pop() if free else StackMemory.new(self._tile, value.dtype, value.size)
        )
        return self._held[value]

    def release_after(self, step: Collection[Op]) -> None:
        self._written.update(step)
        for value in (value for op in step for value in op.inputs):
            if value in self._held and self._users[value] <= self._written:
                self._free[value.dtype, value.size].append(self._held.pop(value))
