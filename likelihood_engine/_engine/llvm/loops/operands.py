"""What the compiled loop is given."""

from typing import NamedTuple

from ..ir import ADDRESS, I64, Builder, Type, Value


class Operands(NamedTuple):
    """The loop's parameters: lengths, then addresses."""

    chains: Value
    workers: Value
    strips: Value
    events: Value
    states: Value
    """``(chains, workers, state)``: the first result."""
    per_event: Value
    """``(chains, numbers, events)``: the last argument, and in place the second result."""
    words: Value
    """``(chains, words)``: the first argument. The arrays of ``PlacedStrips`` follow it."""
    event: Value
    ending: Value
    stored: list[Value]

    @classmethod
    def of(cls, out: Builder, stored: int) -> "Operands":
        lengths = [Value(out, Type(I64), f"%{name}") for name in cls._fields[:4]]
        names = [*cls._fields[4:-1], *(f"stored{index}" for index in range(stored))]
        addresses = [Value(out, Type(ADDRESS), f"%{name}") for name in names]
        return cls._make([*lengths, *addresses[:5], addresses[5:]])

    @property
    def signature(self) -> str:
        addresses = [f"ptr noalias {x.name}" for x in (*self[4:-1], *self.stored)]
        return ", ".join([*(length.typed for length in self[:4]), *addresses])
