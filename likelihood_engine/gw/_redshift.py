"""Redshift laws, and models whose cosmology is inferred."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._likelihood import mark_rate_volume
from ._cosmology import FURTHEST, Cosmology, cosmology_of
from ._densities import Number, only_where
from ._quadrature import log_integral

RATE_UNIT = "Gpc^-3 yr^-1"
LOCAL_RATE = f"{RATE_UNIT}: the merger rate at redshift 0, given an observing time in years"

LogRate = Callable[[Any], jax.Array]


def _log_stretch(z: Number) -> jax.Array:
    return jnp.log1p(jnp.clip(z, 0, FURTHEST))


def _log_mergers(z: Number, log_rate: LogRate, cosmology: Cosmology | str) -> jax.Array:
    """``log(rate(z) dVc/dz / (1 + z))``."""
    return (
        log_rate(z) + cosmology_of(cosmology).log_comoving_volume(jnp.asarray(z)) - _log_stretch(z)
    )


def _log_volume(log_rate: LogRate, z_max: float, cosmology: Cosmology | str) -> jax.Array:
    if not 0 < z_max <= FURTHEST:
        raise ValueError(f"z_max is {z_max}. Give a fixed number above 0 and up to {FURTHEST:g}.")
    edges = np.expm1(np.linspace(0, np.log1p(z_max), 5))
    return log_integral(lambda z: _log_mergers(z, log_rate, cosmology), edges, nodes=16)


def redshift_law(
    z: Number, log_rate: LogRate, z_max: float, cosmology: Cosmology | str = "Planck15"
) -> jax.Array:
    """The density of redshifts for any smooth merger rate, given as ``log_rate(z)``.

    It also tells the likelihood its volume, so that a result's rate is the local one.
    """
    at_zero = log_rate(jnp.zeros(()))
    volume = _log_volume(log_rate, z_max, cosmology) - at_zero
    mergers = _log_mergers(z, log_rate, cosmology) + only_where((z > 0) & (z <= z_max))
    mark_rate_volume(jnp.asarray(z), law := mergers - at_zero - volume, volume, LOCAL_RATE)
    return law


def _power(slope: Number) -> LogRate:
    return lambda z: slope * _log_stretch(z)


def redshift_power_law(
    z: Number, slope: Number, z_max: float, cosmology: Cosmology | str = "Planck15"
) -> jax.Array:
    """A merger rate of ``(1 + z)^slope``: the density ``dVc/dz (1 + z)^(slope - 1)``."""
    return redshift_law(z, _power(slope), z_max, cosmology)


def power_law_volume(
    slope: Number, z_max: float, cosmology: Cosmology | str = "Planck15"
) -> jax.Array:
    """The normaliser of ``redshift_power_law`` in Gpc^3: events per year for a unit local rate."""
    return jnp.exp(_log_volume(_power(slope), z_max, cosmology))


def madau_dickinson(
    z: Number,
    gamma: Number,
    kappa: Number,
    z_peak: Number,
    z_max: float,
    cosmology: Cosmology | str = "Planck15",
) -> jax.Array:
    """A merger rate of ``(1 + z)^gamma / (1 + ((1 + z) / (1 + z_peak))^kappa)``."""

    def log_rate(z: Number) -> jax.Array:
        stretch = _log_stretch(z)
        return gamma * stretch - jnp.logaddexp(0.0, kappa * (stretch - jnp.log1p(z_peak)))

    return redshift_law(z, log_rate, z_max, cosmology)


def spectral_siren(model: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """A model of detector-frame samples, with the further parameters ``H0``, ``Om0`` and ``w0``.

    ``model(params, sample, cosmology=...)`` is a density in the source frame, such as ``gwtc3``.
    It must hand that cosmology to its redshift law. Read the data with ``frame="detector"``.
    """

    def in_the_detector(params: Mapping[str, Any], sample: Mapping[str, Any]) -> Any:
        cosmology = Cosmology(params["H0"], params["Om0"], params["w0"])
        z = cosmology.redshift(jnp.asarray(sample["luminosity_distance"]))
        source = {"mass_1_source": sample["mass_1_detector"] / (1 + z), "redshift": z}
        jacobian = (1 + z) * cosmology.distance_derivative(z)
        # Unlike a merged dict, a chain asks for a column only when the model does.
        chained: Any = sample
        density = model(params, collections.ChainMap(source, chained), cosmology=cosmology)
        if isinstance(density, Mapping):
            return {name: part - jnp.log(jacobian) for name, part in density.items()}
        return density - jnp.log(jacobian)

    return in_the_detector
