"""The loops that finish no event: a plain sum, and a gradient whose factors are already known."""

import abc
import math

from ...reduce.sums import MOST_ABOVE_SHIFT
from ...trace.staging import StagedModel
from ..ir import Pointer, Value, select, vector
from ..ir.simd import Simd, Tile
from ..lowering.translate import call
from ..math.special import weight_of
from .accumulator import compensated
from .gradients import Results
from .strip_loop import StripLoop

SCALARS = 3
"""The state begins with ``Added.totals`` and what rounding has added to the first of them."""


class AddingLoop(StripLoop):
    """See ``Kernel.add_up``."""

    def __init__(self, model: StagedModel, width: int, moments: int, simd: Simd) -> None:
        super().__init__(model, width, moments, simd)
        self.state_size = SCALARS + moments * model.gradient_size
        self._totals = self._registers(2)

    def _running_gradient(self, state: Pointer, moment: int) -> Pointer:
        return state + SCALARS

    def advance(self, chain: Value, worker: Value, begin: Value, end: Value) -> None:
        state = self._state(chain, worker)
        self._clear_gradients()
        for register in self._totals:
            register.store(0)
        with self.out.loop(end, start=begin) as strip:
            numbers = [place.load() for place in self._known(chain, strip)]
            with self.simd.tiles(self.width) as tile:
                results = self._run_model(tile, chain, strip)
                weights = self._blank_weights(tile)
                with tile.step():
                    weights.store(0, self._weigh(tile, results, strip, numbers))
                self._add_gradients(tile, results, weights, state)
                if not self.moments:
                    with self.out.when(self.given.events > 0), tile.step():
                        self._keep_log_weight(tile, results, chain, strip)
        self._flush_gradients(state)
        total, failures = (self.simd.total(register.load()) for register in self._totals)
        with self.simd.once():
            (state + 1).add(failures)
            places = state, state + 2
            for place, number in zip(places, call(compensated, *map(Pointer.load, places), total)):
                place.store(number)

    def join(self, chain: Value, worker: Value) -> None:
        self._add_entries(self._state(chain, 0), self._state(chain, worker), self.state_size)

    @abc.abstractmethod
    def _known(self, chain: Value, strip: Value) -> list[Pointer]:
        """The numbers that ``_weigh`` needs for a strip."""

    @abc.abstractmethod
    def _weigh(self, tile: Tile, results: Results, strip: Value, known: list[Value]) -> Value:
        """What each sample's gradient is multiplied by."""


class RowSumLoop(AddingLoop):
    """It adds up the terms too, and gives padding no weight."""

    def _known(self, chain: Value, strip: Value) -> list[Pointer]:
        return [self._reals(self.given.ending) + strip]

    def _weigh(self, tile: Tile, results: Results, strip: Value, known: list[Value]) -> Value:
        lanes = vector([self.out.constant(lane, self.dtype) for lane in range(self.simd.lanes)])
        is_real = lanes < known[0] - tile.column.astype(self.dtype)
        is_real = is_real if tile.in_strip is None else is_real & tile.in_strip
        term = select(is_real, self._load_log_weight(tile, results), 0)
        one = self.out.constant(1, self.dtype)
        self._totals[0].add(term)
        if not self.moments:
            self._totals[1].add(select(term.eq(-math.inf), one, 0))
        return select(is_real, one, 0)


class FactorLoop(AddingLoop):
    """The second of two sweeps. The factors come in the place of ``per_event``."""

    def _known(self, chain: Value, strip: Value) -> list[Pointer]:
        return self._per_event(chain, strip, 4)

    def _weigh(self, tile: Tile, results: Results, strip: Value, known: list[Value]) -> Value:
        shift, a, b, d = known
        above = self._load_log_weight(tile, results) - shift
        weight = weight_of(select(above > MOST_ABOVE_SHIFT, MOST_ABOVE_SHIFT, above))
        if self.model.kind.is_weighted:
            a = a + d * self._load_offset(tile, strip)
        return weight * (a + b * weight)
