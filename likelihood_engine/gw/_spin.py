"""Densities of spin directions."""

import math

import jax
import jax.numpy as jnp

from ._densities import Number, mixture, only_where, truncated_normal


def tilts(cos_1: Number, cos_2: Number, aligned: Number, mean: Number, width: Number) -> jax.Array:
    """Both tilts isotropic, or with probability ``aligned`` both from one truncated normal."""
    peaked = sum(truncated_normal(cos, mean, width, -1.0, 1.0) for cos in (cos_1, cos_2))
    inside = only_where((jnp.abs(cos_1) <= 1) & (jnp.abs(cos_2) <= 1))
    return mixture([math.log(1 / 4), peaked], [1 - aligned, aligned]) + inside


def effective_spin(chi_eff: Number, mean: Number, width: Number) -> jax.Array:
    """A Gaussian in effective spin, cut to ``[-1, 1]``."""
    return truncated_normal(chi_eff, mean, width, -1.0, 1.0)
