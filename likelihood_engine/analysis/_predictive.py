"""Observed events against those that the inferred population would let us detect."""

from typing import NamedTuple

import jax
import numpy as np
import xarray as xr
from scipy.integrate import cumulative_trapezoid

from .._likelihood import Likelihood, core_of
from .._posterior import key_numbers
from ._curves import population_curves
from ._draws import NotApplicable, normalised_weights, parameter_draws, require_events, used_columns


class Prediction(NamedTuple):
    """Two catalogues for each draw of the population, as ``(draws, events)`` arrays."""

    observed: np.ndarray
    """One reweighted sample of each event."""
    predicted: np.ndarray
    """As many detectable sources."""


def predictive_check(
    likelihood: Likelihood, result: xr.DataTree, *, key: jax.Array, draws: int = 100
) -> dict[str, Prediction]:
    """Catalogues in each column. A model that fits gives both kinds the same distribution."""
    require_events(likelihood, "The predictive check")
    if core_of(likelihood).formula.event_term is not None:
        raise NotApplicable(
            "There is no predictive check, since with an event_term an event need not come from "
            "the population."
        )
    if core_of(likelihood).formula.selection_function is not None:
        raise NotApplicable(
            "A selection function does not say which sources are detectable. Give Injections."
        )
    random, catalogue = np.random.default_rng(key_numbers(key)), core_of(likelihood).catalogue
    events, ends = len(catalogue.events), np.cumsum(catalogue.counts)
    # Each table's weights sum to 1, so table i owns the range [i, i + 1) of their running sum.
    tables = np.concatenate(
        [np.arange(events), np.full(events if catalogue.injections else 0, events)]
    )
    picks = []
    for params in parameter_draws(likelihood, result, draws):
        running = np.cumsum(normalised_weights(likelihood, params))
        chosen = np.searchsorted(running, tables + random.uniform(size=len(tables)))
        picks.append(np.clip(chosen, (ends - catalogue.counts)[tables], ends[tables] - 1))
    drawn = {name: values[np.array(picks)] for name, values in used_columns(likelihood).items()}
    if catalogue.injections is not None:
        return {name: Prediction(x[:, :events], x[:, events:]) for name, x in drawn.items()}

    def from_curve(x: np.ndarray, density: np.ndarray) -> np.ndarray:
        running = cumulative_trapezoid(density, x, initial=0)
        return np.interp(random.uniform(0, running[-1], events), running, x)

    return {
        name: Prediction(drawn[name], np.array([from_curve(curve.x, row) for row in curve.density]))
        for name, curve in population_curves(likelihood, result, draws=draws).items()
    }
