"""The lanes of a GPU's warp: 32 threads, each with vectors of one element.

A warp writes to no memory but its own, so there is no atomic operation, and results repeat exactly.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .ir import INDEX, Writer, scalar_type

LANES, WARPS_IN_A_BLOCK = 32, 4
_ALL_LANES = "i32 -1"


def _shuffle(out: Writer, mode: str, word: str, lane: str | int) -> str:
    operands = _ALL_LANES, f"i32 {word}", f"i32 {lane}", f"i32 {LANES - 1}"
    return out.call("i32", f"llvm.nvvm.shfl.sync.{mode}.i32", *operands)


def number_in_launch(out: Writer) -> str:
    block, thread = (out.call("i32", f"llvm.nvvm.read.ptx.sreg.{x}.x") for x in ("ctaid", "tid"))
    # The shuffle shows the compiler that all lanes agree, and so will take the same branches.
    in_block = _shuffle(out, "idx", out.let(f"udiv i32 {thread}, {LANES}"), 0)
    block, in_block = (out.let(f"zext i32 {x} to i64") for x in (block, in_block))
    return out.multiply_add(block, WARPS_IN_A_BLOCK, in_block)


class _Tile(NamedTuple):
    """One sample for each lane, so values stay in registers from stage to stage."""

    column: str
    in_row: str | None

    def stage(self) -> contextlib.AbstractContextManager[str]:
        return contextlib.nullcontext(self.column)

    def keep(self, values: str, dtype: Any) -> str:
        return values

    def fetch(self, kept: str) -> str:
        return kept


class Warp:
    stage_cost = math.inf

    def __init__(self, width: int, dtype: np.dtype) -> None:
        self.out, self.dtype, self._real = Writer(1), dtype, scalar_type(dtype)
        self._lane = self.out.call("i32", "llvm.nvvm.read.ptx.sreg.laneid")
        self._wide_lane = self.out.let(f"zext i32 {self._lane} to i64")

    @contextlib.contextmanager
    def tiles(self, width: int) -> Iterator[_Tile]:
        out = self.out
        with out.loop(width, step=LANES) as first:
            column = out.multiply_add(first, 1, self._wide_lane)
            if width % LANES:
                in_row = out.splat(out.let(f"icmp slt i64 {column}, {width}"), np.bool_)
                yield _Tile(out.least(column, width - 1), in_row)
            else:
                yield _Tile(column, None)

    @contextlib.contextmanager
    def entries(self, count: int) -> Iterator[str]:
        with self.out.loop(count, start=self._wide_lane, step=LANES) as entry:
            yield entry
        self._meet()

    @contextlib.contextmanager
    def once(self) -> Iterator[None]:
        self._meet()
        with self.out.when(self.out.let(f"icmp eq i32 {self._lane}, 0")):
            yield
        self._meet()

    def any(self, condition: str) -> str:
        return self._vote(self.out.lane(condition, np.bool_, 0))

    def largest(self, values: str) -> str:
        name = f"llvm.maxnum.f{8 * self.dtype.itemsize}"
        real = self._real
        return self._fold(
            values, lambda x, y: self.out.call(real, name, f"{real} {x}", f"{real} {y}")
        )

    def total(self, values: str) -> str:
        return self._fold(values, lambda x, y: self.out.let(f"fadd {self._real} {x}, {y}"))

    def add_at(self, positions: str, terms: list[tuple[str, str]]) -> None:
        """Lanes with one position form a list, whose head adds up the others by doubling."""
        out, real, position = self.out, self._real, self.out.lane(positions, INDEX, 0)
        narrow = out.let(f"trunc i64 {position} to i32")
        peers = out.call("i32", "llvm.nvvm.match.any.sync.i32", _ALL_LANES, f"i32 {narrow}")
        later = out.let(f"and i32 {peers}, {out.let(f'shl i32 -2, {self._lane}')}")
        successor, sums = out.variable("i32"), [out.variable(real) for _ in terms]
        out.store("i32", self._lowest(later), successor)
        for variable, (_, values) in zip(sums, terms):
            out.store(real, out.lane(values, self.dtype, 0), variable)
        with out.repeat() as while_:
            source = out.load("i32", successor)
            exists = out.let(f"icmp ult i32 {source}, {LANES}")
            with while_(self._vote(exists)):
                for variable in sums:
                    theirs = self._shuffle_real("idx", out.load(real, variable), source)
                    term = out.let(f"select i1 {exists}, {real} {theirs}, {real} 0.0")
                    out.update("fadd", real, variable, term)
                onward = _shuffle(out, "idx", source, source)
                out.store(
                    "i32", out.let(f"select i1 {exists}, i32 {onward}, i32 {LANES}"), successor
                )
        leads = out.let(f"icmp eq i32 {self._lowest(peers)}, {self._lane}")
        for variable, (table, _) in zip(sums, terms):
            with out.when(leads):
                out.update(
                    "fadd", real, out.address(table, real, position), out.load(real, variable)
                )
            self._meet()  # The tables may overlap.

    def _lowest(self, lanes: str) -> str:
        """The first lane of a set, or 32 if it is empty."""
        return self.out.call("i32", "llvm.cttz.i32", f"i32 {lanes}", "i1 false")

    def _meet(self) -> None:
        self.out.call("void", "llvm.nvvm.bar.warp.sync", _ALL_LANES)

    def _vote(self, condition: str) -> str:
        return self.out.call("i1", "llvm.nvvm.vote.any.sync", _ALL_LANES, f"i1 {condition}")

    def _fold(self, values: str, combine: Callable[[str, str], str]) -> str:
        value = self.out.lane(values, self.dtype, 0)
        for distance in (16, 8, 4, 2, 1):
            value = combine(value, self._shuffle_real("bfly", value, distance))
        return value

    def _shuffle_real(self, mode: str, value: str, lane: str | int) -> str:
        out, count = self.out, self.dtype.itemsize // 4
        kind = f"<{count} x i32>"
        words = out.let(f"bitcast {self._real} {value} to {kind}")
        for index in range(count):
            word = _shuffle(out, mode, out.let(f"extractelement {kind} {words}, i32 {index}"), lane)
            words = out.let(f"insertelement {kind} {words}, i32 {word}, i32 {index}")
        return out.let(f"bitcast {kind} {words} to {self._real}")
