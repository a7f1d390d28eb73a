"""Normalised log densities of one variable. Each is ``-inf`` outside its support."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, log_ndtr

from ._quadrature import log_integral

Number = Any
"""A float or a JAX scalar."""
_DISTANT = 1e6


def only_where(condition: Any) -> jax.Array:
    """A support as a term of a sum, which the engine can regroup, unlike an outer select."""
    return jnp.where(condition, 0.0, -jnp.inf)


def floored_log(x: Number) -> jax.Array:
    """``log x``, kept finite so that ``0 * log 0`` is not NaN."""
    return jnp.log(jnp.maximum(x, jnp.finfo(jnp.result_type(x, float)).tiny))


def decay_integral(rate: Number, span: Number, decayed: Number) -> jax.Array:
    """``(1 - decayed) / rate`` for ``decayed = exp(-rate span)``, without 0 / 0 at rate 0."""
    x = rate * span
    series = span * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24 - x * (1 / 120)))))
    return jnp.where(jnp.abs(x) < 0.02, series, (1 - decayed) / jnp.where(rate == 0, 1, rate))


def log_power_integral(slope: Number, low: Number, high: Number) -> jax.Array:
    """``log`` of the integral of ``x^slope``, smooth through a slope of -1."""
    # An open end is given a stand-in, so that no derivative meets zero times infinity.
    from_zero, to_infinity = low == 0, high == jnp.inf
    low = jnp.where(from_zero, jnp.where(to_infinity, 1.0, high / 2), low)
    high = jnp.where(to_infinity, 2 * low, high)
    rising, span = slope + 1 > 0, jnp.log(high / low)
    rate = jnp.where(rising, slope + 1, -(slope + 1))
    largest = (slope + 1) * jnp.log(jnp.where(rising, high, low))
    diverges = jnp.where(rising, to_infinity, from_zero | (to_infinity & (rate == 0)))
    endless = 1 / jnp.where(rate == 0, 1, rate)
    area = jnp.where(
        from_zero | to_infinity, endless, decay_integral(rate, span, jnp.exp(-rate * span))
    )
    return largest + jnp.log(area) + jnp.where(diverges, jnp.inf, 0)


def power_law(x: Number, slope: Number, low: Number, high: Number) -> jax.Array:
    """``x^slope`` on ``[low, high]``."""
    shape = slope * floored_log(x) + only_where((x >= low) & (x <= high))
    return shape - log_power_integral(slope, low, high)


def broken_power_law(
    x: Number, slope_1: Number, slope_2: Number, knee: Number, low: Number, high: Number
) -> jax.Array:
    """``(x / knee)^slope_1`` below ``knee`` and ``^slope_2`` above it, on ``[low, high]``."""
    below = log_power_integral(slope_1, low, knee) - (slope_1 + 1) * jnp.log(knee)
    above = log_power_integral(slope_2, knee, high) - (slope_2 + 1) * jnp.log(knee)
    shape = jnp.where(x < knee, slope_1, slope_2) * (floored_log(x) - jnp.log(knee))
    return (
        shape + only_where((x >= low) & (x <= high)) - jnp.log(knee) - jnp.logaddexp(below, above)
    )


def log_normal_mass(a: Number, b: Number) -> jax.Array:
    """``log`` of a standard normal's probability between two values."""
    # Reflected into the lower tail, where the difference of the two integrals does not cancel.
    lower, upper = log_ndtr(jnp.where(a + b > 0, jnp.array([-b, -a]), jnp.array([a, b])))
    return upper + jnp.log(-jnp.expm1(lower - upper))


def _standardised(bound: Number, mean: Number, width: Number) -> jax.Array:
    """An infinite bound becomes a distant one, whose derivatives are zero and not NaN."""
    is_open = jnp.isinf(bound)
    return jnp.where(
        is_open, _DISTANT * jnp.sign(bound), (jnp.where(is_open, 0, bound) - mean) / width
    )


