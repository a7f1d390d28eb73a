"""What a report needs of the samples, kept in the result so that no model has to be run for it."""

import json
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._likelihood import Likelihood, core_of
from .._store.result import DataSet
from ._draws import NotApplicable, draw_numbers, parameter_draws
from ._predictive import Prediction, predictive_check
from ._weights import variance_advice

MOST_PANELS, _MOST_QUANTILES, _DRAWS_COMPARED = 12, 200, 4


class Checks(NamedTuple):
    """Of one likelihood."""

    advice: xr.Dataset | None
    predictions: dict[str, Prediction]
    notes: list[str]
    """Why something is left out."""


def gave(likelihood: Likelihood, data_set: DataSet, result: xr.DataTree) -> bool:
    """Whether the likelihood still has the values that were stored for some draws."""
    stored = np.ravel(result["sample_stats"][data_set.variable("total_log_likelihood")])
    now = [likelihood(x) for x in parameter_draws(likelihood, result, _DRAWS_COMPARED)]
    tolerance = 1e-8 if stored.dtype == np.float64 else 1e-3
    chosen = stored[draw_numbers(result, _DRAWS_COMPARED)]
    return bool(_distributed.gather(bool(np.allclose(now, chosen, tolerance, tolerance)))[0])


def checks_of(likelihood: Likelihood, result: xr.DataTree, notes: list[str]) -> Checks:
    """Every process takes part in this. ``notes`` are those that the curves have given."""
    if core_of(likelihood).has_rows:
        note = "Rows have no population curves or predictive check, and no Monte Carlo noise."
        return Checks(None, {}, [note])
    try:
        found = predictive_check(likelihood, result, key=jax.random.key(0))
    except NotApplicable as error:
        found, notes = {}, [*notes, str(error)]
    scalar = [(name, x) for name, x in found.items() if x.observed.ndim == 2][:MOST_PANELS]
    predictions = {name: Prediction(*map(_quantiles, x)) for name, x in scalar}
    return Checks(variance_advice(likelihood, result), predictions, notes)


def _quantiles(catalogues: np.ndarray) -> np.ndarray:
    """They are all that the figure shows, and do not grow with the number of events."""
    shares = np.linspace(0, 1, min(catalogues.shape[1], _MOST_QUANTILES))
    return np.quantile(catalogues.astype(float), shares, axis=1).T


def with_checks(result: xr.DataTree, data_set: DataSet, checks: Checks) -> xr.DataTree:
    group = xr.Dataset() if checks.advice is None else checks.advice.copy()
    group.attrs = {"notes": json.dumps(checks.notes), "columns": json.dumps([*checks.predictions])}
    if checks.predictions:
        axes = "column", "catalogue", "sample", "quantile"
        group["predictive"] = axes, np.array(list(checks.predictions.values()))
    copy = result.copy()
    copy[data_set.variable("checks")] = xr.DataTree(group)
    return copy


def stored_checks(result: xr.DataTree, data_set: DataSet) -> Checks | None:
    if data_set.variable("checks") not in result:
        return None
    group = result[data_set.variable("checks")].to_dataset()
    columns = enumerate(json.loads(group.attrs["columns"]))
    predictions = {name: Prediction(*group["predictive"].values[i]) for i, name in columns}
    advice = group.drop_vars("predictive", errors="ignore") if "variance" in group else None
    return Checks(advice, predictions, json.loads(group.attrs["notes"]))
