"""Observed events against those that the inferred population would let us detect."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr
from scipy.integrate import cumulative_trapezoid

from .._likelihood import Likelihood, core_of
from .._messages import choices
from .._posterior import key_numbers
from ._catalogues import drawn_columns
from ._curves import Derived, population_curves, values_of
from ._draws import NotApplicable, require_events


class Prediction(NamedTuple):
    """Two catalogues for each draw of the population, as ``(draws, events)`` arrays."""

    observed: np.ndarray
    """One reweighted sample of each event."""
    predicted: np.ndarray
    """As many detectable sources."""


def predictive_check(
    likelihood: Likelihood,
    result: xr.DataTree,
    *,
    key: jax.Array,
    draws: int = 100,
    derived: Mapping[str, Derived] | None = None,
    other_likelihood: bool = False,
) -> dict[str, Prediction]:
    """Catalogues in each column. A model that fits gives both kinds the same distribution.

    ``derived`` names further quantities, each a function of one sample as the model takes it.
    """
    require_events(likelihood, "The predictive check")
    random = np.random.default_rng(key_numbers(key))
    drawn = drawn_columns(likelihood, result, random, draws, other_likelihood)
    return predictions_from(drawn, likelihood, result, random, derived or {})


def _with_derived(
    drawn: dict[str, np.ndarray], derived: Mapping[str, Derived]
) -> dict[str, np.ndarray]:
    further = {}
    for name, function in derived.items():
        samples = {n: x.reshape(-1, *x.shape[2:]) for n, x in drawn.items()}
        try:
            values = values_of(function, samples)
        except KeyError as error:
            raise NotApplicable(
                f"There is no predictive check of {name!r}, as it needs {error.args[0]!r}, which "
                f"the model does not use. {choices(error.args[0], drawn)}"
            ) from error
        further[name] = values.reshape(*next(iter(drawn.values())).shape[:2], *values.shape[1:])
    return drawn | further


def predictions_from(
    drawn: dict[str, np.ndarray],
    likelihood: Likelihood,
    result: xr.DataTree,
    random: np.random.Generator,
    derived: Mapping[str, Derived],
) -> dict[str, Prediction]:
    if core_of(likelihood).formula.event_term is not None:
        raise NotApplicable(
            "There is no predictive check, since with an event_term an event need not come from "
            "the population."
        )
    if core_of(likelihood).formula.selection_function is not None:
        raise NotApplicable(
            "A selection function does not say which sources are detectable. Give Injections."
        )
    catalogue = core_of(likelihood).catalogue
    events = len(catalogue.events)
    drawn = _with_derived(drawn, derived)
    draws = max(map(len, drawn.values()), default=1)
    if catalogue.injections is not None:
        return {name: Prediction(x[:, :events], x[:, events:]) for name, x in drawn.items()}

    def from_curve(x: np.ndarray, density: np.ndarray) -> np.ndarray:
        running = cumulative_trapezoid(density, x, initial=0)
        return np.interp(random.uniform(0, running[-1], events), running, x)

    # The pair has been checked for the drawn columns.
    curves = population_curves(
        likelihood, result, draws=draws, derived=derived, other_likelihood=True
    )
    return {
        name: Prediction(drawn[name], np.array([from_curve(curve.x, row) for row in curve.density]))
        for name, curve in curves.items()
    }