def truncated_normal(
    x: Number, mean: Number, width: Number, low: Number, high: Number
) -> jax.Array:
    """A normal cut to ``[low, high]``, however far into its tail that range lies."""
    a, b = (_standardised(bound, mean, width) for bound in (low, high))
    log_mass = log_normal_mass(a, b) + jnp.log(width * math.sqrt(2 * math.pi))
    standard = (x - mean) / width
    return -0.5 * standard * standard + only_where((x >= low) & (x <= high)) - log_mass


def beta(x: Number, mean: Number, variance: Number) -> jax.Array:
    """The Beta distribution on ``[0, 1]`` with that mean and variance, if there is one."""
    total = mean * (1 - mean) / variance - 1
    exists = (total > 0) & (variance > 0)
    a, b = jnp.where(exists, mean * total, 1), jnp.where(exists, (1 - mean) * total, 1)
    of_both, of_a, of_b = gammaln(jnp.stack([a + b, a, b]))
    log_norm = of_both - of_a - of_b + only_where(exists)
    shape = (a - 1) * floored_log(x) + (b - 1) * floored_log(1 - x)
    return shape + only_where((x >= 0) & (x <= 1)) + log_norm


def mixture(log_densities: Sequence[Number], weights: Sequence[Number]) -> jax.Array:
    """``log sum(weight * density)``, with the right gradient where a weight is zero."""
    if len(log_densities) != len(weights):
        raise ValueError(
            f"{len(log_densities)} densities need as many weights, not {len(weights)}."
        )
    limits = jnp.finfo(jnp.result_type(float))
    ranks = [lax.stop_gradient(d + jnp.log(w)) for d, w in zip(log_densities, weights)]

    def ratio(density: Number, reference: Number) -> jax.Array:
        # The cap stops 0 * inf, for a dense component of zero weight.
        gap = density - jnp.where(reference == -jnp.inf, 0, reference)
        cap = math.log(limits.max) - 1
        return jnp.exp(jnp.where(gap > cap, cap, gap))

    if len(weights) == 2:  # One exponential is enough.
        first = ranks[0] >= ranks[1]
        a, b = log_densities
        leading, other = jnp.where(first, a, b), jnp.where(first, b, a)
        share = ratio(other, leading)
        total = weights[0] * jnp.where(first, 1, share) + weights[1] * jnp.where(first, share, 1)
    else:
        leading = functools.reduce(jnp.maximum, ranks)
        total = sum(w * ratio(d, leading) for d, w in zip(log_densities, weights))
    return leading + jnp.log(jnp.where(total == 0, 1, total)) + only_where(total != 0)


def spline(x: Number, knots: Sequence[float], values: Any) -> jax.Array:
    """A density whose logarithm is a cubic spline through ``values`` at the fixed ``knots``.

    The slope at each knot is that of the line through its neighbours.
    """
    at = np.array(knots, float)
    if at.ndim != 1 or len(at) < 2 or (np.diff(at) <= 0).any() or jnp.shape(values) != at.shape:
        raise ValueError("A spline needs two or more rising knots, and one value for each.")
    values, steps = jnp.asarray(values), np.diff(at)
    rises = jnp.diff(values)
    inner = (values[2:] - values[:-2]) / (at[2:] - at[:-2])
    slopes = jnp.concatenate([rises[:1] / steps[0], inner, rises[-1:] / steps[-1]])
    left, right = slopes[:-1] * steps, slopes[1:] * steps
    table = jnp.stack(
        [values[:-1], left, 3 * rises - 2 * left - right, left + right - 2 * rises], 1
    )

    def cubic(c: jax.Array, t: Number) -> jax.Array:
        return c[..., 0] + t * (c[..., 1] + t * (c[..., 2] + t * c[..., 3]))

    def on_all_pieces(nodes: jax.Array) -> jax.Array:
        return cubic(table[:, None], (nodes - at[:-1, None]) / steps[:, None])

    log_norm = log_integral(on_all_pieces, at, nodes=max(4, min(32, 1024 // len(at))))
    piece = jnp.clip(jnp.searchsorted(at, x, side="right") - 1, 0, len(steps) - 1)
    t = jnp.clip((x - jnp.asarray(at)[piece]) / jnp.asarray(steps)[piece], 0, 1)
    return cubic(table[piece], t) + only_where((x >= at[0]) & (x <= at[-1])) - log_norm
