"""The integral of a model over some of its columns, through the engine.

Each point at which an integral is wanted is an event, whose samples are quadrature points. Columns
that the model ties together form a group, and groups are integrated apart. The standard
gravitational-wave models then need no integral of more than two dimensions.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import logsumexp, softmax
from scipy.stats import qmc

from .._data import Events
from .._data.tables import BARE, Columns
from .._likelihood import Core
from ._draws import NotApplicable, diagnostics_of

BINS = 256
_POINTS = {0: 1, 1: 1024, 2: 4096}
"""By the dimensions of an integral. Each is a multiple of ``BINS``, as are the most."""
_MOST_POINTS, _LARGEST_BATCH, _SINGLES = 8192, 2**19, 4096
_TRIED, _PAIRS, _ROUGH_DRAWS = 1024, 64, 16
_PARENT_BINS, _BACKGROUNDS = 64, 6
_BEYOND = 240
"""The points tried on each side of the samples."""
_NEGLIGIBLE, _FAR, _CROWD, _LINES = 1e-5, 2, 16, 32


def spread(unit: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points with the same probability in each bin, and the log of their density."""
    bins = len(edges) - 1
    widths = np.diff(edges)
    which = np.minimum(unit * bins, bins - 1).astype(int)
    return edges[which] + (unit * bins - which) * widths[which], -np.log(bins * widths[which])


