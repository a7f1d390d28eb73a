"""The user's model traced for one sample, with its faults put in the user's terms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._messages import choices
from .._params import Flat, Structure
from .._tables import BARE, MissingName, missing_column

Model = Callable[[Any, Any], Any]
Shapes = dict[str, jax.ShapeDtypeStruct]

_VALUE_DEPENDENT = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def trace_log_weight(model: Model, structure: Structure, columns: Shapes) -> Any:
    """The jaxpr of ``(reals, integers, log_ref_prior, *columns) -> log weight``."""

    def log_weight(flat: Flat, log_ref_prior: jax.Array, *values: jax.Array) -> jax.Array:
        sample, params = dict(zip(columns, values)), structure.unflatten(flat)
        try:
            density = call_traced("The model", model, params, sample.get(BARE, sample))
        except KeyError as error:
            raise _explain_key(error, model, params, sample) from error
        return density - log_ref_prior

    scalar = jax.ShapeDtypeStruct((), jnp.result_type(float))
    return jax.make_jaxpr(log_weight)(structure.abstract(), scalar, *columns.values())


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
