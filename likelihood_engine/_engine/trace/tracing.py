"""The user's model traced for one sample, with its faults put in the user's terms."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ..._data.catalogue import LOG_REF_PRIOR, Shapes
from ..._data.params import Flat, Structure
from ..._data.tables import BARE, MissingName, missing_column
from ..._messages import choices, listing
from .function import FrozenFunction, like
from .graph import Depends, Var

Model = Callable[[Any, Any], Any]

_COMPONENT = "the component "
_VALUE_DEPENDENT = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """The log weight of one sample, or the term of one event, frozen."""

    function: FrozenFunction
    """Of the real parameters, the integer ones, the log reference prior and each column."""
    columns: tuple[str, ...]
    components: tuple[str, ...] = ()
    """Their names, if the model is a sum of some."""

    def component(self, name: str) -> "TracedModel":
        """That part of the sum alone, with the same arguments."""
        mark = dict(self.function.marked(_COMPONENT))[str(self.components.index(name))]

        def log_weight(*arguments: Any) -> jax.Array:
            return self.function.value_of(mark, *arguments)[0]

        return TracedModel(FrozenFunction(log_weight, self.function.inputs), self.columns)

    @property
    def used_columns(self) -> list[str]:
        used = {*self.function.outputs, *(x for op in self.function.ops for x in op.inputs)}
        return [name for name, x in zip(self.columns, self.function.inputs[3:]) if x in used]

    @property
    def fingerprint(self) -> str:
        """A hash that knows the columns by name, so those that are not used play no part."""
        return self.function.hash_with(self.columns)

    def arguments(self, table: Mapping[Any, np.ndarray], count: int) -> list[np.ndarray]:
        """Those after the parameters, for that many samples. A shorter table is repeated."""
        names = [LOG_REF_PRIOR, *self.columns]
        with np.errstate(over="ignore", invalid="ignore"):
            return [
                np.resize(table.get(name, 0), (count, *value.shape)).astype(value.dtype)
                for name, value in zip(names, self.function.inputs[2:])
            ]


def trace_model(
    who: str, model: Model, structure: Structure, columns: Shapes, with_prior: bool = True
) -> TracedModel:
    components: list[str] = []

    def log_weight(reals: Any, integers: Any, log_ref_prior: jax.Array, *values: Any) -> jax.Array:
        sample, params = dict(zip(columns, values)), structure.unflatten(Flat(reals, integers))

        def weighed(density: jax.Array) -> jax.Array:
            return density - log_ref_prior if with_prior else density

        try:
            returned = _call(who, model, params, sample.get(BARE, sample))
        except KeyError as error:
            raise _explain_key(who, error, model, params, sample) from error
        if isinstance(returned, Mapping):
            components[:] = _names_of_components(who, returned)
            returned = {n: _one_number(f"{who}'s component {n!r}", x) for n, x in returned.items()}
            # The number keeps two marks apart, even if their components are the same.
            for number, part in enumerate(returned.values()):
                checkpoint_name(jnp.stack([weighed(part), number + 0.0]), f"{_COMPONENT}{number}")
        return weighed(_one_number(who, log_sum(returned)))

    data = [jax.ShapeDtypeStruct((), jnp.result_type(float)), *columns.values()]
    inputs = [*_parameters(structure), *(like(shape, Depends.DATA) for shape in data)]
    function = FrozenFunction(log_weight, inputs)
    return TracedModel(function, tuple(columns), tuple(components))


def _names_of_components(who: str, returned: Mapping[Any, Any]) -> list[str]:
    if not returned or not all(isinstance(name, str) and name.strip() for name in returned):
        raise ValueError(
            f"{who} returns a dict whose keys are {listing(returned)}. Give each component a name, "
            "as text, or return one log density."
        )
    return list(returned)


def log_sum(returned: Any) -> Any:
    """A model's log density, from what it returns. That may be a dict of its components."""
    if isinstance(returned, Mapping):
        return functools.reduce(jnp.logaddexp, returned.values())
    return returned


def log_weight_of(model: Model, structure: Structure, columns: Sequence[str]) -> Any:
    """The user's model itself, as a function of what a ``TracedModel`` takes."""

    def log_weight(reals: Any, integers: Any, log_ref_prior: jax.Array, *values: Any) -> jax.Array:
        sample, params = dict(zip(columns, values)), structure.unflatten(Flat(reals, integers))
        return jnp.asarray(log_sum(model(params, sample.get(BARE, sample))), float) - log_ref_prior

    return log_weight


