"""Leave-one-out scores of the events, by ArviZ's Pareto-smoothed importance sampling."""

import itertools
import warnings

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

_LEAST_DRAWS = 100


def terms_of(result: xr.DataTree, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The events' names and ``(events, chains, draws)`` terms, whatever axes those are along."""
    if "log_likelihood" not in result or name not in result["log_likelihood"].data_vars:
        return None
    terms = result["log_likelihood"].to_dataset()[name]
    labels = [terms[dim].values.astype(str) for dim in terms.dims[2:]] or [np.array([name])]
    names = (
        labels[0] if len(labels) == 1 else np.array([*map(", ".join, itertools.product(*labels))])
    )
    return names, np.moveaxis(terms.values.reshape(*terms.shape[:2], -1), -1, 0)


def leave_one_out(
    result: xr.DataTree, name: str, events: list[str] | None = None
) -> np.ndarray | None:
    """The events' scores and their Pareto k, as two rows, if the result has enough for them."""
    if (stored := terms_of(result, name)) is None or stored[1][0].size < _LEAST_DRAWS:
        return None
    names, terms = stored
    if events is not None:
        terms = terms[pd.Index(names).get_indexer(pd.Index(events))]
    scores = []
    for values in (of_one.astype(np.float64) for of_one in terms):
        try:
            with warnings.catch_warnings(action="ignore"):  # The caller reports a large k.
                scores.append(array_stats.loo(values)[:2])
        except ValueError:  # A term that never changed has no tail to fit, and needs no weights.
            scores.append((values.mean(), 0.0 if np.ptp(values) == 0 else np.inf))
    return np.array(scores, float).reshape(-1, 2).T
