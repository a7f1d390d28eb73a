"""The loop that adds nothing up, and leaves every sample's log weight in memory."""

import contextlib

from ..ir import Pointer, Value
from .strip_loop import StripLoop


class WeightLoop(StripLoop):
    """The log weights go where other loops have ``per_event``, with a column for each slot."""

    state_size = 1

    def advance(self, chain: Value, worker: Value, begin: Value, end: Value) -> None:
        out, target = self.out, Pointer(self.given.per_event, self._vector)
        with out.loop(end, start=begin) as strip, self.simd.tiles(self.width) as tile:
            results = self._run_model(tile, chain, strip)
            start = chain * self.given.events + strip * self.width
            has_spare_lanes = tile.in_strip is not None
            with (
                tile.step(),
                out.when(tile.in_strip) if has_spare_lanes else contextlib.nullcontext(),  # type: ignore[arg-type]
            ):
                (target + (start + tile.column)).store(self._load_log_weight(tile, results))

    def join(self, chain: Value, worker: Value) -> None:
        """The workers have no sums to join."""

    def _running_gradient(self, state: Pointer, moment: int) -> Pointer:
        raise NotImplementedError
