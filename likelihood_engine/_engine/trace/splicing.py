"""A JAX function's operations, put into a graph."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .function import Freezing, FrozenFunction, like
from .graph import Depends, Graph, Var

Form = tuple[Any, ...]
"""A function, then its leading arguments that are not arrays."""


def frozen(form: Form, inputs: Sequence[Var]) -> FrozenFunction:
    kinds = tuple((value.shape, value.dtype, value.differentiable) for value in inputs)
    return _frozen_for(form, kinds, jnp.result_type(float))


@functools.lru_cache(maxsize=512)
def _frozen_for(form: Form, kinds: tuple[Any, ...], _precision: Any) -> FrozenFunction:
    inputs = [like(jax.ShapeDtypeStruct(*kind[:2]), Depends.PARAMS, kind[2]) for kind in kinds]
    # The primitives broadcast a scalar against an array, whatever the user's settings allow.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return FrozenFunction(
            functools.partial(form[0], *form[1:]), inputs, Freezing(guarded=False)
        )


def splice(graph: Graph, form: Form, *inputs: Var) -> Var:
    return frozen(form, inputs).applied(graph, *inputs)[0]
