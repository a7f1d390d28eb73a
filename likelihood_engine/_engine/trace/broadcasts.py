"""Work on a grid of the parameters alone, done once for entries that must be equal.

A normalising integral over a ``meshgrid`` takes the same power or logarithm for every row. Here
such an operation is applied to one row, and its result is spread afterwards. No value changes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .function import Freezing, FrozenFunction
from .graph import Depends, Graph, Op, Var, schedule
from .splicing import splice

_LARGE = 2**12
_ENTRYWISE = {
    *("abs", "add", "and", "convert_element_type", "cos", "div", "eq", "erf", "erfc", "exp"),
    *("expm1", "ge", "gt", "integer_pow", "le", "lgamma", "log", "log1p", "logistic", "lt", "max"),
    *("min", "mul", "ne", "neg", "not", "or", "pow", "select_n", "sin", "sqrt", "square", "sub"),
    "tanh",
}


def _is_on_a_grid(op: Op) -> bool:
    is_large = any(len(x.shape) > 1 and x.size >= _LARGE for x in op.outputs)
    return is_large and Depends.DATA not in op.depends


def without_repeats(graph: Graph, output: Var) -> Var:
    if not any(map(_is_on_a_grid, schedule([output]))):
        return output
    # For a grid, the same with length 1 along each axis on which it only repeats itself.
    thin: dict[Var, Var] = {}

    def thinned(value: Var) -> Var:
        if value not in thin and value.constant is not None:
            thin[value] = graph.constant(_one_of_each(value.constant), value.dtype)
        return thin.get(value, value)

    def replace(op: Op, inputs: list[Var]) -> Var | None:
        if not _is_on_a_grid(op) or op.name not in (*_ENTRYWISE, "broadcast_in_dim"):
            return None
        operands, full = list(map(thinned, inputs)), op.outputs[0].shape
        if op.name == "broadcast_in_dim":
            axes = tuple(map(int, op.params["broadcast_dimensions"]))
            lengths = dict(zip(axes, operands[0].shape))
            shape = tuple(lengths.get(axis, 1) for axis in range(len(full)))
            small = splice(graph, (_placed, shape, axes), operands[0])
        elif (shape := np.broadcast_shapes(*(x.shape for x in operands))) != full:

            def apply(*arrays: Any) -> list[Any]:
                return op(*(jnp.broadcast_to(x, shape) for x in arrays))

            (small,) = FrozenFunction(apply, operands, Freezing(guarded=False)).applied(
                graph, *operands
            )
        else:
            return None
        result = splice(graph, (_spread, full), small)
        thin[result] = small
        return result

    return graph.rebuild([output], replace)[0]


def _one_of_each(array: np.ndarray) -> np.ndarray:
    for axis in range(array.ndim):
        first = array.take([0], axis)
        # Bytes are compared, so that -0 differs from 0, and a NaN equals itself.
        if np.broadcast_to(first, array.shape).tobytes() == array.tobytes():
            array = first
    return array


def _placed(shape: tuple[int, ...], axes: tuple[int, ...], x: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(x, shape, axes)


def _spread(shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(x, shape)
