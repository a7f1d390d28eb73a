"""A prior's density and draws in its coordinates, however near to a bound its mass lies.

Half of a Gamma(0.001, 0.001) is below the smallest float, and a tenth of a Beta(0.05, 0.05) rounds
to 1. The coordinate, a logarithm or a logit, still tells those values apart. So the density there
is found from the coordinate, and the model gets the nearest value that is within the support.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import betaln
from jax.scipy.stats import norm
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms, truncated

from .supports import CIRCLE, coordinates_of, is_narrower_than_declared, support_of, taken_apart

_FINITE_AT_ITS_BOUNDS = (
    dist.Exponential,
    dist.HalfCauchy,
    dist.HalfNormal,
    dist.ImproperUniform,
    dist.LogUniform,
    dist.Uniform,
    truncated.LeftTruncatedDistribution,
    truncated.RightTruncatedDistribution,
    truncated.TwoSidedTruncatedDistribution,
)
"""These have no more than a rounding's share of their mass within rounding of a bound."""
_BOUNDED = constraints.interval | constraints.greater_than | constraints.less_than
_ROUNDINGS = 32
"""A value is kept that many roundings from its bound, so that its distance has some digits."""
_BASELINE = 4.0
"""The stretch of the coordinate over which the power of that distance is measured."""


class Imputed(dist.MaskedDistribution):
    """The prior of missing observations. Its entries for the others play no part in the model.

    Flat, as NumPyro leaves them, those would make the posterior improper. Their coordinates are
    standard normals instead, which changes neither the other parameters nor the evidence.
    """

    pytree_data_fields = ("is_missing",)

    def __init__(self, base_dist: dist.Distribution, is_missing: Any) -> None:
        super().__init__(base_dist, is_missing)
        self.is_missing = jnp.broadcast_to(is_missing, self.batch_shape)


