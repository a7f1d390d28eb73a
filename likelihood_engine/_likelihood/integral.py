"""The integral of a model over its columns, by VEGAS (Lepage, 1978) on scrambled Sobol points.

Bins are only ever split. VEGAS also merges them, but a column has no known bounds here, and mass
at the near end of a vast bin would never be drawn. A product of bins cannot follow a ridge, so some
of the points come from an ellipsoid with the model's own covariance.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import logit, logsumexp, softmax

from .._data.params import Flat
from .._engine import Weigher
from .anywhere import SETS, chosen_sets, log_densities, spread_sets

TOLERANCE = 0.005
"""The relative error that is allowed. A rate's own is many times that, short of 10,000 events."""
_FIRST_BINS, _MOST_PARTS, _LARGEST_SHARE = 64, 8, 1 / 64
"""A bin that holds a larger share of the integral is split, into at most so many parts."""
_FEWEST_PASSES, _MOST_PASSES, _REPLICATES = 3, 16, 8
_FEWEST_POINTS, _MOST_POINTS, _MOST_DIMENSIONS = 2**11, 2**18, 16
_FARTHEST = 1e9
"""In units of the samples' range. A density that has not died out by then has no integral."""
_LEAST_EFFICIENCY = 1 / 4
"""Weights are tempered until this share of the points counts (Korba and Portier, 2022)."""
_DEFENSIVE_SHARE = 0.1
"""Of the points, which are spread evenly over the bins in case a pass has missed something."""
_ELLIPSOIDS_SHARE = 1 / 4
_LOGISTIC_WIDTH = np.pi / 3**0.5


