"""Catalogues of samples that are drawn by their weights under the population."""

import numpy as np
import xarray as xr

from .._likelihood import Likelihood, Passes, core_of
from ._draws import draw_numbers, parameter_draws, require_events, samples_at

_GROUP = "reweighted"


def drawn_columns(
    likelihood: Likelihood,
    result: xr.DataTree,
    random: np.random.Generator,
    draws: int,
    other_likelihood: bool = False,
) -> dict[str, np.ndarray]:
    """For each draw of the population, one sample of each event, and then as many injections."""
    core = core_of(likelihood)
    sets = parameter_draws(likelihood, result, draws, other_likelihood)
    repeats = [1, len(core.catalogue.events)][: len(core.catalogue.groups)]
    numbers = Passes(core, sets).drawn(repeats, random)
    tables = [samples_at(core, *each) for each in zip(core.catalogue.groups, numbers)]
    return {name: np.concatenate([table[name] for table in tables], axis=1) for name in tables[0]}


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
