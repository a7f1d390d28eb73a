"""The prior of a config, and example parameters to go with it."""

import inspect
from typing import Any

import jax
import numpy as np
from numpyro import distributions as dist

from .._messages import choices
from .config import Section

_DISTRIBUTIONS = sorted(name for name in dist.__all__ if name[0].isupper())


def build_prior(config: Section, base: dict[str, Any]) -> dict[str, Any]:
    """``base``, with the config's distributions and fixed values put over it."""
    prior, priors, fixed = dict(base), config.section("priors"), config.section("fixed")
    for name in priors.values:
        if not isinstance(priors[name], dict):
            raise priors.error(
                name, 'must be a table such as { distribution = "Uniform", low = 0, high = 1 }.'
            )
        prior[name] = _distribution(priors.section(name))
    for name in fixed.values:
        if name in priors:
            raise fixed.error(name, "also has a prior. Keep one of the two.")
    constants = {name: _numbers(fixed, name, keep_integers=True) for name in fixed.values}
    # Fixed values come first, so that any prior may name them.
    return constants | {name: entry for name, entry in prior.items() if name not in constants}


def _numbers(section: Section, key: str, keep_integers: bool = False) -> np.ndarray:
    try:
        array = np.asarray(section[key])
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "if" or np.isnan(array).any():
        raise section.error(key, f"is {section[key]!r}. Give a number, or a list of numbers.")
    return array if keep_integers else array.astype(float)


def _distribution(entry: Section) -> Any:
    name = entry["distribution"]
    if name not in _DISTRIBUTIONS:
        raise entry.error("distribution", f"is {name!r}. {choices(name, _DISTRIBUTIONS)}")
    kind, size = getattr(dist, name), entry.get("size")
    signature = inspect.signature(kind.__init__ if inspect.isclass(kind) else kind).parameters
    known = [key for key in signature if key not in ("self", "validate_args")]
    for key in entry.values:
        if key not in (*known, "distribution", "size"):
            raise entry.error(key, f"is not an argument of {name}. {choices(key, known)}")
    if size is not None and (type(size) is not int or size < 1):
        raise entry.error("size", f"is {size!r}. Give a positive whole number.")
    # NumPyro's defaults are not used: they would be scientific inputs that nobody chose.
    needed = [key for key in known if key in entry or signature[key].default is not None]
    arguments = {k: entry[k] if isinstance(entry[k], str) else _numbers(entry, k) for k in needed}

    def build(earlier: dict[str, Any]) -> dist.Distribution:
        values = dict(arguments)
        for key, value in arguments.items():
            if isinstance(value, str) and value not in earlier:
                raise entry.error(
                    key,
                    f"is {value!r}, which is not an earlier parameter. {choices(value, earlier)}",
                )
            values[key] = earlier[value] if isinstance(value, str) else value
        if not any(isinstance(value, str) for value in arguments.values()):
            try:
                with jax.ensure_compile_time_eval():
                    kind(**values, validate_args=True)
                if not np.all(values.get("low", -np.inf) < values.get("high", np.inf)):
                    raise ValueError("low is not below high")
            except ValueError as error:
                raise entry.error(
                    "distribution", f"has bad arguments ({error}). Mend them."
                ) from error
        return kind(**values) if size is None else kind(**values).expand([size])

    return build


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
