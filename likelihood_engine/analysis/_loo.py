"""Leave-one-out scores of the events, by ArviZ's Pareto-smoothed importance sampling."""

import itertools
import math
import warnings

import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from .._store.result import LARGE, pieces_of

_LEAST_DRAWS = 100


def _variable(result: xr.DataTree, name: str) -> xr.DataArray | None:
    if "log_likelihood" not in result or name not in result["log_likelihood"].data_vars:
        return None
    return result["log_likelihood"].to_dataset()[name]


def event_names(result: xr.DataTree, name: str) -> np.ndarray | None:
    """Those of a likelihood's terms, whatever axes they are along, if the result has them."""
    if (terms := _variable(result, name)) is None:
        return None
    labels = [terms[dim].values.astype(str) for dim in terms.dims[2:]] or [np.array([name])]
    if len(labels) == 1:
        return labels[0]
    return np.array([*map(", ".join, itertools.product(*labels))])


def mean_terms(result: xr.DataTree, name: str) -> np.ndarray:
    terms = result["log_likelihood"].variables[name]
    sums = sum(piece.reshape(len(piece), -1).sum(axis=0) for _, piece in pieces_of(terms))
    return np.asarray(sums) / math.prod(terms.shape[:2])


def leave_one_out(
    result: xr.DataTree, name: str, events: list[str] | None = None
) -> np.ndarray | None:
    """The events' scores and their Pareto k, as two rows, if the result has enough for them."""
    stored = _variable(result, name)
    if stored is None or math.prod(stored.shape[:2]) < _LEAST_DRAWS:
        return None
    places = np.arange(math.prod(stored.shape[2:]))
    if events is not None:
        places = pd.Index(event_names(result, name)).get_indexer(pd.Index(events))
    # Each part takes a pass over the file, and no more than a large variable's memory.
    parts = -(-len(places) * math.prod(stored.shape[:2]) // LARGE)
    scores = [_scores(stored.variable, part) for part in np.array_split(places, max(parts, 1))]
    return np.hstack(scores)


def _scores(stored: xr.Variable, places: np.ndarray) -> np.ndarray:
    pieces = [piece.reshape(len(piece), -1)[:, places] for _, piece in pieces_of(stored)]
    terms = np.concatenate(pieces).T.reshape(len(places), *stored.shape[:2])
    scores = []
    for values in (of_one.astype(np.float64) for of_one in terms):
        try:
            with warnings.catch_warnings(action="ignore"):  # The caller reports a large k.
                scores.append(array_stats.loo(values)[:2])
        except ValueError:  # A term that never changed has no tail to fit, and needs no weights.
            scores.append((values.mean(), 0.0 if np.ptp(values) == 0 else np.inf))
    return np.array(scores, float).reshape(-1, 2).T
