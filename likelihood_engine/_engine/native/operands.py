"""What the compiled loop is given, and where a foreign call finds each thing."""

from typing import NamedTuple

from . import ffi
from .ir import Writer


class Operands(NamedTuple):
    """The names of the loop's parameters: lengths, then addresses."""

    chains: str
    walkers: str
    rows: str
    events: str
    states: str
    """``(chains, walkers, state)``: the first result."""
    per_event: str
    """``(chains, 3, events)``: the second result, and the last argument, which is zero."""
    vectors: str
    """``(chains, words)``: the first argument. The arrays of ``Rows`` follow it."""
    event: str
    ending: str
    stored: list[str]

    @classmethod
    def named(cls, stored: int) -> "Operands":
        *names, _ = (f"%{name}" for name in cls._fields)
        return cls._make([*names, [f"%stored{index}" for index in range(stored)]])

    @property
    def signature(self) -> str:
        addresses = [*self[4:-1], *self.stored]
        return ", ".join(
            [*(f"i64 {x}" for x in self[:4]), *(f"ptr noalias {x}" for x in addresses)]
        )

    def in_frame(self, out: Writer) -> list[tuple[str, str]]:
        """The type of each parameter, and where XLA keeps its value."""
        axes = [("rets", 0, 0), ("rets", 0, 1), ("args", 1, 0), ("rets", 1, 2)]
        buffers = [("rets", 0), ("rets", 1), *(("args", i) for i in range(3 + len(self.stored)))]
        lengths = [("i64", ffi.length(out, *axis)) for axis in axes]
        return lengths + [("ptr", ffi.data(out, *buffer)) for buffer in buffers]
