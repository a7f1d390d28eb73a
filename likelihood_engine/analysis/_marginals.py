"""The integral of a model over some of its columns.

Columns that the model ties together form a group, and groups are integrated apart. The standard
gravitational-wave models then need no integral of more than two dimensions.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import logsumexp, softmax
from scipy.stats import qmc

from .._data.tables import Columns
from .._likelihood import Populations
from ._draws import NotApplicable
from ._quadrature import PILOTS, along_a_curve, log_integrals, midpoints, nested_midpoints
from ._support import BINS, equal_shares, first_edges, limits_of, sides_of

_POINTS_IN_ONE = 1024
_POINTS_IN_TWO = 4096
_MOST_POINTS = 8192
"""By the dimensions of an integral. Each is a multiple of ``BINS``."""
_IN_ONE = 0.003
_IN_MORE = 0.005
_OF_A_CELL = 0.15
"""The relative errors that fewer points may add, by the dimensions of an integral. The last is for
a cell of a derived curve, whose bins each hold several, and is about the noise that it has anyway.
"""
_CELLS = 512
_TRIED = 1024
_PAIRS = 64
_PARENT_BINS = 64
_BACKGROUNDS = 6
_LINES = 32


def spread(unit: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points with the same probability in each bin, and the log of their density."""
    bins = len(edges) - 1
    widths = np.diff(edges)
    which = np.minimum(unit * bins, bins - 1).astype(int)
    return edges[which] + (unit * bins - which) * widths[which], -np.log(bins * widths[which])


