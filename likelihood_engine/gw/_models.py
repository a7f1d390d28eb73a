"""The standard population models of the GWTC-3 and GWTC-4 catalogues."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from ._densities import Number, beta, broken_power_law, mixture, power_law, truncated_normal
from ._mass import mass_ratio, tapered, tapered_pair
from ._redshift import power_law_volume, redshift_power_law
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
    """GWTC-4's density of primary mass and mass ratio."""
    p, m1, low, high = params, sample["mass_1_source"], params["mlow_1"], 300.0
    peaks = [(p["mpp_1"], p["sigpp_1"]), (p["mpp_2"], p["sigpp_2"])]

    def untapered(mass: Number) -> jax.Array:
        broken = broken_power_law(mass, -p["alpha_1"], -p["alpha_2"], p["break_mass"], low, high)
        bumps = [truncated_normal(mass, mean, width, low, high) for mean, width in peaks]
        return mixture([broken, *bumps], [p["lam_0"], p["lam_1"], 1 - p["lam_0"] - p["lam_1"]])

    features = [p["break_mass"], *_sides(*peaks[0]), *_sides(*peaks[1])]
    primary = tapered(m1, untapered, low, p["delta_m_1"], high, features)
    return primary + mass_ratio(sample["mass_ratio"], m1, p["beta"], p["mlow_2"], p["delta_m_2"])


def _rate_per_volume(z_max: float) -> Callable[[Any], Any]:
    def attach(model: Any) -> Any:
        model.rate_volume = lambda params: power_law_volume(params["lamb"], z_max)
        return model

    return attach


@_rate_per_volume(_GWTC3_Z_MAX)
def gwtc3(params: Named, sample: Named) -> jax.Array:
    """Power Law + Peak, with Beta spin magnitudes whose variance is ``sigma_chi``."""
    p, s = params, sample
    return (
        power_law_peak(p, s)
        + beta(s["a_1"], p["mu_chi"], p["sigma_chi"])
        + beta(s["a_2"], p["mu_chi"], p["sigma_chi"])
        + tilts(s["cos_tilt_1"], s["cos_tilt_2"], p["xi_spin"], 1.0, p["sigma_spin"])
        + redshift_power_law(s["redshift"], p["lamb"], _GWTC3_Z_MAX)
    )


@_rate_per_volume(_GWTC4_Z_MAX)
def gwtc4(params: Named, sample: Named) -> jax.Array:
    """Broken Power Law + 2 Peaks, with normal spin magnitudes whose width is ``sigma_chi``."""
    p, s = params, sample
    return (
        broken_power_law_two_peaks(p, s)
        + truncated_normal(s["a_1"], p["mu_chi"], p["sigma_chi"], 0.0, 1.0)
        + truncated_normal(s["a_2"], p["mu_chi"], p["sigma_chi"], 0.0, 1.0)
        + tilts(s["cos_tilt_1"], s["cos_tilt_2"], p["xi_spin"], p["mu_spin"], p["sigma_spin"])
        + redshift_power_law(s["redshift"], p["lamb"], _GWTC4_Z_MAX)
    )
