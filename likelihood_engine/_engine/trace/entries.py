"""Cheaper ways to read one entry of a table of parameters. No value changes."""

import jax

from . import forms
from .graph import Depends, Graph, Op, Var, depends_of
from .splicing import splice
from .table_uses import find_use

_LARGE = 2**16


def one_entry(graph: Graph, op: Op, inputs: list[Var]) -> Var | None:
    """What stands for ``op`` on these inputs, if it is such a lookup and has a cheaper form."""
    if op.name != "dynamic_slice" or op.outputs[0].size != 1:
        return None
    return _shifted_afterwards(graph, op, inputs) or _at_a_flat_position(graph, op, inputs)


def _shifted_afterwards(graph: Graph, op: Op, inputs: list[Var]) -> Var | None:
    """``(table - c)[i]`` as ``table[i] - c``, which is how a large field is normalised.

    The derivative by ``c`` then comes from the loop, and needs no pass over the table's gradient.
    """
    table, *indices = inputs
    shift = table.op
    is_large = table.depends == Depends.PARAMS and table.is_real and table.size > _LARGE
    if not is_large or Depends.DATA not in depends_of(indices):
        return None
    if not shift or shift.name not in ("add", "sub") or min(x.size for x in shift.inputs) > 1:
        return None

    def entry_of(operand: Var) -> Var:
        if operand.size == 1:
            return splice(graph, (_reshaped, op.outputs[0].shape), operand)
        own = [operand, *indices]
        return one_entry(graph, op, own) or graph.apply(op.operation, own)[0]

    combine = jax.lax.add if shift.name == "add" else jax.lax.sub
    # The two may cancel. The guard keeps them together when the outermost sum is regrouped.
    return splice(graph, (forms.rounded,), splice(graph, (combine,), *map(entry_of, shift.inputs)))


def _at_a_flat_position(graph: Graph, op: Op, inputs: list[Var]) -> Var | None:
    """Indices along several axes that depend on data alone are stored as one number."""
    if len(inputs) <= 2 or depends_of(inputs[1:]) != Depends.DATA:
        return None
    if (use := find_use(graph, Op(op.operation, tuple(inputs), op.outputs))) is None:
        return None
    graph.in_range.add((use.partner, use.table.size))
    found = splice(graph, (forms.entry,), use.table, use.partner)
    return splice(graph, (_reshaped, op.outputs[0].shape), found)


def _reshaped(shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    return x.reshape(shape)
