"""The likelihood as pure functions of parameters and placed samples."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .._data.params import Flat, Structure
from .._engine import (
    Engine,
    LogSums,
    Placed,
    Reduced,
    array_function,
    enter,
    on_own_mesh,
    scalar_function,
)
from .diagnostics import Diagnostics, Outline, added_terms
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
    has_rows: bool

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


@on_own_mesh
def slot_weights(program: Program, params: Flat, inputs: Inputs) -> list[jax.Array]:
    return program.engine.log_weights(params, inputs.placed)


def outline(program: Program, params: Flat, inputs: Inputs) -> tuple[Outline, Diagnostics]:
    """The diagnostics have no names, which differ between catalogues that share this program."""
    return array_function(lambda *x, **options: _breakdown(program, *x, **options))(params, inputs)


def outline_of_rows(program: Program, params: Flat, inputs: Inputs) -> tuple[Outline, None]:
    """Without each row's term, which would cost far more than their sum."""
    return array_function(lambda *x, **options: _of_rows(program, *x, **options))(
        params, inputs
    ), None


@on_own_mesh
def log_sums(program: Program, params: Flat, inputs: Inputs) -> tuple[jax.Array, ...]:
    """Each ``log Z`` by the value's pass and by the gradient's, and the gradient of their sum.

    The loop over ``Rows`` gives only their sum, which then follows the rows' own terms.
    """
    batch, engine = jax.tree.map(lambda x: x[None], params), program.engine
    passes = [engine.reduce(batch, inputs.placed, per_group=(True, False))[0]]
    if engine.sweeps_twice:
        extras = jnp.zeros((1, 1), program.dtype)
        gradient = engine.finish(LogSums(), batch, extras, inputs.placed, gradient=True).by_reals[0]
    else:
        passes += engine.reduce(batch, inputs.placed, per_group=(True, False), jacobian=True)
        gradient = passes[1].jacobian[0, 0]
    return *(jnp.append(x.per_group[0, 0], x.totals[0, 0]) for x in passes), gradient


def _selection(program: Program, found: list[Reduced], params: Flat, inputs: Inputs) -> jax.Array:
    """``found`` has the injections' results, if there are any."""
    totals = found[0].totals if found else None
    return jax.vmap(program.formula.selection, (0, 0, None))(totals, params, inputs.log_time)


def _sums(
    program: Program, params: Flat, inputs: Inputs, per_group: tuple[bool, bool], **options: Any
) -> tuple[Terms, Any, list[Reduced]]:
    """The likelihood's terms, the events' results, and those of the injections if any."""
    engine, formula = program.engine, program.formula
    has_own_term = formula.event_term is not None
    found: list[Any] = engine.reduce(
        params, inputs.placed, per_group=per_group, skip_first=has_own_term, **options
    )
    events = None if has_own_term else found.pop(0)
    selection = _selection(program, found, params, inputs)
    if events is None:
        arguments = formula, params, selection, inputs.placed
        events = engine.finish(*arguments, per_group=per_group[0], **options)
    return jax.vmap(formula)(events.totals, selection), events, found


@on_own_mesh
def _values(program: Program, params: Flat, inputs: Inputs) -> jax.Array:
    return _sums(program, params, inputs, (False, False))[0].log_likelihood


@on_own_mesh
def _values_and_gradients(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> tuple[jax.Array, jax.Array]:
    engine, formula = program.engine, program.formula
    options: dict[str, Any] = {"differentiable": differentiable}
    twice = engine.sweeps_twice
    found: list[Any] = engine.reduce(
        params, inputs.placed, jacobian=True, skip_first=twice, **options
    )
    events = None if twice else found.pop(0)
    selection = _selection(program, found, params, inputs)
    if twice:
        events = engine.finish(formula, params, selection, inputs.placed, gradient=True, **options)

    def through(reduced: Reduced, by_totals: jax.Array) -> jax.Array:
        by_totals = by_totals[: len(reduced.jacobian), None]
        return jnp.where(by_totals == 0, 0, by_totals * reduced.jacobian).sum(axis=0)

    def chain(events: Any, found: list[Reduced], selection: jax.Array, one: Flat) -> Any:
        if twice:
            value = formula.objective(one, selection, events.totals)
            gradient, by_selection = events.by_reals, events.by_extras
        else:
            differentiate = jax.value_and_grad(formula.objective, (1, 2))
            value, (by_selection, by_totals) = differentiate(one, selection, events.totals)
            gradient = through(events, by_totals)
        if found:
            gradient += through(found[0], by_selection)
        elif (function := formula.selection_function) is not None:
            pull_back = jax.vjp(lambda reals: function(reals, one.integers), one.reals)[1]
            gradient += pull_back((by_selection[0], by_selection[1]))[0]
        failure = jnp.where(jnp.isnan(value), jnp.nan, 0)
        return value, jnp.where(jnp.isfinite(value), gradient, failure)

    return jax.vmap(chain)(events, found, selection, params)


def _outline(terms: Terms, failures: jax.Array, variance: jax.Array) -> Outline:
    failures += (~jnp.isfinite(terms.log_selection)).astype(failures.dtype)
    variance += jnp.nan_to_num(terms.selection_variance, posinf=0)
    return Outline(*terms[:3], terms.unlimited, failures, variance)


@on_own_mesh
def _of_rows(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> Outline:
    terms, rows, _ = _sums(program, params, inputs, (False, False), differentiable=differentiable)
    total, failures = rows.totals.T
    return _outline(terms, failures + jnp.isnan(total).astype(total.dtype), jnp.zeros_like(total))


@on_own_mesh
def _breakdown(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> tuple[Outline, Diagnostics]:
    terms, events, found = _sums(
        program, params, inputs, (True, True), differentiable=differentiable
    )
    log_z, variance, n_eff, *finished = events.per_group.swapaxes(0, 1)
    own_term, variance, influence = finished or (None, variance, None)
    if program.formula.is_exact:
        variance, n_eff = jnp.zeros_like(variance), jnp.full_like(n_eff, jnp.inf)
    d = Diagnostics(
        log_likelihood=terms.log_likelihood,
        variance=terms.variance,
        event_log_likelihood=log_z,
        event_n_eff=n_eff,
        event_variance=variance,
        log_selection=terms.log_selection,
        selection_n_eff=found[0].per_group[:, 2, 0]
        if found
        else jnp.full_like(log_z[:, 0], jnp.inf),
        selection_variance=terms.selection_variance,
        names=(),
        event_term=own_term,
        event_influence=influence,
    )
    failures = jnp.sum(~jnp.isfinite(added_terms(d)), axis=1, dtype=log_z.dtype)
    return _outline(terms, failures, jnp.nan_to_num(variance, posinf=0).sum(axis=1)), d
