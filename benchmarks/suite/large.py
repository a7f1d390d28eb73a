"""Problems for the ablation alone: hundreds of parameters, steep walls, and a real catalogue."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro import distributions as dist
from scipy import special, stats

import likelihood_engine as le
from likelihood_engine._cli.config import read_config
from likelihood_engine._cli.problem import build_posterior

from .. import many_parameters
from .generated import normal_hierarchy
from .problem import Answer, Moments, Problem, of_function, with_logarithms

_CONFIG = pathlib.Path(__file__).parents[2] / "configs" / "gwtc3.toml"
_DRAWS = 300
_MEDIANS = {"alpha": 3.52, "beta": 1.48, "mmin": 5.14, "mpp": 33.71, "lamb": 2.88}
"""From a long run of nautilus, as the log evidence is."""


def gwtc3(folder: pathlib.Path) -> Problem:
    def quantities(draws: Any) -> Any:
        return {**draws, **{f"low {name}": draws[name] < x for name, x in _MEDIANS.items()}}

    answer = Answer({}, {f"low {name}": 0.5 for name in _MEDIANS}, -9.075)
    posterior = functools.partial(build_posterior, read_config(_CONFIG), folder)
    return Problem("smc", posterior, lambda: answer, quantities)


def ridges() -> Problem:
    """A linear model of 300 coefficients, of which the data pin down 40 combinations."""
    random = np.random.default_rng(0)
    directions = np.linalg.qr(random.normal(size=(300, 40)))[0].T
    design = np.geomspace(0.3, 100, 40)[:, None] * directions
    y = random.normal(size=40)
    covariance = np.linalg.inv(np.eye(300) + design.T @ design)
    answer = Answer({"x": Moments(covariance @ design.T @ y, np.sqrt(np.diag(covariance)))})

    def log_likelihood(p: Any) -> jax.Array:
        return -jnp.sum((y - design @ p["x"]) ** 2) / 2

    example = {"x": np.zeros(300)}
    posterior = functools.partial(of_function, log_likelihood, {"x": dist.Normal()}, example)
    return Problem("nuts", posterior, lambda: answer, draws=_DRAWS)


def groups() -> Problem:
    """A hierarchy of 500, measured from sharply to hardly at all."""
    random = np.random.default_rng(0)
    errors = np.geomspace(0.3, 30, 500)
    problem = normal_hierarchy("nuts", random.normal(0, np.hypot(1, errors)), errors, 5.0, 2.5)
    return dataclasses.replace(problem, draws=_DRAWS)


def vague_groups() -> Problem:
    """A hierarchy of 70, each measured about as well as its prior knows it."""
    y = np.random.default_rng(0).normal(0, 1.3, 70)
    return normal_hierarchy("nuts", y, np.ones(70), 5.0, 2.5)


def walk() -> Problem:
    """Of 300 steps and free roughness, under noisy measurements."""
    random, steps = np.random.default_rng(0), np.arange(300)
    y = random.normal(random.normal(0, 0.1, 300).cumsum(), 0.5)

    def posterior() -> le.Posterior:
        prior = {
            "rough": dist.LogUniform(0.01, 1.0),
            "x": lambda p: dist.GaussianRandomWalk(p["rough"], 300),
        }
        example = {"rough": 0.1, "x": y}
        return of_function(lambda p: norm.logpdf(y, p["x"], 0.5).sum(), prior, example)

    def answer() -> Answer:
        log_rough = np.linspace(np.log(0.01), 0, 600)
        variances, modes = np.linalg.eigh(1 + np.minimum.outer(steps, steps))
        spreads = np.sqrt(np.outer(np.exp(2 * log_rough), variances) + 0.5**2)
        masses = special.softmax(stats.norm.logpdf(y @ modes, 0, spreads).sum(axis=1))
        return Answer({"log rough": Moments.on_a_grid(log_rough, masses)})

    return Problem("nuts", posterior, answer, with_logarithms("rough"), draws=_DRAWS)


def walls() -> Problem:
    """A normal in 13 dimensions, of which three end at a wall as steep as a variance limit's."""
    x = np.linspace(-8, 2, 4001)
    walled = Moments.on_a_grid(x, special.softmax(-(x**2) / 2 - 1e3 * np.maximum(x - 0.5, 0) ** 2))

    def log_likelihood(p: Any) -> jax.Array:
        return -1e3 * jnp.sum(jnp.maximum(p["walled"] - 0.5, 0) ** 2)

    example = {"walled": np.zeros(3), "free": np.zeros(10)}
    prior = dict.fromkeys(example, dist.Normal())
    posterior = functools.partial(of_function, log_likelihood, prior, example)
    return Problem("nuts", posterior, lambda: Answer({"walled": walled, "free": Moments(0, 1)}))


def edge() -> Problem:
    """The top of a uniform population, of which twelve members lie below 0.9."""

    def log_likelihood(p: Any) -> jax.Array:
        return jnp.where(p["top"] > 0.9, -12 * jnp.log(p["top"]), -jnp.inf)

    example = {"top": 1.0, "free": np.zeros(5)}
    prior = {"top": dist.LogUniform(0.1, 100.0), "free": dist.Normal()}
    posterior = functools.partial(of_function, log_likelihood, prior, example)
    answer = Answer({"log top": Moments(np.log(0.9) + 1 / 12, 1 / 12), "free": Moments(0, 1)})
    return Problem("nuts", posterior, lambda: answer, with_logarithms("top"))


def _of_the_benchmark(case: Callable[[Any], many_parameters.Case]) -> Problem:
    """No answer is known, so only the warnings and the cost judge a run."""
    return Problem("nuts", case(None).posterior, lambda: Answer({}), draws=_DRAWS)


def problems(catalogue: pathlib.Path | None) -> dict[str, Callable[[], Problem]]:
    made: dict[str, Callable[[], Problem]] = {
        x.__name__: x for x in (ridges, groups, vague_groups, walk, walls, edge)
    }
    small_field = functools.partial(many_parameters.field, bins=20, events=200, samples=16)
    made["field"] = functools.partial(_of_the_benchmark, small_field)
    return made | ({"gwtc3": functools.partial(gwtc3, catalogue)} if catalogue else {})
