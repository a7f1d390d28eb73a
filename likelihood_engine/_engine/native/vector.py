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

from .ir import INDEX, Writer, scalar_type

_TILE_VECTORS = 8
_STAGE_COST = 80


@functools.cache
def _register_bytes() -> int:
    import llvmlite.binding as llvm

    return 64 if llvm.get_host_cpu_features().get("avx512f") else 32


class _Tile:
    in_row = None

    def __init__(self, out: Writer, word: np.dtype, first: str, length: str | int) -> None:
        self._out, self._first, self._length = out, first, length
        self._mask = np.dtype(f"i{word.itemsize}")

    @contextlib.contextmanager
    def stage(self) -> Iterator[str]:
        with self._out.loop(self._length, step=self._out.lanes) as self._offset:
            yield self._out.multiply_add(self._first, 1, self._offset)

    def keep(self, values: str, dtype: Any) -> tuple[str, Any]:
        out, held = self._out, self._mask if dtype == np.bool_ else dtype
        if dtype == np.bool_:  # As wide as the values that it will select.
            values = out.let(f"sext {out.vector(dtype)} {values} to {out.vector(held)}")
        array = out.variable(f"[{_TILE_VECTORS} x {out.vector(held)}]")
        out.store(out.vector(held), values, out.address(array, scalar_type(held), self._offset))
        return array, dtype

    def fetch(self, kept: tuple[str, Any]) -> str:
        out, (array, dtype) = self._out, kept
        held = self._mask if dtype == np.bool_ else dtype
        values = out.load(out.vector(held), out.address(array, scalar_type(held), self._offset))
        if dtype == np.bool_:
            return out.let(f"icmp slt {out.vector(held)} {values}, zeroinitializer")
        return values


class Vector:
    def __init__(self, width: int, dtype: np.dtype) -> None:
        self.out, self.dtype = Writer(math.gcd(width, _register_bytes() // dtype.itemsize)), dtype
        self.stage_cost: float = _STAGE_COST
        self._real = scalar_type(dtype)

    @contextlib.contextmanager
    def tiles(self, width: int) -> Iterator[_Tile]:
        out, step = self.out, _TILE_VECTORS * self.out.lanes
        with out.loop(width, step=step) as first:
            length = out.least(out.let(f"sub i64 {width}, {first}"), step) if width % step else step
            yield _Tile(out, self.dtype, first, length)

    def entries(self, count: int) -> contextlib.AbstractContextManager[str]:
        return self.out.loop(count)

    def once(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def any(self, condition: str) -> str:
        lanes = f"{self.out.vector(np.bool_)} {condition}"
        return self.out.intrinsic("vector.reduce.or", "i1", np.bool_, lanes)

    def largest(self, values: str) -> str:
        lanes = f"{self.out.vector(self.dtype)} {values}"
        return self.out.intrinsic("vector.reduce.fmax", self._real, self.dtype, lanes, flags="nnan")

    def total(self, values: str) -> str:
        operands = f"{self._real} -0.0", f"{self.out.vector(self.dtype)} {values}"
        return self.out.intrinsic(
            "vector.reduce.fadd", self._real, self.dtype, *operands, flags="reassoc"
        )

    def add_at(self, positions: str, terms: list[tuple[str, str]]) -> None:
        out = self.out
        for lane in range(out.lanes):
            for table, values in terms:
                entry = out.address(table, self._real, out.lane(positions, INDEX, lane))
                out.update("fadd", self._real, entry, out.lane(values, self.dtype, lane))
