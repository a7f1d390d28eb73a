"""The population's density in each column, with the other columns integrated out.

The integrals go through the engine: each grid point is an event whose samples are quadrature
points in the other columns.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.integrate import cumulative_trapezoid
from scipy.stats import qmc

from .._data import Events
from .._data.tables import BARE, Columns, describe
from .._likelihood import Likelihood, core_of
from .._messages import choices, listing
from ._draws import NotApplicable, diagnostics_of, parameter_draws, require_events, used_columns

_GRID, _QUADRATURE_POINTS, _BINS, _ROUGH_DRAWS = 100, 1024, 16, 16


class Curve(NamedTuple):
    x: np.ndarray
    density: np.ndarray
    """``(draws, len(x))``."""

    def band(self, probability: float = 0.9) -> np.ndarray:
        """The lower edge, the median and the upper edge of a pointwise credible band."""
        return np.quantile(
            self.density, [(1 - probability) / 2, 0.5, (1 + probability) / 2], axis=0
        )


def population_curves(
    likelihood: Likelihood,
    result: xr.DataTree,
    *,
    draws: int = 100,
    ranges: Mapping[str, tuple[float, float]] | None = None,
) -> dict[str, Curve]:
    """The intrinsic density of each column that the model uses, for that many draws.

    Each column is drawn and integrated over its entry in ``ranges``, or else over the range of
    the samples and injections. Population outside those ranges is left out.
    """
    require_events(likelihood, "A population curve")
    core = core_of(likelihood)
    if own := [name for name in core.columns if name in core.catalogue.groups[0].data]:
        raise NotApplicable(
            f"There are no population curves, as each event has its own {listing(own)}."
        )
    columns, ranges = used_columns(likelihood), ranges or {}
    if lacking := [name for name in core.columns if name not in columns]:
        raise NotApplicable(
            f"There are no population curves, as the injections lack {listing(lacking)}."
        )
    for name in ranges:
        if name not in columns:
            raise ValueError(
                f"ranges has {name!r}, which the model does not use. {choices(name, columns)}"
            )
    for name, values in columns.items():
        if values.ndim > 1 or values.dtype.kind != "f" or np.ptp(values) == 0:
            raise NotApplicable(
                f"Curves need continuous scalar columns, and {describe(name)} is not one."
            )
    if not columns:
        raise NotApplicable("Curves need a model that uses a column.")
    edges = {name: _bin_edges(values, ranges.get(name)) for name, values in columns.items()}
    grids = {name: _spread((np.arange(_GRID) + 0.5) / _GRID, x)[0] for name, x in edges.items()}
    sets = parameter_draws(likelihood, result, draws)
    if len(columns) > 1:
        # Selection puts the samples far from the population, so a first pass finds where it is.
        rough = _integrate(likelihood, sets[:: -(-len(sets) // _ROUGH_DRAWS)], grids, edges)
        edges = {name: _following(rough[name], edges[name]) for name in columns}
    return _integrate(likelihood, sets, grids, edges)


def _integrate(
    likelihood: Likelihood, sets: list[Any], grids: Columns, edges: Columns
) -> dict[str, Curve]:
    count = _QUADRATURE_POINTS if len(grids) > 1 else 1
    unit = qmc.Sobol(len(grids), seed=0).random(count).T
    points = {name: _spread(u, edges[name]) for name, u in zip(grids, unit)}
    # The model may name columns that do not affect it.
    example = core_of(likelihood).catalogue.read(0, 0, 1)
    table = {name: np.repeat(x, count, axis=0) for name, x in example.items()}
    table |= {name: values for name, (values, _) in points.items()}
    tables, priors = [], []
    for name, grid in grids.items():
        tables += [table | {name: np.full(count, x)} for x in grid]
        priors += [sum(logs for other, (_, logs) in points.items() if other != name)] * _GRID
    events = Events([table.get(BARE, table) for table in tables], log_ref_prior=priors)
    on_grid = core_of(likelihood).on(events)
    densities = np.exp(diagnostics_of(on_grid, sets).event_log_likelihood)
    parts = np.split(densities, len(grids), axis=1)
    return {name: Curve(grid, part) for (name, grid), part in zip(grids.items(), parts)}


def _following(curve: Curve, edges: np.ndarray) -> np.ndarray:
    """Bins that hold equal shares of the population, blended with a little of the old ones."""
    x = np.concatenate([edges[:1], curve.x, edges[-1:]])
    mass = cumulative_trapezoid(np.pad(curve.density.mean(axis=0), 1, mode="edge"), x, initial=0)
    old = np.interp(x, edges, np.linspace(0, 1, len(edges)))
    blend = 0.1 * old + 0.9 * (mass / mass[-1] if mass[-1] > 0 else old)
    return np.interp(np.linspace(0, 1, 4 * _BINS + 1), blend, x)


def _bin_edges(values: np.ndarray, limits: tuple[float, float] | None) -> np.ndarray:
    """Bins that follow the samples, but leave no part of the range without points."""
    low, high = limits or (values.min(), values.max())
    quantiles = np.quantile(np.clip(values, low, high), np.linspace(0, 1, _BINS + 1))
    return np.unique(np.concatenate([quantiles, np.linspace(low, high, _BINS // 2 + 1)]))


def _spread(unit: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points with the same probability in each bin, and the log of their density."""
    bins, widths = len(edges) - 1, np.diff(edges)
    which = np.minimum(unit * bins, bins - 1).astype(int)
    return edges[which] + (unit * bins - which) * widths[which], -np.log(bins * widths[which])
