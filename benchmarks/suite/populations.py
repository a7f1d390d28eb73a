"""Populations of two parameters, with so many samples that the particle sampler uses subsets.

Each answer is a grid in NumPy over the same samples, so it has the same Monte Carlo noise.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from scipy import special, stats

import likelihood_engine as le

from .problem import Answer, Draws, Moments, Problem

_BINS, _CELLS, _MOST_REFINEMENTS, _TOLERANCE = 2048, 64, 7, 0.003
_TOP, _INJECTIONS = 100.0, 200_000
"""Every sample lies between 1 and the first."""


class Range(NamedTuple):
    """A uniform prior, or a log-uniform one."""

    low: float
    high: float
    is_logarithmic: bool = False

    def law(self) -> dist.Distribution:
        return (dist.LogUniform if self.is_logarithmic else dist.Uniform)(self.low, self.high)

    def quantile(self, share: np.ndarray) -> np.ndarray:
        if self.is_logarithmic:
            return self.low * (self.high / self.low) ** share
        return self.low + (self.high - self.low) * share


class Model(NamedTuple):
    log_density: Callable[[Any, Any, Any, Any], Any]
    """Of NumPy or JAX's, the two parameters and a sample."""
    a: Range
    b: Range
    sources: Callable[[np.random.Generator, int], np.ndarray]


def _normal(xp: Any, mean: Any, width: Any, x: Any) -> Any:
    return -0.5 * ((x - mean) / width) ** 2 - xp.log(width) - 0.5 * np.log(2 * np.pi)


def _power_law(xp: Any, slope: Any, top: Any, x: Any) -> Any:
    log_norm = xp.log((5 ** (1 - slope) - top ** (1 - slope)) / (slope - 1))
    return xp.where((x > 5) & (x < top), -slope * xp.log(x) - log_norm, -np.inf)


def _box(xp: Any, low: Any, high: Any, x: Any) -> Any:
    return xp.where((x > low) & (x < high), -xp.log(high - low), -np.inf)


def _with_outliers(xp: Any, mean: Any, share: Any, x: Any) -> Any:
    return xp.logaddexp(xp.log1p(-share) + _normal(xp, mean, 3.0, x), xp.log(share / _TOP))


def _two_peaks(xp: Any, first: Any, second: Any, x: Any) -> Any:
    peaks = np.log(0.49) + _normal(xp, first, 3.0, x), np.log(0.51) + _normal(xp, second, 3.0, x)
    return xp.logaddexp(*peaks)


def _contaminated(random: np.random.Generator, count: int) -> np.ndarray:
    is_outlier = random.random(count) < 0.15
    return np.where(is_outlier, random.uniform(5, 95, count), random.normal(30, 3, count))


_NORMAL = Model(_normal, Range(5, 95), Range(0.3, 30, True), lambda r, n: r.normal(35, 7, n))
_POINT = _NORMAL._replace(sources=lambda r, n: r.normal(30, 1, n))
_POWER_LAW = Model(
    _power_law,
    Range(1.1, 6),
    Range(20, 99),
    lambda r, n: stats.truncpareto.rvs(1.2, 10, scale=5, size=n, random_state=r),
)
_BOX = Model(_box, Range(1, 35), Range(36, 99), lambda r, n: r.uniform(20, 55, n))
_OUTLIERS = Model(_with_outliers, Range(5, 95), Range(1e-3, 0.9, True), _contaminated)
_TWO_PEAKS = Model(
    _two_peaks, Range(5, 95), Range(5, 95), lambda r, n: r.normal(r.choice([25, 55], n), 3)
)


