"""The population's density in one column or two, with the other columns integrated out."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._data.tables import BARE, Columns, describe
from .._engine import freeze, quick_jit
from .._likelihood import Likelihood, core_of
from .._messages import choices, listing
from ._curve import Curve, Surface, cells_of
from ._draws import (
    Drawn,
    NotApplicable,
    joined_tables,
    parameter_draws,
    require_events,
    typical_samples,
)
from ._population import Population, require_component

Ranges = Mapping[str, tuple[float, float]]
Derived = Callable[[Any], Any]
_SIDE = 64
_DERIVED_BINS = 96


def population_of(
    likelihood: Likelihood,
    result: Drawn,
    draws: int,
    ranges: Ranges | None = None,
    asked: Iterable[str] = (),
    other_likelihood: bool = False,
    component: str | None = None,
) -> Population:
    require_events(likelihood, "A population curve")
    core = core_of(likelihood)
    require_component(core, component)
    ranges = ranges or {}
    sets = parameter_draws(likelihood, result, draws, other_likelihood)
    if per_event := [name for name in core.columns if name in core.catalogue.groups[0].data]:
        raise NotApplicable(
            f"There are no population curves, as each event has its own {listing(per_event)}."
        )
    samples = typical_samples(core)
    columns = joined_tables(samples)
    if lacking := [name for name in core.columns if name not in columns]:
        raise NotApplicable(
            f"There are no population curves, as the injections lack {listing(lacking)}."
        )
    for name in [*ranges, *asked]:
        if name not in columns:
            where = "ranges has" if name in ranges else "This needs"
            raise NotApplicable(
                f"{where} {name!r}, which the model does not use. {choices(name, columns)}"
            )
    for name, (low, high) in ranges.items():
        if not -np.inf < low < high < np.inf:
            raise ValueError(f"The range of {name!r} is {low} to {high}. Give two rising numbers.")
    for name, values in columns.items():
        if values.ndim > 1 or values.dtype.kind != "f" or np.ptp(values) == 0:
            raise NotApplicable(
                f"Curves need continuous scalar columns, and {describe(name)} is not one."
            )
    if not columns:
        raise NotApplicable("Curves need a model that uses a column.")
    return Population(core, sets, samples, ranges).part(component)


def curves_from(population: Population) -> dict[str, Curve]:
    grids = {name: population.grid(name) for name in population.edges}
    return {name: Curve(x, population.density({name: x})) for name, x in grids.items()}


def _columns_of(function: Derived, name: str, columns: Iterable[str]) -> set[str]:
    """Those that a function of one sample uses."""
    known = sorted(columns)
    try:
        used = freeze(
            lambda *x: function(x[0] if BARE in known else dict(zip(known, x))),
            *[jnp.zeros(())] * len(known),
        ).inputs_used()
    except KeyError as error:
        raise NotApplicable(
            f"There is no curve of {name!r}, as it needs {error.args[0]!r}, which the model does "
            f"not use. {choices(error.args[0], known)}"
        ) from error
    if not isinstance(used, set) or not used:
        raise NotApplicable(f"There is no curve of {name!r}. Give a function of the sample.")
    return {known[index] for index in used}


def values_of(function: Derived, points: Columns) -> np.ndarray:
    with jax.set_mesh(None):
        return np.asarray(quick_jit(jax.vmap(function), effort=0)(points.get(BARE, points)), float)


def derived_curves(population: Population, name: str, function: Derived) -> dict[str | None, Curve]:
    """The density of a function of one sample: under None the whole, and then each component."""

    def on(points: Columns) -> np.ndarray:
        values = values_of(function, points)
        if values.ndim != 1 or not np.isfinite(values).all() or not np.ptp(values):
            raise NotApplicable(
                f"There is no curve of {name!r}. Its function must give one finite number, which "
                "varies, everywhere within the columns' ranges."
            )
        return values

    values, parts = population.below(on, _columns_of(function, name, population.edges))
    parts = {None: np.sum(list(parts.values()), axis=0)} | parts
    # The bins are half even, and half of equal shares of the population.
    shares = (parts[None] / parts[None][:, -1:]).mean(axis=0)
    blend = (values - values[0]) / np.ptp(values) + np.nan_to_num(shares)
    edges = np.unique(np.interp(np.linspace(0, blend[-1], _DERIVED_BINS + 1), blend, values))
    cells = cells_of(x := (edges[1:] + edges[:-1]) / 2)
    return {
        part: Curve(x, np.diff([np.interp(cells, values, row) for row in below]) / np.diff(cells))
        for part, below in parts.items()
    }


def population_curves(
    likelihood: Likelihood,
    result: Drawn,
    *,
    draws: int = 100,
    ranges: Ranges | None = None,
    derived: Mapping[str, Derived] | None = None,
    component: str | None = None,
    other_likelihood: bool = False,
) -> dict[str, Curve]:
    """The intrinsic density of each column that the model uses, for that many draws.

    A column is drawn and integrated over its entry in ``ranges``, or else over the model's own
    support. On a side where the density never dies out, it ends with the samples.

    Args:
        result: Or a DataFrame or a dict of draws.
        derived: Further quantities by name, each a function of one sample as the model takes it.
        component: Only that subpopulation's part. The parts have one grid, and add up to the whole.
    """
    population = population_of(likelihood, result, draws, ranges, (), other_likelihood, component)
    further = {
        name: derived_curves(population, name, function)[component]
        for name, function in (derived or {}).items()
    }
    return curves_from(population) | further


def joint_density(
    likelihood: Likelihood,
    result: Drawn,
    x: str,
    y: str,
    *,
    draws: int = 100,
    ranges: Ranges | None = None,
    component: str | None = None,
    other_likelihood: bool = False,
) -> Surface:
    """The density in the two columns of those names. See ``population_curves``."""
    if x == y:
        raise ValueError(f"Both columns are {x!r}. Name two, or use population_curves.")
    names = x, y
    population = population_of(
        likelihood, result, draws, ranges, names, other_likelihood, component
    )
    grids = [population.grid(name, _SIDE) for name in names]
    points = dict(zip(names, (grid.ravel() for grid in np.meshgrid(*grids, indexing="ij"))))
    return Surface(grids[0], grids[1], population.density(points).reshape(-1, _SIDE, _SIDE))


def slice_at(population: Population, column: str, given: Mapping[str, float]) -> Curve:
    """The joint density of a column and the given ones, along the first."""
    x = population.grid(column)
    fixed = {name: np.full(len(x), float(value)) for name, value in given.items()}
    return Curve(x, population.density(fixed | {column: x}))


def conditional_density(
    likelihood: Likelihood,
    result: Drawn,
    column: str,
    *,
    given: Mapping[str, float],
    draws: int = 100,
    ranges: Ranges | None = None,
    component: str | None = None,
    other_likelihood: bool = False,
) -> Curve:
    """A column's normalised density where others have those values, or NaN if no source has."""
    if column in given:
        raise ValueError(f"{column!r} is both the column and given. Give other columns' values.")
    names = column, *given
    population = population_of(
        likelihood, result, draws, ranges, names, other_likelihood, component
    )
    x, density = slice_at(population, column, given)
    totals = slice_at(population.part(None), column, given).integral()
    with np.errstate(invalid="ignore"):
        return Curve(x, density / totals[:, None])
