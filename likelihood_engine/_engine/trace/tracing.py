"""The user's model traced for one sample, with its faults put in the user's terms."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..._data.catalogue import Shapes
from ..._data.params import Flat, Structure
from ..._data.tables import BARE, MissingName, missing_column
from ..._messages import choices
from .function import Function, like
from .graph import Depends, Value

Model = Callable[[Any, Any], Any]

_VALUE_DEPENDENT = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """The log weight of one sample, frozen."""

    function: Function
    """Of the real parameters, the integer ones, the log reference prior and each column."""
    columns: tuple[str, ...]


def trace_model(model: Model, structure: Structure, columns: Shapes) -> TracedModel:
    def log_weight(reals: Any, integers: Any, log_ref_prior: jax.Array, *values: Any) -> jax.Array:
        sample, params = dict(zip(columns, values)), structure.unflatten(Flat(reals, integers))
        try:
            density = call_traced("The model", model, params, sample.get(BARE, sample))
        except KeyError as error:
            raise _explain_key(error, model, params, sample) from error
        return density - log_ref_prior

    data = [jax.ShapeDtypeStruct((), jnp.result_type(float)), *columns.values()]
    inputs = [*_parameters(structure), *(like(shape, Depends.DATA) for shape in data)]
    return TracedModel(Function(log_weight, inputs), tuple(columns))


def trace_scalar(who: str, function: Callable[[Any], Any], structure: Structure) -> Function:
    """A user's function of the parameters, frozen as one of their flat form's two vectors."""
    return Function(
        lambda *flat: call_traced(who, function, structure.unflatten(Flat(*flat))),
        _parameters(structure),
    )


def freeze(function: Callable[..., Any], *examples: Any) -> Function:
    """Any function of arrays like the examples, frozen with its derivatives."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return Function(function, [like(example, Depends.PARAMS, True) for example in examples])


def _parameters(structure: Structure) -> list[Value]:
    return [like(vector, Depends.PARAMS, differentiable=True) for vector in structure.abstract()]


def call_traced(who: str, function: Callable[..., Any], *arguments: Any) -> jax.Array:
    """Call a user's function, which must be traceable and return one number."""
    try:
        result = function(*arguments)
    except _VALUE_DEPENDENT as error:
        raise TypeError(
            f"{who} needs the value of a sample or parameter while it is traced. Use jnp.where "
            "or lax.switch in place of a Python `if` or a list lookup, jax.numpy in place of "
            "NumPy or math, and keep every array's shape fixed. The line is in the error above."
        ) from error
    if not isinstance(result, int | float) and not hasattr(result, "dtype"):
        raise TypeError(f"{who} returns a {type(result).__name__}. Return one log density.")
    if jnp.shape(result) != () or jnp.iscomplexobj(result):
        raise ValueError(
            f"{who} returns {jnp.result_type(result)} of shape {jnp.shape(result)}. "
            "Return one real scalar: sum the terms of a log density."
        )
    return jnp.asarray(result, float)


def _explain_key(error: KeyError, model: Model, params: Any, sample: dict[str, Any]) -> KeyError:
    """Tell a missing column from a missing parameter, by offering the model that column."""
    name = error.args[0] if error.args else None
    if BARE not in sample and name not in sample:
        try:
            model(params, {**sample, name: next(iter(sample.values()))})
        except Exception as again:
            if not isinstance(again, KeyError) or again.args != error.args:
                return missing_column("The model", name, sample)
        else:
            return missing_column("The model", name, sample)
    known = choices(name, params) if isinstance(params, dict) else ""
    return MissingName(f"The model asks for {name!r}, which the example params lack. {known}")
