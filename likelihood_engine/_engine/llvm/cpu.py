"""The loop on a CPU, where one call takes all workers and chains in turn."""

import dataclasses

from . import ffi
from .ir import minimum
from .row_loop import RowLoop
from .vector import Vector

_SHARED_SAMPLES = 2048
"""All chains take their turns on this many samples, which then come from memory only once."""


@dataclasses.dataclass(frozen=True)
class Cpu:
    simd = Vector
    needs_probe = False

    def fallback_reason(self) -> str | None:
        return ffi.fallback_reason()

    def write(self, loop: RowLoop) -> str:
        out, given, step = loop.out, loop.given, max(1, _SHARED_SAMPLES // loop.width)
        with out.loop(given.workers) as worker:
            with out.loop(given.chains) as chain:
                loop.start(chain, worker)
            begin, end = loop.rows_of(worker)
            with out.loop(end, start=begin, step=step) as first, out.loop(given.chains) as chain:
                loop.advance(chain, worker, first, minimum(first + step, end))
        return out.text(f'internal void @row_loop({given.signature}) noinline "stackrealign"')

    def register(self, name: str, loop: RowLoop, text: str) -> int:
        """Returns how many workers run at once."""
        out = ffi.handler()
        operands = [place.load().typed for place in loop.given.in_frame(out)]
        out.do(f"call void @row_loop({', '.join(operands)})")
        ffi.register(name, "cpu", out, [text])
        return 1