class Marginals:
    """For some parameter sets. ``edges`` are each column's bins, of equally many points.

    Args:
        columns: Real samples, which show where to look.
        ranges: Limits that the user has set. Elsewhere the model's own support is found.
    """

    def __init__(
        self,
        populations: Populations,
        columns: Columns,
        ranges: Mapping[str, tuple[float, float]],
    ) -> None:
        self.populations = populations
        self._pilots = populations.spread(PILOTS)
        rows = np.linspace(0, len(next(iter(columns.values()))) - 1, _TRIED).astype(int)
        tried = {
            name: np.clip(x[rows], *ranges.get(name, (None, None))) for name, x in columns.items()
        }
        least = populations.log_densities(tried).min(axis=0)
        # The other groups' columns are held at one sample, which must have weight in every draw.
        self._anchor = {
            name: x[np.argmax(np.nan_to_num(least, nan=-np.inf))] for name, x in tried.items()
        }
        has_weight = np.isfinite(least)
        self._groups = [list(columns)]
        self._ties = set[tuple[str, str]]()
        self._alive = {name: x[has_weight] for name, x in tried.items()}
        self._conditionals: dict[tuple[str, str], np.ndarray] | None = None
        if has_weight.any():
            self._groups = self._tied(self._alive)
        tangled = [name for group in self._groups if len(group) > 2 for name in group]
        sides = {
            name: sides_of(x, functools.partial(self._along, name, tried, name in tangled))
            for name, x in columns.items()
            if name not in ranges
        }
        # A model of some function of several columns often leaves their own bounds unsaid.
        held = {n: [n in tangled and x.lacks_a_bound for x in sides[n]] for n in sides}
        limits = {**ranges, **{name: limits_of(sides[name], held[name]) for name in sides}}
        self.edges = {name: first_edges(x, *limits[name]) for name, x in columns.items()}
        # With several tied columns, a tail can need them all to move at once, which no line does.
        for name in (name for name in tangled if name in sides):
            of_marginal = sides_of(columns[name], functools.partial(self._marginal, name))
            ends = limits[name] + limits_of(of_marginal, held[name])
            self.edges[name] = first_edges(columns[name], min(ends), max(ends))
        # Selection puts the samples far from the population, so rough passes find where it is.
        for _ in range(2):
            self.edges = {name: self._refined(name) for name in columns}
        self._integrals: dict[tuple[Any, ...], np.ndarray] = {}
        self._conditionals = {}

    @property
    def is_slow(self) -> bool:
        """Whether some of its integrals have several dimensions."""
        return max(map(len, self._groups)) > 2

    def _group_of(self, name: str) -> list[str]:
        return next(group for group in self._groups if name in group)

    def _at(self, points: Columns, populations: Populations) -> np.ndarray:
        """``(sets, points)``. Other columns are at the anchor."""
        shape = next(iter(points.values())).shape
        held = {name: np.broadcast_to(value, shape) for name, value in self._anchor.items()}
        return populations.log_densities(held | points)

    def _tied(self, alive: Columns) -> list[list[str]]:
        """Two columns are tied if a change in one alters what a change in the other does."""
        names = list(alive)
        random = np.random.default_rng(0)
        first, second = random.integers(len(alive[names[0]]), size=(2, _PAIRS))
        pairs = list(itertools.combinations(range(len(names)), 2))
        if not pairs:
            return [names]
        changed = [moved for i, j in pairs for moved in ((), (i,), (j,), (i, j))]
        points = {
            name: np.concatenate([alive[name][second if index in x else first] for x in changed])
            for index, name in enumerate(names)
        }
        corners = self._at(points, self._pilots).reshape(-1, len(pairs), 4, _PAIRS)
        straight = corners[:, :, 0] + corners[:, :, 3]
        crossed = corners[:, :, 1] + corners[:, :, 2]
        tolerance = 1e3 * np.finfo(self.populations.dtype).eps
        is_tied = ~np.isclose(straight, crossed, tolerance, tolerance).all(axis=(0, 2))
        self._ties = {(names[i], names[j]) for (i, j), tied in zip(pairs, is_tied) if tied}
        links = np.zeros((len(names),) * 2)
        links[tuple(np.transpose(pairs))] = is_tied
        count, labels = connected_components(links, directed=False)
        return [[name for name, x in zip(names, labels) if x == label] for label in range(count)]

    def _along(self, name: str, tried: Columns, is_tangled: bool, x: np.ndarray) -> np.ndarray:
        """The log density along some lines on which only this column changes."""
        # The columns that are tied to this one take the values of samples at their own extremes.
        group = self._group_of(name)
        known = self._alive if len(self._alive[name]) else tried
        picks = np.unique([find(known[n]) for n in group for find in (np.argmin, np.argmax)])
        picks = np.union1d(
            picks, np.linspace(0, len(known[name]) - 1, _LINES * is_tangled, dtype=int)
        )
        others = {n: np.append(known[n][picks], self._anchor[n]) for n in group if n != name}
        lines = len(picks) + 1 if others else 1
        points = {name: np.tile(x, lines)} | {
            n: np.repeat(others_values, len(x)) for n, others_values in others.items()
        }
        return self._at(points, self.populations).reshape(-1, len(x))

    def _marginal(self, name: str, x: np.ndarray) -> np.ndarray:
        is_a_pair = len(self._group_of(name)) == 2
        return self._over_the_rest({name: x}, self._pilots, BINS if is_a_pair else _POINTS_IN_ONE)

    def _refined(self, name: str) -> np.ndarray:
        """Bins that follow the population, and crowd where its density changes fast."""
        edges = self.edges[name]
        x = spread(midpoints(BINS), edges)[0]
        logs = self._marginal(name, x)
        with np.errstate(invalid="ignore"):
            density = np.nan_to_num(np.exp(logs - logs.max(axis=1, keepdims=True)))
        mass = density * np.diff(edges)
        mass = (mass / np.maximum(mass.sum(axis=1, keepdims=True), 1e-300)).mean(axis=0)

        def change(values: np.ndarray) -> np.ndarray:
            steps = np.pad(np.abs(np.diff(values)).mean(axis=0), 1)
            return steps[1:] + steps[:-1]

        measures = [np.ones(BINS), mass, change(density), change(np.log(density + 1e-4))]
        return equal_shares(edges, measures, [0.35, 0.35, 0.15, 0.15])

    def _over_the_rest(
        self, fixed: Columns, populations: Populations, most: int = _MOST_POINTS
    ) -> np.ndarray:
        """The log integral over the other columns of the groups that ``fixed`` has columns of."""
        free = [
            n for group in self._groups if fixed.keys() & group for n in group if n not in fixed
        ]
        if not free:
            return self._at(fixed, populations)
        count = {1: _POINTS_IN_ONE, 2: _POINTS_IN_TWO}.get(len(free), _MOST_POINTS)
        points, log_density = self._spread_over(free, min(count, most))
        tolerance = _IN_ONE if len(free) == 1 else _IN_MORE

        def at(rows: np.ndarray) -> np.ndarray:
            table = self._anchor | points | {name: x[rows, None] for name, x in fixed.items()}
            return log_integrals(populations, table, log_density, tolerance)

        varying = [values for values in fixed.values() if np.ptp(values)]
        if len(varying) == 1 and (np.diff(varying[0]) > 0).all():
            # Where a curve is smooth, half the spacing leaves a sixteenth of the error.
            return along_a_curve(at, varying[0], 4 * tolerance)
        return at(np.arange(len(next(iter(fixed.values())))))

    def _spread_over(self, free: list[str], count: int) -> tuple[Columns, Any]:
        """Points that cover those columns, and the log of their density."""
        unit: Any = [nested_midpoints(count)]
        if len(free) > 1:
            unit = qmc.Sobol(len(free), seed=0).random(count).T
        # Each column is drawn given an earlier one that it is tied to, the most tied first.
        free.sort(key=lambda name: -sum(name in tie for tie in self._ties))
        points = {}
        drawn = dict[str, np.ndarray]()
        for name, u in zip(free, unit):
            parent = next((x for x in drawn if {(x, name), (name, x)} & self._ties), None)
            log_tilt = 0.0
            if parent is not None and self._conditionals is not None:
                u, log_tilt = self._given(name, parent, u, drawn[parent])
            drawn[name] = u
            x, log_density = spread(u, self.edges[name])
            points[name] = x, log_density + log_tilt
        return {n: x for n, (x, _) in points.items()}, sum((x for _, x in points.values()), 0.0)

    def _given(
        self, name: str, parent: str, u: np.ndarray, of_parent: np.ndarray
    ) -> tuple[Any, Any]:
        """Uniform numbers, moved to where the model puts a column given its parent.

        Returns them with the log of their density. Only the integral's noise rests on the fit.
        """
        assert self._conditionals is not None
        if (name, parent) not in self._conditionals:
            shape = _BACKGROUNDS, _PARENT_BINS, _PARENT_BINS
            picks = np.linspace(0, len(self._alive[name]) - 1, _BACKGROUNDS).astype(int)
            points = {n: x[picks, None, None] for n, x in self._alive.items()}
            points[parent] = spread(midpoints(_PARENT_BINS), self.edges[parent])[0][:, None]
            points[name] = spread(midpoints(_PARENT_BINS), self.edges[name])[0]
            logs = self._at(
                {n: np.broadcast_to(x, shape).ravel() for n, x in points.items()}, self._pilots
            )
            logs = logs.reshape(-1, *shape[1:]) + np.log(
                np.diff(self.edges[name][:: BINS // _PARENT_BINS])
            )
            with np.errstate(invalid="ignore"):
                shares = np.nan_to_num(softmax(logs, axis=2)).sum(axis=0)
            shares = (
                shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-300) + 0.1 / _PARENT_BINS
            )
            self._conditionals[name, parent] = shares / shares.sum(axis=1, keepdims=True)
        # Each row adds up to 1, so one search in the running sum of them all finds every bin.
        shares = self._conditionals[name, parent].ravel()
        running = np.cumsum(shares)
        rows = (of_parent * _PARENT_BINS).astype(int)
        which = np.searchsorted(running, rows + u, "right") - rows * _PARENT_BINS
        which = np.clip(which, 0, _PARENT_BINS - 1)
        places = rows * _PARENT_BINS + which
        within = np.clip(1 - (running[places] - rows - u) / shares[places], 0, 1 - 1e-9)
        return (which + within) / _PARENT_BINS, np.log(_PARENT_BINS * shares[places])

    def _of_one_group(self, fixed: Columns) -> np.ndarray:
        """The log integral over its other columns. Curves, rates and totals share many of these."""
        if all(np.ptp(values) == 0 for values in fixed.values()):
            fixed = {name: values[:1] for name, values in fixed.items()}
        key = len(self.populations), *((name, values.tobytes()) for name, values in fixed.items())
        if key not in self._integrals:
            self._integrals[key] = self._over_the_rest(fixed, self.populations)
        return self._integrals[key]

    def _factor(self, group: list[str], fixed: Columns) -> np.ndarray:
        """What a group adds to the log density, as it leaves the anchor."""
        if given := {name: values for name, values in fixed.items() if name in group}:
            logs = self._of_one_group(given)
        else:
            x, log_density = spread(midpoints(2 * BINS), self.edges[group[0]])
            along = self._of_one_group({group[0]: x})
            logs = logsumexp(along - log_density, axis=1, b=1 / len(x), keepdims=True)
        return logs - self._at_the_anchor()

    def _at_the_anchor(self) -> np.ndarray:
        key = (len(self.populations),)
        if key not in self._integrals:
            anchor = {name: np.array([value]) for name, value in self._anchor.items()}
            self._integrals[key] = self._at(anchor, self.populations)
        return self._integrals[key]

    def density(self, fixed: Columns) -> np.ndarray:
        """``(sets, points)``: the model at those values, integrated over all its other columns."""
        first = next(group for group in self._groups if fixed.keys() & group)
        logs = self._of_one_group({name: fixed[name] for name in fixed if name in first})
        shape = len(self.populations), len(next(iter(fixed.values())))
        return self._with_the_others(np.broadcast_to(logs, shape), set(first), fixed)

    def _with_the_others(self, logs: np.ndarray, covered: set[str], fixed: Columns) -> np.ndarray:
        for group in self._groups:
            if covered.isdisjoint(group):
                logs = logs + self._factor(group, fixed)
        if np.isnan(logs).all():
            raise NotApplicable("There are no curves, as the model is NaN between the samples.")
        return np.exp(logs)

    def below(
        self, function: Callable[[Columns], np.ndarray], used: set[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rising values of a function of those columns, and for each set the mass below each.

        Points that are next to each other in the function's value form one cell.
        """
        free = [name for group in self._groups if used.intersection(group) for name in group]
        points, log_density = self._spread_over(free, _CELLS * _POINTS_IN_ONE)
        order = np.argsort(values := function(points)).reshape(_CELLS, -1)
        # Within a cell they go back to Sobol's order, whose first points are evenly spread too.
        cells = np.sort(order, axis=1)
        table = self._anchor | {name: x[cells] for name, x in points.items()}
        logs = log_integrals(self.populations, table, log_density[cells], _OF_A_CELL)
        masses = self._with_the_others(logs, used, {}) / len(order)
        return values[np.append(order[:, 0], order[-1, -1])], np.pad(
            masses.cumsum(axis=1), [(0, 0), (1, 0)]
        )
