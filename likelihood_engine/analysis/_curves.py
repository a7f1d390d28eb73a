"""The population's density in one column or two, with the other columns integrated out."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from .._data.tables import BARE, Columns, describe
from .._engine import freeze
from .._likelihood import Likelihood, Populations, core_of
from .._messages import choices, listing
from .._store.result import draw_numbers
from ._draws import NotApplicable, parameter_draws, require_events, typical_samples
from ._marginals import Marginals

Ranges = Mapping[str, tuple[float, float]]
Derived = Callable[[Any], Any]
_SIDE, _DERIVED_BINS = 64, 96


def _band(values: np.ndarray, probability: float) -> np.ndarray:
    return np.quantile(values, [(1 - probability) / 2, 0.5, (1 + probability) / 2], axis=0)


class Curve(NamedTuple):
    x: np.ndarray
    density: np.ndarray
    """``(draws, len(x))``."""

    def band(self, probability: float = 0.9) -> np.ndarray:
        """The lower edge, the median and the upper edge of a pointwise credible band."""
        return _band(self.density, probability)

    def at(self, x: ArrayLike) -> np.ndarray:
        """For each draw, the density there."""
        return np.array([np.interp(np.asarray(x), self.x, row) for row in self.density])

    def integral(self, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        """For each draw, the area between two values."""
        if not low <= high:
            raise ValueError(f"The range is from {low} to {high}. Give the lower end first.")
        edges, running = _running(self)
        return np.array([np.diff(np.interp([low, high], edges, row))[0] for row in running])

    def percentile(self, percent: ArrayLike) -> np.ndarray:
        """For each draw, the value below which that percentage of the population lies."""
        if not np.all((np.asarray(percent) > 0) & (np.asarray(percent) < 100)):
            raise ValueError(f"percent is {percent!s}. Give a number between 0 and 100.")
        edges, running = _running(self)
        return np.array(
            [np.interp(np.asarray(percent) / 100 * row[-1], row, edges) for row in running]
        )


def _cells(x: np.ndarray) -> np.ndarray:
    """The edges of the cells that a curve's points stand for."""
    x = np.concatenate([[2 * x[0] - x[1]], x, [2 * x[-1] - x[-2]]])
    return (x[1:] + x[:-1]) / 2


