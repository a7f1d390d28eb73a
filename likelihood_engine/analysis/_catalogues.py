"""Catalogues of samples that are drawn by their weights under the population."""

import numpy as np
import xarray as xr

from .._likelihood import Likelihood, core_of
from ._draws import draw_numbers, normalised_weights, parameter_draws, require_events, used_columns

_GROUP = "reweighted"


def drawn_columns(
    likelihood: Likelihood,
    result: xr.DataTree,
    random: np.random.Generator,
    draws: int,
    other_likelihood: bool = False,
) -> dict[str, np.ndarray]:
    """For each draw of the population, one sample of each event, and then as many injections."""
    catalogue = core_of(likelihood).catalogue
    events = len(catalogue.events)
    ends = np.cumsum(catalogue.counts)
    tables = np.append(np.arange(events), np.full(events if catalogue.injections else 0, events))
    picks = []
    for params in parameter_draws(likelihood, result, draws, other_likelihood):
        running = np.append(0, np.cumsum(normalised_weights(likelihood, params)))
        low = running[(ends - catalogue.counts)[tables]]
        high = running[ends[tables]]
        chosen = np.searchsorted(running[1:], random.uniform(low, high))
        picks.append(np.clip(chosen, (ends - catalogue.counts)[tables], ends[tables] - 1))
    return {name: values[np.array(picks)] for name, values in used_columns(likelihood).items()}


def reweighted_catalogues(
    likelihood: Likelihood, result: xr.DataTree, random: np.random.Generator, draws: int
) -> xr.Dataset | None:
    require_events(likelihood, "Reweighting")
    return catalogues_from(drawn_columns(likelihood, result, random, draws), likelihood, result)


def catalogues_from(
    drawn: dict[str, np.ndarray], likelihood: Likelihood, result: xr.DataTree
) -> xr.Dataset | None:
    """The ``events`` and any ``injections`` in their scalar columns, if there are such."""
    if not (scalar := {name: x for name, x in drawn.items() if x.ndim == 2}):
        return None
    table = np.array(list(scalar.values()), float).T
    catalogue = core_of(likelihood).catalogue
    parts = zip(["events", "injections"], np.split(table, len(catalogue.groups)))
    variables = {name: (("member", "sample", "column"), x) for name, x in parts}
    names = [name or "sample" for name in scalar]
    return xr.Dataset(variables, {"column": names, "sample": draw_numbers(result, table.shape[1])})


def with_catalogues(result: xr.DataTree, catalogues: xr.Dataset) -> xr.DataTree:
    copy = result.copy()
    copy[_GROUP] = xr.DataTree(catalogues)
    return copy


def stored_catalogues(result: xr.DataTree) -> xr.Dataset | None:
    return result[_GROUP].to_dataset() if _GROUP in result else None