class _Axis(NamedTuple):
    edges: np.ndarray
    shares: np.ndarray
    """Of the points, in each bin."""

    @classmethod
    def around(cls, values: np.ndarray) -> "_Axis":
        """With bins among the samples, and others that grow geometrically to each side."""
        low, high = values.min(), values.max()
        reach = (high - low) * np.geomspace(1e-3, _FARTHEST, _FIRST_BINS // 2)
        steps = np.linspace(0, 1, _FIRST_BINS + 1)
        among = (np.quantile(values, steps) + low + (high - low) * steps) / 2
        edges = np.concatenate([low - reach[::-1], among, high + reach])
        is_near = np.abs(np.log10(reach / (high - low))) < 1
        return cls._defended(edges, np.concatenate([is_near[::-1], np.ones(_FIRST_BINS), is_near]))

    @classmethod
    def _defended(cls, edges: np.ndarray, scores: np.ndarray) -> "_Axis":
        shares = (1 - _DEFENSIVE_SHARE) * scores / (scores.sum() or 1)
        shares += _DEFENSIVE_SHARE / len(scores)
        return cls(edges, shares / shares.sum())

    def points(self, unit: np.ndarray) -> np.ndarray:
        return np.interp(unit, np.append(0, np.cumsum(self.shares)), self.edges)

    def bins(self, points: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges[1:-1], points, "right")

    def reaches_far(self, bins: np.ndarray, weights: np.ndarray) -> bool:
        is_far = np.abs(self.edges[bins] - np.median(self.edges)) > 1e-3 * np.ptp(self.edges)
        return bool(weights[:, is_far].sum(axis=1).max() > TOLERANCE)

    def log_density(self, bins: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.shares / np.diff(self.edges))[bins]

    def adapted(self, bins: np.ndarray, masses: np.ndarray, weights: np.ndarray) -> "_Axis":
        """To points in those bins, with ``(sets, points)`` weights that sum to 1 for each set."""
        squares = np.bincount(bins, (weights**2).mean(axis=0), len(self.shares))
        # This is Lepage's optimum. A bin in which nothing was found takes after its neighbours.
        scores = np.convolve(np.sqrt(squares * self.shares), [1, 8, 1], "same")
        parts = np.clip(np.ceil(2 * masses / _LARGEST_SHARE), 1, _MOST_PARTS).astype(int)
        edges = np.interp(np.arange(parts.sum() + 1), np.append(0, np.cumsum(parts)), self.edges)
        return self._defended(edges, np.repeat(scores / parts, parts))


class _Ellipsoid(NamedTuple):
    """Independent logistic variables, turned and stretched."""

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def around(cls, points: np.ndarray, weights: np.ndarray) -> "_Ellipsoid":
        weights = weights + 1e-300  # They are all zero if no point had any density.
        mean = np.average(points, axis=0, weights=weights)
        covariance = np.atleast_2d(np.cov(points.T, aweights=weights, bias=True))
        ridge = np.diag(1e-6 * np.diag(covariance) + 1e-100)
        return cls(mean, np.linalg.cholesky(covariance + ridge) / _LOGISTIC_WIDTH)

    def points(self, unit: np.ndarray) -> np.ndarray:
        return self.mean + logit(np.clip(unit, 1e-12, 1)) @ self.root.T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        distance = np.abs((points - self.mean) @ np.linalg.inv(self.root).T)
        logs = -distance - 2 * np.log1p(np.exp(-distance))
        return logs.sum(axis=1) - np.log(np.diag(self.root)).sum()


@dataclasses.dataclass(frozen=True)
class Integral:
    """Over some columns. Each entry of an array has an axis of its own."""

    weigher: Weigher
    example: Mapping[str, np.ndarray]
    """One sample of those columns."""
    held: Mapping[str, float]
    """The values of the others."""
    axes: list[_Axis]
    ellipsoid: _Ellipsoid | None
    count: int
    """The points that make it exact enough."""

    @classmethod
    def of(
        cls,
        weigher: Weigher,
        sets: Flat,
        samples: Mapping[str, np.ndarray],
        held: Mapping[str, float],
    ) -> "Integral | None":
        """Adapted to some of those parameter sets. None if it is infinite, or does not converge.

        ``samples`` have the columns to integrate over, and show where to look first.
        """
        if not samples:
            return cls(weigher, {}, held, [], None, 1) if held else None
        table = np.column_stack([x.reshape(len(x), -1) for x in samples.values()])
        is_continuous = all(x.dtype.kind == "f" for x in samples.values())
        if not (is_continuous and np.ptp(table, axis=0).all()) or table.shape[1] > _MOST_DIMENSIONS:
            return None
        example = {name: x[0] for name, x in samples.items()}
        axes = [_Axis.around(column.astype(float)) for column in table.T]
        count = _FEWEST_POINTS * min(2 ** (len(axes) // 2), 8)
        ellipsoid = _Ellipsoid.around(table, np.ones(len(table)))
        return cls(weigher, example, held, axes, ellipsoid, count).adapted_to(
            spread_sets(sets, SETS)
        )

    def adapted_to(self, sets: Flat) -> "Integral | None":
        axes, ellipsoid, count = self.axes, self.ellipsoid, self.count
        for number in range(_MOST_PASSES):
            integral = dataclasses.replace(self, axes=axes, ellipsoid=ellipsoid, count=count)
            points, log_weights = integral.weighed(sets, seed=number + 1)
            bins = [axis.bins(own) for axis, own in zip(axes, points.T)]
            weights = _normalised(log_weights)
            masses = [
                np.bincount(x, weights.mean(axis=0), len(a.shares)) for a, x in zip(axes, bins)
            ]
            is_resolved = max(x.max() for x in masses) < _LARGEST_SHARE
            if number >= _FEWEST_PASSES and is_resolved:
                if any(axis.reaches_far(own, weights) for axis, own in zip(axes, bins)):
                    return None
                if np.sqrt(np.mean(_relative_errors(weights) ** 2)) < TOLERANCE / 2:
                    return integral
                if count == _MOST_POINTS:
                    return None
            is_sparse = _FEWEST_POINTS * np.mean(np.sum(weights**2, axis=1)) > 1
            if number >= _FEWEST_PASSES and (is_resolved or is_sparse):
                count = min(2 * count, _MOST_POINTS)
            weights = _tempered(log_weights)
            ellipsoid = _Ellipsoid.around(points, weights.mean(axis=0))
            axes = [axis.adapted(own, mass, weights) for axis, own, mass in zip(axes, bins, masses)]
        return None

    def __call__(self, sets: Flat) -> np.ndarray:
        """Its logarithm for each parameter set, or NaN where it cannot be made exact enough.

        The bins are adapted anew to any sets that they do not suit.
        """
        logs = np.full(len(sets.reals), np.nan)
        integral: Integral | None = self
        for _ in range(_MOST_PASSES):
            if integral is None:
                break
            pending = np.flatnonzero(np.isnan(logs))
            estimates, errors = integral.estimates(chosen_sets(sets, pending))
            logs[pending] = np.where(errors < TOLERANCE, estimates, np.nan)
            if not np.isnan(logs).any():
                break
            integral = integral.adapted_to(spread_sets(chosen_sets(sets, np.isnan(logs)), SETS))
        return logs

    def estimates(self, sets: Flat) -> tuple[np.ndarray, np.ndarray]:
        """Its logarithm under the present bins, and the error of that."""
        (_, table, log_density), logs, errors = self._points(seed=0), [], []
        for start in range(0, len(sets.reals), SETS):
            batch = chosen_sets(sets, slice(start, start + SETS))
            log_weights = log_densities(self.weigher, batch, table) - log_density
            logs.append(logsumexp(log_weights, axis=1) - np.log(self.count))
            errors.append(_relative_errors(_normalised(log_weights)) if self.axes else 0 * logs[-1])
        return np.concatenate(logs), np.concatenate(errors)

    def weighed(self, sets: Flat, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Some points, and their ``(sets, points)`` log weights."""
        points, table, log_density = self._points(seed)
        with np.errstate(invalid="ignore"):
            return points, log_densities(self.weigher, sets, table) - log_density

    def _points(self, seed: int) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
        """As an array and as a table, and the log of their density."""
        from scipy.stats import qmc  # It is slow to import.

        table = {name: np.full(self.count, value) for name, value in self.held.items()}
        if self.ellipsoid is None:
            return np.zeros((1, 0)), table, np.zeros(1)
        random, size, each = np.random.default_rng(seed), len(self.axes), self.count // _REPLICATES
        unit = np.vstack([qmc.Sobol(size, seed=random).random(each) for _ in range(_REPLICATES)])
        points = np.column_stack([axis.points(own) for axis, own in zip(self.axes, unit.T)])
        is_of_ellipsoid = np.arange(self.count) % each < _ELLIPSOIDS_SHARE * each
        points[is_of_ellipsoid] = self.ellipsoid.points(unit[is_of_ellipsoid])

        ends = np.cumsum([x.size for x in self.example.values()])
        for (name, example), part in zip(self.example.items(), np.split(points, ends[:-1], axis=1)):
            table[name] = part.reshape(-1, *example.shape)
        of_bins = sum(axis.log_density(axis.bins(own)) for axis, own in zip(self.axes, points.T))
        log_density = np.logaddexp(
            np.log(1 - _ELLIPSOIDS_SHARE) + of_bins,
            np.log(_ELLIPSOIDS_SHARE) + self.ellipsoid.log_density(points),
        )
        return points, table, log_density


def _normalised(log_weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(softmax(log_weights, axis=1))


def _tempered(log_weights: np.ndarray) -> np.ndarray:
    """Bins that were fitted to a few heavy points would lose sight of all the others."""
    wanted = min(_LEAST_EFFICIENCY * np.isfinite(log_weights).any(axis=0).sum(), _FEWEST_POINTS)
    for power in 0.7 ** np.arange(32):
        weights = _normalised(power * log_weights)
        if wanted * np.sum(weights.mean(axis=0) ** 2) <= 1:
            break
    return weights


def _relative_errors(weights: np.ndarray) -> np.ndarray:
    """From the scatter between the independently scrambled parts of the points."""
    parts = _REPLICATES * weights.reshape(len(weights), _REPLICATES, -1).sum(axis=2)
    return np.where(parts.any(axis=1), parts.std(axis=1, ddof=1) / np.sqrt(_REPLICATES), np.inf)
