"""The draws of an earlier result, as points of a posterior that may be another."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._engine import quick_jit
from .._messages import stored_name
from .density import Density
from .points import stored_coordinates
from .prior import Prior

_MOST_NUMBERS = 2**24
_NUMBERS_IN_A_BATCH = 2**16
_LARGEST_BATCH = 512
_MOST_TRIED = 256


class Hint(NamedTuple):
    """A result to start from if it is of any use. A stored run may go on under another, or none."""

    result: xr.DataTree


class EarlierDraws(NamedTuple):
    """Those within the new prior. The last draw of the first chain leads."""

    x: np.ndarray
    log_likelihood: np.ndarray
    """The old one, or NaN if the result lacks it."""

    def spread(self, most: int) -> "EarlierDraws":
        count = min(most, len(self.x))
        rows = np.arange(count) * len(self.x) // max(count, 1)
        return EarlierDraws(self.x[rows], self.log_likelihood[rows])


def shared_names(prior: Prior, result: xr.DataTree) -> list[str]:
    """The sampled parameters of which the result has draws of the same shape."""
    if not isinstance(result, xr.DataTree) or "posterior" not in result:
        raise TypeError("This needs a result. Give what sample or io.read_result returned.")
    shapes = {name: x.shape[2:] for name, x in result["posterior"].data_vars.items()}
    leaves = (leaf for leaf in prior.structure.leaves if leaf.name in prior.places)
    return [leaf.name for leaf in leaves if shapes.get(stored_name(leaf.name)) == leaf.shape]


def earlier_draws(
    density: Density, result: xr.DataTree, random: np.random.Generator
) -> EarlierDraws:
    """A parameter that the result lacks is drawn from its prior. All processes call it together."""
    prior = density.prior
    names = shared_names(prior, result)
    drawn = result["posterior"]
    chains = drawn.sizes["chain"]
    draws = drawn.sizes["draw"]
    stride = -(-chains * draws * prior.size // _MOST_NUMBERS)

    def flat(array: Any) -> np.ndarray:
        return np.asarray(array[:, ::-stride]).reshape(-1, *array.shape[2:])

    stats = result["sample_stats"].data_vars if "sample_stats" in result else {}
    log_likelihood = flat(stats.get("total_log_likelihood", np.full((chains, draws), np.nan)))
    if not names:
        return EarlierDraws(np.zeros((0, prior.size), prior.dtype), np.zeros(0))
    if (
        len(names) == len(prior.places)
        and (stored := stored_coordinates(prior, result)) is not None
    ):
        points = flat(stored)
    else:
        values = {name: flat(drawn[stored_name(name)]) for name in names}
        points = _points_of(density, values, random)
    points = _distributed.from_leader(points.astype(prior.dtype))
    is_inside = np.isfinite(points).all(axis=1)
    return EarlierDraws(points[is_inside], log_likelihood[is_inside].astype(float))


def _points_of(
    density: Density, values: dict[str, np.ndarray], random: np.random.Generator
) -> np.ndarray:
    """NaN for one that is outside the prior."""
    prior = density.prior
    count = len(next(iter(values.values())))
    size = int(np.clip(_NUMBERS_IN_A_BATCH // prior.size, 1, _LARGEST_BATCH))
    is_whole = len(values) == len(prior.places)
    parts = []
    for start in range(0, count, size):
        rows = np.minimum(start + np.arange(size), count - 1)
        batch = {name: x[rows].astype(prior.dtype) for name, x in values.items()}
        others = None if is_whole else density.prior_draws(size, random)
        with jax.set_mesh(None):
            points, log_densities = map(np.asarray, _unconstrained(prior, batch, others))
        parts.append(np.where((log_densities > -np.inf).all(axis=1, keepdims=True), points, np.nan))
    return np.concatenate(parts)[:count]


@functools.partial(quick_jit, effort=0, static_argnums=0)
def _unconstrained(
    prior: Prior, values: dict[str, jax.Array], others: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    def one(values: dict[str, jax.Array], other: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        rest = {} if other is None else prior.structure.by_name(prior.constrain(other)[0])
        return prior.unconstrain(rest | values)

    return jax.vmap(one)(values, others)


def usable_draws(density: Density, earlier: EarlierDraws, count: int) -> np.ndarray:
    """That many, spread evenly, at which the new density is not zero. Or none, if few are."""
    for most in (count, max(_MOST_TRIED, 4 * count)) if len(earlier.x) else ():
        points = earlier.x[np.arange(most) * len(earlier.x) // most]
        points = points[np.isfinite(density.evaluate(points).log_density)]
        if len(points) >= count:
            return points[np.arange(count) * len(points) // count]
    return earlier.x[:0]
