"""Gravitational waves: population models and their parts, and the LVK's files.

Every part returns a normalised log density, so a model is a sum of them.
"""

from ._densities import beta, broken_power_law, mixture, power_law, spline, truncated_normal
from ._mass import mass_ratio, taper, tapered
from ._models import broken_power_law_two_peaks, gwtc3, gwtc4, power_law_peak
from ._priors import gwtc3_prior, gwtc4_prior
from ._redshift import madau_dickinson, power_law_volume, redshift_power_law
from ._spin import effective_spin, tilts
