"""Whether to trust a model before a run, and what finished chains say."""

from .._inference.noise import MonteCarloError
from ._check import Check, Finding, check
from ._curves import (
    Curve,
    Surface,
    conditional_density,
    joint_density,
    population_curves,
    stored_curves,
    with_curves,
)
from ._draws import posterior_draws
from ._figures import plot_corner, plot_curves, plot_predictive, plot_surface, plot_traces
from ._noise import monte_carlo_error
from ._predictive import Prediction, predictive_check
from ._report import write_report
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
    "conditional_density",
    "joint_density",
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
    "variance_advice",
    "with_curves",
    "write_report",
]
