"""A walk along consecutive rows for one chain, which leaves a ``State`` in memory.

Each lane keeps its own sums of the open event in registers. They join the state when the event
ends or the walk pauses. The derivatives by a table's entries go to memory at once.
"""

import collections
import itertools
from typing import Any

import jax
import numpy as np

from ..graph import Value
from ..staging import StagedModel
from ..stream import CLOSED, FIRST, GROUPS, OPEN
from .elementwise import convert
from .ir import INDEX, scalar_type
from .ledger import LEDGER_SIZE, Ledger, close
from .operands import Operands
from .sample import SampleProgram, offsets
from .team import Team, Tile
from .translate import Translator

_HEADROOM = 16.0
"""How far a log weight may exceed the shift before the sums so far are rescaled."""
_SUMS_IN_A_STAGE = 8


def state_size(model: StagedModel, moments: int) -> int:
    return LEDGER_SIZE + len(GROUPS) * moments * model.slope_count


def _places_of_slopes(
    model: StagedModel, slopes: list[Value]
) -> dict[tuple[Value, int], list[int]]:
    """Where the sum of each distinct derivative goes. Many are the same, and many are zero."""
    places, starts = collections.defaultdict(list), offsets(model.smooth)
    for value, slope in zip(model.direct, slopes):
        if slope.constant is None or np.any(slope.constant):
            for element in range(value.size):
                places[slope, element].append(starts[value] + element)
    return places


