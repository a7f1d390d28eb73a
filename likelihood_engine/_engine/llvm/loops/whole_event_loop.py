"""The event loop for a large table, on a CPU device that has every event whole.

Keeping the open event's gradient apart would cost a pass over the table for each event. Here the
derivatives by looked-up entries wait in a list instead. When the event ends its factor is known,
and they go straight into the gradient of all events.
"""

import jax

from ...reduce.sums import MOST_WAITING, Sums
from ...trace.staging import StagedModel
from ..ir import I32, I64, Pointer, Type, Value, minimum, select
from ..ir.arrays import StackMemory, held_as
from ..ir.simd import Simd, Tile
from ..lowering.program import offsets
from ..lowering.translate import call
from .accumulator import Closing
from .event_loop import EventLoop
from .gradients import GradientSums, Results, times

_SAMPLES_AHEAD, _LARGEST_CACHED = 64, 2**16


class WholeEventLoop(EventLoop):
    """Its state has only the ``CLOSED`` gradient, which includes that of the first event.

    A single thread joins the workers. Their gradients are long, so XLA adds those up, on all cores.
    """

    groups, may_pause, joins_gradients = 1, False, False
    _gradients: GradientSums

    def __init__(self, model: StagedModel, width: int, moments: int, simd: Simd) -> None:
        super().__init__(model, width, moments, simd)
        self._waiting = self.out.variable(Type(I64))
        self._places = self.out.variable(Type(I32), MOST_WAITING)
        self._terms = self.out.variable(Type(self.dtype), MOST_WAITING)

    def strips_of(self, worker: Value) -> list[Value]:
        """Each end of the equal share moves on to the start of an event."""
        ends, strip = [], self.out.variable(Type(I64))

        def is_within_an_event() -> Value:
            is_inner = (strip.load() > 0) & (strip.load() < self.given.strips)
            before = select(is_inner, strip.load() - 1, 0)
            return is_inner & (self._reals(self.given.ending) + before).load().eq(0)

        for end in super().strips_of(worker):
            strip.store(end)
            with self.out.while_(is_within_an_event):
                strip.add(self.out.constant(1, I64))
            ends.append(strip.load())
        return ends

    def _run_model(self, tile: Tile, chain: Value, strip: Value) -> Results:
        """The loop mostly waits for memory, so it asks early for what later tiles will read."""
        stored = {
            value: Pointer(address, Type(held_as(value.dtype)))
            for value, address in zip(self.model.stored, self.given.stored)
            if value.size == 1 and value not in self.model.by_event
        }
        words = self._reals(self.given.words) + chain * self.program.words
        starts = offsets(self.model.differentiable)
        last = self.given.strips * self.width - tile.lanes
        with tile.step():
            sample = strip * self.width + tile.column
            for column in stored.values():
                _prefetch(column + sample + 2 * _SAMPLES_AHEAD)
            for use in self.model.table_uses:
                if use.is_lookup and use.partner in stored and use.table.size > _LARGEST_CACHED:
                    positions = stored[use.partner] + minimum(sample + _SAMPLES_AHEAD, last)
                    for lane in range(tile.lanes):
                        _prefetch(words + starts[use.table] + (positions + lane).load())
        return super()._run_model(tile, chain, strip)

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._waiting.store(0)

    def _add_gradients(
        self, tile: Tile, results: Results, weights: StackMemory, state: Pointer
    ) -> None:
        def keep(positions: Value, additions: list[tuple[int, int, Value]]) -> None:
            for _, start, term in additions:
                count = self._waiting.load()
                (self._places + count).to(I32, tile.lanes).store(positions.astype(I32) + start)
                (self._terms + count).to(self.dtype, tile.lanes).store(term)
                self._waiting.store(count + tile.lanes)

        self._gradients.add(tile, results, weights, keep)

    def _rescale_gradient(self, moment: int, factor: Value, state: Pointer) -> None:
        self._gradients.rescale(moment, factor)
        with self.out.loop(self._waiting.load()) as index:
            (self._terms + index).store(times(factor, (self._terms + index).load()))

    def _flush_gradients(self, state: Pointer) -> None:
        """The loop never pauses within an event, so the open one's sums are complete."""
        inverse = call(_inverse, jax.tree.map(Pointer.load, self._accumulator.open))
        gradient = self._gradient(state, 0, 0)
        self._gradients.flush(lambda _: gradient, inverse)
        with self.out.loop(self._waiting.load()) as index:
            (gradient + (self._places + index).load()).add(inverse * (self._terms + index).load())

    def _move_gradients(self, state: Pointer, closing: Closing) -> None:
        """They are in their place already."""

    def _continue_gradients(self, *_: object) -> None:
        """No event is in two workers' shares."""


def _prefetch(place: Pointer) -> None:
    out = place.address.out
    for_reading_data = [out.constant(x, I32) for x in (0, 3, 1)]
    out.call(None, "llvm.prefetch.p0", place.address, *for_reading_data)


def _inverse(sums: Sums) -> jax.Array:
    return sums.inverse
