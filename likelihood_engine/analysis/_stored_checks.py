"""What a report needs of the samples, kept in the result so that no model has to be run for it."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from .._likelihood import Likelihood, core_of
from .._store.result import DataSet, data_sets_of
from ._catalogues import catalogues_from, drawn_columns, with_catalogues
from ._curves import Derived
from ._draws import NotApplicable
from ._predictive import Prediction, predictions_from
from ._weights import variance_advice

MOST_PANELS = 12
_MOST_QUANTILES = 200
_PREDICTED = 100


class Checks(NamedTuple):
    """Of one likelihood."""

    advice: xr.Dataset | None
    predictions: dict[str, Prediction]
    notes: list[str]
    """Why something is left out."""
    catalogues: xr.Dataset | None = None


def checks_of(
    likelihood: Likelihood,
    result: xr.DataTree,
    notes: list[str],
    draws: int = _PREDICTED,
    derived: Mapping[str, Derived] | None = None,
) -> Checks:
    """Every process takes part in this.

    Args:
        notes: Those that the curves have given.
        draws: How many the curves have, so that an export has a catalogue for each of its rows.
        derived: Further quantities for the predictive check.
    """
    if core_of(likelihood).has_rows:
        note = "Rows have no population curves or predictive check, and no Monte Carlo noise."
        return Checks(None, {}, [note])
    random = np.random.default_rng(0)
    is_small = core_of(likelihood).is_covered_by("few")
    drawn = drawn_columns(likelihood, result, random, draws if is_small else _PREDICTED)
    some = {name: x[:: -(-len(x) // _PREDICTED)] for name, x in drawn.items()}
    try:
        by_column = predictions_from(some, likelihood, result, random, derived or {})
    except NotApplicable as error:
        by_column = {}
        notes = [*notes, str(error)]
    scalar = [(name, x) for name, x in by_column.items() if x.observed.ndim == 2][:MOST_PANELS]
    predictions = {name: Prediction(*map(_quantiles, x)) for name, x in scalar}
    catalogues = catalogues_from(drawn, likelihood, result) if is_small else None
    return Checks(variance_advice(likelihood, result), predictions, notes, catalogues)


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
    is_alone = len(data_sets_of(result)) == 1
    return with_catalogues(copy, checks.catalogues) if is_alone and checks.catalogues else copy


def stored_checks(result: xr.DataTree, data_set: DataSet) -> Checks | None:
    if data_set.variable("checks") not in result:
        return None
    group = result[data_set.variable("checks")].to_dataset()
    columns = enumerate(json.loads(group.attrs["columns"]))
    predictions = {name: Prediction(*group["predictive"].values[i]) for i, name in columns}
    advice = group.drop_vars("predictive", errors="ignore") if "variance" in group else None
    return Checks(advice, predictions, json.loads(group.attrs["notes"]))
