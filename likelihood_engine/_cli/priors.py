"""The prior of a config, and example parameters to go with it."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers

from .._engine import quick_jit
from .._messages import choices
from .config import Config, as_numbers
from .functions import named_function
from .sections import Place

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


def numpyro_prior(config: Config) -> tuple[Callable[[], Any], dict[str, Any]] | None:
    """The prior and example parameters, if the config's prior is a NumPyro model."""
    model, trace = config.model, handlers.trace()
    if not (function := model.prior and named_function(model.place, "prior", model.prior)):
        return None
    with trace, handlers.seed(rng_seed=np.zeros(2, np.uint32)):
        example = function()
    if not trace.trace:
        return None
    if not isinstance(example, dict):
        raise model.place.error(
            "prior", "is a NumPyro model, which must return a dict of the parameters."
        )
    for key in filter(
        None, (getattr(config, x) and x for x in ("priors", "fixed", "hyperparameters"))
    ):
        raise config.place.error(key, "has no use beside a NumPyro model. Put it into that model.")
    return function, jax.device_get(example)


def build_prior(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """The hyperparameters' priors, and the model's with the config's own put over it."""
    model, at = config.model, config.place.inside
    base = named_function(model.place, "prior", model.prior)() if model.prior else {}
    prior = dict(base) | {n: _entry(x, at("priors", n)) for n, x in config.priors.items()}
    for name in filter(config.priors.__contains__, config.fixed):
        raise at("fixed").error(name, "also has a prior. Keep one of the two.")
    for name in filter({*prior, *config.fixed}.__contains__, config.hyperparameters):
        raise at("hyperparameters").error(name, "is also a parameter. Keep one of the two.")
    if not (prior or config.fixed):
        raise at().error("priors", "is missing. Give each parameter a prior or a fixed value.")
    hyper = {n: _entry(x, at("hyperparameters", n)) for n, x in config.hyperparameters.items()}
    # Fixed values come first, so that any prior may name them.
    return hyper, config.fixed | {n: x for n, x in prior.items() if n not in config.fixed}


def _entry(entry: dict[str, Any], at: Place) -> Builder:
    if "function" not in entry:
        return _instance(entry, at)
    for key in (key for key in entry if key != "function"):
        raise at.error(key, "has no use beside a function. Remove it.")
    return named_function(at, "function", entry["function"])


def _instance(entry: dict[str, Any], at: Place) -> Builder:
    """One of NumPyro's distributions or transforms, from its name and its arguments."""
    which = "transform" if "transform" in entry else "distribution"
    name, size = entry.get(which), entry.get("size")
    if not isinstance(name, str) or name not in _KINDS[which]:
        given = "missing" if name is None else repr(name)
        raise at.error(
            which,
            f"is {given}. {choices(name, sorted(_KINDS[which]))}",
        )
    kind = _KINDS[which][name]
    signature = inspect.signature(kind.__init__ if inspect.isclass(kind) else kind).parameters
    defaults = {
        key: parameter.default
        for key, parameter in signature.items()
        if key not in ("self", "validate_args")
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    for key in entry:
        if key not in (*defaults, which, "size"):
            raise at.error(key, f"is not an argument of {name}. {choices(key, defaults)}")
    shape = [size] if not isinstance(size, list) else size
    if size is not None and not all(type(length) is int and length > 0 for length in shape):
        raise at.error("size", f"is {size!r}. Give a positive whole number, or a list of them.")
    # NumPyro's default numbers are not used: they would be scientific inputs that nobody chose.
    needed = [
        key
        for key, default in defaults.items()
        if key in entry or default is inspect.Parameter.empty or type(default) in (int, float)
    ]
    arguments = {key: _argument(entry, at, key, defaults[key]) for key in needed}

    def build(earlier: dict[str, Any]) -> Any:
        if earlier.keys().isdisjoint(jax.tree.leaves(entry)):
            with jax.ensure_compile_time_eval():
                _validate(at, which, kind, {key: x(earlier) for key, x in arguments.items()})
        made = kind(**{key: argument(earlier) for key, argument in arguments.items()})
        return made if size is None else made.expand(shape)

    return build


def _validate(at: Place, which: str, kind: Any, values: dict[str, Any]) -> None:
    try:
        kind(**values, **({"validate_args": True} if which == "distribution" else {}))
        if not np.all(values.get("low", -np.inf) < values.get("high", np.inf)):
            raise ValueError("low is not below high")
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise at.error(which, f"has bad arguments ({error}). Mend them.") from error


def _argument(entry: dict[str, Any], at: Place, key: str, default: Any) -> Builder:
    if (given := entry.get(key)) is None:
        raise at.error(key, "is missing. Add it.")
    if key in _REGIONS:
        regions = {
            n: x
            for n, x in vars(dist.constraints).items()
            if isinstance(x, dist.constraints.Constraint)
        }
        if not isinstance(given, str) or given not in regions:
            raise at.error(key, f"is {given!r}. {choices(given, regions)}")
        return lambda _: regions[given]
    if key in _COUNTS or key.endswith("_shape") or isinstance(default, str | bool):
        return lambda _: tuple(given) if isinstance(given, list) else given
    if isinstance(given, dict):
        return _instance(given, at.inside(key))
    if isinstance(given, list) and given and all(isinstance(item, dict) for item in given):
        items = [_instance(x, at.inside(key)) for x in given]
        return lambda earlier: [item(earlier) for item in items]
    if not any(isinstance(leaf, str) for leaf in jax.tree.leaves(given)):
        try:
            numbers = as_numbers(given).astype(float)
        except ValueError as error:
            raise at.error(key, str(error)) from None
        return lambda _: numbers

    def of_earlier(earlier: dict[str, Any]) -> Any:
        def value(leaf: Any) -> Any:
            if isinstance(leaf, str) and leaf not in earlier:
                raise at.error(
                    key, f"is {leaf!r}, which is not an earlier parameter. {choices(leaf, earlier)}"
                )
            return earlier[leaf] if isinstance(leaf, str) else leaf

        return jnp.asarray(jax.tree.map(value, given), float)

    return of_earlier


def example_params(prior: dict[str, Any]) -> dict[str, Any]:
    """A value within each parameter's prior. One program finds them all, which is quickest."""
    example = {n: x for n, x in prior.items() if not callable(x)}

    def of_the_rest() -> dict[str, Any]:
        found = dict(example)
        for name, entry in prior.items():
            law = entry if isinstance(entry, dist.Distribution) or name in example else entry(found)
            is_law = isinstance(law, dist.Distribution)
            found[name] = law.support.feasible_like(np.zeros(law.shape())) if is_law else law
        return {name: x for name, x in found.items() if name not in example}

    found = example | jax.device_get(quick_jit(of_the_rest, effort=0)())
    return {name: found[name] for name in prior}
