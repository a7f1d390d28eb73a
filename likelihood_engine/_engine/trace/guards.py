"""Arithmetic that XLA cannot round in another way.

XLA turns a division by a shared number into a product with its reciprocal, and fuses a product
into the sum that follows it. Either can make ``1 - x / a`` or ``1 - a * x`` miss zero. It has no
switch for one operation, but it cannot see through a test for NaN, which changes no result.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .graph import Depends, Graph, Op, Operation, Var

PRODUCTS = ("mul", "square", "integer_pow")
ROUNDED = "rounded"
"""The name of the operation that stands for ``rounded`` in the compiled loop."""


def quotient(x: Any, y: Any) -> jax.Array:
    """``x / y`` by a true division: the divisor now seems to differ wherever ``x`` does."""
    x, y = jnp.broadcast_arrays(x, y)
    return lax.div(x, lax.select(lax.eq(x, x), y, x))


def rounded(product: jax.Array) -> jax.Array:
    """A product that is rounded before anything is added to it."""
    nan = np.array(np.nan, product.dtype)
    return lax.select(lax.eq(product, product), product, lax.broadcast(nan, product.shape))


def run_guarded(op: Op, *arrays: Any) -> list[Any]:
    """Run an op as written. Tangents are left alone, because JAX must find them linear."""
    if Depends.TANGENT not in op.depends and all(value.is_real for value in op.outputs):
        if op.name == "div" and op.inputs[0].constant is None:
            return [quotient(*arrays)]
        if op.name in PRODUCTS:
            return [rounded(op(*arrays)[0])]
    return op(*arrays)


def without_guards(outputs: Sequence[Var]) -> list[Var]:
    """The same results for the compiled loop, which has cheaper ways to keep a rounding."""
    graph = Graph()

    def tested(value: Var) -> tuple[Var, ...]:
        """``x, no, yes`` if the value is ``yes if x == x else no``."""
        if value.op is None or value.op.name != "select_n" or len(value.op.inputs) != 3:
            return ()
        condition, *cases = value.op.inputs
        test = condition.op
        is_test = test is not None and test.name == "eq" and test.inputs[0] is test.inputs[1]
        return (test.inputs[0], *cases) if test and is_test else ()

    def replace(op: Op, inputs: list[Var]) -> Var | None:
        if op.name == "div" and (found := tested(inputs[1])) and found[:2] == (inputs[0],) * 2:
            return graph.apply(op.operation, [inputs[0], found[2]])[0]
        if op.outputs and (found := tested(op.outputs[0])) and found[0] is found[2]:
            nan = found[1].op.inputs[0] if _is_broadcast(found[1]) and found[1].op else found[1]
            if nan.constant is not None and np.isnan(nan.constant).all():
                fence = Operation(ROUNDED, {}, op.operation.results, lambda x: [x], ROUNDED)
                return graph.apply(fence, inputs[2:])[0]
        return None

    return graph.rebuild(outputs, replace)


def _is_broadcast(value: Var) -> bool:
    return value.op is not None and value.op.name == "broadcast_in_dim"
