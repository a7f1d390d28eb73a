"""A graph of one sample's work, as instructions on vectors of samples."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ...trace import graph
from ...trace.function import Freezing, FrozenFunction, like
from ...trace.graph import Depends, Op, schedule
from ...trace.guards import without_guards
from ...trace.splicing import splice
from .. import ir
from ..ir.arrays import Array
from .rules import RULES

LARGEST_UNROLLED = 256
_MOST_INSTRUCTIONS = 60_000
_BLANKS = ("empty", "empty2")
"""What a branch gives for the intermediate values that only another branch has."""

Known = Mapping[graph.Var, np.ndarray | Array]


def elements(values: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    return np.array(values, object).reshape(shape)


def flatten(function: Callable[..., Any], inputs: Sequence[graph.Var]) -> FrozenFunction:
    """A function as primitives alone. Its inputs are not differentiable, so no rule is kept."""
    flat = FrozenFunction(function, inputs, Freezing(guarded=False, find_searches=False))
    flat.outputs = without_guards(_without_branches(flat.outputs))
    return flat


def _without_branches(outputs: Sequence[graph.Var]) -> list[graph.Var]:
    """Every branch is computed, and one is selected.

    JAX has differentiated by now, so a NaN in a branch that is not taken reaches no gradient.
    """
    made = graph.Graph()

    def replace(op: Op, inputs: list[graph.Var]) -> list[graph.Var] | None:
        if op.name in _BLANKS:
            (blank,) = op.outputs
            return flatten(lambda: jnp.zeros(blank.shape, blank.dtype), []).applied(made)
        if op.name == "platform_index":
            # The branches compute the same. That for the CPU, or else the default, is the plainest.
            choices = [x or ("any",) for x in op.params["platforms"]]
            chosen = next(i for name in ("cpu", "any") for i, x in enumerate(choices) if name in x)
            return [made.constant(chosen, op.outputs[0].dtype)]
        if op.name != "cond":
            return None
        which, *operands = inputs

        def branch(index: int) -> list[graph.Var]:
            own = [_in_case(which, index, x) for x in operands]
            return flatten(core.jaxpr_as_fun(op.params["branches"][index]), own).applied(made, *own)

        if which.constant is not None:
            return branch(int(which.constant))
        results = map(branch, range(len(op.params["branches"])))
        return [splice(made, (lax.select_n,), which, *cases) for cases in zip(*results)]

    has_any = any(op.name in ("cond", *_BLANKS) for op in schedule(outputs))
    return made.rebuild(outputs, replace) if has_any else list(outputs)


def _in_case(which: graph.Var, index: int, value: graph.Var) -> graph.Var:
    """What a value is where that branch is taken.

    A derivative is a second ``cond``, to which the first hands all its intermediate values.
    """
    op = value.op
    return op.inputs[1 + index] if op and op.name == "select_n" and op.inputs[0] is which else value


def require_short(out: ir.Builder) -> None:
    if len(out) > _MOST_INSTRUCTIONS:
        raise ir.Unsupported(
            f"over {_MOST_INSTRUCTIONS:,} instructions, which would be slow to compile"
        )


def cost(op: Op) -> int:
    """Roughly how many instructions an op becomes."""
    return max(value.size for value in op.outputs) * (
        RULES[op.name].cost if op.name in RULES else 1
    )


def translate(out: ir.Builder, outputs: Sequence[graph.Var], inputs: Known) -> list[np.ndarray]:
    """Write the instructions that compute ``outputs``, and give each one's elements."""
    known = dict(inputs)

    def unrolled(value: graph.Var) -> np.ndarray:
        held = known.get(value)
        if isinstance(held, np.ndarray):
            return held
        if value.size > LARGEST_UNROLLED:
            raise ir.Unsupported(
                f"an array of over {LARGEST_UNROLLED} numbers in a way that has no loop"
            )
        if held is None:
            return elements(
                [out.constant(x, value.dtype) for x in value.constant.flat], value.shape
            )
        known[value] = loaded = held.elements()
        return loaded

    for op in schedule(outputs, inputs):
        if (rule := RULES.get(op.name)) is None:
            raise ir.Unsupported(op.name)
        if max(value.size for value in op.outputs) > LARGEST_UNROLLED:
            raise ir.Unsupported(f"{op.name} with over {LARGEST_UNROLLED} results for each sample")
        require_short(out)
        tables = [inputs[op.inputs[0]].in_order()] if rule.looks_up else []  # type: ignore[union-attr]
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
def _of_scalars(function: Callable[..., Any], tree: Any, dtypes: tuple[Any, ...]) -> FrozenFunction:
    inputs = [like(jax.ShapeDtypeStruct((), dtype), Depends.DATA) for dtype in dtypes]
    return flatten(lambda *scalars: function(*jax.tree.unflatten(tree, scalars)), inputs)
