"""The loop on a CPU, whose lanes are those of a vector register."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from . import ffi
from .ir import INDEX, Writer, scalar_type
from .walk import Walk

_VECTOR_BYTES = 64
_TILE_SAMPLES = 2048
"""All chains take their turns on this many samples, which then come from memory only once."""


class Vector:
    def __init__(self, width: int, dtype: np.dtype) -> None:
        self.out, self.dtype = Writer(math.gcd(width, _VECTOR_BYTES // dtype.itemsize)), dtype
        self._real = scalar_type(dtype)

    @contextlib.contextmanager
    def columns(self, width: int) -> Iterator[tuple[str, None]]:
        with self.out.loop(width, step=self.out.lanes) as column:
            yield column, None

    def entries(self, count: int) -> contextlib.AbstractContextManager[str]:
        return self.out.loop(count)

    def once(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def any(self, condition: str) -> str:
        lanes = f"{self.out.vector(np.bool_)} {condition}"
        return self.out.intrinsic("vector.reduce.or", "i1", np.bool_, lanes)

    def largest(self, values: str) -> str:
        out, kind = self.out, self.out.vector(self.dtype)
        is_number = out.let(f"fcmp ord {kind} {values}, {values}")
        numbers = out.select(is_number, values, out.constant(-np.inf, self.dtype), self.dtype)
        return out.intrinsic(
            "vector.reduce.fmax", self._real, self.dtype, f"{kind} {numbers}", flags="nnan"
        )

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


@dataclasses.dataclass(frozen=True)
class Cpu:
    team = Vector

    def obstacle(self) -> str | None:
        return ffi.obstacle()

    def write(self, walk: Walk) -> str:
        out, given, tile = walk.out, walk.given, max(1, _TILE_SAMPLES // walk.width)
        with out.loop(given.walkers) as walker:
            with out.loop(given.chains) as chain:
                walk.start(chain, walker)
            begin, end = walk.rows_of(walker)
            with out.loop(end, start=begin, step=tile) as first, out.loop(given.chains) as chain:
                last = out.multiply_add(first, 1, tile)
                walk.advance(chain, walker, first, out.least(last, end))
        return out.function(f"internal void @walk({given.signature}) noinline")

    def register(self, name: str, walk: Walk, text: str) -> None:
        out = ffi.handler()
        values = [f"{kind} {out.load(kind, place)}" for kind, place in walk.given.in_frame(out)]
        out.do(f"call void @walk({', '.join(values)})")
        ffi.register(name, "cpu", out, [text])
