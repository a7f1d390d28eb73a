"""The prior of a config, and example parameters to go with it."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from .._messages import choices
from .config import NUMBER, Section
from .functions import named_function

_KINDS = {
    "distribution": {name: getattr(dist, name) for name in dist.__all__ if name[0].isupper()},
    "transform": {
        name: kind
        for name, kind in vars(dist.transforms).items()
        if name.endswith("Transform") and name != "Transform"
    },
}
_COUNTS = ("dimension", "num_steps", "reinterpreted_batch_ndims", "transform_ndims")
_REGIONS = ("support", "domain")

Builder = Callable[[dict[str, Any]], Any]
"""Makes a value from the earlier parameters."""


def build_prior(config: Section, base: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The hyperparameters' priors, and ``base`` with the config's priors and values put over it."""
    priors, fixed, hyper = (config.section(x) for x in ("priors", "fixed", "hyperparameters"))
    prior = dict(base) | _entries(priors)
    for name in fixed.values:
        if name in priors:
            raise fixed.error(name, "also has a prior. Keep one of the two.")
    for name in hyper.values:
        if name in prior or name in fixed:
            raise hyper.error(name, "is also a parameter. Keep one of the two.")
    constants = numbers_in(fixed)
    # Fixed values come first, so that any prior may name them.
    rest = {name: entry for name, entry in prior.items() if name not in constants}
    return _entries(hyper), constants | rest


def _entries(table: Section) -> dict[str, Builder]:
    for name, entry in table.values.items():
        if not isinstance(entry, dict):
            raise table.error(
                name, 'must be a table such as { distribution = "Uniform", low = 0, high = 1 }.'
            )
    return {name: _entry(table.section(name)) for name in table.values}


def _entry(entry: Section) -> Builder:
    if "function" not in entry:
        return _instance(entry)
    entry.refuse([key for key in entry.values if key != "function"], "beside a function")
    return named_function(entry, "function")


def numbers_in(table: Section, as_floats: bool = False) -> dict[str, np.ndarray]:
    return {name: _numbers(table, name, keep_integers=not as_floats) for name in table.values}


def _numbers(section: Section, key: str, keep_integers: bool = False) -> np.ndarray:
    try:
        array = np.asarray(section[key])
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "if" or np.isnan(array).any():
        raise section.error(key, f"is {section[key]!r}. Give a number, or a list of numbers.")
    return array if keep_integers else array.astype(float)


def _instance(entry: Section) -> Builder:
    """One of NumPyro's distributions or transforms, from its name and its arguments."""
    which = "transform" if "transform" in entry else "distribution"
    name, size = entry[which], entry.get("size")
    if not isinstance(name, str) or name not in _KINDS[which]:
        raise entry.error(which, f"is {name!r}. {choices(name, sorted(_KINDS[which]))}")
    kind = _KINDS[which][name]
    signature = inspect.signature(kind.__init__ if inspect.isclass(kind) else kind).parameters
    defaults = {
        key: parameter.default
        for key, parameter in signature.items()
        if key not in ("self", "validate_args")
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    for key in entry.values:
        if key not in (*defaults, which, "size"):
            raise entry.error(key, f"is not an argument of {name}. {choices(key, defaults)}")
    shape = [size] if not isinstance(size, list) else size
    if size is not None and not all(type(length) is int and length > 0 for length in shape):
        raise entry.error("size", f"is {size!r}. Give a positive whole number, or a list of them.")
    # NumPyro's default numbers are not used: they would be scientific inputs that nobody chose.
    needed = [
        key
        for key, default in defaults.items()
        if key in entry or default is inspect.Parameter.empty or type(default) in NUMBER
    ]
    arguments = {key: _argument(entry, key, defaults[key]) for key in needed}

    def build(earlier: dict[str, Any]) -> Any:
        if earlier.keys().isdisjoint(jax.tree.leaves(dict(entry.values))):
            with jax.ensure_compile_time_eval():
                _validate(entry, which, kind, {key: x(earlier) for key, x in arguments.items()})
        made = kind(**{key: argument(earlier) for key, argument in arguments.items()})
        return made if size is None else made.expand(shape)

    return build


def _validate(entry: Section, which: str, kind: Any, values: dict[str, Any]) -> None:
    try:
        kind(**values, **({"validate_args": True} if which == "distribution" else {}))
        if not np.all(values.get("low", -np.inf) < values.get("high", np.inf)):
            raise ValueError("low is not below high")
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise entry.error(which, f"has bad arguments ({error}). Mend them.") from error


def _argument(entry: Section, key: str, default: Any) -> Builder:
    given = entry[key]
    if key in _REGIONS:
        regions = {
            n: x
            for n, x in vars(dist.constraints).items()
            if isinstance(x, dist.constraints.Constraint)
        }
        if not isinstance(given, str) or given not in regions:
            raise entry.error(key, f"is {given!r}. {choices(given, regions)}")
        return lambda _: regions[given]
    if key in _COUNTS or key.endswith("_shape") or isinstance(default, str | bool):
        return lambda _: tuple(given) if isinstance(given, list) else given
    if isinstance(given, dict):
        return _instance(entry.section(key))
    if isinstance(given, list) and given and all(isinstance(item, dict) for item in given):
        items = [_instance(dataclasses.replace(entry.section(key), values=x)) for x in given]
        return lambda earlier: [item(earlier) for item in items]
    if not any(isinstance(leaf, str) for leaf in jax.tree.leaves(given)):
        numbers = _numbers(entry, key)
        return lambda _: numbers

    def of_earlier(earlier: dict[str, Any]) -> Any:
        def value(leaf: Any) -> Any:
            if isinstance(leaf, str) and leaf not in earlier:
                raise entry.error(
                    key, f"is {leaf!r}, which is not an earlier parameter. {choices(leaf, earlier)}"
                )
            return earlier[leaf] if isinstance(leaf, str) else leaf

        return jnp.asarray(jax.tree.map(value, given), float)

    return of_earlier


def example_params(prior: dict[str, Any]) -> dict[str, Any]:
    example: dict[str, Any] = {}
    for name, entry in prior.items():
        law = (
            entry if isinstance(entry, dist.Distribution) or not callable(entry) else entry(example)
        )
        example[name] = (
            law.support.feasible_like(np.zeros(law.shape()))
            if isinstance(law, dist.Distribution)
            else law
        )
    return example