def midpoints(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


class Marginals:
    """For some parameter sets. ``edges`` are each column's bins, of equally many points.

    Args:
        columns: Real samples, which show where to look.
        ranges: Limits that the user has set. Elsewhere the model's own support is found.
    """

    def __init__(
        self,
        core: Core,
        sets: list[Any],
        columns: Columns,
        ranges: Mapping[str, tuple[float, float]],
    ) -> None:
        self._core = core
        self.sets = sets
        self._rough = sets[:: -(-len(sets) // _ROUGH_DRAWS)]
        self._example = {n: x[0] for n, x in core.catalogue.read(0, 0, 1).items()}
        rows = np.linspace(0, len(next(iter(columns.values()))) - 1, _TRIED).astype(int)
        tried = {
            name: np.clip(x[rows], *ranges.get(name, (None, None))) for name, x in columns.items()
        }
        least = self._at(tried, sets).min(axis=0)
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
            name: _sides(x, functools.partial(self._along, name, tried, name in tangled))
            for name, x in columns.items()
            if name not in ranges
        }
        # A model of some function of several columns often leaves their own bounds unsaid.
        held = {n: [n in tangled and x.lacks_a_bound for x in sides[n]] for n in sides}
        limits = {**ranges, **{name: _limits(sides[name], held[name]) for name in sides}}
        self.edges = {name: _first_edges(x, *limits[name]) for name, x in columns.items()}
        # With several tied columns, a tail can need them all to move at once, which no line does.
        for name in (name for name in tangled if name in sides):
            of_marginal = _sides(columns[name], functools.partial(self._marginal, name))
            ends = limits[name] + _limits(of_marginal, held[name])
            self.edges[name] = _first_edges(columns[name], min(ends), max(ends))
        # Selection puts the samples far from the population, so rough passes find where it is.
        for _ in range(2):
            self.edges = {name: self._refined(name) for name in columns}
        self._integrals: dict[tuple[Any, ...], np.ndarray] = {}
        self._conditionals = {}

    def thin(self, most: int) -> None:
        """Keep only so many sets, if some integrals have several dimensions and so are slow."""
        if max(map(len, self._groups)) > 2 and len(self.sets) > most:
            self.sets = [self.sets[index * len(self.sets) // most] for index in range(most)]

    def _evaluate(self, table: Columns, log_density: Any, sets: list[Any]) -> np.ndarray:
        """``(sets, events)`` for ``(events, samples)`` arrays. Other columns are at the anchor."""
        shape = np.broadcast_shapes(*(x.shape for x in table.values()))
        fixed = self._example | getattr(self, "_anchor", {})
        whole = {
            n: np.broadcast_to(table.get(n, x), (*shape, *np.shape(x))) for n, x in fixed.items()
        }
        # Batches of a few set shapes share their compiled programs.
        size = _SINGLES if shape[1] == 1 else min(_LARGEST_BATCH // shape[1], 2 * BINS)
        parts = []
        for start in range(0, shape[0], size):
            rows = np.minimum(np.arange(start, start + size), shape[0] - 1)
            batch = {name: values[rows] for name, values in whole.items()}
            priors = list(np.broadcast_to(log_density, shape)[rows])
            events = Events.from_padded(batch.get(BARE, batch), log_ref_prior=priors)
            parts.append(diagnostics_of(self._core.on(events), sets).event_log_likelihood)
        return np.concatenate(parts, axis=1, dtype=np.float64)[:, : shape[0]]

    def _at(self, points: Columns, sets: list[Any]) -> np.ndarray:
        return self._evaluate({name: x[:, None] for name, x in points.items()}, 0.0, sets)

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
        corners = self._at(points, self._rough).reshape(-1, len(pairs), 4, _PAIRS)
        straight = corners[:, :, 0] + corners[:, :, 3]
        crossed = corners[:, :, 1] + corners[:, :, 2]
        tolerance = 1e3 * np.finfo(self._core.dtype).eps
        is_tied = ~np.isclose(straight, crossed, tolerance, tolerance).all(axis=(0, 2))
        self._ties = {(names[i], names[j]) for (i, j), tied in zip(pairs, is_tied) if tied}
        links = np.zeros((len(names),) * 2)
        links[tuple(np.transpose(pairs))] = is_tied
        count, labels = connected_components(links, directed=False)
        return [[name for name, x in zip(names, labels) if x == label] for label in range(count)]

    def _along(self, name: str, tried: Columns, is_tangled: bool, x: np.ndarray) -> np.ndarray:
        """The log density along some lines on which only this column changes."""
        # The columns that are tied to this one take the values of samples at their own extremes.
        group = next(group for group in self._groups if name in group)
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
        return self._at(points, self.sets).reshape(-1, len(x))

    def _marginal(self, name: str, x: np.ndarray) -> np.ndarray:
        return self._over_the_rest({name: x}, self._rough, most=_POINTS[1])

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
        return _equal_shares(edges, measures, [0.35, 0.35, 0.15, 0.15])

    def _over_the_rest(
        self, fixed: Columns, sets: list[Any], most: int = _MOST_POINTS
    ) -> np.ndarray:
        """The log integral over the other columns of the groups that ``fixed`` has columns of."""
        free = [
            n for group in self._groups if fixed.keys() & group for n in group if n not in fixed
        ]
        points, log_density = self._spread_over(free, min(_POINTS.get(len(free), most), most))
        table = {n: x[:, None] for n, x in fixed.items()} | {n: x[None] for n, x in points.items()}
        return self._evaluate(table, log_density, sets)

    def _spread_over(self, free: list[str], count: int) -> tuple[Columns, Any]:
        """Points that cover those columns, and the log of their density."""
        unit = qmc.Sobol(len(free), seed=0).random(count).T if len(free) > 1 else [midpoints(count)]
        # Each column is drawn given an earlier one that it is tied to, the most tied first.
        free.sort(key=lambda name: -sum(name in tie for tie in self._ties))
        points = {}
        drawn = dict[str, np.ndarray]()
        for name, u in zip(free, unit):
            parent = next((x for x in drawn if {(x, name), (name, x)} & self._ties), None)
            log_tilt = 0.0
            if parent is not None and self._conditionals is not None:
                u, log_tilt = self._given(name, parent, u, drawn[parent])
            drawn[name], (x, log_density) = u, spread(u, self.edges[name])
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
                {n: np.broadcast_to(x, shape).ravel() for n, x in points.items()}, self._rough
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
        shares = self._conditionals[name, parent][(of_parent * _PARENT_BINS).astype(int)]
        running = np.cumsum(shares, axis=1)
        rows = np.arange(len(u))
        which = np.minimum((running <= u[:, None]).sum(axis=1), _PARENT_BINS - 1)
        within = np.clip(1 - (running[rows, which] - u) / shares[rows, which], 0, 1 - 1e-9)
        return (which + within) / _PARENT_BINS, np.log(_PARENT_BINS * shares[rows, which])

    def _of_one_group(self, fixed: Columns) -> np.ndarray:
        """The log integral over its other columns. Curves, rates and totals share many of these."""
        if all(np.ptp(values) == 0 for values in fixed.values()):
            fixed = {name: values[:1] for name, values in fixed.items()}
        key = len(self.sets), *((name, values.tobytes()) for name, values in fixed.items())
        if key not in self._integrals:
            self._integrals[key] = self._over_the_rest(fixed, self.sets)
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
        key = (len(self.sets),)
        if key not in self._integrals:
            anchor = {name: np.array([value]) for name, value in self._anchor.items()}
            self._integrals[key] = self._at(anchor, self.sets)
        return self._integrals[key]

    def density(self, fixed: Columns) -> np.ndarray:
        """``(sets, points)``: the model at those values, integrated over all its other columns."""
        first = next(group for group in self._groups if fixed.keys() & group)
        logs = self._of_one_group({name: fixed[name] for name in fixed if name in first})
        shape = len(self.sets), len(next(iter(fixed.values())))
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

        Points that are next to each other in the function's value are summed as one event.
        """
        free = [name for group in self._groups if used.intersection(group) for name in group]
        points, log_density = self._spread_over(free, 2 * BINS * _POINTS[1])
        order = np.argsort(values := function(points)).reshape(2 * BINS, -1)
        logs = self._evaluate(
            {n: x[order] for n, x in points.items()}, log_density[order], self.sets
        )
        masses = self._with_the_others(logs, used, {}) / len(order)
        return values[np.append(order[:, 0], order[-1, -1])], np.pad(
            masses.cumsum(axis=1), [(0, 0), (1, 0)]
        )

    def grid(self, name: str, points: int = 2 * BINS) -> np.ndarray:
        return spread(midpoints(points), self.edges[name])[0]


class _Side(NamedTuple):
    """One end of a column's samples."""

    end: float
    limit: float
    """Further out, if a density goes on and then dies out."""
    lacks_a_bound: bool
    """Whether the samples end sharply, as spins do at 1, while a density goes far beyond."""


def _sides(values: np.ndarray, log_densities: Callable[[np.ndarray], np.ndarray]) -> list[_Side]:
    low = float(values.min())
    high = float(values.max())
    reach = (high - low) * np.geomspace(1e3, 1e-4, _BEYOND)
    x = np.concatenate([low - reach, np.linspace(low, high, 224), high + reach[::-1]])
    logs = np.nan_to_num(log_densities(x), nan=-np.inf, neginf=-np.inf) + np.log(np.gradient(x))
    inside = logsumexp(logs[:, _BEYOND:-_BEYOND], axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        shares = np.where(inside > -np.inf, np.exp(logs - inside), 0).max(axis=0)

    def side(end: float, sign: int, inwards: np.ndarray) -> _Side:
        with np.errstate(over="ignore"):
            matters = np.cumsum(inwards[:_BEYOND]) > _NEGLIGIBLE
        dies_out = matters.any() and not matters[_BEYOND // 8]
        limit = end + sign * reach[np.argmax(matters) - 1] if dies_out else end
        goes_far = matters[reach > _FAR * (high - low)].any()
        return _Side(end, limit, bool(goes_far and _ends_sharply(np.abs(values - end))))

    return [side(low, -1, shares), side(high, 1, shares[::-1])]


def _limits(sides: list[_Side], held: list[bool]) -> tuple[float, float]:
    low, high = (x.end if is_held else x.limit for x, is_held in zip(sides, held))
    return low, high


def _ends_sharply(distances: np.ndarray) -> bool:
    """At an even density, eight times the samples reach eight times as far. In a tail, less."""
    near = max(len(distances) // 500, _CROWD)
    distances = np.sort(distances)
    return len(distances) > 8 * near and distances[8 * near] > 4 * distances[near]


def _first_edges(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Bins that are half even, and half where the samples are."""
    within = np.quantile(np.clip(values[:: -(-len(values) // 10**5)], low, high), midpoints(BINS))
    x = np.union1d(np.linspace(low, high, BINS), within)
    return _equal_shares(x, [np.diff(x), np.histogram(within, x)[0]], [1, 1])


def _equal_shares(
    x: np.ndarray, measures: Sequence[np.ndarray], weights: Sequence[float]
) -> np.ndarray:
    """The edges of bins with equal shares of a blend of measures on the intervals of ``x``."""
    blend = sum(w * measure / (measure.sum() or 1) for w, measure in zip(weights, measures))
    running = np.concatenate([[0], np.cumsum(blend)])
    return np.interp(np.linspace(0, running[-1], BINS + 1), running, x)
