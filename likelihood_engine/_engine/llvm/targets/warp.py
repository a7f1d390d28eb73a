"""The lanes of a GPU's warp: 32 threads, each of which computes on scalars.

A warp writes to no memory but its own, so there is no atomic operation, and results repeat exactly.
"""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..ir import BOOL, I32, I64, Builder, Pointer, Type, Value, intrinsic, minimum, select, vector

LANES, WARPS_IN_A_BLOCK = 32, 4


def _together(result: np.dtype | None, name: str, out: Builder, *operands: Value) -> Value:
    """One of the instructions that all of a warp's lanes reach before any goes on."""
    all_lanes = out.constant(-1, I32)
    return out.call(None if result is None else Type(result), name, all_lanes, *operands)


def _shuffle(mode: str, value: Value, lane: Value | int) -> Value:
    """Another lane's value: that of ``lane`` for "idx", and of ``own ^ lane`` for "bfly"."""
    out, words = value.out, value.view(I32)
    source = lane if isinstance(lane, Value) else out.constant(lane, I32)
    name, last = f"llvm.nvvm.shfl.sync.{mode}.i32", out.constant(LANES - 1, I32)
    moved = [_together(I32, name, out, words.lane(i), source, last) for i in range(words.lanes)]
    return vector(moved).view(value.dtype)


def _register(out: Builder, name: str) -> Value:
    return out.call(Type(I32), f"llvm.nvvm.read.ptx.sreg.{name}")


def number_in_launch(out: Builder) -> Value:
    # The shuffle shows the compiler that all lanes agree, and so will take the same branches.
    in_block = _shuffle("idx", _register(out, "tid.x") // LANES, 0)
    return _register(out, "ctaid.x").astype(I64) * WARPS_IN_A_BLOCK + in_block.astype(I64)


@dataclasses.dataclass
class _Tile:
    """One sample for each lane, so LLVM keeps all but the indexed arrays in registers."""

    out: Builder
    dtype: np.dtype
    column: Value
    in_strip: Value | None
    lanes: int = 1
    span: int = 1
    offset: Any = 0

    def step(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Warp:
    lanes = 1
    step_cost = longest_chain = math.inf
    most_scratch = 2**14
    """Every thread has its own. Beyond this, XLA's matrix products are the better use of a card."""

    def __init__(self, width: int, dtype: np.dtype, spare_registers: bool = False) -> None:
        self.out, self.dtype = Builder(), dtype
        self._lane = _register(self.out, "laneid")

    @contextlib.contextmanager
    def tiles(self, width: int) -> Iterator[_Tile]:
        with self.out.loop(width, step=LANES) as first:
            column = first + self._lane.astype(I64)
            if width % LANES:
                yield _Tile(self.out, self.dtype, minimum(column, width - 1), column < width)
            else:
                yield _Tile(self.out, self.dtype, column, None)

    @contextlib.contextmanager
    def entries(self, count: int) -> Iterator[Value]:
        with self.out.loop(count, start=self._lane.astype(I64), step=LANES) as entry:
            yield entry
        self._meet()

    @contextlib.contextmanager
    def once(self) -> Iterator[None]:
        self._meet()
        with self.out.when(self._lane.eq(0)):
            yield
        self._meet()

    def any(self, condition: Value) -> Value:
        return _together(BOOL, "llvm.nvvm.vote.any.sync", self.out, condition)

    def largest(self, values: Value) -> Value:
        return self._fold(values, lambda x, y: intrinsic("maxnum", x, y))

    def total(self, values: Value) -> Value:
        return self._fold(values, operator.add)

    def add_at(self, positions: Value, terms: list[tuple[Pointer, Value]]) -> None:
        """Lanes with one position form a list, whose head adds up the others by doubling.

        Each lane knows the next one with its position. In every round it adds that lane's sum to
        its own and takes over that lane's successor, so five rounds serve for 32 lanes.
        """
        out = self.out
        peers = _together(I32, "llvm.nvvm.match.any.sync.i32", out, positions.astype(I32))
        successor, sums = out.variable(Type(I32)), [out.variable(Type(self.dtype)) for _ in terms]
        successor.store(self._lowest(peers & (out.constant(-2, I32) << self._lane)))
        for variable, (_, values) in zip(sums, terms):
            variable.store(values)
        with out.while_(lambda: self.any(successor.load() < LANES)):
            source = successor.load()
            for variable in sums:
                variable.add(select(source < LANES, _shuffle("idx", variable.load(), source), 0))
            successor.store(select(source < LANES, _shuffle("idx", source, source), LANES))
        leads = self._lowest(peers).eq(self._lane)
        for variable, (table, _) in zip(sums, terms):
            with out.when(leads):
                (table + positions).add(variable.load())
            self._meet()  # The tables may overlap.

    def _lowest(self, lanes: Value) -> Value:
        """The first lane of a set, or 32 if it is empty."""
        return self.out.call(Type(I32), "llvm.cttz.i32", lanes, self.out.constant(False, BOOL))

    def _meet(self) -> None:
        _together(None, "llvm.nvvm.bar.warp.sync", self.out)

    def _fold(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        # Fused with a lane's own product, a sum would differ between the two lanes that form it.
        with self.out.unfused():
            for distance in (16, 8, 4, 2, 1):
                value = combine(value, _shuffle("bfly", value, distance))
        return value
