"""The order in which one sample's ops are written."""

from collections.abc import Container, Sequence

from ...trace.graph import Op, Var
from .rules import RULES
from .translate import cost

_LATENCY_OF_A_LOOKUP = 25
"""Each lane's position has to leave the vector, and its entry to come back."""
_MOST_REORDERED = 1000
"""The instructions among which ops may move. More would leave too many values waiting in memory."""


def depth_first(outputs: Sequence[Var], known: Container[Var]) -> list[Op]:
    """An order in which each op comes shortly before its first use, so that less is stored."""
    done: dict[Op, None] = {}
    pending = [(value, False) for value in reversed(outputs)]
    while pending:
        value, is_ready = pending.pop()
        if value.op is None or value.op in done or value in known:
            continue
        if is_ready:
            done[value.op] = None
        else:
            pending += [(value, True), *((x, False) for x in reversed(value.op.inputs))]
    return list(done)


def latency(op: Op) -> int:
    """Roughly how many instructions pass between its inputs and its results."""
    if op.name not in RULES:
        return 1
    return _LATENCY_OF_A_LOOKUP if RULES[op.name].looks_up else RULES[op.name].cost


def by_critical_path(ops: Sequence[Op]) -> list[Op]:
    """List scheduling, highest level first (Adam, Chandy and Dickson, 1974).

    Ops that do not wait for one another become neighbours, such as the exponentials of a model's
    several factors, and the processor then works on them together.
    """
    stretches: list[list[Op]] = [[]]
    instructions = 0
    for op in ops:
        if instructions >= _MOST_REORDERED:
            stretches.append([])
            instructions = 0
        stretches[-1].append(op)
        instructions += cost(op)
    return [op for stretch in stretches for op in _highest_first(stretch)]


def _highest_first(ops: list[Op]) -> list[Op]:
    """An op's level is the latency of the longest way from it to the end."""
    levels: dict[Op | None, int] = {}
    for op in reversed(ops):
        levels[op] = levels.get(op, 0) + latency(op)
        for value in op.inputs:
            levels[value.op] = max(levels.get(value.op, 0), levels[op])
    return sorted(ops, key=lambda op: -levels[op])
