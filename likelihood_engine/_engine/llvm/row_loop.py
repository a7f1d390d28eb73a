"""One worker's loop along consecutive rows for one chain, which leaves a ``State`` in memory.

Each lane keeps its own sums of the open event in registers. They join the state when the event
ends or the loop pauses. The derivatives by a table's entries go to memory at once.
"""

import collections
import itertools
import math
from typing import Any

import jax
import numpy as np

from ..reduce.sums import CLOSED, FIRST, GROUPS, OPEN
from ..trace import graph
from ..trace.staging import StagedModel
from .accumulator import ACCUMULATOR_SIZE, Accumulator, close
from .ir import I32, I64, Pointer, Type, Value, select
from .operands import Operands
from .program import SampleProgram, offsets
from .simd import Simd, Tile
from .special import exp
from .translate import call

_HEADROOM = 16.0
"""How far a log weight may exceed the shift before the sums so far are rescaled."""
_SUMS_IN_A_STEP = 8

Kept = dict[graph.Value, list[Any]]


def state_size(model: StagedModel, moments: int) -> int:
    return ACCUMULATOR_SIZE + len(GROUPS) * moments * model.gradient_size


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


def _times(factor: Value, gradient: Value) -> Value:
    """A product that is zero with its factor: the gradient of no weight may be anything."""
    return factor * select(factor.eq(0), 0, gradient)


