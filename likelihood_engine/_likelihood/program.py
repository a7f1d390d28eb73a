"""The likelihood as pure functions of parameters and placed samples."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .._data.params import Flat, Structure
from .._engine import Engine, Placed, Reduced, array_function, enter, on_own_mesh, scalar_function
from .diagnostics import Diagnostics
from .formulas import Formula, Terms


class Inputs(NamedTuple):
    """All that differs between two catalogues of one shape."""

    placed: Placed
    log_time: jax.Array | None
    """That of the injections, where the formula has a use for it."""


@dataclasses.dataclass(frozen=True)
class Program:
    """Everything about a likelihood but its samples. Equal programs share compiled code."""

    structure: Structure
    engine: Engine
    formula: Formula
    dtype: np.dtype

    @property
    def mesh(self) -> Mesh:
        return self.engine.mesh

    def call(self, function: Callable[..., Any], params: Any, inputs: Inputs) -> Any:
        """One of the functions below, for parameters in the user's own structure."""
        if self.dtype != jnp.result_type(float):
            raise TypeError(
                f"The likelihood was built in {self.dtype}, but jax_enable_x64 has changed "
                "since. Set it first, then build the likelihood."
            )
        return enter(function, self, self.structure.flatten(params), inputs)


def log_likelihood(program: Program, params: Flat, inputs: Inputs) -> jax.Array:
    return scalar_function(
        lambda *arguments: _values(program, *arguments),
        lambda *arguments, **options: _values_and_gradients(program, *arguments, **options),
    )(params, inputs)


def diagnostics(program: Program, params: Flat, inputs: Inputs) -> Diagnostics:
    """Without names, which differ between catalogues that share this program."""
    return array_function(lambda *x, **options: _breakdown(program, *x, **options))(params, inputs)


@on_own_mesh
def slot_weights(program: Program, params: Flat, inputs: Inputs) -> list[jax.Array]:
    return program.engine.log_weights(params, inputs.placed)


@on_own_mesh
def event_terms(program: Program, params: Flat, inputs: Inputs) -> tuple[jax.Array, ...]:
    """Each ``log Z`` by the value's pass and by the gradient's, and the gradient of their sum."""
    batch, reduce = jax.tree.map(lambda x: x[None], params), program.engine.reduce
    alone, both = (
        reduce(batch, inputs.placed, per_group=True, jacobian=x)[0] for x in (False, True)
    )
    return alone.per_group[0, 0], both.per_group[0, 0], both.jacobian[0, 0]


def _terms(program: Program, reduced: list[Reduced], params: Flat, inputs: Inputs) -> Terms:
    totals = [each.totals for each in reduced]
    return jax.vmap(program.formula, (0, 0, None))(totals, params, inputs.log_time)


@on_own_mesh
def _values(program: Program, params: Flat, inputs: Inputs) -> jax.Array:
    reduced = program.engine.reduce(params, inputs.placed)
    return _terms(program, reduced, params, inputs).log_likelihood


@on_own_mesh
def _values_and_gradients(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> tuple[jax.Array, jax.Array]:
    def chain(reduced: list[Reduced], one: Flat) -> tuple[jax.Array, jax.Array]:
        def formula(totals: list[jax.Array], reals: jax.Array) -> jax.Array:
            return program.formula(totals, one._replace(reals=reals), inputs.log_time)[0]

        totals = [each.totals for each in reduced]
        value, (by_totals, gradient) = jax.value_and_grad(formula, (0, 1))(totals, one.reals)
        for by_total, each in zip(by_totals, reduced):
            gradient += (by_total[: len(each.jacobian), None] * each.jacobian).sum(axis=0)
        failure = jnp.where(jnp.isnan(value), jnp.nan, 0)
        return value, jnp.where(jnp.isfinite(value), gradient, failure)

    options = {"jacobian": True, "differentiable": differentiable}
    return jax.vmap(chain)(program.engine.reduce(params, inputs.placed, **options), params)


@on_own_mesh
def _breakdown(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> Diagnostics:
    options = {"per_group": True, "differentiable": differentiable}
    events, *injections = reduced = program.engine.reduce(params, inputs.placed, **options)
    log_z, variance, n_eff = events.per_group.swapaxes(0, 1)
    without_injections = jnp.full(len(log_z), jnp.inf, log_z.dtype)
    return Diagnostics(
        event_log_likelihood=log_z,
        event_n_eff=n_eff,
        event_variance=variance,
        selection_n_eff=injections[0].per_group[:, 2, 0] if injections else without_injections,
        names=(),
        **_terms(program, reduced, params, inputs)._asdict(),
    )
