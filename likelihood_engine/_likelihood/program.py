"""The likelihood as pure functions of parameters and placed samples."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .._data.params import Flat, Structure
from .._engine import (
    Engine,
    Placed,
    Reduced,
    Results,
    array_function,
    enter,
    on_own_mesh,
    scalar_function,
)
from .diagnostics import Diagnostics, Summary, added_terms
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
    batched = (functools.partial(x, program) for x in (_values, _values_and_gradients))
    return scalar_function(*batched)(params, inputs)


@on_own_mesh
def slot_weights(program: Program, params: Flat, inputs: Inputs) -> list[jax.Array]:
    return program.engine.log_weights(params, inputs.placed)


def summary(program: Program, params: Flat, inputs: Inputs) -> tuple[Summary, Diagnostics]:
    """The diagnostics have no names, which differ between catalogues that share this program."""
    return array_function(functools.partial(_breakdown, program))(params, inputs)


def summary_of_rows(program: Program, params: Flat, inputs: Inputs) -> Summary:
    """Without each row's term, which would cost far more than their sum."""
    return array_function(functools.partial(_of_rows, program))(params, inputs)


def _reduce(
    program: Program, engine: Engine, params: Flat, inputs: Inputs, per_group: bool = False
) -> tuple[Terms, Results]:
    """The events are the engine's first set of groups, and the selection is its extras."""

    def selection(found: list[Reduced]) -> jax.Array:
        totals = found[0].totals if found else None
        return jax.vmap(program.formula.selection, (0, 0, None))(totals, params, inputs.log_time)

    results = engine.reduce(program.formula, selection, params, inputs.placed, per_group)
    return jax.vmap(program.formula)(results.first.totals, results.extras), results


def _engine(program: Program, differentiable: bool) -> Engine:
    return program.engine.differentiable() if differentiable else program.engine


@on_own_mesh
def _values(program: Program, params: Flat, inputs: Inputs) -> jax.Array:
    return _reduce(program, program.engine.for_values(), params, inputs)[0].log_likelihood


@on_own_mesh
def _values_and_gradients(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> tuple[jax.Array, jax.Array]:
    terms, results = _reduce(program, _engine(program, differentiable), params, inputs)

    def chain(value: jax.Array, results: Results, one: Flat) -> jax.Array:
        gradient, by_selection = results.first.by_reals, results.first.by_extras
        if results.others:
            gradient += results.others[0].pull_back(by_selection)
        elif (function := program.formula.selection_function) is not None:
            pull_back = jax.vjp(lambda reals: function(reals, one.integers), one.reals)[1]
            gradient += pull_back((by_selection[0], by_selection[1]))[0]
        return jnp.where(jnp.isfinite(value), gradient, jnp.where(jnp.isnan(value), jnp.nan, 0))

    return terms.log_likelihood, jax.vmap(chain)(terms.log_likelihood, results, params)


def _summary(terms: Terms, failures: jax.Array, variance: jax.Array) -> Summary:
    failures += (~jnp.isfinite(terms.log_selection)).astype(failures.dtype)
    variance += jnp.nan_to_num(terms.selection_variance, posinf=0)
    return Summary(*terms[:3], terms.unlimited, failures, variance)


def summary_of(terms: Terms, added: jax.Array, variances: jax.Array) -> Summary:
    """From what each event adds to the likelihood and to its variance, along the last axis."""
    failures = jnp.sum(~jnp.isfinite(added), axis=-1, dtype=added.dtype)
    return _summary(terms, failures, jnp.nan_to_num(variances, posinf=0).sum(axis=-1))


@on_own_mesh
def _of_rows(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> Summary:
    terms, results = _reduce(program, _engine(program, differentiable).for_values(), params, inputs)
    total, failures = results.first.totals.T
    return _summary(terms, failures + jnp.isnan(total).astype(total.dtype), jnp.zeros_like(total))


@on_own_mesh
def _breakdown(
    program: Program, params: Flat, inputs: Inputs, differentiable: bool = False
) -> tuple[Summary, Diagnostics]:
    engine = _engine(program, differentiable).for_values()
    terms, (events, found, _) = _reduce(program, engine, params, inputs, per_group=True)
    log_z, *rest = events.per_group.swapaxes(0, 1)
    variance, n_eff, *finished = rest or (log_z, log_z)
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
    return summary_of(terms, added_terms(d), variance), d
