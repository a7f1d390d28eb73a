"""The likelihood as pure functions of parameters and placed samples."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from ._diagnostics import Diagnostics
from ._engine.reduction import EVERYWHERE, Reducer
from ._engine.stream import Rows
from ._engine.transforms import array_function, scalar_function
from ._formulas import Formula
from ._messages import byte_size
from ._params import Flat, Structure

_LARGE_CONSTANT_BYTES = 2**24


def _onto(mesh: Mesh, params: Flat) -> Flat:
    everywhere = NamedSharding(mesh, EVERYWHERE)
    if everywhere.is_fully_addressable:
        return jax.device_put(params, everywhere)
    # This refuses values that differ between processes. A gradient could not come back through it.
    jax.device_put(jax.lax.stop_gradient(params), everywhere)
    return params


def _on_own_mesh(method: Callable[..., Any]) -> Callable[..., Any]:
    """Trace a method once for each size of batch, on our mesh whatever the caller's is."""
    cached = jax.jit(
        method, static_argnums=0, static_argnames=list(inspect.signature(method).parameters)[3:]
    )

    def call(program: "Program", params: Flat, rows: Rows, **options: Any) -> Any:
        outer, own = jax.sharding.get_abstract_mesh(), program.reducer.mesh.abstract_mesh
        if outer.explicit_axes:
            params = jax.sharding.reshard(params, EVERYWHERE)
        with jax.sharding.use_abstract_mesh(own):
            if not outer.empty:
                params = jax.sharding.reshard(params, EVERYWHERE)
            result = cached(program, params, rows, **options)
        return result if outer.empty else jax.sharding.reshard(result, EVERYWHERE)

    return call


@dataclasses.dataclass(frozen=True)
class Program:
    """Everything about a likelihood but its samples. Equal programs share compiled code."""

    structure: Structure
    reducer: Reducer
    formula: Formula
    formula_digest: str
    """Tells apart two states of one selection function's closure."""
    names: tuple[str, ...] = dataclasses.field(hash=False)

    def log_likelihood(self, params: Any, rows: Rows) -> jax.Array:
        return self._call(_log_likelihood, params, rows)

    def diagnostics(self, params: Any, rows: Rows) -> Diagnostics:
        return self._call(_diagnostics, params, rows)

    def log_weights(self, params: Any, rows: Rows) -> jax.Array:
        return self._call(_log_weights, params, rows)

    def _call(self, function: Callable[..., Any], params: Any, rows: Rows) -> Any:
        if rows.ending.dtype != jnp.result_type(float):
            raise TypeError(
                f"The likelihood was built in {rows.ending.dtype}, but jax_enable_x64 has changed "
                "since. Set it first, then build the likelihood."
            )
        flat, mesh = self.structure.flatten(params), self.reducer.mesh
        # Under jit, scan or while_loop even an operation on constants gives a tracer.
        staged = isinstance(jax.lax.neg(0.0), jax.core.Tracer)
        if staged and not isinstance(rows.ending, jax.core.Tracer):
            _warn_if_baked_in(sum(array.nbytes for array in rows.stored))
        theirs = jax.typeof(flat.reals).sharding.mesh
        elsewhere = not theirs.empty and theirs != mesh.abstract_mesh
        if (elsewhere or not staged) and jax.sharding.get_abstract_mesh().empty:
            flat = _onto(mesh, flat)
        # Under a caller's jit, one of ours would trace the value's path even for a gradient.
        return (function if staged else _compiled(function))(self, flat, rows)

    def _terms(self, totals: jax.Array, params: Flat) -> Any:
        return self.formula(totals, self.structure.unflatten(params))

    @_on_own_mesh
    def _values(self, params: Flat, rows: Rows) -> jax.Array:
        return jax.vmap(self._terms)(self.reducer(params, rows).totals, params).log_likelihood

    @_on_own_mesh
    def _values_and_gradients(
        self, params: Flat, rows: Rows, differentiable: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        moments = 2 if self.formula.taper else 1

        def chain(totals: jax.Array, jacobian: jax.Array, one: Flat) -> tuple[Any, Any]:
            value, (by_total, direct) = jax.value_and_grad(
                lambda totals, reals: self._terms(totals, one._replace(reals=reals))[0], (0, 1)
            )(totals, one.reals)
            through = by_total[:, :moments, None] * jacobian
            gradient = direct + through[0].sum(axis=0)
            if self.formula.generated is not None:
                gradient += through[1].sum(axis=0)
            failure = jnp.where(jnp.isnan(value), jnp.nan, 0)
            return value, jnp.where(jnp.isfinite(value), gradient, failure)

        reduced = self.reducer(params, rows, moments=moments, differentiable=differentiable)
        return jax.vmap(chain)(reduced.totals, reduced.jacobian, params)

    @_on_own_mesh
    def _breakdown(self, params: Flat, rows: Rows, differentiable: bool = False) -> Diagnostics:
        reduced = self.reducer(params, rows, per_event=True, differentiable=differentiable)
        terms = jax.vmap(self._terms)(reduced.totals, params)
        log_z, variance, n_eff = reduced.per_event.swapaxes(0, 1)
        selection_n_eff = 1 / reduced.totals[:, 1, 1]
        if self.formula.generated is None:
            selection_n_eff = jnp.full_like(selection_n_eff, jnp.inf)
        return Diagnostics(
            event_log_likelihood=log_z,
            event_n_eff=n_eff,
            event_variance=variance,
            selection_n_eff=selection_n_eff,
            names=self.names,
            **terms._asdict(),
        )

    @_on_own_mesh
    def _slot_weights(self, params: Flat, rows: Rows) -> jax.Array:
        return self.reducer.log_weights(params, rows)


def _log_likelihood(program: Program, params: Flat, rows: Rows) -> jax.Array:
    return scalar_function(program._values, program._values_and_gradients)(params, rows)


def _diagnostics(program: Program, params: Flat, rows: Rows) -> Diagnostics:
    return array_function(program._breakdown)(params, rows)


def _log_weights(program: Program, params: Flat, rows: Rows) -> jax.Array:
    return program._slot_weights(params, rows)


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
            stacklevel=5,
        )
