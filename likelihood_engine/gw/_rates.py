"""Merger rates, from the integrals of any model in the source frame."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import gammaincinv

from .._data.params import Flat
from .._likelihood import Likelihood, core_of
from ._cosmology import Cosmology, cosmology_of
from ._redshift import RATE_UNIT

if TYPE_CHECKING:
    from ..analysis import Curve

_AXES = {
    "dR/dm1": ("mass_1_source", f"{RATE_UNIT} Msun^-1"),
    "dR/dq": ("mass_ratio", RATE_UNIT),
}
_NEAREST, _QUOTED_REDSHIFT = 1e-4, 0.2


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
    result: Any,
    *,
    redshift: float,
    cosmology: Cosmology | str = "Planck15",
    draws: int = 400,
    other_likelihood: bool = False,
) -> Rates:
    """The rates of any model with a ``redshift`` column, in either form of the likelihood.

    The injections' time must be in years, and ``cosmology`` the one that the model uses.
    """
    from ..analysis._curves import marginals_of

    marginals = marginals_of(likelihood, result, draws, None, ["redshift"], other_likelihood)
    return _rates_from(marginals, likelihood, redshift, cosmology)


def quoted_rates(marginals: Any, likelihood: Likelihood, cosmology: Any) -> Rates | None:
    """At the redshift that the catalogues quote, if it is of binaries and has a rate."""
    formula = core_of(likelihood).formula
    has_rate = formula.has_injections and (formula.poisson or formula.event_term is None)
    if has_rate and {"redshift", "mass_1_source"} <= marginals.edges.keys():
        return _rates_from(marginals, likelihood, _QUOTED_REDSHIFT, cosmology or "Planck15")
    return None


def _rates_from(
    marginals: Any, likelihood: Likelihood, redshift: float, cosmology: Cosmology | str
) -> Rates:
    from ..analysis._curves import Curve, slice_at

    if not 0 <= redshift < np.inf:
        raise ValueError(f"redshift is {redshift}. Give zero or more.")
    mergers = _mergers_a_year(likelihood, marginals.populations.sets)[:, None]

    def per_volume(z: Any) -> Any:
        return mergers * (1 + z) * np.exp(-cosmology_of(cosmology).log_comoving_volume(z))

    # Both the density and the volume vanish at redshift 0, and their ratio does not.
    z, grid = np.array([max(redshift, _NEAREST)]), marginals.grid("redshift")
    grid = np.append(_NEAREST, grid[grid > _NEAREST])
    rates = marginals.density({"redshift": np.append(z, grid)}) * per_volume(np.append(z, grid))
    curves = {"R(z)": Curve(grid, rates[:, 1:])}
    labels = {"R(z)": ("redshift", f"R(z) ({RATE_UNIT})")}
    for name, (column, unit) in _AXES.items():
        if column in marginals.edges:
            x, density = slice_at(marginals, column, {"redshift": z[0]})
            curves[name] = Curve(x, density * per_volume(z))
            labels[name] = column, f"{name} at z = {redshift:g} ({unit})"
    return Rates(redshift, rates[:, 0], curves, labels)


def _mergers_a_year(likelihood: Likelihood, sets: Flat) -> np.ndarray:
    """What turns the model into a density of mergers in a year."""
    from ..analysis._draws import NotApplicable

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
    summary, _ = core.evaluate(sets, core.has_few_terms)
    exposure = np.exp(summary.log_selection.astype(float)) * found.time
    return np.random.default_rng(0).permutation(counts) / exposure
