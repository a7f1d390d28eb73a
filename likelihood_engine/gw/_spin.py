"""Densities of spin directions."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from ._densities import Number, log_normal_mass, mixture, only_where, truncated_normal
from ._quadrature import log_integral


def tilts(cos_1: Number, cos_2: Number, aligned: Number, mean: Number, width: Number) -> jax.Array:
    """Both tilts isotropic, or with probability ``aligned`` both from one truncated normal."""
    peaked = sum(truncated_normal(cos, mean, width, -1.0, 1.0) for cos in (cos_1, cos_2))
    inside = only_where((jnp.abs(cos_1) <= 1) & (jnp.abs(cos_2) <= 1))
    return mixture([math.log(1 / 4), peaked], [1 - aligned, aligned]) + inside


def effective_spin(chi_eff: Number, mean: Number, width: Number) -> jax.Array:
    """A Gaussian in effective spin, cut to ``[-1, 1]``."""
    return truncated_normal(chi_eff, mean, width, -1.0, 1.0)


def effective_spin_by_mass_ratio(
    chi_eff: Number,
    q: Number,
    mean: Number,
    mean_slope: Number,
    log10_width: Number,
    width_slope: Number,
) -> jax.Array:
    """``effective_spin`` given ``q``, with its mean and log10 width linear in ``q - 0.5``."""
    width = jnp.exp(math.log(10) * (log10_width + width_slope * (q - 0.5)))
    return effective_spin(chi_eff, mean + mean_slope * (q - 0.5), width)


def effective_spins(
    chi_eff: Number,
    chi_p: Number,
    mean_eff: Number,
    width_eff: Number,
    mean_p: Number,
    width_p: Number,
    correlation: Number,
) -> jax.Array:
    """A joint normal, cut to ``[-1, 1]`` in ``chi_eff`` and ``[0, 1]`` in ``chi_p``."""
    width = width_p * jnp.sqrt(1 - correlation**2)

    def mean(chi_eff: Number) -> Number:
        return mean_p + correlation * width_p * (chi_eff - mean_eff) / width_eff

    def kept(x: jax.Array) -> jax.Array:
        return norm.logpdf(x, mean_eff, width_eff) + log_normal_mass(
            -mean(x) / width, (1 - mean(x)) / width
        )

    ends = jnp.clip(jnp.clip(mean_eff, -1, 1) + 8 * width_eff * np.array([-1, 1]), -1, 1)
    log_norm = log_integral(kept, jnp.linspace(ends[0], ends[1], 9), nodes=16)
    shape = norm.logpdf(chi_eff, mean_eff, width_eff) + norm.logpdf(chi_p, mean(chi_eff), width)
    return shape + only_where((jnp.abs(chi_eff) <= 1) & (chi_p >= 0) & (chi_p <= 1)) - log_norm
