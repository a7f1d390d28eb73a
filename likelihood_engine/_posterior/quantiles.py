"""From uniform numbers to draws of a distribution, as nested samplers need.

NumPyro's ``icdf`` is missing for many distributions, and needs TensorFlow Probability for others.
"""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from numpyro import distributions as dist

from .supports import coordinates_of

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent)
_WIDEST = 45.0
"""The sinh of this is 1e19, which bounds the search in the unconstrained coordinate."""
_GRID = 8193


def from_uniform(law: dist.Distribution, u: jax.Array) -> jax.Array:
    """``u`` has one number in [0, 1] for each unconstrained coordinate of the result."""
    if isinstance(law, _WRAPPERS):
        return from_uniform(law.base_dist, u)
    if isinstance(law, dist.TransformedDistribution):
        return dist.transforms.ComposeTransform(law.transforms)(from_uniform(law.base_dist, u))
    if isinstance(law, dist.MultivariateNormal):
        return law.loc + jnp.matvec(law.scale_tril, ndtri(u))
    if isinstance(law, dist.Dirichlet):
        return _break_a_stick(law.concentration, u)
    if isinstance(law, dist.LKJCholesky):
        return _correlations(law, u)
    if law.event_dim or isinstance(law, dist.ImproperUniform | dist.MaskedDistribution):
        raise NotImplementedError(f"{type(law).__name__} has no inverse distribution function")
    with contextlib.suppress(ImportError, NotImplementedError):
        return law.icdf(u)
    with contextlib.suppress(ImportError, NotImplementedError):
        return _bisect(law, u)
    return _integrate(law, u)


def _break_a_stick(concentration: jax.Array, u: jax.Array) -> jax.Array:
    """Each share of a Dirichlet takes a Beta-distributed part of what the earlier ones left."""
    later = jnp.cumsum(concentration[..., :0:-1], axis=-1)[..., ::-1]
    parts = from_uniform(dist.Beta(concentration[..., :-1], later), u)
    whole = jnp.ones_like(parts[..., :1])
    left = jnp.concatenate([whole, jnp.cumprod(1 - parts, axis=-1)], axis=-1)
    return left * jnp.concatenate([parts, whole], axis=-1)


def _correlations(law: dist.LKJCholesky, u: jax.Array) -> jax.Array:
    """The partial correlations are independent Betas (Lewandowski, Kurowicka and Joe, 2009)."""
    column = np.tril_indices(law.dimension, -1)[1]
    shape = jnp.asarray(law.concentration)[..., None] + (law.dimension - 2 - column) / 2
    partial = 2 * from_uniform(dist.Beta(shape, shape), u) - 1
    return dist.transforms.CorrCholeskyTransform()(jnp.arctanh(partial))


def _bisect(law: dist.Distribution, u: jax.Array) -> jax.Array:
    constrain = coordinates_of(law).transform

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        below = law.cdf(constrain(jnp.sinh(middle))) < u
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    widest = jnp.full_like(u, _WIDEST)
    value = constrain(jnp.sinh(lax.fori_loop(0, 64, halve, (-widest, widest))[1]))
    # Comparisons have no derivative. This step of Newton's adds nothing but the right one.
    root = lax.stop_gradient(value)
    step = jnp.nan_to_num((u - law.cdf(root)) / lax.stop_gradient(jnp.exp(law.log_prob(root))))
    return root + (step - lax.stop_gradient(step))


def _integrate(law: dist.Distribution, u: jax.Array) -> jax.Array:
    """Sum the density over a grid, which each pass centres on what the last one found."""
    constrain = coordinates_of(law).transform
    interpolate = jnp.vectorize(jnp.interp, signature="(),(n),(n)->()")
    centre = jnp.zeros(law.batch_shape)
    width = jnp.ones(law.batch_shape)
    for reach in (_WIDEST, 12.0, 12.0):
        steps = jnp.linspace(-reach, reach, _GRID).reshape(-1, *[1] * centre.ndim)
        edges = centre + width * jnp.sinh(steps)
        middles = (edges[1:] + edges[:-1]) / 2
        values = constrain(middles)
        log_density = law.log_prob(values) + constrain.log_abs_det_jacobian(middles, values)
        log_mass = log_density + jnp.log(jnp.diff(edges, axis=0))
        mass = jax.nn.softmax(jnp.where(log_mass < jnp.inf, log_mass, -jnp.inf), axis=0)
        below = jnp.concatenate([jnp.zeros_like(mass[:1]), jnp.cumsum(mass, axis=0)])
        table = jnp.moveaxis(below, 0, -1), jnp.moveaxis(edges, 0, -1)
        low = interpolate(0.1, *table)
        high = interpolate(0.9, *table)
        centre = (low + high) / 2
        width = (high - low) / 2
    return constrain(interpolate(u, *table))
