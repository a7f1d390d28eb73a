"""Leave-one-out scores of the events, by ArviZ's Pareto-smoothed importance sampling."""

import warnings

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats

from .._store.result import DataSet

_LEAST_DRAWS = 100


def leave_one_out(
    result: xr.DataTree, data_set: DataSet, names: list[str] | None = None
) -> np.ndarray | None:
    """The events' scores and their Pareto k, as two rows, if the result has enough for them."""
    if "log_likelihood" not in result or data_set.name not in result["log_likelihood"].data_vars:
        return None
    terms = result["log_likelihood"][data_set.name]
    terms = terms if names is None else terms.sel({data_set.dimension: names})
    terms = terms.transpose(data_set.dimension, "chain", "draw")
    if terms.sizes["chain"] * terms.sizes["draw"] < _LEAST_DRAWS:
        return None
    scores = []
    for values in terms.values.astype(np.float64):
        try:
            with warnings.catch_warnings(action="ignore"):  # The caller reports a large k.
                scores.append(array_stats.loo(values)[:2])
        except ValueError:  # A term that never changed has no tail to fit, and needs no weights.
            scores.append((values.mean(), 0.0 if np.ptp(values) == 0 else np.inf))
    return np.array(scores, float).reshape(-1, 2).T
