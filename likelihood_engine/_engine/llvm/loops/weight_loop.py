"""The loop that adds nothing up, and leaves every sample's log weight in memory."""

from ..ir import Pointer, Value
from .strip_loop import StripLoop


class WeightLoop(StripLoop):
    state_size = 1

    def advance(self, chain: Value, worker: Value, begin: Value, end: Value) -> None:
        with self.out.loop(end, start=begin) as strip, self.simd.tiles(self.width) as tile:
            results = self._run_model(tile, chain, strip)
            with tile.step():
                self._keep_log_weight(tile, results, chain, strip)

    def join(self, chain: Value, worker: Value) -> None:
        """The workers have no sums to join."""

    def _running_gradient(self, state: Pointer, moment: int) -> Pointer:
        raise NotImplementedError
