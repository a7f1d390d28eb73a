"""Redshift laws in the Planck15 cosmology."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._densities import Number, floored_log, only_where
from ._quadrature import log_integral, unit_rule

_FURTHEST = 100.0
_HUBBLE_DISTANCE_GPC = 299.792458 / 67.74
_MATTER, _PHOTONS = 0.3075, 5.38915e-5


def _expansion_rate(z: np.ndarray) -> np.ndarray:
    """``H(z) / H0``, with two massless neutrinos and one of 0.06 eV."""

    def radiation(z: Any) -> Any:
        massive = (1 + (0.3173 * 357.912 / (1 + z)) ** 1.83) ** (1 / 1.83)
        return _PHOTONS * (1 + 0.22710731766 * 3.046 / 3 * (2 + massive))

    vacuum = 1 - _MATTER - radiation(0.0)
    return np.sqrt(_MATTER * (1 + z) ** 3 + radiation(z) * (1 + z) ** 4 + vacuum)


@functools.cache
def _volume_series() -> np.ndarray:
    """``log(dVc/dz / z^2)`` as a Chebyshev series in ``log(1 + z)``.

    A series keeps astropy, which the tests compare it with, off machines that only sample.
    """
    points, weights = unit_rule(64)

    def exact(x: np.ndarray) -> np.ndarray:
        reach = (x + 1) / 2 * np.log1p(_FURTHEST)
        z, along = np.expm1(reach), np.expm1(reach[:, None] * points)
        distance = reach * ((1 + along) / _expansion_rate(along) @ weights)
        return np.log(
            4 * np.pi * _HUBBLE_DISTANCE_GPC**3 * (distance / z) ** 2 / _expansion_rate(z)
        )

    return np.polynomial.chebyshev.chebinterpolate(exact, 24)


def _log_volume_time(z: Number) -> jax.Array:
    """``log(dVc/dz / (1 + z))``, in Gpc^3."""
    stretch = _log_stretch(z)
    x = 2 / float(np.log1p(_FURTHEST)) * stretch - 1
    first, *rest = _volume_series().tolist()
    current = previous = jnp.zeros_like(x)
    for coefficient in reversed(rest):
        current, previous = coefficient + 2 * x * current - previous, current
    return first + x * current - previous + 2 * floored_log(z) - stretch


def _log_stretch(z: Number) -> jax.Array:
    return jnp.log1p(jnp.clip(z, 0, _FURTHEST))


def log_volume(log_rate: Callable[[Any], jax.Array], z_max: float) -> jax.Array:
    """``log`` of the integral of ``rate(z) dVc/dz / (1 + z)`` up to ``z_max``, in Gpc^3."""
    if not 0 < z_max <= _FURTHEST:
        raise ValueError(f"z_max is {z_max}. Give a fixed number above 0 and up to {_FURTHEST:g}.")
    edges = np.expm1(np.linspace(0, np.log1p(z_max), 5))
    return log_integral(lambda z: _log_volume_time(z) + log_rate(z), edges, nodes=16)


def _redshift_law(z: Number, log_rate: Callable[[Any], jax.Array], z_max: float) -> jax.Array:
    shape = log_rate(z) + _log_volume_time(z) + only_where((z > 0) & (z <= z_max))
    return shape - log_volume(log_rate, z_max)


def _power(slope: Number) -> Callable[[Any], jax.Array]:
    return lambda z: slope * _log_stretch(z)


def redshift_power_law(z: Number, slope: Number, z_max: float) -> jax.Array:
    """A merger rate of ``(1 + z)^slope``: the density ``dVc/dz (1 + z)^(slope - 1)``."""
    return _redshift_law(z, _power(slope), z_max)


def power_law_volume(slope: Number, z_max: float) -> jax.Array:
    """The normaliser of ``redshift_power_law`` in Gpc^3: events per year for a unit local rate."""
    return jnp.exp(log_volume(_power(slope), z_max))


def madau_dickinson(
    z: Number, gamma: Number, kappa: Number, z_peak: Number, z_max: float
) -> jax.Array:
    """A merger rate of ``(1 + z)^gamma / (1 + ((1 + z) / (1 + z_peak))^kappa)``."""

    def log_rate(z: Number) -> jax.Array:
        stretch = _log_stretch(z)
        return gamma * stretch - jnp.logaddexp(0.0, kappa * (stretch - jnp.log1p(z_peak)))

    return _redshift_law(z, log_rate, z_max)
