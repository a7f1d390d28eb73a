"""Merger rates, from the integrals of any model in the source frame."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import gammaincinv

from .._data.params import Flat
from .._likelihood import Likelihood, core_of
from ._coordinates import UNITS
from ._cosmology import Cosmology, cosmology_of
from ._redshift import RATE_UNIT

if TYPE_CHECKING:
    from ..analysis import Curve
    from ..analysis._draws import Drawn
    from ..analysis._population import Population

_AXES = {
    "dR/dm1": ("mass_1_source", f"{RATE_UNIT} Msun^-1"),
    "dR/dq": ("mass_ratio", RATE_UNIT),
}
_NEAREST, _QUOTED_REDSHIFT = 1e-4, 0.2
_REACH = 0.999
"""The events are taken to reach the redshift below which that share of their samples lie."""


@dataclasses.dataclass(frozen=True, repr=False)
class Rates:
    """For each of some draws of the population."""

    redshift: float
    rate: np.ndarray
    """At that redshift, in ``unit``."""
    curves: "dict[str, Curve]"
    """``"R(z)"``, and at that redshift ``"dR/dm1"`` and ``"dR/dq"`` for a model that has them.

    A curve's ``integral(low, high)`` is the rate within a range."""
    labels: dict[str, tuple[str, str]]
    """Each curve's column, and its quantity with the unit, as ``plot_curves`` takes them."""
    unit: str = RATE_UNIT

    def __repr__(self) -> str:
        low, median, high = np.quantile(self.rate, [0.05, 0.5, 0.95])
        return (
            f"The merger rate at redshift {self.redshift:g} is {median:.3g} {self.unit} "
            f"({low:.3g} to {high:.3g} at 90%)."
        )


def merger_rates(
    likelihood: Likelihood,
    result: "Drawn",
    *,
    redshift: float,
    cosmology: Cosmology | str = "Planck15",
    draws: int = 400,
    component: str | None = None,
    other_likelihood: bool = False,
) -> Rates:
    """The rates of any model with a ``redshift`` column, in either form of the likelihood.

    The injections' time must be in years, and ``cosmology`` the one that the model uses. With a
    ``component`` they are that subpopulation's part, so that the parts add up for each draw.
    """
    from ..analysis._curves import population_of

    if not 0 <= redshift < np.inf:
        raise ValueError(f"redshift is {redshift}. Give zero or more.")
    options = ["redshift"], other_likelihood, component
    population = population_of(likelihood, result, draws, None, *options)
    mergers = _mergers_a_year(likelihood, result, population.sets, not other_likelihood)
    return _rates_from(population, mergers, redshift, cosmology)


def quoted_rates(
    population: "Population", likelihood: Likelihood, result: "Drawn", cosmology: Any
) -> Rates | None:
    """At the redshift that the catalogues quote, if it is of binaries and has a rate."""
    formula = core_of(likelihood).formula
    has_rate = formula.has_injections and (formula.poisson or formula.event_term is None)
    if not (has_rate and {"redshift", "mass_1_source"} <= population.edges.keys()):
        return None
    mergers = _mergers_a_year(likelihood, result, population.sets, is_sampled=True)
    return _rates_from(population, mergers, _QUOTED_REDSHIFT, cosmology or "Planck15")


def _rates_from(
    population: "Population",
    mergers: np.ndarray,
    redshift: float,
    cosmology: Cosmology | str,
) -> Rates:
    from ..analysis._curve import Curve, Meaning
    from ..analysis._curves import slice_at

    def per_volume(z: Any) -> Any:
        return mergers[:, None] * (1 + z) * np.exp(-cosmology_of(cosmology).log_comoving_volume(z))

    # Both the density and the volume vanish at redshift 0, and their ratio does not.
    z = max(redshift, _NEAREST)
    grid = np.union1d(np.maximum(population.grid("redshift"), _NEAREST), [_NEAREST, z])
    rates = population.density({"redshift": grid}) * per_volume(grid)
    of_events = np.quantile(population.samples_of_events["redshift"], _REACH)
    of_model = grid[(rates > 0).any(axis=0)].max(initial=0)
    reach = 0.0, float(max(min(of_events, of_model), z))
    meanings = {"R(z)": Meaning("redshift", f"R(z) ({RATE_UNIT})", "", True, reach, redshift)}
    curves = {"R(z)": Curve(grid, rates)}
    for name, (column, unit) in _AXES.items():
        if column in population.edges:
            x, density = slice_at(population, column, {"redshift": z})
            curves[name] = Curve(x, density * per_volume(np.array([z])))
            quantity = f"{name} at z = {redshift:g} ({unit})"
            meanings[name] = Meaning(column, quantity, UNITS.get(column, ""))
    return Rates(
        redshift,
        rates[:, np.searchsorted(grid, z)],
        {name: curve.meant(meanings[name]) for name, curve in curves.items()},
        {name: (meaning.column, meaning.quantity) for name, meaning in meanings.items()},
    )


def _mergers_a_year(
    likelihood: Likelihood, result: "Drawn", sets: Flat, is_sampled: bool
) -> np.ndarray:
    """What turns the model into a density of mergers in a year."""
    from ..analysis._draws import NotApplicable, log_selections

    core = core_of(likelihood)
    draws = len(sets.reals)
    if core.formula.poisson:
        return np.ones(draws)
    if (found := core.catalogue.injections) is None or core.formula.event_term is not None:
        raise NotApplicable(
            "A rate needs injections and their time, and with an event_term the Poisson form."
        )
    # The counts' quantiles in a shuffled order have less noise than independent draws.
    counts = gammaincinv(core.formula.events, (np.arange(draws) + 0.5) / draws)
    exposure = np.exp(log_selections(likelihood, result, sets, is_sampled)) * found.time
    return np.random.default_rng(0).permutation(counts) / exposure
