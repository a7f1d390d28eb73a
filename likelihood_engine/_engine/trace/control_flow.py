"""Branches and short loops, opened up so that the rewrites and the staging reach inside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .graph import Depends, Graph, Op, Var, schedule
from .splicing import splice

_LONGEST_UNROLLED = 64
"""The numbers that all turns of a loop compute. A series such as ``polyval``'s is within this."""


class ScanOperands(NamedTuple):
    fixed: Sequence[Var]
    carried: Sequence[Var]
    scanned: Sequence[Var]


def scan_operands(op: Op, inputs: Sequence[Var]) -> ScanOperands | None:
    """Which operands are scanned over, and which results are stacked, shows in their shapes."""
    closed = op.params["jaxpr"]
    counts = len(closed.in_avals), len(closed.out_avals)
    if (len(inputs), len(op.outputs)) != counts or not op.params["length"]:
        return None
    scanned = sum(x.shape != inner.shape for x, inner in zip(inputs, closed.in_avals))
    carries = sum(x.shape == inner.shape for x, inner in zip(op.outputs, closed.out_avals))
    first, last = len(inputs) - scanned - carries, len(inputs) - scanned
    return ScanOperands(inputs[:first], inputs[first:last], inputs[last:])


def opened(graph: Graph, outputs: Sequence[Var]) -> list[Var]:
    """The same results and derivatives, with such work on parameters and data written out."""

    def replace(op: Op, inputs: list[Var]) -> list[Var] | None:
        if not _may_open(op):
            return None
        results = (_selected if op.name == "cond" else _unrolled)(graph, op, inputs)
        return results and opened(graph, results)

    has_any = any(map(_may_open, schedule(outputs)))
    return graph.rebuild(outputs, replace) if has_any else list(outputs)


def _may_open(op: Op) -> bool:
    if op.depends != Depends.BOTH or op.operation.opaque:
        return False
    if op.name == "cond":
        # A branch that all samples share is a real one in the portable kernel, and is left so.
        return Depends.DATA in op.inputs[0].depends
    return (
        op.name == "scan"
        and op.params["length"] * op.operation.inner_elements <= _LONGEST_UNROLLED
        and scan_operands(op, op.inputs) is not None
    )


@jax.custom_jvp
def _gate(is_taken: jax.Array, x: jax.Array) -> jax.Array:
    """A branch's operand. No derivative passes for a sample that takes another, not even NaN."""
    return x


@_gate.defjvp
def _gate_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _gate(*primals), jnp.where(primals[0], tangents[1], 0)


def _entering(branch: int, which: jax.Array, x: jax.Array) -> jax.Array:
    return _gate(which == branch, x)


def _selected(graph: Graph, op: Op, inputs: list[Var]) -> list[Var]:
    (which, *operands), results = inputs, []
    for index, branch in enumerate(op.operation.bodies):
        own = [
            splice(graph, (_entering, index), which, x) if x.differentiable else x for x in operands
        ]
        results.append(branch.applied(graph, *own))
    return [splice(graph, (lax.select_n,), which, *cases) for cases in zip(*results)]


def _entry(turn: int, sequence: jax.Array) -> jax.Array:
    return lax.index_in_dim(sequence, turn, keepdims=False)


def _stacked(*entries: jax.Array) -> jax.Array:
    return jnp.stack(entries)


def _unrolled(graph: Graph, op: Op, inputs: list[Var]) -> list[Var]:
    operands, (body,) = scan_operands(op, inputs), op.operation.bodies
    assert operands is not None
    carried, collected, turns = operands.carried, {}, range(op.params["length"])
    for turn in reversed(turns) if op.params["reverse"] else turns:
        entries = [
            splice(graph, (_entry, turn), x)
            if x.constant is None
            else graph.constant(x.constant[turn], x.dtype)
            for x in operands.scanned
        ]
        results = body.applied(graph, *operands.fixed, *carried, *entries)
        carried, collected[turn] = results[: len(carried)], results[len(carried) :]
    columns = zip(*(collected[turn] for turn in turns))
    return [*carried, *(splice(graph, (_stacked,), *column) for column in columns)]
