"""Gravitational waves: population models and their parts, and the LVK's files.

Every part returns a normalised log density, so a model is a sum of them.
"""

from ._catalogue import read_catalogue
from ._cosmology import Cosmology
from ._densities import beta, broken_power_law, mixture, power_law, spline, truncated_normal
from ._fields import binned, field_prior
from ._gwpopulation import from_gwpopulation
from ._injections import read_injections
from ._isotropic import chi_eff_chi_p_prior, chi_eff_prior
from ._marginal import marginal_events, signal_or_noise, signal_probability
from ._mass import mass_ratio, taper, tapered
from ._models import broken_power_law_two_peaks, gwtc3, gwtc4, power_law_dip_break, power_law_peak
from ._popsummary import write_popsummary
from ._priors import gwtc3_prior, gwtc4_prior
from ._rates import Rates, merger_rates
from ._read_popsummary import read_popsummary
from ._redshift import (
    madau_dickinson,
    power_law_volume,
    redshift_law,
    redshift_power_law,
    spectral_siren,
)
from ._samples import read_events
from ._spin import effective_spin, effective_spin_by_mass_ratio, effective_spins, tilts

__all__ = [
    "Cosmology",
    "Rates",
    "beta",
    "binned",
    "broken_power_law",
    "broken_power_law_two_peaks",
    "chi_eff_chi_p_prior",
    "chi_eff_prior",
    "effective_spin",
    "effective_spin_by_mass_ratio",
    "effective_spins",
    "field_prior",
    "from_gwpopulation",
    "gwtc3",
    "gwtc3_prior",
    "gwtc4",
    "gwtc4_prior",
    "madau_dickinson",
    "marginal_events",
    "mass_ratio",
    "merger_rates",
    "mixture",
    "power_law",
    "power_law_dip_break",
    "power_law_peak",
    "power_law_volume",
    "read_catalogue",
    "read_events",
    "read_injections",
    "read_popsummary",
    "redshift_law",
    "redshift_power_law",
    "signal_or_noise",
    "signal_probability",
    "spectral_siren",
    "spline",
    "taper",
    "tapered",
    "tilts",
    "truncated_normal",
    "write_popsummary",
]
