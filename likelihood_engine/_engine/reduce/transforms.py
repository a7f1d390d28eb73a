"""What lets a function of a batch of chains survive any outside transformation.

``vmap``, at any depth, only lengthens the batch, so the engine still plans the blocks. The first
derivative comes from the one-pass gradient. Higher ones are taken in forward mode, which keeps
nothing per sample and lets a select drop the NaN of a sample without weight.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from ..._data.params import Flat
from .sums import EXACT

OfParams = Callable[[Flat, Any], Any]
Batched = Callable[..., Any]
"""A ``OfParams`` of a batch, which JAX can differentiate when given ``differentiable=True``."""
_TANGENTS_TOGETHER = 8


def scalar_function(value: Batched, value_and_gradient: Batched) -> OfParams:
    """A function of one chain, from batched forms of its value and of value and gradient."""
    return _with_jacobian(_for_one(_folding(value)), lambda: array_function(value_and_gradient))


def array_function(batched: Batched) -> OfParams:
    """A function of one chain with any pytree of results, from its batched form."""
    plain = functools.partial(batched, differentiable=True)
    return _forward_mode(_for_one(_folding(batched)), _for_one(plain))


def _for_one(batched: OfParams) -> OfParams:
    def one(params: Flat, data: Any) -> Any:
        return jax.tree.map(lambda x: x[0], batched(jax.tree.map(lambda x: x[None], params), data))

    return one


def _folding(batched: OfParams) -> OfParams:
    folded = custom_vmap(lambda params, data: batched(params, data))

    @folded.def_vmap
    def fold(size: int, mapped: Any, params: Flat, data: Any) -> tuple[Any, Any]:
        def spread(x: jax.Array, is_mapped: bool) -> jax.Array:
            return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

        params = jax.tree.map(spread, params, mapped[0])
        chains = params.reals.shape[1]
        if any(jax.tree.leaves(mapped[1])):
            # A cond or while_loop with a predicate for each chain has copied the data.
            result = lax.map(lambda x: folded(*x), (params, jax.tree.map(spread, data, mapped[1])))
        elif size == 0:
            shapes = jax.eval_shape(folded, jax.tree.map(lambda x: x.sum(axis=0), params), data)
            result = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), shapes)
        else:
            result = folded(
                jax.tree.map(lambda x: x.reshape(size * chains, x.shape[2]), params), data
            )
            result = jax.tree.map(lambda x: x.reshape(size, chains, *x.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return folded


def _forward_mode(fast: OfParams, plain: OfParams) -> OfParams:
    def with_jacobian(params: Flat, data: Any) -> tuple[Any, Any]:
        def at(reals: jax.Array) -> Any:
            return plain(params._replace(reals=reals), data)

        basis = jnp.eye(len(params.reals), dtype=params.reals.dtype)
        along = functools.partial(jax.jvp, at, (params.reals,))
        values, columns = lax.map(lambda t: along((t,)), basis, batch_size=_TANGENTS_TOGETHER)
        jacobian = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), columns)
        return jax.tree.map(lambda x: x[0], values), jacobian

    return _with_jacobian(fast, lambda: _forward_mode(with_jacobian, with_jacobian))


def _with_jacobian(function: OfParams, value_and_jacobian: Callable[[], OfParams]) -> OfParams:
    wrapped = jax.custom_jvp(function)

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        if not all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents[1])):
            raise TypeError(
                "The likelihood has no derivative with respect to its samples. Differentiate "
                "with respect to the parameters alone, or apply lax.stop_gradient to the rest."
            )
        value, jacobian = value_and_jacobian()(*primals)
        tangent = tangents[0].reals
        if isinstance(tangent, SymbolicZero):
            return value, jax.tree.map(jnp.zeros_like, value)
        return value, jax.tree.map(lambda x: jnp.dot(x, tangent, precision=EXACT), jacobian)

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped
