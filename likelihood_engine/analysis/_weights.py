"""Each event under the inferred population, and where its Monte Carlo noise comes from."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from .. import _distributed
from .._data.params import Flat
from .._data.tables import BARE
from .._likelihood import Core, Likelihood, Passes, core_of, shares_of_samples
from ._draws import Drawn, parameter_draws, require_events
from ._population import require_component

INJECTIONS = "(injections)"


class Reweighted(NamedTuple):
    samples: Any
    """The event's table, as it was given."""
    weights: np.ndarray
    """They sum to 1, and turn the samples into the posterior under the population."""


def reweighted_samples(
    likelihood: Likelihood,
    result: Drawn,
    *,
    draws: int = 200,
    component: str | None = None,
    other_likelihood: bool = False,
) -> dict[str, Reweighted]:
    """Each event's samples, with weights averaged over that many draws of the population.

    With a ``component`` they give the event's posterior if it belongs to that. They are all zero
    for an event that cannot.

    A likelihood other than the one that was sampled is refused, here and in the functions like
    this. ``other_likelihood=True`` applies the draws to it all the same, as for new events.
    """
    require_events(likelihood, "Reweighting")
    core = core_of(likelihood)
    require_component(core, component)
    sets = parameter_draws(likelihood, result, draws, other_likelihood)
    catalogue = core.catalogue
    totals = shares_of_samples(core, sets, component) if component else _mean_shares(core, sets)
    source = catalogue.groups[0].source
    events = {}
    for index, (name, weights) in enumerate(
        zip(catalogue.names, np.split(totals, source.starts[1:]))
    ):
        table = source.read(index, 0, len(weights)).columns
        events[name] = Reweighted(table.get(BARE, table), weights / (weights.sum() or 1))
    return events


def _mean_shares(core: Core, sets: Flat) -> np.ndarray:
    count = len(sets.reals)
    passes = Passes(core, sets)
    ones = [np.ones((count, len(groups.normalisers))) for groups in core.catalogue.groups]
    means, _ = passes.mean_shares(core.diagnostics(sets), ones, np.arange(count), passes.blank())
    return core.host.placement.packings[0].unpack(_distributed.to_host(means[0])).astype(float)


def variance_advice(
    likelihood: Likelihood, result: xr.DataTree, *, draws: int = 100, other_likelihood: bool = False
) -> xr.Dataset:
    """The events and the injections along ``source``, those with most variance first.

    ``variance`` and ``n_eff`` are means over draws. ``cut_by_doubling`` is the share of the whole
    variance that twice the ``samples`` would remove, and ``cut_per_sample`` is what one more
    would remove, which ranks the sources when every sample costs the same.
    """
    require_events(likelihood, "Advice on the variance")
    sets = parameter_draws(likelihood, result, draws, other_likelihood)
    d = core_of(likelihood).diagnostics(sets)
    counts = core_of(likelihood).catalogue.counts
    names = [*d.names, INJECTIONS][: len(counts)]
    variance = np.append(d.event_variance.mean(axis=0), d.selection_variance.mean())[: len(counts)]
    variance = np.maximum(variance, 0)
    columns = {
        "samples": counts,
        "n_eff": np.append(d.event_n_eff.mean(axis=0), d.selection_n_eff.mean())[: len(counts)],
        "variance": variance,
        "cut_by_doubling": variance / 2 / (variance.sum() or 1),
        "cut_per_sample": variance / (counts + 1),
    }
    advice = xr.Dataset({name: ("source", x) for name, x in columns.items()}, {"source": names})
    return advice.isel(source=np.argsort(-variance, kind="stable"))
