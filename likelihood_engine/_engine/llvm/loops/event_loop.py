"""The loop that sums each event's weights, and leaves a ``State`` in memory."""

import contextlib
import math
from collections.abc import Iterator

import jax

from ...reduce.sums import CLOSED, FIRST, GROUPS, MOST_ABOVE_SHIFT, OPEN, Sums
from ...trace.staging import StagedModel
from ..ir import I64, Pointer, Type, Value, select
from ..ir.simd import Simd, Tile
from ..lowering.translate import call
from ..math.special import exp, weight_of
from .accumulator import Accumulator, Closing, close, continued
from .gradients import times
from .strip_loop import StripLoop

_HEADROOM = MOST_ABOVE_SHIFT - 1
"""How far a log weight may exceed the shift before the sums so far are rescaled."""


class EventLoop(StripLoop):
    """The lanes' sums join the open event's when the event ends or the loop pauses."""

    groups = len(GROUPS)

    def __init__(self, model: StagedModel, width: int, moments: int, simd: Simd) -> None:
        super().__init__(model, width, moments, simd)
        self._is_weighted = model.kind.is_weighted
        self._scalars = Accumulator.size(self._is_weighted)
        self.state_size = self._scalars + self.groups * moments * model.gradient_size
        # In the order of the fields of Sums, after its shift.
        self._weights = self._registers(2 + self._is_weighted)
        self._accumulator = Accumulator.of(self._registers(self._scalars, Type(self.dtype)))
        self._open = jax.tree.leaves(self._accumulator.open)[1:]

    def start(self, chain: Value, worker: Value) -> None:
        super().start(chain, worker)
        state, blank = self._state(chain, worker), Accumulator.blank(self.dtype, self._is_weighted)
        with self.simd.once():
            for place, number in enumerate(jax.tree.leaves(blank)):
                (state + place).store(number)

    def advance(self, chain: Value, worker: Value, begin: Value, end: Value) -> None:
        out, state = self.out, self._state(chain, worker)
        self._clear_registers()
        with self._taking_up(state), out.loop(end, start=begin) as strip:
            with self.simd.tiles(self.width) as tile:
                self._weigh(tile, chain, strip, state)
            count = (self._reals(self.given.ending) + strip).load()
            with out.when((count > 0) | end.eq(strip + 1)):
                self._flush_registers(state)
                with out.when(count > 0):
                    self._close(count, state, chain, strip)

    def join(self, chain: Value, worker: Value) -> None:
        """A worker's first event goes on from the open one, and its last becomes the open one."""
        state, theirs, own = self._state(chain, 0), self._state(chain, worker), self._accumulator
        other = Accumulator.of([(theirs + place).load() for place in range(self._scalars)])
        with self._taking_up(state):
            with self.out.when(other.first_count > 0):
                self._continue(other.first, state, theirs, FIRST)
                self._close(other.first_count, state, chain, self.strips_of(worker)[0])
                own.log_z.add(other.log_z)
                own.variance.add(other.variance)
                if self.joins_gradients:
                    target, source = (self._gradient(x, CLOSED, 0) for x in (state, theirs))
                    self._add_entries(target, source, self.moments * self.model.gradient_size)
            self._continue(other.open, state, theirs, OPEN)

    @contextlib.contextmanager
    def _taking_up(self, state: Pointer) -> Iterator[None]:
        """Keep a state's scalars in variables for a while."""
        variables = jax.tree.leaves(self._accumulator)
        for place, variable in enumerate(variables):
            variable.store((state + place).load())
        yield
        with self.simd.once():
            for place, variable in enumerate(variables):
                (state + place).store(variable.load())

    def _continue(self, part: Sums, state: Pointer, theirs: Pointer, group: int) -> None:
        sums, scales = call(continued, jax.tree.map(Pointer.load, self._accumulator.open), part)
        jax.tree.map(Pointer.store, self._accumulator.open, sums)
        self._continue_gradients(scales, state, theirs, group)

    def _continue_gradients(
        self, scales: list[Value], state: Pointer, theirs: Pointer, group: int
    ) -> None:
        for moment in range(self.moments):
            old, new = (x * x if moment else x for x in scales)
            with self.simd.entries(self.model.gradient_size) as entry:
                place = self._gradient(state, OPEN, moment) + entry
                added = (self._gradient(theirs, group, moment) + entry).load()
                place.store(times(old, place.load()) + times(new, added))

    def _gradient(self, state: Pointer, group: Value | int, moment: int) -> Pointer:
        start = (group * self.moments + moment) * self.model.gradient_size
        return state + (start + self._scalars)

    def _running_gradient(self, state: Pointer, moment: int) -> Pointer:
        return self._gradient(state, OPEN, moment)

    def _clear_registers(self) -> None:
        for register in self._weights:
            register.store(0)
        self._clear_gradients()

    def _weigh(self, tile: Tile, chain: Value, strip: Value, state: Pointer) -> None:
        """Add a tile's weights, and their products with the derivatives, to the open event's."""
        results = self._run_model(tile, chain, strip)
        (top := self.out.variable(self._vector)).store(-math.inf)
        with tile.step():
            new, old = self._load_log_weight(tile, results), top.load()
            top.store(select(new > old, new, old))
        self._raise_shift(top.load(), state)
        weights = self._blank_weights(tile)
        with tile.step():
            weight = weight_of(
                self._load_log_weight(tile, results) - self._accumulator.open.shift.load()
            )
            self._weights[0].add(weight)
            self._weights[1].add(weight * weight)
            if self._is_weighted:
                self._weights[2].add(weight * self._load_offset(tile, strip))
            weights.store(0, weight)
        self._add_gradients(tile, results, weights, state)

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
                for power, factor in enumerate((scale, scale * scale, scale)[: len(self._open)]):
                    self._rescale(power, factor, state)

    def _rescale(self, power: int, factor: Value, state: Pointer) -> None:
        for variable in (self._weights[power], self._open[power]):
            variable.store(factor * variable.load())
        if power < self.moments:
            self._rescale_gradient(power, factor, state)

    def _rescale_gradient(self, moment: int, factor: Value, state: Pointer) -> None:
        assert self._gradients
        self._gradients.rescale(moment, factor)
        with self.simd.entries(self.model.gradient_size) as entry:
            place = self._gradient(state, OPEN, moment) + entry
            place.store(times(factor, place.load()))

    def _flush_registers(self, state: Pointer) -> None:
        """Add up the lanes' sums, and move them to the open event's."""
        for variable, register in zip(self._open, self._weights):
            variable.add(self.simd.total(register.load()))
        self._flush_gradients(state)
        self._clear_registers()

    def _close(self, count: Value, state: Pointer, chain: Value, strip: Value) -> None:
        """Finish the open event, whose last strip this is."""
        out, before = self.out, jax.tree.map(Pointer.load, self._accumulator)
        after = call(close, before, count)
        jax.tree.map(Pointer.store, self._accumulator, after.accumulator)
        with out.when(self.given.events.ne(0), rare=True), self.simd.once():
            # Only one worker ends an event. Its first is not whole yet, and is written again.
            column = [*jax.tree.leaves(before.open), count]
            for place, number in zip(self._per_event(chain, strip, len(column)), column):
                place.store(number)
        if self.moments:
            self._move_gradients(state, after)

    def _move_gradients(self, state: Pointer, closing: Closing) -> None:
        """Empty the open event's gradients into a group's. See ``Sums.gradient_factors``."""
        group = select(closing.is_first, self.out.constant(FIRST, I64), CLOSED)
        a, b, c = closing.factors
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
