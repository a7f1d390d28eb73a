"""How common each component of a model is, and which events belong to it."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from .._data.params import Flat
from .._likelihood import Core, Likelihood, core_of, shares_of_events, shares_of_injections
from .._store.result import DataSet, data_sets_of, draw_numbers
from ._curves import population_of
from ._draws import Drawn, NotApplicable, as_result, parameter_draws
from ._population import Population

DRAWS = 200


def _with_components(likelihood: Likelihood) -> Core:
    if not (core := core_of(likelihood)).components():
        raise NotApplicable("The model has no components. Let it return a dict of them.")
    return core


def membership(
    likelihood: Likelihood, result: Drawn, *, draws: int = DRAWS, other_likelihood: bool = False
) -> pd.DataFrame:
    """Each event's posterior probability of belonging to each component, over that many draws.

    With an ``event_term`` it is that given that the event is of the population at all.
    """
    core = _with_components(likelihood)
    return _membership(core, parameter_draws(likelihood, result, draws, other_likelihood))


def _membership(core: Core, sets: Flat) -> pd.DataFrame:
    shares = shares_of_events(core, sets)
    with np.errstate(invalid="ignore"):
        probabilities = (shares / shares.sum(axis=0)).T
    events = pd.Index(list(core.names), name="event")
    return pd.DataFrame(probabilities, events, pd.Index(core.components(), name="component"))


def component_shares(
    likelihood: Likelihood, result: Drawn, *, draws: int = DRAWS, other_likelihood: bool = False
) -> xr.Dataset:
    """Each ``component``'s share of the ``population`` and of the ``detections``, for each draw.

    The second is NaN where the selection does not tell the components apart.
    """
    core = _with_components(likelihood)
    population = population_of(likelihood, result, draws, other_likelihood=other_likelihood)
    return _shares(core, population, as_result(result))


def _shares(core: Core, population: Population, result: xr.DataTree) -> xr.Dataset:
    names = core.components()
    totals = np.array([population.part(name).total() for name in names])
    of_population = totals / totals.sum(axis=0)
    of_detections = np.full(totals.shape, np.nan) if core.formula.has_selection else of_population
    if core.formula.has_injections and set(core.components(1)) == set(names):
        shares = shares_of_injections(core, population.sets)
        of_detections = shares[[core.components(1).index(name) for name in names]]
    axes = "sample", "component"
    return xr.Dataset(
        {"population": (axes, of_population.T), "detections": (axes, of_detections.T)},
        {"sample": draw_numbers(result, totals.shape[1]), "component": list(names)},
    )


class Subpopulations(NamedTuple):
    """Of one likelihood, as a result holds them."""

    membership: pd.DataFrame
    shares: xr.Dataset | None
    """None if the model has no integral."""


def with_subpopulations(
    result: xr.DataTree, data_set: DataSet, likelihood: Likelihood, population: Population | None
) -> xr.DataTree:
    core = core_of(likelihood)
    group = _shares(core, population, result) if population else xr.Dataset()
    group["membership"] = xr.DataArray(membership(likelihood, result, other_likelihood=True))
    copy = result.copy()
    copy[data_set.variable("subpopulations")] = xr.DataTree(group)
    return copy


def with_any_subpopulations(
    result: xr.DataTree, likelihoods: dict[str, Likelihood], draws: int = DRAWS
) -> xr.DataTree:
    """With those that it lacks, of likelihoods that are known to be its own, by their names."""
    for data_set in data_sets_of(result):
        likelihood = likelihoods.get(data_set.name)
        if likelihood is None or stored_subpopulations(result, data_set):
            continue
        if core_of(likelihood).components():
            try:
                population = population_of(likelihood, result, draws, other_likelihood=True)
            except NotApplicable:
                population = None
            result = with_subpopulations(result, data_set, likelihood, population)
    return result


def stored_subpopulations(result: xr.DataTree, data_set: DataSet) -> Subpopulations | None:
    if (name := data_set.variable("subpopulations")) not in result:
        return None
    group = result[name].to_dataset()
    shares = group[["population", "detections"]] if "population" in group else None
    return Subpopulations(pd.DataFrame(group["membership"].to_pandas()), shares)