class Walk:
    def __init__(self, model: StagedModel, width: int, moments: int, team: Team) -> None:
        self.model, self.width, self.moments, self.team = model, width, moments, team
        self.program = SampleProgram(model, with_slopes=moments > 0)
        self.given = Operands.named(len(model.stored))
        self.out, self.dtype, self.real = team.out, team.dtype, scalar_type(team.dtype)
        self.vector, self.single = self.out.vector(self.dtype), self.out.single()
        results: Any = self.program.results if moments else (self.program.results, None)
        self.log_weight, self.found = results
        self.direct = _places_of_slopes(model, self.found.direct) if moments else {}

        def registers(count: int) -> list[str]:
            return [self.out.variable(self.vector) for _ in range(count)]

        # Both are indexed by the power of the weight, less one.
        self.weights = registers(2)
        self.slopes = [registers(len(self.direct)) for _ in range(moments)]
        self.ledger = Ledger.of([self.out.variable(self.real) for _ in range(LEDGER_SIZE)])

    def start(self, chain: str, walker: str) -> None:
        """Blank a walker's state."""
        out, real, state = self.out, self.real, self._state(chain, walker)
        with self.team.entries(state_size(self.model, self.moments)) as entry:
            out.store(real, "0.0", out.address(state, real, entry))
        with self.team.once():
            for place, value in enumerate(jax.tree.leaves(Ledger.blank(self.dtype))):
                constant = self.single.constant(value, self.dtype)
                out.store(self.single.vector(self.dtype), constant, out.address(state, real, place))

    def rows_of(self, walker: str) -> list[str]:
        out, given = self.out, self.given
        starts = [out.multiply_add(walker, given.rows, extra) for extra in (0, given.rows)]
        return [out.let(f"udiv i64 {start}, {given.walkers}") for start in starts]

    def advance(self, chain: str, walker: str, begin: str, end: str) -> None:
        """Take the rows from ``begin`` to ``end`` into a walker's state."""
        out, real, given, state = self.out, self.real, self.given, self._state(chain, walker)
        vector = out.address(given.vectors, real, out.multiply_add(chain, self.program.words))
        variables = jax.tree.leaves(self.ledger)
        places = [out.address(state, real, place) for place in range(LEDGER_SIZE)]
        for variable, place in zip(variables, places):
            out.store(real, out.load(real, place), variable)
        self._clear_registers()
        with out.loop(end, start=begin) as row:
            with self.team.tiles(self.width) as tile:
                self._weigh(tile, vector, out.multiply_add(row, self.width), state)
            count = out.load(real, out.address(given.ending, real, row))
            ends, pauses = out.let(f"fcmp ogt {real} {count}, 0.0"), self._is_last(row, end)
            with out.when(out.let(f"or i1 {ends}, {pauses}")):
                self._flush_registers(state)
                with out.when(ends):
                    self._close(count, state, chain, row)
        with self.team.once():
            for variable, place in zip(variables, places):
                out.store(real, out.load(real, variable), place)

    def _is_last(self, row: str, end: str) -> str:
        return self.out.let(f"icmp eq i64 {self.out.multiply_add(row, 1, 1)}, {end}")

    def _state(self, chain: str, walker: str) -> str:
        index = self.out.multiply_add(chain, self.given.walkers, walker)
        place = self.out.multiply_add(index, state_size(self.model, self.moments))
        return self.out.address(self.given.states, self.real, place)

    def _slope(self, state: str, group: int | str, moment: int, entry: int | str) -> str:
        out, count = self.out, self.model.slope_count
        place = out.multiply_add(out.multiply_add(group, self.moments, moment), count, entry)
        return out.address(out.address(state, self.real, LEDGER_SIZE), self.real, place)

    def _apply(self, name: str, *operands: str) -> str:
        return Translator(self.out).scalar(
            name, [self.dtype] * len(operands), self.dtype, *operands
        )

    def _clear_registers(self) -> None:
        for register in itertools.chain(self.weights, *self.slopes):
            self.out.store(self.vector, "zeroinitializer", register)

    def _weigh(self, tile: Tile, vector: str, row_start: str, state: str) -> None:
        out, dtype, nothing = self.out, self.dtype, self.out.constant(-np.inf, self.dtype)
        kept = self.program.write(self.team, tile, vector, self.given.stored, row_start)

        def log_weight() -> str:
            value = tile.fetch(*kept[self.log_weight])
            return out.select(tile.in_row, value, nothing, dtype) if tile.in_row else value

        out.store(self.vector, nothing, top := out.variable(self.vector))
        with tile.stage():
            new, old = log_weight(), out.load(self.vector, top)
            out.store(self.vector, out.select(self._apply("gt", new, old), new, old, dtype), top)
        self._raise_shift(out.load(self.vector, top), state)
        with tile.stage():
            weight = self._apply("exp", self._apply("sub", log_weight(), self._shift()))
            for register, power in zip(self.weights, self._powers(weight)):
                out.update("fadd", self.vector, register, power)
            weights = tile.keep(weight, dtype)
        if self.moments:
            self._add_direct_slopes(tile, kept, weights)
            self._add_table_slopes(tile, kept, weights, state)

    def _powers(self, weight: str) -> list[str]:
        return [weight, self._apply("mul", weight, weight)]

    def _shift(self) -> str:
        return self.out.splat(self.out.load(self.real, self.ledger.open.shift), self.dtype)

    def _raise_shift(self, log_weight: str, state: str) -> None:
        out, real, dtype, old = self.out, self.real, self.dtype, self._shift()
        limit = self._apply("add", old, out.constant(_HEADROOM, dtype))
        with out.when(self.team.any(self._apply("gt", log_weight, limit)), rare=True):
            out.store(real, self.team.largest(log_weight), self.ledger.open.shift)
            begun = self._apply("gt", old, out.constant(np.finfo(dtype).min, dtype))
            with out.when(out.lane(begun, np.bool_, 0), rare=True):
                scale = self._apply("exp", self._apply("sub", old, self._shift()))
                for power, factor in enumerate(self._powers(scale)):
                    self._rescale(power, factor, state)

    def _rescale(self, power: int, factor: str, state: str) -> None:
        out, real, scalar = self.out, self.real, self.out.lane(factor, self.dtype, 0)
        out.update("fmul", self.vector, self.weights[power], factor)
        out.update("fmul", real, self.ledger.open[1 + power], scalar)
        if power < self.moments:
            for register in self.slopes[power]:
                out.update("fmul", self.vector, register, factor)
            with self.team.entries(self.model.slope_count) as entry:
                out.update("fmul", real, self._slope(state, OPEN, power, entry), scalar)

    def _terms(self, weight: str, slope: str, dtype: Any) -> list[str]:
        """A slope times each power of its weight, and zero without weight whatever the slope."""
        out, zero = self.out, self.out.constant(0, self.dtype)
        live, slope = self._apply("gt", weight, zero), convert(out, slope, dtype, self.dtype)
        masked = out.select(live, slope, zero, self.dtype)
        return [self._apply("mul", power, masked) for power in self._powers(weight)[: self.moments]]

    def _add_direct_slopes(self, tile: Tile, kept: dict[Value, list[Any]], weights: Any) -> None:
        sums, step = list(zip(self.direct, *self.slopes)), _SUMS_IN_A_STAGE // self.moments
        for first in range(0, len(sums), step):
            with tile.stage():
                weight = tile.fetch(weights)
                for (slope, element), *registers in sums[first : first + step]:
                    terms = self._terms(weight, tile.fetch(kept[slope][element]), slope.aval.dtype)
                    for register, term in zip(registers, terms):
                        self.out.update("fadd", self.vector, register, term)

    def _add_table_slopes(
        self, tile: Tile, kept: dict[Value, list[Any]], weights: Any, state: str
    ) -> None:
        out, starts = self.out, offsets(self.model.smooth)
        for tap, slope, positions in zip(self.model.taps, self.found.at_taps, self.found.partners):
            remaining, size = iter(kept[slope]), out.constant(tap.source.size, INDEX)
            for position in kept[positions]:
                with tile.stage():
                    wide = convert(out, tile.fetch(position), positions.aval.dtype, INDEX)
                    # A lookup outside the table adds zero to its first entry.
                    inside = out.let(f"icmp ult {out.vector(INDEX)} {wide}, {size}")
                    weight = out.select(inside, tile.fetch(weights), "zeroinitializer", self.dtype)
                    additions = [
                        (self._slope(state, OPEN, moment, starts[tap.source] + offset), term)
                        for offset in tap.offsets
                        for moment, term in enumerate(
                            self._terms(weight, tile.fetch(next(remaining)), slope.aval.dtype)
                        )
                    ]
                    self.team.add_at(out.select(inside, wide, "zeroinitializer", INDEX), additions)

    def _flush_registers(self, state: str) -> None:
        out, real = self.out, self.real

        def total(register: str) -> str:
            return self.team.total(out.load(self.vector, register))

        for variable, register in zip(self.ledger.open[1:], self.weights):
            out.update("fadd", real, variable, total(register))
        for moment, registers in enumerate(self.slopes):
            totals = list(map(total, registers))
            with self.team.once():
                for entries, value in zip(self.direct.values(), totals):
                    for entry in entries:
                        out.update("fadd", real, self._slope(state, OPEN, moment, entry), value)
        self._clear_registers()

    def _close(self, count: str, state: str, chain: str, row: str) -> None:
        out, real, given, single = self.out, self.real, self.given, self.single
        kind = single.vector(self.dtype)
        before = jax.tree.map(lambda variable: out.load(kind, variable), self.ledger)
        after = Translator(single).call(close, self.dtype, before, single.splat(count, self.dtype))
        jax.tree.map(
            lambda name, variable: out.store(kind, name, variable), after.ledger, self.ledger
        )
        with out.when(out.let(f"icmp ne i64 {given.events}, 0"), rare=True), self.team.once():
            event = out.let(
                f"sext i32 {out.load('i32', out.address(given.event, 'i32', row))} to i64"
            )
            for index, term in enumerate(after.terms):
                # The first event's terms are zero here, and only one walker ends an event.
                place = out.multiply_add(out.multiply_add(chain, 3, index), given.events, event)
                out.store(kind, term, out.address(given.per_event, real, place))
        if self.moments:
            is_first = single.lane(after.is_first, np.bool_, 0)
            group = out.let(f"select i1 {is_first}, i64 {FIRST}, i64 {CLOSED}")
            self._move_slopes(state, group, *(single.lane(x, self.dtype, 0) for x in after.factors))

    def _move_slopes(self, state: str, group: str, a: str, b: str, c: str) -> None:
        """Empty the open event's slopes into a group's. See ``Sums.slope_factors``."""
        out, real = self.out, self.real
        with self.team.entries(self.model.slope_count) as entry:
            sources = [self._slope(state, OPEN, moment, entry) for moment in range(self.moments)]
            values = [out.load(real, source) for source in sources]
            for target, source, factor in [(0, 0, a), (1, 1, b), (1, 0, c)]:
                if target < self.moments:
                    term = out.let(f"fmul contract {real} {factor}, {values[source]}")
                    out.update("fadd", real, self._slope(state, group, target, entry), term)
            for place in sources:
                out.store(real, "0.0", place)
