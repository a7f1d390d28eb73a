"""What every loop along a worker's rows has: the model's work, and the sums of its derivatives.

Each lane keeps its own sums in registers, which join the worker's state in memory now and then.
The derivatives by a table's entries go to memory at once.
"""

import abc
import collections
import math
from typing import Any

import numpy as np

from ..trace import graph
from ..trace.staging import StagedModel
from .ir import I32, I64, Pointer, Type, Value, select
from .operands import Operands
from .program import SampleProgram, offsets
from .simd import Simd, Tile

_SUMS_IN_A_STEP = 8

Kept = dict[graph.Value, list[Any]]


def _places_of_gradients(
    model: StagedModel, gradients: list[graph.Value]
) -> dict[tuple[graph.Value, int], list[int]]:
    """Where the sum of each distinct derivative goes. Many are the same, and many are zero."""
    places, starts = collections.defaultdict(list), offsets(model.differentiable)
    for value, gradient in zip(model.direct, gradients):
        if gradient.constant is None or np.any(gradient.constant):
            for element in range(value.size):
                places[gradient, element].append(starts[value] + element)
    return places


class RowLoop(abc.ABC):
    """Writes the loop. The caller says which chains and rows each worker takes."""

    state_size: int
    """The numbers that a worker leaves for one chain."""

    def __init__(self, model: StagedModel, width: int, moments: int, simd: Simd) -> None:
        self.model, self.width, self.moments, self.simd = model, width, moments, simd
        self.out, self.dtype = simd.out, simd.dtype
        self.program = SampleProgram(model, with_gradients=moments > 0)
        self.given = Operands.of(self.out, len(model.stored))
        results: Any = self.program.results if moments else (self.program.results, None)
        self._log_weight, self._found = results
        self._direct = _places_of_gradients(model, self._found.direct) if moments else {}
        self._vector = Type(self.dtype, simd.lanes)
        self._gradients = [self._registers(len(self._direct)) for _ in range(moments)]

    @abc.abstractmethod
    def advance(self, chain: Value, worker: Value, begin: Value, end: Value) -> None:
        """Take the rows from ``begin`` to ``end`` into a worker's state."""

    @abc.abstractmethod
    def _running_gradient(self, state: Pointer, moment: int) -> Pointer:
        """Where samples' derivatives are added up, times that power of their weights less one."""

    def start(self, chain: Value, worker: Value) -> None:
        """Blank a worker's state."""
        state = self._state(chain, worker)
        with self.simd.entries(self.state_size) as entry:
            (state + entry).store(0)

    def rows_of(self, worker: Value) -> list[Value]:
        """The first row of a worker's equal share, and that of the next."""
        return [(worker + next) * self.given.rows // self.given.workers for next in (0, 1)]

    def _registers(self, count: int, type: Type | None = None) -> list[Pointer]:
        return [self.out.variable(type or self._vector) for _ in range(count)]

    def _reals(self, address: Value) -> Pointer:
        return Pointer(address, Type(self.dtype))

    def _state(self, chain: Value, worker: Value) -> Pointer:
        index = chain * self.given.workers + worker
        return self._reals(self.given.states) + index * self.state_size

    def _per_event(self, chain: Value, row: Value, length: int) -> list[Pointer]:
        """The column of ``per_event`` that belongs to a row's event, which has that length."""
        labels = Pointer(self.given.event, Type(I32))
        event = ((labels + row).load() - labels.load()).astype(I64)
        starts = [(chain * length + index) * self.given.events for index in range(length)]
        return [self._reals(self.given.per_event) + (start + event) for start in starts]

    def _run_model(self, tile: Tile, chain: Value, row: Value) -> Kept:
        words = self._reals(self.given.words) + chain * self.program.words
        return self.program.write(self.simd, tile, words, self.given.stored, row, self.width)

    def _fetch_log_weight(self, tile: Tile, kept: Kept) -> Value:
        value = tile.fetch(*kept[self._log_weight])
        return value if tile.in_row is None else select(tile.in_row, value, -math.inf)

    def _load_offset(self, row: Value, column: Value) -> Value:
        """That of weighted samples, and zero where they have no weight."""
        offset = (Pointer(self.given.stored[-1], self._vector) + (row * self.width + column)).load()
        return select(offset < math.inf, offset, 0)

    def _add_gradients(self, tile: Tile, kept: Kept, weights: Any, state: Pointer) -> None:
        if self.moments:
            self._add_direct_gradients(tile, kept, weights)
            self._add_table_gradients(tile, kept, weights, state)

    def _terms(self, weight: Value, gradient: Value) -> list[Value]:
        """A derivative times each power of its weight, and zero without weight whatever it is."""
        masked = select(weight.ne(0), gradient.astype(self.dtype), 0)
        return [power * masked for power in (weight, weight * weight)[: self.moments]]

    def _add_direct_gradients(self, tile: Tile, kept: Kept, weights: Any) -> None:
        sums, step = list(zip(self._direct, *self._gradients)), _SUMS_IN_A_STEP // self.moments
        for first in range(0, len(sums), step):
            with tile.step():
                weight = tile.fetch(weights)
                for (gradient, element), *registers in sums[first : first + step]:
                    terms = self._terms(weight, tile.fetch(kept[gradient][element]))
                    for register, term in zip(registers, terms):
                        register.add(term)

    def _add_table_gradients(self, tile: Tile, kept: Kept, weights: Any, state: Pointer) -> None:
        starts, found = offsets(self.model.differentiable), self._found
        for use, gradient, positions in zip(self.model.table_uses, found.at_uses, found.partners):
            remaining = iter(kept[gradient])
            for kept_position in kept[positions]:
                with tile.step():
                    # A lookup outside the table is at -1, and adds zero to the first entry.
                    position = tile.fetch(kept_position)
                    weight = select(position >= 0, tile.fetch(weights), 0)
                    additions = [
                        (self._running_gradient(state, moment) + (starts[use.table] + offset), term)
                        for offset in use.offsets
                        for moment, term in enumerate(
                            self._terms(weight, tile.fetch(next(remaining)))
                        )
                    ]
                    self.simd.add_at(select(position >= 0, position, 0).astype(I64), additions)

    def _clear_gradients(self) -> None:
        for registers in self._gradients:
            for register in registers:
                register.store(0)

    def _flush_gradients(self, state: Pointer) -> None:
        """Add up the lanes' sums, and move them to the state."""
        for moment, registers in enumerate(self._gradients):
            totals = [self.simd.total(register.load()) for register in registers]
            with self.simd.once():
                for entries, total in zip(self._direct.values(), totals):
                    for entry in entries:
                        (self._running_gradient(state, moment) + entry).add(total)