def constrained(law: dist.Distribution, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The value at those coordinates, and their log density."""
    return _constrained(law, free, 0)


def drawn(law: dist.Distribution, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The coordinates of a draw, which have that shape."""
    inner = _unwrapped(law)
    if isinstance(inner, Imputed):
        is_missing = _spread(inner.is_missing, len(shape))
        return jnp.where(
            is_missing, drawn(inner.base_dist, key, shape), jax.random.normal(key, shape)
        )
    if _is_transformed(inner):
        base = taken_apart(inner)[0]
        batch = law.shape()[: len(law.shape()) - base.event_dim]
        return drawn(base.expand(batch), key, shape)
    if isinstance(inner, dist.LogNormal):
        return inner.base_dist.expand(shape).sample(key)
    if betas := _as_betas(inner):
        first, second, slope, offset = betas
        pair = jnp.stack([jnp.broadcast_to(x, shape) for x in (first, second)])
        logs = jax.random.loggamma(key, pair)
        return (logs[0] - logs[1] - offset) / slope
    free = coordinates_of(law).transform.inv(law.sample(key))
    if not _may_diverge(inner):
        return free
    # Beyond the last value that has digits the coordinate's density is an exponential.
    nearest, outwards = _within_digits(inner, free)
    one_out, two_out = (_near_bounds(inner, nearest + x * outwards)[1] for x in (1, 2))
    beyond = jax.random.exponential(jax.random.fold_in(key, 1), shape) / (one_out - two_out)
    return nearest + outwards * jnp.where((beyond > 0) & (beyond < jnp.inf), beyond, 0)


def is_partly_flat(law: dist.Distribution) -> bool:
    """Whether a mask may leave some entries with no density, though ``sample`` gives them one."""
    inner = _unwrapped(law)
    return isinstance(inner, dist.MaskedDistribution) and not isinstance(inner, Imputed)


def _constrained(law: dist.Distribution, free: jax.Array, axes: int) -> tuple[jax.Array, jax.Array]:
    """The log density is summed over all but that many leading axes."""

    def summed(logs: Any) -> jax.Array:
        return jnp.sum(logs, tuple(range(axes, jnp.ndim(logs))))

    inner = _unwrapped(law)
    if isinstance(inner, Imputed):
        rank = inner.is_missing.ndim
        value, logs = _constrained(inner.base_dist, free, rank)
        unused = norm.logpdf(free).sum(tuple(range(rank, free.ndim)))
        return value, summed(jnp.where(inner.is_missing, logs, unused))
    if _is_transformed(inner):
        base, steps = taken_apart(inner)
        value, logs = _constrained(base, free, axes)
        return transforms.ComposeTransform(steps)(value), logs
    if isinstance(inner, dist.LogNormal):
        return jnp.exp(_within_digits(inner, free)[0]), summed(inner.base_dist.log_prob(free))
    transform = coordinates_of(law).transform
    if betas := _as_betas(inner):
        first, second, slope, offset = betas
        logits = slope * free + offset
        logs = first * jax.nn.log_sigmoid(logits) + second * jax.nn.log_sigmoid(-logits)
        widest = -np.log(_ROUNDINGS * jnp.finfo(free.dtype).eps)
        within = jnp.clip(logits, -widest if slope != 1 else _least_logarithm(free), widest)
        value = transform((within - offset) / slope)
        return value, summed(logs + np.log(slope) - betaln(first, second))
    if _may_diverge(inner):
        value, logs = _near_bounds(inner, free)
        return value, summed(logs)
    value = transform(free)
    return value, summed(law.log_prob(value)) + summed(transform.log_abs_det_jacobian(free, value))


def _unwrapped(law: dist.Distribution) -> dist.Distribution:
    while isinstance(law, dist.ExpandedDistribution | dist.Independent):
        law = law.base_dist
    return law


def _spread(mask: jax.Array, rank: int) -> jax.Array:
    return mask.reshape(mask.shape + (1,) * (rank - mask.ndim))


def _is_transformed(law: dist.Distribution) -> bool:
    """Whether its coordinates are those of its base, and so have the same density."""
    is_plain = type(law).log_prob is dist.TransformedDistribution.log_prob
    return is_plain and is_narrower_than_declared(law)


@functools.singledispatch
def _as_betas(law: dist.Distribution) -> tuple[Any, Any, int, Any] | None:
    """Shapes, slope and offset, if a line in each coordinate is an independent Beta's logit."""
    return None


@_as_betas.register
def _(law: dist.Dirichlet) -> tuple[Any, Any, int, Any]:
    """Each share takes a part of what the earlier ones have left."""
    shapes = jnp.asarray(law.concentration, float)
    later = jnp.cumsum(shapes[..., :0:-1], axis=-1)[..., ::-1]
    return shapes[..., :-1], later, 1, -np.log(np.arange(later.shape[-1], 0, -1))


@_as_betas.register
def _(law: dist.LKJCholesky) -> tuple[Any, Any, int, Any]:
    """Each partial correlation is the tanh of a coordinate (Lewandowski et al., 2009)."""
    column = np.tril_indices(law.dimension, -1)[1]
    shape = jnp.asarray(law.concentration, float)[..., None] + (law.dimension - 2 - column) / 2
    return shape, shape, 2, 0.0


@_as_betas.register
def _(law: dist.LKJ) -> tuple[Any, Any, int, Any] | None:
    return _as_betas(_unwrapped(law.base_dist))


def _may_diverge(law: dist.Distribution) -> bool:
    """Whether it is of one number, with a bound at which its density could be infinite."""
    if law.event_dim or isinstance(law, (*_FINITE_AT_ITS_BOUNDS, dist.MaskedDistribution)):
        return False
    support = support_of(law)
    is_bounded = isinstance(support, _BOUNDED) and not isinstance(support, CIRCLE)
    return is_bounded and not is_narrower_than_declared(law)


def _least_logarithm(like: jax.Array) -> float:
    """It leaves room for a value's square, but for float32, which has no range to spare."""
    return -345.0 if like.dtype == jnp.float64 else -85.0


def _within_digits(law: dist.Distribution, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nearest coordinates whose values can be told from the bounds, and from infinity.

    The second array is -1 or 1 where ``free`` lies below or above those, and otherwise 0.
    """
    support = support_of(law)
    least = _least_logarithm(free)

    def log_gap(size: Any) -> jax.Array:
        gap = _ROUNDINGS * jnp.finfo(free.dtype).eps * jnp.abs(lax.stop_gradient(size))
        return jnp.maximum(jnp.log(gap), least)

    if isinstance(support, constraints.interval):
        width = support.upper_bound - support.lower_bound
        low = jnp.minimum(log_gap(support.lower_bound / width), -_BASELINE)
        high = -jnp.minimum(log_gap(1 + jnp.abs(support.upper_bound / width)), -_BASELINE)
    else:
        is_lower = isinstance(support, constraints.greater_than)
        low = log_gap(1.0 * (support.lower_bound if is_lower else support.upper_bound))
        high = jnp.asarray(-least, free.dtype)
    is_below = free < low
    is_above = free > high
    nearest = jnp.where(is_below, low, jnp.where(is_above, high, free))
    return nearest, is_above.astype(free.dtype) - is_below


def _near_bounds(law: dist.Distribution, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The values and each one's log density, which goes on towards a bound as the same power."""
    transform = coordinates_of(law).transform
    nearest, outwards = _within_digits(law, free)
    value = transform(nearest)
    inner = transform(nearest - _BASELINE * outwards)
    # A value has been rounded, so its own coordinate is not quite the one that it was made from.
    at_value, at_inner = lax.stop_gradient((transform.inv(value), transform.inv(inner)))
    logs = law.log_prob(value)
    is_beyond = outwards != 0
    rise = jnp.where(is_beyond & jnp.isfinite(logs), logs - law.log_prob(inner), 0)
    slope = rise / jnp.where(is_beyond, at_value - at_inner, 1)
    logs += slope * jnp.where(is_beyond, free - at_value, 0)
    return value, logs + transform.log_abs_det_jacobian(free, value)
