"""A graph of one sample's work, as instructions on vectors of samples."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..trace import graph
from ..trace.function import Freezing, Function, like
from ..trace.graph import Depends, Op, schedule
from ..trace.guards import without_guards
from . import ir
from .lookups import Table
from .rules import RULES

LARGEST_UNROLLED = 64
_MOST_INSTRUCTIONS = 20_000

Known = Mapping[graph.Value, np.ndarray | Table]


def elements(values: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    return np.array(values, object).reshape(shape)


def flatten(function: Callable[..., Any], inputs: Sequence[graph.Value]) -> Function:
    """A function as primitives alone. Its inputs are not differentiable, so no rule is kept."""
    flat = Function(function, inputs, Freezing(guarded=False, find_searches=False))
    flat.outputs = without_guards(flat.outputs)
    return flat


def cost(op: Op) -> int:
    """Roughly how many instructions an op becomes."""
    return max(value.size for value in op.outputs) * (
        RULES[op.name].cost if op.name in RULES else 1
    )


def translate(out: ir.Function, outputs: Sequence[graph.Value], inputs: Known) -> list[np.ndarray]:
    """Write the instructions that compute ``outputs``, and give each one's elements."""
    known = dict(inputs)

    def unrolled(value: graph.Value) -> np.ndarray:
        held = known.get(value)
        if isinstance(held, np.ndarray):
            return held
        if value.size > LARGEST_UNROLLED:
            raise ir.Unsupported("a large array that is not looked up")
        if held is None:
            return elements(
                [out.constant(x, value.dtype) for x in value.constant.flat], value.shape
            )
        first = out.constant(0, ir.I32)
        return elements([held.at(first, offset) for offset in range(value.size)], value.shape)

    for op in schedule(outputs, inputs):
        if (rule := RULES.get(op.name)) is None:
            raise ir.Unsupported(op.name)
        if max(value.size for value in op.outputs) > LARGEST_UNROLLED:
            raise ir.Unsupported("a large array for each sample")
        if len(out) > _MOST_INSTRUCTIONS:
            raise ir.Unsupported("too long a program")
        tables = [known.get(op.inputs[0])] if rule.looks_up else []
        results = rule.write(out, op, *tables, *map(unrolled, op.inputs[len(tables) :]))
        for value, result in zip(op.outputs, results if isinstance(results, list) else [results]):
            array = np.array(result, object)
            if array.size != value.size or any(x.dtype != value.dtype for x in array.flat):
                raise ir.Unsupported(f"this kind of {op.name}")
            known[value] = array.reshape(value.shape)
    return [unrolled(value) for value in outputs]


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Write a JAX function of pytrees of scalars, applied to pytrees of values."""
    values, tree = jax.tree.flatten(arguments)
    flat = _of_scalars(function, tree, tuple(value.dtype for value in values))
    results = translate(values[0].out, flat.outputs, dict(zip(flat.inputs, map(elements, values))))
    return jax.tree.unflatten(flat.tree, [result.item() for result in results])


@functools.cache
def _of_scalars(function: Callable[..., Any], tree: Any, dtypes: tuple[Any, ...]) -> Function:
    inputs = [like(jax.ShapeDtypeStruct((), dtype), Depends.DATA) for dtype in dtypes]
    return flatten(lambda *scalars: function(*jax.tree.unflatten(tree, scalars)), inputs)
