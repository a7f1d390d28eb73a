"""Gravitational waves: population models and their parts, and the LVK's files.

Every part returns a normalised log density, so a model is a sum of them.
"""

from ._densities import beta, broken_power_law, mixture, power_law, spline, truncated_normal
from ._gwpopulation import from_gwpopulation
from ._injections import read_injections
from ._mass import mass_ratio, taper, tapered
from ._models import broken_power_law_two_peaks, gwtc3, gwtc4, power_law_peak
from ._priors import gwtc3_prior, gwtc4_prior
from ._redshift import madau_dickinson, power_law_volume, redshift_power_law
from ._samples import read_events
from ._spin import effective_spin, tilts

__all__ = [
    "beta",
    "broken_power_law",
    "broken_power_law_two_peaks",
    "effective_spin",
    "from_gwpopulation",
    "gwtc3",
    "gwtc3_prior",
    "gwtc4",
    "gwtc4_prior",
    "madau_dickinson",
    "mass_ratio",
    "mixture",
    "power_law",
    "power_law_peak",
    "power_law_volume",
    "read_events",
    "read_injections",
    "redshift_power_law",
    "spline",
    "taper",
    "tapered",
    "tilts",
    "truncated_normal",
]
