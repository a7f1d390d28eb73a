"""What every loop along a worker's strips has: the model's work, and a state to leave in memory."""

import abc
import contextlib
import math
from typing import Any

from ...trace.staging import StagedModel
from ..ir import I32, I64, Pointer, Type, Value, select
from ..ir.arrays import StackMemory
from ..ir.simd import Simd, Tile
from ..lowering.program import SampleProgram
from .gradients import GradientSums, Results
from .operands import Operands


class StripLoop(abc.ABC):
    """Writes the loop. The caller says which chains and strips each worker takes."""

    state_size: int
    """The numbers that a worker leaves for one chain."""
    may_pause = True
    """Whether a worker's strips may be taken in several calls of ``advance``."""
    joins_gradients = True
    """Whether ``join`` takes in the other worker's gradient too, or leaves that to the caller."""

    def __init__(self, model: StagedModel, width: int, moments: int, simd: Simd) -> None:
        self.model, self.width, self.moments, self.simd = model, width, moments, simd
        self.out, self.dtype = simd.out, simd.dtype
        self.program = SampleProgram(model, with_gradients=moments > 0)
        self.given = Operands.of(self.out, len(model.stored))
        results: Any = self.program.results if moments else (self.program.results, None)
        self._log_weight, found = results
        self._gradients = GradientSums(model, found, moments, simd) if moments else None
        self._vector = Type(self.dtype, simd.lanes)

    @abc.abstractmethod
    def advance(self, chain: Value, worker: Value, begin: Value, end: Value) -> None:
        """Take the strips from ``begin`` to ``end`` into a worker's state."""

    @abc.abstractmethod
    def join(self, chain: Value, worker: Value) -> None:
        """Add a worker's state to that of the first, which already holds those between."""

    @abc.abstractmethod
    def _running_gradient(self, state: Pointer, moment: int) -> Pointer:
        """Where samples' derivatives are added up, times that power of their weights less one."""

    def start(self, chain: Value, worker: Value) -> None:
        """Blank a worker's state."""
        state = self._state(chain, worker)
        with self.simd.entries(self.state_size) as entry:
            (state + entry).store(0)

    def strips_of(self, worker: Value) -> list[Value]:
        """The first strip of a worker's equal share, and that of the next."""
        return [(worker + next) * self.given.strips // self.given.workers for next in (0, 1)]

    def _add_entries(self, target: Pointer, source: Pointer, count: int) -> None:
        with self.simd.entries(count) as entry:
            (target + entry).add((source + entry).load())

    def _registers(self, count: int, type: Type | None = None) -> list[Pointer]:
        return [self.out.variable(type or self._vector) for _ in range(count)]

    def _reals(self, address: Value) -> Pointer:
        return Pointer(address, Type(self.dtype))

    def _state(self, chain: Value, worker: Value | int) -> Pointer:
        index = chain * self.given.workers + worker
        return self._reals(self.given.states) + index * self.state_size

    def _per_event(self, chain: Value, strip: Value, length: int) -> list[Pointer]:
        """The column of ``per_event`` that belongs to a strip's event, which has that length."""
        labels = Pointer(self.given.event, Type(I32))
        event = ((labels + strip).load() - labels.load()).astype(I64)
        starts = [(chain * length + index) * self.given.events for index in range(length)]
        return [self._reals(self.given.per_event) + (start + event) for start in starts]

    def _run_model(self, tile: Tile, chain: Value, strip: Value) -> Results:
        words = self._reals(self.given.words) + chain * self.program.words
        return self.program.write(self.simd, tile, words, self.given.stored, strip, self.width)

    def _load_log_weight(self, tile: Tile, results: Results) -> Value:
        value = results[self._log_weight].element().spread(tile.lanes)
        return value if tile.in_strip is None else select(tile.in_strip, value, -math.inf)

    def _keep_log_weight(self, tile: Tile, results: Results, chain: Value, strip: Value) -> None:
        """It goes where other loops have ``per_event``, which then has a column for each slot."""
        slot = chain * self.given.events + strip * self.width + tile.column
        with contextlib.nullcontext() if tile.in_strip is None else self.out.when(tile.in_strip):
            place = Pointer(self.given.per_event, self._vector) + slot
            place.store(self._load_log_weight(tile, results))

    def _load_offset(self, tile: Tile, strip: Value) -> Value:
        """That of weighted samples, and zero where they have no weight."""
        place = Pointer(self.given.stored[-1], self._vector) + (strip * self.width + tile.column)
        return select(place.load() < math.inf, place.load(), 0)

    def _blank_weights(self, tile: Tile) -> StackMemory:
        weights = StackMemory.new(tile, self.dtype)
        if self.width % tile.span and not all(use.is_lookup for use in self.model.table_uses):
            weights.store_whole(0, self.out.constant(0, self.dtype))  # A product reads all of it.
        return weights

    def _add_gradients(
        self, tile: Tile, results: Results, weights: StackMemory, state: Pointer
    ) -> None:
        def scatter(positions: Value, additions: list[tuple[int, int, Value]]) -> None:
            tables = [
                self._running_gradient(state, moment) + start for moment, start, _ in additions
            ]
            self.simd.add_at(
                positions.astype(I64), [(x, own[2]) for x, own in zip(tables, additions)]
            )

        if self._gradients:
            self._gradients.add(tile, results, weights, scatter)

    def _clear_gradients(self) -> None:
        if self._gradients:
            self._gradients.clear()

    def _flush_gradients(self, state: Pointer) -> None:
        if self._gradients:
            self._gradients.flush(lambda moment: self._running_gradient(state, moment))