def _split(edges: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """A low power gives small modes their share of the new cells. So do a cell's neighbours."""
    scores = np.convolve(masses**0.25, np.ones(3), "same")
    parts = np.ceil(_CELLS * scores / scores.sum() + 0.75).astype(int)
    return np.interp(np.arange(parts.sum() + 1), np.append(0, np.cumsum(parts)), edges)


@dataclasses.dataclass(frozen=True)
class Survey:
    model: Model
    events: int = 40
    samples: int = 6000
    noise: float = 4.0
    has_selection: bool = False
    is_weighted: bool = False
    max_variance: float | None = None
    taper: bool = False
    in_second_peak: float = 0.0
    """The share of every event's samples that lie at 70 +- 0.1."""
    second_mode: Callable[[Any, Any], Any] | None = None
    """Whether the two parameters are in it."""
    outlier: float | None = None
    """What the first event is measured as, in place of its own value."""

    def is_detected(self, measured: np.ndarray, random: np.random.Generator) -> np.ndarray:
        chance = special.expit((measured - 35) / 10) if self.has_selection else 1
        return random.random(len(measured)) < chance

    @functools.cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The events' samples, their log weights, and the found injections."""
        random = np.random.default_rng(0)
        measured = random.normal(self.model.sources(random, 100 * self.events), self.noise)
        measured = measured[self.is_detected(measured, random)][: self.events, None]
        if self.outlier:
            measured[0] = self.outlier
        spread = self.noise * (1.5 if self.is_weighted else 1)
        ends = (1 - measured) / spread, (_TOP - measured) / spread
        shape = self.events, self.samples
        samples = measured + spread * special.ndtri(random.uniform(*special.ndtr(ends), shape))
        log_weights = -0.5 * (samples - measured) ** 2 * (self.noise**-2 - spread**-2)
        count = round(self.in_second_peak * self.samples)
        samples[:, :count] = random.normal(70, 0.1, (self.events, count))
        injected = random.uniform(1, _TOP, _INJECTIONS)
        found = injected[self.is_detected(random.normal(injected, self.noise), random)]
        return samples, log_weights, found

    def posterior(self, without: Sequence[int] = (), **prior: Any) -> le.Posterior:
        """The answer is for all the events, and for the model's own prior."""
        samples, log_weights, found = self.data
        weights = list(log_weights) if self.is_weighted else None
        injections = le.Injections(found, log_ref_prior=-np.log(_TOP - 1), total=_INJECTIONS)
        likelihood = le.Likelihood(
            lambda p, x: self.model.log_density(jnp, p["a"], p["b"], x),
            le.Events(list(samples), log_ref_prior=0.0, log_weights=weights).without(without),
            {"a": self.model.a.quantile(0.5), "b": self.model.b.quantile(0.5)},
            selection=injections if self.has_selection else None,
            max_variance=self.max_variance,
            taper=self.taper,
        )
        return le.Posterior(likelihood, {"a": self.model.a.law(), "b": self.model.b.law()} | prior)

    @functools.cached_property
    def _binned(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Fine bins' centres, each event's shares in them and their squares, and the injections."""
        samples, log_weights, found = self.data
        # The power law's edge at 5 is the edge of a bin.
        edges = np.union1d(np.linspace(1, _TOP, _BINS), [5.0])
        shares = special.softmax(log_weights, axis=1)
        sums, squares = (
            np.array([np.histogram(x, edges, weights=u)[0] for x, u in zip(samples, weights)])
            for weights in (shares, shares**2)
        )
        return (edges[1:] + edges[:-1]) / 2, sums, squares, np.histogram(found, edges)[0]

    @np.errstate(all="ignore")
    def log_likelihood(self, a: float, b: np.ndarray) -> np.ndarray:
        centres, shares, squares, found = self._binned
        density = np.exp(self.model.log_density(np, a, b[:, None], centres))
        means = density @ shares.T
        total = np.log(means).sum(axis=1)
        of_events = density**2 @ squares.T / means**2 - 2 * (density @ squares.T) / means
        variance = of_events.sum(axis=1) + squares.sum()
        if self.has_selection:
            total -= self.events * np.log(density @ found * (_TOP - 1) / _INJECTIONS)
            of_selection = density**2 @ found / (density @ found) ** 2 - 1 / _INJECTIONS
            variance += self.events**2 * of_selection
        if self.max_variance is not None:
            excess = np.maximum(variance - self.max_variance, 0)
            total -= 100 * excess**2 if self.taper else np.where(excess > 0, np.inf, 0)
        return np.where(np.isnan(total), -np.inf, total)

    def answer(self) -> Answer:
        """Cells of equal prior mass are split, and split again, where the posterior is."""
        edges = [np.linspace(0, 1, 4 * _CELLS + 1), np.linspace(0, 1, _CELLS + 1)]
        before = np.inf
        for _ in range(_MOST_REFINEMENTS):
            middles = [(axis[1:] + axis[:-1]) / 2 for axis in edges]
            a, b = self.model.a.quantile(middles[0]), self.model.b.quantile(middles[1])
            logs = np.array([self.log_likelihood(value, b) for value in a])
            logs += np.log(np.outer(*map(np.diff, edges)))
            masses = special.softmax(logs)
            if abs(special.logsumexp(logs) - before) < _TOLERANCE:
                break
            before = special.logsumexp(logs)
            edges = [_split(edges[axis], masses.sum(axis=1 - axis)) for axis in (0, 1)]
        else:
            raise RuntimeError("The grid has not converged.")
        grid = dict(zip("ab", np.meshgrid(a, b, indexing="ij")))
        known = {name: np.ravel(x) for name, x in self.quantities(grid).items()}
        if self.second_mode:  # The share decides the moments too, and is judged by itself.
            shares = {"second mode": masses.ravel() @ known.pop("second mode")}
            return Answer({}, shares, special.logsumexp(logs))
        moments = {name: Moments.on_a_grid(x, masses.ravel()) for name, x in known.items()}
        return Answer(moments, {}, special.logsumexp(logs))

    def quantities(self, draws: Draws) -> Draws:
        a, b = draws["a"], draws["b"]
        known = {"a": a, "b": np.log(b) if self.model.b.is_logarithmic else b}
        return known | ({"second mode": self.second_mode(a, b)} if self.second_mode else {})

    def problem(self) -> Problem:
        return Problem("smc", self.posterior, self.answer, self.quantities)


def _with_a_second_peak(share: float, **options: Any) -> Survey:
    return Survey(
        _POINT, 20, 10_000, 8.0, in_second_peak=share, second_mode=lambda a, b: a > 60, **options
    )


SURVEYS = {
    "normal": Survey(_NORMAL),
    "selected": Survey(_NORMAL, has_selection=True),
    "many_events": Survey(_NORMAL, 500, 1000, has_selection=True),
    "weighted": Survey(_NORMAL, has_selection=True, is_weighted=True),
    "unresolved": Survey(_POINT),
    "cut": Survey(_POINT, max_variance=0.05),
    "tapered": Survey(_POINT, has_selection=True, max_variance=0.1, taper=True),
    "power_law": Survey(_POWER_LAW, noise=1.5),
    "selected_power_law": Survey(_POWER_LAW, noise=2.0, has_selection=True),
    "cut_power_law": Survey(_POWER_LAW, noise=2.0, has_selection=True, max_variance=0.12),
    "box": Survey(_BOX, noise=2.0),
    "weighted_box": Survey(_BOX, has_selection=True, is_weighted=True),
    "outliers": Survey(_OUTLIERS),
    "selected_outliers": Survey(_OUTLIERS, has_selection=True),
    "two_peaks": Survey(_TWO_PEAKS, second_mode=lambda a, b: a > b),
    "small_second_mode": _with_a_second_peak(0.03),
    "large_second_mode": _with_a_second_peak(0.033),
}


def problems() -> dict[str, Callable[[], Problem]]:
    return {name: survey.problem for name, survey in SURVEYS.items()}
