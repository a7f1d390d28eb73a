"""The standard population models of the GWTC-3 and GWTC-4 catalogues."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ._cosmology import Cosmology
from ._densities import Number, beta, broken_power_law, mixture, power_law, truncated_normal
from ._mass import mass_ratio, paired, tapered, tapered_pair
from ._redshift import redshift_power_law
from ._spin import tilts

Named = Mapping[str, Any]
_GWTC3_Z_MAX, _GWTC4_Z_MAX = 2.3, 1.9


def _sides(mean: Number, width: Number) -> list[Number]:
    return [mean - 7 * width, mean + 7 * width]


def power_law_peak(params: Named, sample: Named) -> jax.Array:
    """GWTC-3's density of primary mass and mass ratio."""
    p, m1 = params, sample["mass_1_source"]

    def untapered(mass: Number) -> jax.Array:
        slope = power_law(mass, -p["alpha"], p["mmin"], p["mmax"])
        peak = truncated_normal(mass, p["mpp"], p["sigpp"], p["mmin"], 100.0)
        return mixture([slope, peak], [1 - p["lam"], p["lam"]])

    features = [p["mmax"], *_sides(p["mpp"], p["sigpp"])]
    q = sample["mass_ratio"]
    return tapered_pair(m1, q, untapered, p["beta"], p["mmin"], p["delta_m"], 100.0, features)


def broken_power_law_two_peaks(params: Named, sample: Named) -> jax.Array:
    """GWTC-4's density of primary mass and mass ratio.

    It ends at 300 solar masses, as the catalogue's does, unless there is a parameter ``mhigh``.
    """
    p, m1 = params, sample["mass_1_source"]
    low, high = p["mlow_1"], p.get("mhigh", 300.0)
    peaks = [(p["mpp_1"], p["sigpp_1"]), (p["mpp_2"], p["sigpp_2"])]

    def untapered(mass: Number) -> jax.Array:
        broken = broken_power_law(mass, -p["alpha_1"], -p["alpha_2"], p["break_mass"], low, high)
        bumps = [truncated_normal(mass, mean, width, low, high) for mean, width in peaks]
        return mixture([broken, *bumps], [p["lam_0"], p["lam_1"], 1 - p["lam_0"] - p["lam_1"]])

    features = [p["break_mass"], *_sides(*peaks[0]), *_sides(*peaks[1])]
    primary = tapered(m1, untapered, low, p["delta_m_1"], high, features)
    return primary + mass_ratio(sample["mass_ratio"], m1, p["beta"], p["mlow_2"], p["delta_m_2"])


def power_law_dip_break(params: Named, sample: Named) -> jax.Array:
    """Primary mass and mass ratio from 1 to 100 solar masses, with a gap above the neutron stars.

    Each mass follows a power law that breaks at ``gap_low``, from ``alpha_1`` to ``alpha_2``. A
    share ``gap_depth`` is missing up to ``gap_high``, and it falls off below ``mmin`` and above
    ``mmax``. The ``eta_*`` say how sharply. Masses pair as ``q^beta`` (Farah et al., 2022).
    """
    p = params

    def log_density(log_mass: jax.Array) -> jax.Array:
        def above(edge: str, sharpness: str) -> jax.Array:
            return p[sharpness] * (log_mass - jnp.log(p[edge]))

        from_break = log_mass - jnp.log(p["gap_low"])
        in_gap = jax.nn.sigmoid(above("gap_low", "eta_gap")) * jax.nn.sigmoid(
            -above("gap_high", "eta_gap")
        )
        ends = jnp.logaddexp(0.0, -above("mmin", "eta_min")) + jnp.logaddexp(
            0.0, above("mmax", "eta_max")
        )
        slope = jnp.where(from_break < 0, p["alpha_1"], p["alpha_2"])
        return -slope * from_break + jnp.log1p(-p["gap_depth"] * in_gap) - ends

    return paired(sample["mass_1_source"], sample["mass_ratio"], log_density, p["beta"], 1.0, 100.0)


def gwtc3(params: Named, sample: Named, cosmology: Cosmology | str = "Planck15") -> jax.Array:
    """Power Law + Peak, with Beta spin magnitudes whose variance is ``sigma_chi``."""
    p, s = params, sample
    return (
        power_law_peak(p, s)
        + beta(s["a_1"], p["mu_chi"], p["sigma_chi"])
        + beta(s["a_2"], p["mu_chi"], p["sigma_chi"])
        + tilts(s["cos_tilt_1"], s["cos_tilt_2"], p["xi_spin"], 1.0, p["sigma_spin"])
        + redshift_power_law(s["redshift"], p["lamb"], _GWTC3_Z_MAX, cosmology)
    )


def gwtc4(params: Named, sample: Named, cosmology: Cosmology | str = "Planck15") -> jax.Array:
    """Broken Power Law + 2 Peaks, with normal spin magnitudes whose width is ``sigma_chi``."""
    p, s = params, sample
    return (
        broken_power_law_two_peaks(p, s)
        + truncated_normal(s["a_1"], p["mu_chi"], p["sigma_chi"], 0.0, 1.0)
        + truncated_normal(s["a_2"], p["mu_chi"], p["sigma_chi"], 0.0, 1.0)
        + tilts(s["cos_tilt_1"], s["cos_tilt_2"], p["xi_spin"], p["mu_spin"], p["sigma_spin"])
        + redshift_power_law(s["redshift"], p["lamb"], _GWTC4_Z_MAX, cosmology)
    )
