"""Whether to trust a model before a run, and what finished chains say."""

from ._check import Check, Finding, check
from ._curves import Curve, population_curves
from ._predictive import Prediction, predictive_check
from ._report import write_report
from ._weights import Reweighted, reweighted_samples, variance_advice

__all__ = [
    "Check",
    "Curve",
    "Finding",
    "Prediction",
    "Reweighted",
    "check",
    "population_curves",
    "predictive_check",
    "reweighted_samples",
    "variance_advice",
    "write_report",
]
