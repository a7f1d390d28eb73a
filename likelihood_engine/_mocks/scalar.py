"""Mock catalogues with a known truth, whose noise and selection are exactly those analysed.

A source's one property ``x`` is measured as ``d = x + noise``, and is detected with a
probability that depends on ``d`` alone. Under a flat reference prior its posterior is then the
noise's normal around ``d``, cut to the range of ``x``.
"""

import dataclasses
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from .._data import Events, Injections
from .._files import replacing
from .detection import FORMAT_VERSION, first_detections, new_hdf5

FILES = "events.h5", "injections.h5", "config.toml"
_WRITTEN_TOGETHER = 2**20


@dataclasses.dataclass(frozen=True)
class Population:
    column: str
    low: float
    high: float
    noise: float
    truth: dict[str, float]
    prior_ranges: dict[str, tuple[float, float]]
    law: Callable[..., Any]
    """The population in SciPy, from the parameters by name."""
    detection: Callable[[np.ndarray], np.ndarray]


def _cut_normal(mean: Any, width: float, low: float, high: float) -> Any:
    return stats.truncnorm((low - mean) / width, (high - mean) / width, mean, width)


POPULATIONS = {
    "masses": Population(
        column="mass",
        low=0.0,
        high=100.0,
        noise=4.0,
        truth={"mu": 30.0, "sigma": 8.0},
        prior_ranges={"mu": (15.0, 50.0), "sigma": (4.0, 15.0)},
        law=lambda mu, sigma: _cut_normal(mu, sigma, 0.0, 100.0),
        detection=lambda d: special.expit((d - 40) / 8),
    ),
    "eccentricities": Population(
        column="eccentricity",
        low=0.0,
        high=1.0,
        noise=0.05,
        truth={"a": 1.5, "b": 4.0},
        prior_ranges={"a": (0.7, 5.0), "b": (1.0, 12.0)},
        law=lambda a, b: stats.beta(a, b),
        detection=lambda d: special.expit((0.6 - d) / 0.15),
    ),
}


class Mock(NamedTuple):
    population: Population
    measured: np.ndarray
    samples: int
    found: np.ndarray
    generated: int
    seed: int

    def posterior_samples(self, first: int, stop: int) -> np.ndarray:
        """``(events, samples)`` for a range of events, so that any size can be written."""
        p, d = self.population, self.measured[first:stop, None]
        quantiles = np.random.default_rng([self.seed, 1, first]).uniform(
            size=(len(d), self.samples)
        )
        below, above = special.ndtr((p.low - d) / p.noise), special.ndtr((p.high - d) / p.noise)
        return d + p.noise * special.ndtri(below + quantiles * (above - below))

    def batches(self) -> list[tuple[int, int]]:
        step = max(1, _WRITTEN_TOGETHER // self.samples)
        return [(i, min(i + step, len(self.measured))) for i in range(0, len(self.measured), step)]

    def as_events(self) -> Events:
        rows = np.concatenate([self.posterior_samples(*batch) for batch in self.batches()])
        tables = [{self.population.column: row} for row in rows]
        return Events(tables, log_ref_prior=0.0, ref_prior_columns=[self.population.column])

    @property
    def log_draw_density(self) -> float:
        return -float(np.log(self.population.high - self.population.low))

    def as_injections(self) -> Injections:
        table = {self.population.column: self.found}
        return Injections(
            table,
            log_ref_prior=self.log_draw_density,
            total=self.generated,
            ref_prior_columns=list(table),
        )


def simulate(population: Population, events: int, samples: int, injections: int, seed: int) -> Mock:
    """That many detected events, with that many samples each, and that many found injections."""
    random = np.random.default_rng([seed, 0])

    def detect(law: Any, wanted: int) -> tuple[Any, int]:
        """True and measured values of the first detections, and how many sources that took."""

        def draw() -> tuple[Any, np.ndarray]:
            true = law.rvs(size=wanted + 1000, random_state=random)
            measured = true + random.normal(0, population.noise, len(true))
            return (true, measured), random.uniform(size=len(true)) < population.detection(measured)

        return first_detections(draw, wanted)

    (_, measured), _ = detect(population.law(**population.truth), events)
    uniform = stats.uniform(population.low, population.high - population.low)
    (found, _), generated = detect(uniform, injections)
    return Mock(population, measured, samples, found, generated, seed)


def write_mock(mock: Mock, name: str, folder: pathlib.Path) -> None:
    """Write the events as one long table, the injections, and a config that analyses them."""
    population, shape = mock.population, (len(mock.measured) * mock.samples,)
    with new_hdf5(folder / "events.h5", **population.truth) as file:
        values = file.create_dataset(population.column, shape, "f8")
        event = file.create_dataset("event", shape, "i4")
        for first, stop in mock.batches():
            rows = slice(first * mock.samples, stop * mock.samples)
            values[rows] = mock.posterior_samples(first, stop).ravel()
            event[rows] = np.repeat(np.arange(first, stop), mock.samples)
    with new_hdf5(folder / "injections.h5", total_generated=mock.generated) as file:
        file[population.column] = mock.found
    columns = f'ref_prior_columns = ["{population.column}"]'
    lines = [
        f"format_version = {FORMAT_VERSION}",
        '\n[events]\nfiles = "events.h5"\nevent_column = "event"\nlog_ref_prior = 0.0',
        columns,
        '\n[injections]\nfile = "injections.h5"\ntotal = "total_generated"\ntime = 1.0',
        columns,
        f'log_ref_prior = {mock.log_draw_density!r}\n\n[model]\nfunction = "{name}"\n\n[priors]',
        *(
            f'{key} = {{ distribution = "Uniform", low = {low}, high = {high} }}'
            for key, (low, high) in population.prior_ranges.items()
        ),
        "\n[truth]",
        *(f"{key} = {value}" for key, value in population.truth.items()),
        '\n[sampler]\nname = "nuts"\nseed = 0\n',
    ]
    with replacing(folder / "config.toml") as draft:
        draft.write_text("\n".join(lines))
