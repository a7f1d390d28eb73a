"""JAX's own random keys, from programs that compile in a fraction of the usual half second."""

import functools

import jax

from .._posterior import quick_jit

fold_in = quick_jit(jax.random.fold_in, effort=0)


@functools.partial(quick_jit, effort=0, static_argnums=1)
def split(key: jax.Array, count: int = 2) -> list[jax.Array]:
    return list(jax.random.split(key, count))
