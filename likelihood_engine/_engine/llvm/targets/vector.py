"""The lanes of a CPU's vector register.

One sample's operations mostly wait for one another, and the processor looks only a little way
ahead. Short loops over a tile let it overlap the work on several vectors.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ir import Builder, Pointer, Type, Value, minimum

_TILE_BYTES = 256
_STEP_COST = 70
_LONG_TILE_BYTES, _WIDE_STEP_COST, _LONGEST_CHAIN = 1024, 100, 25
"""For a loop with AVX-512 and registers to spare, whose steps are short chains side by side. Beside
steps in depth-first order, ten of the benchmark's values are a tenth faster on average, and that of
GWTC-3 a quarter. Gradients gain nothing on average."""


@functools.cache
def _register_bytes() -> int:
    import llvmlite.binding as llvm

    return 64 if llvm.get_host_cpu_features().get("avx512f") else 32


class _Tile:
    in_strip: Value | None = None
    offset: Any
    column: Value

    def __init__(self, simd: "Vector", first: Value, length: Value | int) -> None:
        self.out, self.dtype, self.lanes = simd.out, simd.dtype, simd.lanes
        self.span, self._first, self._length = simd.span, first, length

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with self.out.loop(self._length, step=self.lanes) as self.offset:
            self.column = self._first + self.offset
            yield


class Vector:
    most_scratch = 3 * 2**19

    def __init__(self, width: int, dtype: np.dtype, spare_registers: bool = False) -> None:
        """With ``spare_registers`` a value takes two narrow ones, whose work then overlaps."""
        self.out, self.dtype = Builder(), dtype
        is_paired = spare_registers and _register_bytes() == 32
        self.lanes = math.gcd(width, (1 + is_paired) * _register_bytes() // dtype.itemsize)
        has_long_tiles = spare_registers and not is_paired
        tile_bytes = _LONG_TILE_BYTES if has_long_tiles else _TILE_BYTES
        self.span = min(tile_bytes // _register_bytes() * self.lanes, width)
        self.step_cost: float = _WIDE_STEP_COST if has_long_tiles else _STEP_COST
        self.longest_chain = _LONGEST_CHAIN if has_long_tiles else math.inf

    @contextlib.contextmanager
    def tiles(self, width: int) -> Iterator[_Tile]:
        step = self.span
        with self.out.loop(width, step=step) as first:
            yield _Tile(self, first, minimum(width - first, step) if width % step else step)

    def entries(self, count: int) -> contextlib.AbstractContextManager[Value]:
        return self.out.loop(count)

    def once(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def any(self, condition: Value) -> Value:
        return condition.any()

    def largest(self, values: Value) -> Value:
        return self._reduce("fmax", "nnan", values)

    def total(self, values: Value) -> Value:
        return self._reduce("fadd", "reassoc", self.out.constant(-0.0, self.dtype), values)

    def _reduce(self, name: str, flags: str, *operands: Value) -> Value:
        callee = f"llvm.vector.reduce.{name}.{operands[-1].type.suffix}"
        if self.lanes == 1:
            return operands[-1]
        return self.out.call(Type(self.dtype), callee, *operands, flags=flags)

    def add_at(self, positions: Value, terms: list[tuple[Pointer, Value]]) -> None:
        for lane in range(self.lanes):
            for table, values in terms:
                (table + positions.lane(lane)).add(values.lane(lane))
