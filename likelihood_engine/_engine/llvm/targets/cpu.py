"""The loop on a CPU. A task is one worker's strips for some of the chains."""

import dataclasses
from collections.abc import Sequence

from ..ir import I64, Type, Value, maximum, minimum
from ..loops.strip_loop import StripLoop
from . import ffi, threads
from .deferred import Deferred
from .vector import Vector

_SHARED_SAMPLES = 2048
"""All chains take their turns on this many samples, which then come from memory only once."""
_WORTH_A_THREAD = 2**19
"""So many numbers take about as long to compute as a sleeping thread takes to wake."""
_COST_OF_AN_ENTRY = 8
"""That of blanking one number of a worker's state, and of fetching it from another core."""
_TASKS_FOR_A_THREAD = 8
"""Where there are chains enough, so that a slow thread keeps nobody waiting for long."""


@dataclasses.dataclass(frozen=True)
class Cpu:
    threads: int = 1
    """The most that one device may use."""
    simd = Vector
    needs_verifying = False

    @property
    def joins_workers(self) -> bool:
        """Whether the first worker's state ends up holding those of all."""
        return self.threads > 1

    def fallback_reason(self) -> str | None:
        return ffi.fallback_reason()

    def least_strips(self, loop: StripLoop) -> int:
        """How many strips of one chain make it worth starting another worker."""
        cost = _WORTH_A_THREAD + _COST_OF_AN_ENTRY * loop.state_size
        return -(-cost // (loop.width * loop.model.sweep_cost))

    def write(self, loop: StripLoop) -> str:
        out, step = loop.out, max(1, _SHARED_SAMPLES // loop.width) if loop.may_pause else 2**31
        task = [Value(out, Type(I64), name) for name in ("%worker", "%first_chain", "%end_chain")]
        worker, first_chain, end_chain = task
        with out.loop(end_chain, start=first_chain) as chain:
            loop.start(chain, worker)
        begin, end = loop.strips_of(worker)
        with (
            out.loop(end, start=begin, step=step) as first,
            out.loop(end_chain, start=first_chain) as chain,
        ):
            loop.advance(chain, worker, first, minimum(first + step, end))
        if self.joins_workers:
            # A task past the last worker's has no chains of its own, and joins the workers of all.
            with (
                out.when(worker.eq(loop.given.workers)),
                out.loop(loop.given.chains) as chain,
                out.loop(worker, start=1) as other,
            ):
                loop.join(chain, other)
        signature = ", ".join([*(x.typed for x in task), loop.given.signature])
        return out.text(f'void @strip_loop({signature}) "stackrealign"')

    def register(self, name: str, loop: StripLoop, text: str) -> ffi.Registered:
        out, helpers, deferred = ffi.handler(), [], Deferred(text, "strip_loop")
        function = deferred.address(out)
        operands = [place.load() for place in ffi.places_of(loop.given, out)]
        chains, workers, strips = operands[:3]
        zero = out.constant(0, I64)
        if self.threads == 1:
            with out.loop(workers) as worker:
                out.call(None, function, worker, zero, chains, *operands)
        else:
            worthwhile = chains * strips // self.least_strips(loop)
            count = maximum(minimum(minimum(worthwhile, chains * workers), self.threads), 1)
            slices = minimum(chains, (_TASKS_FOR_A_THREAD * count - 1) // workers + 1)
            arguments = count, workers * slices, [function, slices, *operands]
            helpers.append(threads.share(out, *arguments, _run_task))
            out.call(None, function, workers, zero, zero, *operands)
        ffi.register(name, "cpu", out, helpers)
        return ffi.Registered(self.threads, deferred.start)


def _run_task(number: Value, given: Sequence[Value]) -> None:
    """``given`` is the loop, the number of slices of the chains, and then the ``Operands``."""
    function, slices, *operands = given
    bounds = [(number % slices + next) * operands[0] // slices for next in (0, 1)]
    number.out.call(None, function, number // slices, *bounds, *operands)
