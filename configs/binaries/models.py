"""The models of the configs in this folder, each a sum of the library's parts."""

import jax
import jax.numpy as jnp
import numpy as np

from likelihood_engine import gw

Z_MAX = 2.3
TRANSITION_WIDTH = 0.05
"""In the logarithm of the mass."""
MASS_EDGES, RATIO_EDGES = np.geomspace(3, 100, 61), np.linspace(0.05, 1, 41)


def redshift(p, s, cosmology="Planck15"):
    return gw.redshift_power_law(s["redshift"], p["lamb"], Z_MAX, cosmology)


def masses_and_redshift(p, s, cosmology="Planck15"):
    return gw.power_law_peak(p, s) + redshift(p, s, cosmology)


def effective_spins(p, s):
    shape = p["mu_eff"], p["sigma_eff"], p["mu_p"], p["sigma_p"], p["rho"]
    return masses_and_redshift(p, s) + gw.effective_spins(s["chi_eff"], s["chi_p"], *shape)


def spin_by_mass_ratio(p, s):
    lines = p["mu_eff"], p["mu_slope"], p["log10_sigma"], p["sigma_slope"]
    spin = gw.effective_spin_by_mass_ratio(s["chi_eff"], s["mass_ratio"], *lines)
    return masses_and_redshift(p, s) + spin


siren = gw.spectral_siren(masses_and_redshift)


def gap(p, s):
    return gw.power_law_dip_break(p, s) + redshift(p, s)


def rate_density(p, s):
    """``local_rate`` is per Gpc^3 and year, at redshift 0."""
    return jnp.log(p["local_rate"] * gw.power_law_volume(p["lamb"], Z_MAX)) + masses_and_redshift(
        p, s
    )


def mass_field(p, s):
    """The heights are a density in the logarithm of the mass."""
    log_mass = jnp.log(s["mass_1_source"])
    field = gw.binned(log_mass, np.log(MASS_EDGES), p["heights"]) - log_mass
    return field + gw.power_law(s["mass_ratio"], p["beta"], RATIO_EDGES[0], 1.0) + redshift(p, s)


def mass_field_prior(earlier):
    return gw.field_prior(len(MASS_EDGES) - 1, earlier["roughness"], level=0.0, level_width=1.0)


def joint_field(p, s):
    log_mass, edges = jnp.log(s["mass_1_source"]), (np.log(MASS_EDGES), RATIO_EDGES)
    return gw.binned((log_mass, s["mass_ratio"]), edges, p["heights"]) - log_mass + redshift(p, s)


def joint_field_prior(earlier):
    shape = len(MASS_EDGES) - 1, len(RATIO_EDGES) - 1
    return gw.field_prior(shape, earlier["roughness"], level=0.0, level_width=1.0)


def spin_transition(p, s):
    """Two subpopulations, whose effective spins differ below and above a primary mass."""
    shared = masses_and_redshift(p, s)
    above = (jnp.log(s["mass_1_source"]) - jnp.log(p["transition"])) / TRANSITION_WIDTH
    light = gw.effective_spin(s["chi_eff"], p["mu_light"], p["sigma_light"])
    heavy = gw.effective_spin(s["chi_eff"], p["mu_heavy"], p["sigma_heavy"])
    return {
        "light": shared + jax.nn.log_sigmoid(-above) + light,
        "heavy": shared + jax.nn.log_sigmoid(above) + heavy,
    }