class RowLoop:
    """Writes the loop. The caller says which chains and rows each worker takes."""

    def __init__(self, model: StagedModel, width: int, moments: int, simd: Simd) -> None:
        self.model, self.width, self.moments, self.simd = model, width, moments, simd
        self.out, self.dtype = simd.out, simd.dtype
        self.program = SampleProgram(model, with_gradients=moments > 0)
        self.given = Operands.of(self.out, len(model.stored))
        results: Any = self.program.results if moments else (self.program.results, None)
        self._log_weight, self._found = results
        self._direct = _places_of_gradients(model, self._found.direct) if moments else {}
        self._vector = Type(self.dtype, simd.lanes)

        def registers(count: int, type: Type = self._vector) -> list[Pointer]:
            return [self.out.variable(type) for _ in range(count)]

        # Both are indexed by the power of the weight, less one.
        self._weights = registers(2)
        self._gradients = [registers(len(self._direct)) for _ in range(moments)]
        self._accumulator = Accumulator.of(registers(ACCUMULATOR_SIZE, Type(self.dtype)))

    def start(self, chain: Value, worker: Value) -> None:
        """Blank a worker's state."""
        state = self._state(chain, worker)
        with self.simd.entries(state_size(self.model, self.moments)) as entry:
            (state + entry).store(0)
        with self.simd.once():
            for place, number in enumerate(jax.tree.leaves(Accumulator.blank(self.dtype))):
                (state + place).store(number)

    def rows_of(self, worker: Value) -> list[Value]:
        """The first row of a worker's equal share, and that of the next."""
        return [(worker + next) * self.given.rows // self.given.workers for next in (0, 1)]

    def advance(self, chain: Value, worker: Value, begin: Value, end: Value) -> None:
        """Take the rows from ``begin`` to ``end`` into a worker's state."""
        out, state = self.out, self._state(chain, worker)
        words = self._reals(self.given.words) + chain * self.program.words
        variables = jax.tree.leaves(self._accumulator)
        for place, variable in enumerate(variables):
            variable.store((state + place).load())
        self._clear_registers()
        with out.loop(end, start=begin) as row:
            with self.simd.tiles(self.width) as tile:
                self._weigh(tile, words, row * self.width, state)
            count = (self._reals(self.given.ending) + row).load()
            with out.when((count > 0) | end.eq(row + 1)):
                self._flush_registers(state)
                with out.when(count > 0):
                    self._close(count, state, chain, row)
        with self.simd.once():
            for place, variable in enumerate(variables):
                (state + place).store(variable.load())

    def _reals(self, address: Value) -> Pointer:
        return Pointer(address, Type(self.dtype))

    def _state(self, chain: Value, worker: Value) -> Pointer:
        index = chain * self.given.workers + worker
        return self._reals(self.given.states) + index * state_size(self.model, self.moments)

    def _gradient(self, state: Pointer, group: Value | int, moment: int) -> Pointer:
        start = (group * self.moments + moment) * self.model.gradient_size
        return state + (start + ACCUMULATOR_SIZE)

    def _clear_registers(self) -> None:
        for register in itertools.chain(self._weights, *self._gradients):
            register.store(0)

    def _weigh(self, tile: Tile, words: Pointer, row_start: Value, state: Pointer) -> None:
        """Add a tile's weights, and their products with the derivatives, to the open event's."""
        kept = self.program.write(self.simd, tile, words, self.given.stored, row_start)

        def log_weight() -> Value:
            value = tile.fetch(*kept[self._log_weight])
            return value if tile.in_row is None else select(tile.in_row, value, -math.inf)

        (top := self.out.variable(self._vector)).store(-math.inf)
        with tile.step():
            new, old = log_weight(), top.load()
            top.store(select(new > old, new, old))
        self._raise_shift(top.load(), state)
        with tile.step():
            weight = exp(log_weight() - self._accumulator.open.shift.load())
            for register, power in zip(self._weights, (weight, weight * weight)):
                register.add(power)
            weights = tile.keep(weight)
        if self.moments:
            self._add_direct_gradients(tile, kept, weights)
            self._add_table_gradients(tile, kept, weights, state)

    def _raise_shift(self, top: Value, state: Pointer) -> None:
        """Weights are summed in units of ``exp(shift)``. Raise it before one could overflow."""
        out, sums = self.out, self._accumulator.open
        old = sums.shift.load()
        with out.when(self.simd.any(top - old > _HEADROOM), rare=True):
            sums.shift.store(new := self.simd.largest(top))
            # The shift cannot say whether anything has been summed: a model with a floor of the
            # least float has weights whose logarithm is the shift of an empty event.
            begun = self._weights[0].load().ne(0) | sums.first.load().ne(0)
            with out.when(self.simd.any(begun), rare=True):
                scale = exp(old - new)
                for power, factor in enumerate((scale, scale * scale)):
                    self._rescale(power, factor, state)

    def _rescale(self, power: int, factor: Value, state: Pointer) -> None:
        for variable in (self._weights[power], self._accumulator.open[1 + power]):
            variable.store(factor * variable.load())
        if power < self.moments:
            for register in self._gradients[power]:
                register.store(_times(factor, register.load()))
            with self.simd.entries(self.model.gradient_size) as entry:
                place = self._gradient(state, OPEN, power) + entry
                place.store(_times(factor, place.load()))

    def _terms(self, weight: Value, gradient: Value) -> list[Value]:
        """A derivative times each power of its weight, and zero without weight whatever it is."""
        masked = select(weight > 0, gradient.astype(self.dtype), 0)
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
                        (self._gradient(state, OPEN, moment) + (starts[use.table] + offset), term)
                        for offset in use.offsets
                        for moment, term in enumerate(
                            self._terms(weight, tile.fetch(next(remaining)))
                        )
                    ]
                    self.simd.add_at(select(position >= 0, position, 0).astype(I64), additions)

    def _flush_registers(self, state: Pointer) -> None:
        """Add up the lanes' sums, and move them to the open event's."""
        for variable, register in zip(self._accumulator.open[1:], self._weights):
            variable.add(self.simd.total(register.load()))
        for moment, registers in enumerate(self._gradients):
            totals = [self.simd.total(register.load()) for register in registers]
            with self.simd.once():
                for entries, total in zip(self._direct.values(), totals):
                    for entry in entries:
                        (self._gradient(state, OPEN, moment) + entry).add(total)
        self._clear_registers()

    def _close(self, count: Value, state: Pointer, chain: Value, row: Value) -> None:
        """Finish the open event, whose last row this is."""
        out, given = self.out, self.given
        after = call(close, jax.tree.map(Pointer.load, self._accumulator), count)
        jax.tree.map(Pointer.store, self._accumulator, after.accumulator)
        with out.when(given.events.ne(0), rare=True), self.simd.once():
            event = (Pointer(given.event, Type(I32)) + row).load().astype(I64)
            for index, term in enumerate(after.terms):
                # The first event's terms are zero here, and only one worker ends an event.
                place = (chain * 3 + index) * given.events + event
                (self._reals(given.per_event) + place).store(term)
        if self.moments:
            group = select(after.is_first, out.constant(FIRST, I64), CLOSED)
            self._move_gradients(state, group, *after.factors)

    def _move_gradients(self, state: Pointer, group: Value, a: Value, b: Value, c: Value) -> None:
        """Empty the open event's gradients into a group's. See ``Sums.gradient_factors``."""
        with self.simd.entries(self.model.gradient_size) as entry:
            sources = [
                self._gradient(state, OPEN, moment) + entry for moment in range(self.moments)
            ]
            values = [source.load() for source in sources]
            (self._gradient(state, group, 0) + entry).add(a * values[0])
            if self.moments > 1:
                (self._gradient(state, group, 1) + entry).add(b * values[1] + c * values[0])
            for source in sources:
                source.store(0)
