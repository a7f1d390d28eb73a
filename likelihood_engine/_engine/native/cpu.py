"""The loop on a CPU, where one call takes all walkers and chains in turn."""

import dataclasses

from . import ffi
from .vector import Vector
from .walk import Walk

_SHARED_SAMPLES = 2048
"""All chains take their turns on this many samples, which then come from memory only once."""


@dataclasses.dataclass(frozen=True)
class Cpu:
    team = Vector

    def obstacle(self) -> str | None:
        return ffi.obstacle()

    def write(self, walk: Walk) -> str:
        out, given, step = walk.out, walk.given, max(1, _SHARED_SAMPLES // walk.width)
        with out.loop(given.walkers) as walker:
            with out.loop(given.chains) as chain:
                walk.start(chain, walker)
            begin, end = walk.rows_of(walker)
            with out.loop(end, start=begin, step=step) as first, out.loop(given.chains) as chain:
                last = out.multiply_add(first, 1, step)
                walk.advance(chain, walker, first, out.least(last, end))
        return out.function(f'internal void @walk({given.signature}) noinline "stackrealign"')

    def register(self, name: str, walk: Walk, text: str) -> int:
        """Returns how many walkers run at once."""
        out = ffi.handler()
        values = [f"{kind} {out.load(kind, place)}" for kind, place in walk.given.in_frame(out)]
        out.do(f"call void @walk({', '.join(values)})")
        ffi.register(name, "cpu", out, [text])
        return 1
