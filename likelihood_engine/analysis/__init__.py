"""Whether to trust a model before a run, and what finished chains say."""

from .._inference.noise import MonteCarloError
from ._check import Check, Finding, check
from ._comparison import compare
from ._comparison_page import write_comparison
from ._curve import Curve, Surface
from ._curve_figures import plot_curves, plot_predictive, plot_surface
from ._curves import conditional_density, joint_density, population_curves
from ._draw_figures import plot_corner, plot_traces
from ._draws import posterior_draws
from ._noise import monte_carlo_error
from ._numbers import write_numbers
from ._predictive import Prediction, predictive_check
from ._report import write_report
from ._stored_curves import stored_curves, with_curves
from ._subpopulations import component_shares, membership
from ._summary import summary
from ._weights import Reweighted, reweighted_samples, variance_advice

__all__ = [
    "Check",
    "Curve",
    "Finding",
    "MonteCarloError",
    "Prediction",
    "Reweighted",
    "Surface",
    "check",
    "compare",
    "component_shares",
    "conditional_density",
    "joint_density",
    "membership",
    "monte_carlo_error",
    "plot_corner",
    "plot_curves",
    "plot_predictive",
    "plot_surface",
    "plot_traces",
    "population_curves",
    "posterior_draws",
    "predictive_check",
    "reweighted_samples",
    "stored_curves",
    "summary",
    "variance_advice",
    "with_curves",
    "write_comparison",
    "write_numbers",
    "write_report",
]