def trace_scalar(who: str, function: Callable[[Any], Any], structure: Structure) -> FrozenFunction:
    """A user's function of the parameters, frozen as one of their flat form's two vectors."""

    def traced(*flat: jax.Array) -> jax.Array:
        params = structure.unflatten(Flat(*flat))
        try:
            return call_traced(who, function, params)
        except KeyError as error:
            raise _explain_key(who, error, function, params, {BARE: None}) from error

    return FrozenFunction(traced, _parameters(structure))


def trace_selection(function: Callable[[Any], Any], structure: Structure) -> FrozenFunction:
    """As ``trace_scalar``, but it gives ``log xi`` and its variance, which the user may omit."""
    who = "The selection function"

    def both(*flat: jax.Array) -> tuple[jax.Array, ...]:
        result = _call(who, function, structure.unflatten(Flat(*flat)))
        pair = result if isinstance(result, tuple | list) and len(result) == 2 else (result, 0.0)
        return tuple(_one_number(who, x) for x in pair)

    return FrozenFunction(both, _parameters(structure))


def trace_event_term(
    function: Callable[..., Any], structure: Structure, data: Shapes
) -> TracedModel:
    """Frozen as a function of the parameters' two vectors, ``log_z`` and each column of data."""

    def term(reals: Any, integers: Any, log_z: jax.Array, *values: Any) -> jax.Array:
        event, params = dict(zip(data, values)), structure.unflatten(Flat(reals, integers))

        def of_event(params: Any, event: Any) -> Any:
            return function(params, log_z, event)

        try:
            return call_traced("The event_term", of_event, params, event.get(BARE, event))
        except KeyError as error:
            explained = _explain_key("The event_term", error, of_event, params, event)
            raise MissingName(
                str(explained).replace("the samples lack", "event_data lacks")
            ) from error

    log_z = like(jax.ShapeDtypeStruct((), jnp.result_type(float)), Depends.BOTH, True)
    inputs = [*_parameters(structure), log_z, *(like(x, Depends.DATA) for x in data.values())]
    return TracedModel(FrozenFunction(term, inputs), tuple(data))


def freeze(function: Callable[..., Any], *examples: Any) -> FrozenFunction:
    """Any function of arrays like the examples, frozen with its derivatives."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return FrozenFunction(
            function, [like(example, Depends.PARAMS, True) for example in examples]
        )


def _parameters(structure: Structure) -> list[Var]:
    return [like(vector, Depends.PARAMS, differentiable=True) for vector in structure.abstract()]


def call_traced(who: str, function: Callable[..., Any], *arguments: Any) -> jax.Array:
    """Call a user's function, which must be traceable and return one number."""
    return _one_number(who, _call(who, function, *arguments))


def _call(who: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except _VALUE_DEPENDENT as error:
        raise TypeError(
            f"{who} needs the value of a sample or parameter while it is traced. Use jnp.where "
            "or lax.switch in place of a Python `if` or a list lookup, jax.numpy in place of "
            "NumPy or math, and keep every array's shape fixed. The line is in the error above."
        ) from error


def _one_number(who: str, result: Any) -> jax.Array:
    if not isinstance(result, int | float) and not hasattr(result, "dtype"):
        raise TypeError(f"{who} returns a {type(result).__name__}. Return one log density.")
    if jnp.shape(result) != () or jnp.iscomplexobj(result):
        raise ValueError(
            f"{who} returns {jnp.result_type(result)} of shape {jnp.shape(result)}. "
            "Return one real scalar: sum the terms of a log density."
        )
    return jnp.asarray(result, float)


def _explain_key(
    who: str, error: KeyError, model: Any, params: Any, sample: dict[str, Any]
) -> KeyError:
    """Tell a missing column from a missing parameter, by offering the model that column."""
    name: Any = error.args[0] if error.args else None
    if BARE not in sample and name not in sample:
        try:
            model(params, {**sample, name: next(iter(sample.values()), 1.0)})
        except Exception as again:
            if not isinstance(again, KeyError) or again.args != error.args:
                return missing_column(who, name, sample)
        else:
            return missing_column(who, name, sample)
    known = choices(name, params) if isinstance(params, dict) else ""
    return MissingName(f"{who} asks for {name!r}, which the example params lack. {known}")
