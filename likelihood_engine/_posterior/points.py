"""Between parameters, vectors and the unit cube, for one point or a batch of any shape."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from .._messages import choices, listing, stored_name
from .prior import Named, Prior

COORDINATES = "coordinates"
"""The group of a result that has its points, where the parameters have rounded them off."""


@eqx.filter_jit
def _mapped(method: Callable[..., Any], prior: Prior, axes: int, argument: Any) -> Any:
    function: Any = lambda one: method(prior, one)  # noqa: E731
    return functools.reduce(lambda f, _: eqx.filter_vmap(f), range(axes), function)(argument)


def to_params(prior: Prior, x: Any) -> Any:
    x = jnp.asarray(x, float)
    return _mapped(Prior.constrain, prior, x.ndim - 1, x)[0]


def from_params(prior: Prior, params: Any) -> jax.Array:
    return _from_names(prior, _sampled(prior, params))


def from_result(prior: Prior, result: xr.DataTree) -> np.ndarray:
    """The ``(chains, draws, size)`` points of a result's draws."""
    if not isinstance(result, xr.DataTree) or "posterior" not in result:
        raise TypeError("This needs a result. Give what sample or io.read_result returned.")
    drawn = result["posterior"].data_vars
    if missing := [name for name in prior.places if stored_name(name) not in drawn]:
        raise ValueError(f"The result has no draws of {listing(missing)}. Give one that has.")
    if (points := stored_coordinates(prior, result)) is not None:
        return points
    values = {name: jnp.asarray(drawn[stored_name(name)].values) for name in prior.places}
    return np.asarray(_from_names(prior, values))


def stored_coordinates(prior: Prior, result: xr.DataTree) -> np.ndarray | None:
    """Those of a result with all the prior's parameters, if it has any that mean the same."""
    if COORDINATES not in result:
        return None
    points = np.asarray(result[COORDINATES]["x"])
    values = {name: np.asarray(result["posterior"][stored_name(name)]) for name in prior.places}
    return points if _are_at(prior, points, values) else None


def _are_at(prior: Prior, points: np.ndarray, values: Mapping[str, np.ndarray]) -> bool:
    """A result's coordinates mean other values under another prior, or once it has been edited."""
    if points.shape != (*next(iter(values.values())).shape[:2], prior.size):
        return False
    mapped = _mapped(_by_name, prior, 2, jnp.asarray(points, float))
    tolerance = np.sqrt(np.finfo(points.dtype).eps)
    return all(np.allclose(mapped[name], x, tolerance, 0) for name, x in values.items())


def _by_name(prior: Prior, x: jax.Array) -> Named:
    return prior.structure.by_name(prior.constrain(x)[0])


def _from_names(prior: Prior, values: Named) -> jax.Array:
    x, log_densities = _mapped(Prior.unconstrain, prior, _batch_axes(prior, values), values)
    if not isinstance(x, jax.core.Tracer):
        outside = ~(np.asarray(log_densities) > -np.inf).reshape(-1, len(prior.places))
        if outside.any():
            row, column = np.argwhere(outside)[0]
            name = list(prior.places)[column]
            value = np.reshape(values[name], (len(outside), -1))[row].squeeze()
            raise ValueError(
                f"Parameter {name!r} is {value}, where its prior is zero. Give a value within it."
            )
    return x


def log_prior(prior: Prior, params: Any) -> jax.Array:
    values = _sampled(prior, params)
    terms = _mapped(Prior.unconstrain, prior, _batch_axes(prior, values), values)[1]
    # A value outside its own support can leave a later prior with no meaning, and so NaN.
    return jnp.where((terms == -jnp.inf).any(axis=-1), -jnp.inf, terms.sum(axis=-1))


def sample_prior(prior: Prior, key: jax.Array, count: int) -> Any:
    require_proper(prior, "Give it a proper prior with a sample method.")
    return to_params(prior, _mapped(Prior.draw, prior, 1, jax.random.split(key, count)))


def require_proper(prior: Prior, remedy: str) -> None:
    if prior.improper:
        raise ValueError(f"The prior of {listing(prior.improper)} cannot be drawn from. {remedy}")


def from_unit_cube(prior: Prior, u: Any) -> Any:
    u = jnp.asarray(u, float)
    if u.shape[-1:] != (prior.size,):
        raise ValueError(f"u has shape {u.shape}. Give {prior.size} numbers on its last axis.")
    if not isinstance(u, jax.core.Tracer) and not (np.abs(np.asarray(u) - 0.5) <= 0.5).all():
        raise ValueError("u has a number outside [0, 1]. Give a point of the unit cube.")
    return _mapped(Prior.from_unit_cube, prior, u.ndim - 1, u)


def _sampled(prior: Prior, params: Any) -> Named:
    """The sampled parameters by name. A dict need not repeat those that the prior fixes."""
    structure = prior.structure
    names = [leaf.name for leaf in structure.leaves]
    leaves, tree = jax.tree.flatten(params)
    if tree == structure.tree:
        given = dict(zip(names, leaves))
    elif isinstance(params, Mapping) and set(prior.places) <= set(params):
        given = dict(params)
    else:
        raise ValueError(structure.mismatch(params, "params"))
    for name in given:
        if name not in names:
            raise ValueError(f"params has the unknown name {name!r}. {choices(name, names)}")
    return {name: jnp.asarray(given[name], float) for name in prior.places}


def _batch_axes(prior: Prior, values: Named) -> int:
    shapes = {leaf.name: leaf.shape for leaf in prior.structure.leaves}
    first = next(iter(prior.places))
    batch = values[first].shape[: max(values[first].ndim - len(shapes[first]), 0)]
    for name in prior.places:
        if values[name].shape != batch + shapes[name]:
            raise ValueError(
                f"Parameter {name!r} has shape {values[name].shape}, where {batch + shapes[name]} "
                "is needed. Give every parameter the example's shape, after the same batch axes."
            )
    return len(batch)
