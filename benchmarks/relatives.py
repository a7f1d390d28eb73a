"""Relatives of the GWTC-3 model, which configs of the benchmarks name."""

import jax.numpy as jnp

from likelihood_engine import gw


def _masses_and_redshift(p, s):
    return gw.power_law_peak(p, s) + gw.redshift_power_law(s["redshift"], p["lamb"], 2.3)


def free_spins(p, s):
    """The lighter black hole's spin has a mean of its own, and the tilts may peak anywhere."""
    return (
        _masses_and_redshift(p, s)
        + gw.beta(s["a_1"], p["mu_chi"], p["sigma_chi"])
        + gw.beta(s["a_2"], p["mu_chi_2"], p["sigma_chi"])
        + gw.tilts(s["cos_tilt_1"], s["cos_tilt_2"], p["xi_spin"], p["mu_spin"], p["sigma_spin"])
    )


def spins_by_mass(p, s):
    """The mean of each spin rises with its own black hole's mass, which ties four columns."""

    def magnitude(a, mass):
        mean = p["mu_chi"] + p["spin_slope"] * jnp.log(mass / 30)
        return gw.truncated_normal(a, mean, jnp.sqrt(p["sigma_chi"]), 0.0, 1.0)

    return (
        _masses_and_redshift(p, s)
        + magnitude(s["a_1"], s["mass_1_source"])
        + magnitude(s["a_2"], s["mass_1_source"] * s["mass_ratio"])
        + gw.tilts(s["cos_tilt_1"], s["cos_tilt_2"], p["xi_spin"], 1.0, p["sigma_spin"])
    )
