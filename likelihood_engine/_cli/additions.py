"""What needs the model after a run: the evidence, its noise, the curves and the report's checks.

They are stored in the result. ``report`` and ``compare`` then never have to run the Python file
that a result names, which in somebody else's folder would be somebody else's code. Each function
also gives sentences for the user.
"""

import json
import warnings
from typing import Any

import jax
import xarray as xr

from .._inference.diagnostics import ConvergenceWarning, has_noise
from .._inference.evidence import evidence
from .._inference.noise import stored_error, with_noise
from .._posterior import Posterior, likelihoods_of
from .._store.result import data_sets_of
from ..analysis._curves import curves_from, derived_curve, marginals_of, with_curves
from ..analysis._draws import NotApplicable
from ..analysis._noise import noises_of
from ..analysis._stored_checks import checks_of, with_checks
from ..gw._coordinates import derived_spins
from ..gw._rates import quoted_rates
from .config import Config
from .functions import named_function

_CURVE_DRAWS, _SLOW_CURVE_DRAWS = 500, 100


def with_evidence(result: xr.DataTree, posterior: Posterior) -> tuple[xr.DataTree, list[str]]:
    """By bridge sampling, unless the result has one."""
    if "log_evidence" in result.attrs:
        return result, []
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = evidence(posterior, result, key=jax.random.key(0))
    except ValueError as error:
        return result, [f"There is no evidence. {error}"]
    doubts = [str(x.message) for x in caught if x.category is ConvergenceWarning]
    copy = result.copy()
    copy.attrs |= {
        "log_evidence": found.log_evidence,
        "log_evidence_error": found.error,
        "log_evidence_warnings": json.dumps(doubts),
        "prior_share_kept": found.prior_share_kept,
        "prior_share_error": found.prior_share_error,
    }
    return copy, []


def with_monte_carlo_error(
    result: xr.DataTree, posterior: Posterior
) -> tuple[xr.DataTree, list[str]]:
    try:
        is_known = stored_error(result.attrs) or not has_noise(result)
        return result if is_known else with_noise(
            result, noises_of(posterior.likelihood, result)
        ), []
    except NotApplicable as error:
        return result, [str(error)]


def derived_quantities(config: Config) -> dict[str, Any]:
    at = config.place.inside("curves")
    return {name: named_function(at, name, text) for name, text in config.curves.items()}


def with_curves_and_checks(
    result: xr.DataTree, posterior: Posterior, config: Config
) -> tuple[xr.DataTree, list[str]]:
    lines = []
    for data_set in data_sets_of(result):
        likelihood, notes, draws = likelihoods_of(posterior)[data_set.name], [], _SLOW_CURVE_DRAWS
        events = (config.datasets[data_set.name] if config.datasets else config).events
        try:
            marginals = marginals_of(likelihood, result, _CURVE_DRAWS, None)
            marginals.thin(_SLOW_CURVE_DRAWS)
            curves, labels, draws = curves_from(marginals), {}, len(marginals.sets)
            if rates := quoted_rates(marginals, likelihood, getattr(events, "cosmology", None)):
                curves, labels = rates.curves | curves, rates.labels
                lines.append(data_set.about(repr(rates)))
            for name, function in (derived_spins(curves) | derived_quantities(config)).items():
                try:
                    curves[name] = derived_curve(marginals, name, function)
                except NotApplicable as error:
                    notes.append(str(error))
            named = {data_set.curve(name): curve for name, curve in curves.items()}
            result = with_curves(result, named, {data_set.curve(n): x for n, x in labels.items()})
        except NotApplicable as error:
            notes.append(str(error))
        checks = checks_of(likelihood, result, notes, draws)
        result = with_checks(result, data_set, checks)
        lines += map(data_set.about, dict.fromkeys(checks.notes))
    return result, lines
