"""The low-mass taper, and the densities that are normalised under it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ._densities import Number, decay_integral, floored_log, only_where
from ._quadrature import log_integral, unit_rule

_TABLE_PIECES, _PAIR_GRID = 256, 1024


def _fraction(mass: Number, low: Number, width: Number) -> tuple[jax.Array, jax.Array]:
    """How far up the taper a mass is, held off its ends, and whether it is above the foot."""
    edge = math.sqrt(jnp.finfo(jnp.result_type(float)).eps)
    t = (mass - low) * (1 / jnp.maximum(width, edge))  # All the samples share this division.
    return jnp.where(t > edge, jnp.where(t < 1 - edge, t, 1 - edge), edge), t > edge


def _log_rise(t: Any) -> jax.Array:
    return -jnp.logaddexp(0.0, (1 - 2 * t) / (t * (1 - t)))


def taper(mass: Number, low: Number, width: Number) -> jax.Array:
    """``log S``, where ``S`` is 0 up to ``low`` and 1 from ``low + width``.

    Between them ``S = 1 / (1 + exp(1/t - 1/(1 - t)))``, with ``t = (mass - low) / width``.
    """
    t, above = _fraction(mass, low, width)
    return _log_rise(t) + only_where(above)


def tapered(
    mass: Number,
    log_density: Callable[[Any], jax.Array],
    low: Number,
    width: Number,
    high: Number,
    features: Sequence[Number] = (),
) -> jax.Array:
    """``density(mass) * S(mass)``, normalised on ``[low, high]``.

    ``features`` are the masses where the density has a step, a kink, or the side of a narrow
    peak. The integral is split there.
    """
    return _before_taper(mass, log_density, low, width, high, features) + taper(mass, low, width)


def tapered_pair(
    mass_1: Number,
    q: Number,
    log_density: Callable[[Any], jax.Array],
    slope: Number,
    low: Number,
    width: Number,
    high: Number,
    features: Sequence[Number],
) -> jax.Array:
    """``tapered`` and ``mass_ratio`` under one taper, whose ``S(m1)`` then cancels."""
    primary = _before_taper(mass_1, log_density, low, width, high, features)
    return primary + _ratio_times_taper(q, mass_1, slope, low, width)


def _before_taper(
    mass: Number,
    log_density: Callable[[Any], jax.Array],
    low: Number,
    width: Number,
    high: Number,
    features: Sequence[Number],
) -> jax.Array:
    inner = jnp.array([low + width / 4, low + width / 2, low + width, *features])
    ordered = _in_order(jnp.clip(inner, low, high))
    edges = jnp.log(jnp.concatenate([jnp.array([low], float), ordered, jnp.array([high], float)]))

    def per_log_mass(log_mass: jax.Array) -> jax.Array:
        return log_density(jnp.exp(log_mass)) + taper(jnp.exp(log_mass), low, width) + log_mass

    shape = log_density(mass) + only_where(mass <= high)
    return shape - log_integral(per_log_mass, edges, nodes=24)


def _in_order(values: jax.Array) -> jax.Array:
    """A sort of a few numbers whose gradient is no scatter."""
    place = np.arange(len(values))
    others, own = values[None, :], values[:, None]
    rank = jnp.where(place[None, :] < place[:, None], others <= own, others < own).sum(axis=1)
    return jnp.where(rank[None, :] == place[:, None], others, 0).sum(axis=1)


def mass_ratio(q: Number, mass_1: Number, slope: Number, low: Number, width: Number) -> jax.Array:
    """``p(q | m1)``, proportional to ``q^slope S(q m1)`` and normalised for each ``m1``.

    The normaliser is ``S(m1) A(m1)``. In the taper ``A`` comes from a table, and above it from
    the table's last value and a closed form.
    """
    log_taper = _log_rise(_fraction(mass_1, low, width)[0])
    return _ratio_times_taper(q, mass_1, slope, low, width) - log_taper


def _ratio_times_taper(
    q: Number, mass_1: Number, slope: Number, low: Number, width: Number
) -> jax.Array:
    t, has_room = _fraction(mass_1, low, width)
    piece = jnp.minimum(lax.stop_gradient(t * _TABLE_PIECES).astype(jnp.int32), _TABLE_PIECES - 1)
    line = _taper_table(slope, low, width)[piece]
    in_taper = t * t * (line[..., 0] + t * line[..., 1])
    top = low + width
    span = jnp.where(mass_1 > top, floored_log(mass_1) - jnp.log(top), 0)
    decayed = jnp.exp(-(slope + 1) * span)
    area = in_taper * decayed + decay_integral(slope + 1, span, decayed)
    shape = slope * floored_log(q) + taper(q * mass_1, low, width) + only_where(q <= 1)
    return shape - jnp.log(area) + only_where(has_room)


def paired(
    mass_1: Number,
    q: Number,
    log_density: Callable[[Any], jax.Array],
    slope: Number,
    low: float,
    high: float,
) -> jax.Array:
    """``p(m1) p(m2) q^slope`` on ``low <= m2 <= m1 <= high``, as a density in ``m1`` and ``q``.

    ``log_density`` is ``log p`` as a function of the logarithm of a mass.
    """
    # By the midpoint rule in both logarithms, where half of each cell on the diagonal counts.
    step = math.log(high / low) / _PAIR_GRID
    grid = math.log(low) + step * (np.arange(_PAIR_GRID) + 0.5)
    logs = log_density(jnp.asarray(grid)) + grid
    shift = lax.stop_gradient(logs.max())
    heavier, lighter = (
        jnp.exp(logs - shift + sign * slope * (grid - grid.mean())) for sign in (-1, 1)
    )
    log_norm = jnp.log(jnp.sum(heavier * (jnp.cumsum(lighter) - lighter / 2)) * step**2) + 2 * shift
    first, ratio = floored_log(mass_1), floored_log(q)
    inside = only_where((q <= 1) & (q * mass_1 >= low) & (mass_1 <= high))
    return (
        log_density(first) + log_density(first + ratio) + slope * ratio + first + inside - log_norm
    )


def _taper_table(slope: Number, low: Number, width: Number) -> jax.Array:
    """Intercept and slope in ``t`` of each piece of ``A / t^2``, which is smooth down to 0."""
    # Copies, because JAX remembers the precision that it first gave an array.
    ends, nodes, weights, spread = map(np.copy, _taper_rule())
    width = jnp.maximum(width, math.sqrt(jnp.finfo(jnp.result_type(float)).eps))
    masses = low + width * ends
    powers = jnp.exp(slope * jnp.log((low + width * nodes) / masses[:, None]))
    logs = jnp.log(width / masses * jnp.sum(weights * powers, axis=1))
    values = jnp.exp(jnp.dot(spread, logs, precision=lax.Precision.HIGHEST))
    slopes = jnp.diff(values) * _TABLE_PIECES
    return jnp.stack([values[:-1] - slopes * (np.arange(_TABLE_PIECES) / _TABLE_PIECES), slopes], 1)


@functools.cache
def _taper_rule(count: int = 32) -> tuple[np.ndarray, ...]:
    """Rules for the integral of ``f(u) S(u) / (t^2 S(t))`` up to each of some Chebyshev points
    ``t``, and the matrix that interpolates from those points to the table's grid."""
    chebyshev = np.polynomial.chebyshev
    roots = chebyshev.chebpts1(count)
    ends = (roots[:, None] + 1) / 2
    starts = 1 / (1 / ends + 25)  # Below this, S has fallen by a further e^-25.
    points, weights = unit_rule(32)
    nodes = starts + (ends - starts) * points
    at_nodes, at_ends = (-np.logaddexp(0, 1 / t - 1 / (1 - t)) for t in (nodes, ends))
    weights = (ends - starts) * weights * np.exp(at_nodes - at_ends) / ends**2
    grid = chebyshev.chebvander(np.linspace(-1, 1, _TABLE_PIECES + 1), count - 1)
    return ends[:, 0], nodes, weights, grid @ np.linalg.inv(chebyshev.chebvander(roots, count - 1))