def _running(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """The cells' edges, and the area up to each."""
    edges = _cells(curve.x)
    return edges, np.pad(np.cumsum(curve.density * np.diff(edges), axis=1), [(0, 0), (1, 0)])


def evenly_spaced(curve: Curve, points: int) -> Curve:
    """The means over equal cells of the same range, so that plain sums give its areas."""
    edges, running = _running(curve)
    cells = np.linspace(edges[0], edges[-1], points + 1)
    areas = np.diff([np.interp(cells, edges, row) for row in running])
    return Curve((cells[1:] + cells[:-1]) / 2, areas / np.diff(cells))


class Surface(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    density: np.ndarray
    """``(draws, len(x), len(y))``."""

    def band(self, probability: float = 0.9) -> np.ndarray:
        """As for a ``Curve``."""
        return _band(self.density, probability)


def marginals_of(
    likelihood: Likelihood,
    result: xr.DataTree,
    draws: int,
    ranges: Ranges | None,
    asked: Any = (),
    other_likelihood: bool = False,
) -> Marginals:
    require_events(likelihood, "A population curve")
    core = core_of(likelihood)
    ranges = ranges or {}
    sets = parameter_draws(likelihood, result, draws, other_likelihood)
    if per_event := [name for name in core.columns if name in core.catalogue.groups[0].data]:
        raise NotApplicable(
            f"There are no population curves, as each event has its own {listing(per_event)}."
        )
    columns = typical_samples(core)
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
    return Marginals(Populations(core.subset_program.weighers[0], sets), columns, ranges)


def curves_from(marginals: Marginals) -> dict[str, Curve]:
    grids = {name: marginals.grid(name) for name in marginals.edges}
    return {name: Curve(x, marginals.density({name: x})) for name, x in grids.items()}


def derived_curve(marginals: Marginals, name: str, function: Derived) -> Curve:
    """The density of a function of one sample."""

    def on(points: Columns) -> np.ndarray:
        values = np.asarray(jax.jit(jax.vmap(function))(points.get(BARE, points)), float)
        if values.ndim != 1 or not np.isfinite(values).all() or not np.ptp(values):
            raise NotApplicable(
                f"There is no curve of {name!r}. Its function must give one finite number, which "
                "varies, everywhere within the columns' ranges."
            )
        return values

    columns = sorted(marginals.edges)
    try:
        used = freeze(
            lambda *x: function(x[0] if BARE in columns else dict(zip(columns, x))),
            *[jnp.zeros(())] * len(columns),
        ).inputs_used()
    except KeyError as error:
        raise NotApplicable(
            f"There is no curve of {name!r}, as it needs {error.args[0]!r}, which the model does "
            f"not use. {choices(error.args[0], columns)}"
        ) from error
    if not isinstance(used, set) or not used:
        raise NotApplicable(f"There is no curve of {name!r}. Give a function of the sample.")
    values, below = marginals.below(on, {columns[index] for index in used})
    # The bins are half even, and half of equal shares of the population.
    shares = (below / below[:, -1:]).mean(axis=0)
    blend = (values - values[0]) / np.ptp(values) + np.nan_to_num(shares)
    edges = np.unique(np.interp(np.linspace(0, blend[-1], _DERIVED_BINS + 1), blend, values))
    cells = _cells(x := (edges[1:] + edges[:-1]) / 2)
    return Curve(x, np.diff([np.interp(cells, values, row) for row in below]) / np.diff(cells))


def population_curves(
    likelihood: Likelihood,
    result: xr.DataTree,
    *,
    draws: int = 100,
    ranges: Ranges | None = None,
    derived: Mapping[str, Derived] | None = None,
    other_likelihood: bool = False,
) -> dict[str, Curve]:
    """The intrinsic density of each column that the model uses, for that many draws.

    A column is drawn and integrated over its entry in ``ranges``, or else over the model's own
    support. On a side where the density never dies out, it ends with the samples.

    ``derived`` names further quantities, each a function of one sample as the model takes it.
    """
    marginals = marginals_of(likelihood, result, draws, ranges, (), other_likelihood)
    further = {name: derived_curve(marginals, name, x) for name, x in (derived or {}).items()}
    return curves_from(marginals) | further


def joint_density(
    likelihood: Likelihood,
    result: xr.DataTree,
    x: str,
    y: str,
    *,
    draws: int = 100,
    ranges: Ranges | None = None,
    other_likelihood: bool = False,
) -> Surface:
    """The density in the two columns of those names. See ``population_curves``."""
    if x == y:
        raise ValueError(f"Both columns are {x!r}. Name two, or use population_curves.")
    marginals = marginals_of(likelihood, result, draws, ranges, (x, y), other_likelihood)
    grids = [marginals.grid(name, _SIDE) for name in (x, y)]
    points = dict(zip((x, y), (grid.ravel() for grid in np.meshgrid(*grids, indexing="ij"))))
    return Surface(grids[0], grids[1], marginals.density(points).reshape(-1, _SIDE, _SIDE))


def slice_at(marginals: Marginals, column: str, given: Mapping[str, float]) -> Curve:
    """The joint density of a column and the given ones, along the first."""
    x = marginals.grid(column)
    fixed = {name: np.full(len(x), float(value)) for name, value in given.items()}
    return Curve(x, marginals.density(fixed | {column: x}))


def conditional_density(
    likelihood: Likelihood,
    result: xr.DataTree,
    column: str,
    *,
    given: Mapping[str, float],
    draws: int = 100,
    ranges: Ranges | None = None,
    other_likelihood: bool = False,
) -> Curve:
    """A column's normalised density where others have those values, or NaN if no source has."""
    if column in given:
        raise ValueError(f"{column!r} is both the column and given. Give other columns' values.")
    marginals = marginals_of(likelihood, result, draws, ranges, (column, *given), other_likelihood)
    curve = slice_at(marginals, column, given)
    with np.errstate(invalid="ignore"):
        return curve._replace(density=curve.density / curve.integral()[:, None])


def with_curves(
    result: xr.DataTree,
    curves: Mapping[str, Curve],
    labels: Mapping[str, tuple[str, str]] | None = None,
) -> xr.DataTree:
    """A copy of the result that holds these curves too, and so writes them with itself.

    ``labels`` has the column and the quantity of each curve that is no plain density.
    """
    known = stored_labels(result) | dict(labels or {})
    variables = {}
    coords = dict[str, Any]()
    # A name may hold a slash, as dR/dq does, and the name of a variable in a file may not.
    for index, (name, curve) in enumerate((stored_curves(result) | dict(curves)).items()):
        attrs = {"long_name": name} | dict(zip(("column", "quantity"), known.get(name, ())))
        variables[f"curve_{index}"] = (f"sample_{index}", f"x_{index}"), curve.density, attrs
        coords |= {
            f"x_{index}": curve.x,
            f"sample_{index}": draw_numbers(result, len(curve.density)),
        }
    copy = result.copy()
    copy["curves"] = xr.DataTree(xr.Dataset(variables, coords))
    return copy


def stored_variables(result: xr.DataTree) -> dict[str, xr.DataArray]:
    variables = result["curves"].data_vars.values() if "curves" in result else ()
    return {variable.attrs["long_name"]: variable for variable in variables}


def stored_curves(result: xr.DataTree) -> dict[str, Curve]:
    """Those that ``with_curves`` or the command line has put into a result."""
    return {
        name: Curve(x[x.dims[1]].values, x.values) for name, x in stored_variables(result).items()
    }


def stored_labels(result: xr.DataTree) -> dict[str, tuple[str, str]]:
    attrs = {name: variable.attrs for name, variable in stored_variables(result).items()}
    return {name: (x["column"], x["quantity"]) for name, x in attrs.items() if "column" in x}
