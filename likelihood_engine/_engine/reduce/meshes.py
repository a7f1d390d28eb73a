"""Calls on the engine's own mesh, whatever mesh the caller's parameters or context have."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from ..._data.params import Flat
from ..._messages import byte_size
from ..layout.mesh import DATA, EVERYWHERE, is_free, on_each_device

_LARGE_CONSTANT_BYTES = 2**24


def on_own_mesh(method: Callable[..., Any]) -> Callable[..., Any]:
    """Trace ``method(self, params, data, **static)`` once for each batch size, on ``self.mesh``."""
    cached = jax.jit(
        method, static_argnums=0, static_argnames=list(inspect.signature(method).parameters)[3:]
    )

    def call(owner: Any, params: Flat, data: Any, **options: Any) -> Any:
        if is_free(owner.mesh):
            return _where_the_caller_is(functools.partial(cached, owner, **options), params, data)
        outer = jax.sharding.get_abstract_mesh()
        if outer.explicit_axes:
            params = jax.sharding.reshard(params, EVERYWHERE)
        with jax.sharding.use_abstract_mesh(owner.mesh.abstract_mesh):
            if not outer.empty:
                params = jax.sharding.reshard(params, EVERYWHERE)
            result = cached(owner, params, data, **options)
        return result if outer.empty else jax.sharding.reshard(result, EVERYWHERE)

    return call


def _where_the_caller_is(function: Callable[..., Any], params: Flat, data: Any) -> Any:
    """Within a mesh of the caller's, each of its devices does all of the work."""
    outer = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(params.reals).sharding.mesh if outer.empty else outer
    if mesh.empty or mesh.manual_axes or (mesh.size == 1 and not mesh.explicit_axes):
        return function(params, data)
    # The caller's own axes may be taken by an outer vmap, so the same devices get a new one.
    own = mesh.update(axis_sizes=(mesh.size,), axis_names=(DATA,), axis_types=(AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh):
        given = jax.sharding.reshard((params, data), EVERYWHERE)
        with jax.sharding.use_abstract_mesh(own):
            given = jax.sharding.reshard(given, EVERYWHERE)
            result = on_each_device(function, own, EVERYWHERE, EVERYWHERE)(*given)
        return jax.sharding.reshard(result, EVERYWHERE)


def enter(function: Callable[..., Any], owner: Any, params: Flat, data: Any) -> Any:
    """``function(owner, params, data)`` as one compiled program, with ``params`` on its mesh."""
    # Under jit, scan or while_loop even an operation on constants gives a tracer.
    under_jit = isinstance(jax.lax.neg(0.0), jax.core.Tracer)
    if under_jit and not isinstance((arrays := jax.tree.leaves(data))[0], jax.core.Tracer):
        _warn_if_baked_in(sum(array.nbytes for array in arrays))
    theirs = jax.typeof(params.reals).sharding.mesh
    elsewhere = not theirs.empty and theirs != owner.mesh.abstract_mesh
    may_move = jax.sharding.get_abstract_mesh().empty and not is_free(owner.mesh)
    if (elsewhere or not under_jit) and may_move:
        params = _onto(owner.mesh, params)
    # Under a caller's jit, one of ours would trace the value's path even for a gradient.
    return (function if under_jit else _compiled(function))(owner, params, data)


def _onto(mesh: Mesh, params: Flat) -> Flat:
    everywhere = NamedSharding(mesh, EVERYWHERE)
    if everywhere.is_fully_addressable:
        return jax.device_put(params, everywhere)
    # This refuses values that differ between processes. A gradient could not come back through it.
    jax.device_put(jax.lax.stop_gradient(params), everywhere)
    return params


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=0)


@functools.cache
def _warn_if_baked_in(size: int) -> None:
    passed_as_argument = jax.config.values.get("jax_use_simplified_jaxpr_constants", True)
    if size >= _LARGE_CONSTANT_BYTES and not passed_as_argument:
        warnings.warn(
            f"A compiled function closes over a likelihood, so this JAX copies its "
            f"{byte_size(size)} of samples into every device's program. Pass the likelihood or "
            "posterior.data as an argument, use likelihood_engine.sample, or set "
            "JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS=1 before importing JAX.",
            stacklevel=7,
        )
