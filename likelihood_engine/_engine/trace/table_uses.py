"""Lookups in, and products with, an array that depends on the parameters alone.

JAX would give each sample a gradient as large as the whole array. The engine takes the derivative
at the use's small result instead, and adds it to the array's gradient afterwards.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .function import Freezing, FrozenFunction
from .graph import Depends, Graph, Op, Var, schedule

LARGEST_SMALL = 16
"""An array of up to so many numbers is best treated as that many scalars."""
_SINGULAR = {
    *("abs", "atan2", "atanh", "div", "erf_inv", "exp", "expm1", "integer_pow", "lgamma", "log"),
    *("log1p", "log2", "mul", "pow", "rsqrt", "sqrt", "square"),
}
"""Entrywise primitives whose derivative may be infinite, or be multiplied by something that is."""


class TableUse(NamedTuple):
    """An op that is linear in the ``table`` among its inputs.

    ``partner`` is a product's other operand, or the flat positions from which a lookup reads the
    table. It reads one entry at each of the ``offsets`` from each of those.
    """

    op: Op
    operand: int
    partner: Var
    offsets: tuple[int, ...] = (0,)

    @property
    def table(self) -> Var:
        return self.op.inputs[self.operand]

    @property
    def is_lookup(self) -> bool:
        return self.op.name != "dot_general"


def find_use(graph: Graph, op: Op) -> TableUse | None:
    tables = [x.depends == Depends.PARAMS and x.differentiable for x in op.inputs]
    if sum(tables) != 1 or Depends.DATA not in op.depends:
        return None
    operand = tables.index(True)
    table = op.inputs[operand]
    if not (table.is_real and table.shape and op.outputs and op.outputs[0].is_real):
        return None
    if op.name == "dot_general":
        return TableUse(op, operand, op.inputs[1 - operand]) if table.size > LARGEST_SMALL else None
    if op.name not in ("gather", "dynamic_slice"):
        return None
    sizes = op.params["slice_sizes"]
    is_one_entry = op.name == "dynamic_slice" and tuple(sizes) == (1,)
    if is_one_entry and (op.inputs[1], table.size) in graph.in_range:
        return TableUse(op, 0, op.inputs[1])  # A clipped copy would be stored beside it.

    def gathered(indices: jax.Array) -> jax.Array:
        # The same lookup in a table of positions, so that no dimension number is interpreted.
        positions = lax.iota(jnp.int32, table.size).reshape(table.shape)
        return op.operation.run(positions, indices, fill_value=-1)[0]

    def corner(*starts: jax.Array) -> jax.Array:
        position = jnp.int32(0)
        for start, length, size in zip(starts, table.shape, sizes):
            position *= length
            if size < length:
                last = min(length - size, int(jnp.iinfo(start.dtype).max))
                position += jnp.clip(start, 0, last).astype(jnp.int32)
        return position

    indices = op.inputs[1:]
    where = FrozenFunction(
        gathered if op.name == "gather" else corner, indices, Freezing(guarded=False)
    )
    (positions,) = where.applied(graph, *indices)
    if op.name == "gather":
        return TableUse(op, 0, positions)
    offsets = np.arange(table.size).reshape(table.shape)[tuple(map(slice, sizes))]
    return TableUse(op, 0, positions, tuple(offsets.ravel().tolist()))


def entrywise_ops_behind(uses: Iterable[TableUse]) -> set[Op]:
    """The ops that make the looked-up tables, and that need ``run_sparing_unused_entries``."""
    ops = schedule(use.table for use in uses if use.is_lookup)
    return {
        op
        for op in ops
        if (op.name in _SINGULAR or op.operation.entrywise)
        and all(value.shape and value.differentiable for value in op.outputs)
        and all(value.is_real for value in op.inputs)
    }


def run_sparing_unused_entries(op: Op, *arrays: Any) -> list[Any]:
    """Run an entrywise op so that an entry which no sample's gradient reaches adds nothing.

    The gradient of ``log(heights)[bin]`` is zero for a bin whose samples have no weight. If that
    is because its height is zero, the logarithm's derivative would turn the zero into NaN.
    """
    shape = op.outputs[0].shape

    @jax.custom_vjp
    def function(*operands: jax.Array) -> jax.Array:
        return op(*operands)[0]

    def backward(pull_back: Any, cotangent: jax.Array) -> tuple[Any, ...]:
        return tuple(
            jnp.where((cotangent == 0) & jnp.isnan(gradient), 0, gradient)
            if value.differentiable
            else None
            for value, gradient in zip(op.inputs, pull_back(cotangent))
        )

    function.defvjp(lambda *operands: jax.vjp(lambda *x: op(*x)[0], *operands), backward)
    # Broadcast first, so that a scalar's gradient is summed after the NaNs are gone.
    return [function(*(jnp.broadcast_to(array, shape) for array in arrays))]
