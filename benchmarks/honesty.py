"""Over many seeds, the particle sampler's spread against the errors that it claims."""

import argparse
import pathlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from arviz_stats.base import array_stats
from jax.scipy.stats import norm
from numpyro.distributions import HalfCauchy, Normal, Uniform
from scipy import integrate, special, stats

import likelihood_engine as le
from likelihood_engine._inference.convergence import scalar_draws

from .answer import posterior_of

Case = tuple[le.Posterior, float]
"""With its exact log evidence."""


def _of(function: Callable[[Any], Any], prior: Any, example: Any) -> le.Posterior:
    likelihood = le.Likelihood(lambda p, row: function(p) + row, le.Rows([0.0]), example)
    return le.Posterior(likelihood, prior)


def ridges() -> Case:
    """Each second coordinate lies on a parabola of the one before."""

    def pair(x: float) -> float:
        return stats.norm.pdf(x) * stats.norm.pdf(x**2 - 1, 0, np.hypot(1, 0.2))

    posterior = _of(
        lambda x: norm.logpdf(x[1::2], x[::2] ** 2 - 1, 0.2).sum(), Normal(), np.zeros(6)
    )
    return posterior, 3 * np.log(integrate.quad(pair, -8, 8)[0])


def funnel() -> Case:
    """Neal's, in ten dimensions."""

    def density(x: jax.Array) -> jax.Array:
        return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    v = np.linspace(-25, 25, 2001)
    logs = stats.norm.logpdf(v, 0, [[3], [10]]).sum(axis=0)
    logs += 9 * stats.norm.logpdf(0, 0, np.sqrt(100 + np.exp(v)))
    return _of(density, Normal(0.0, 10.0), np.zeros(10)), special.logsumexp(logs, b=v[1] - v[0])


def schools() -> Case:
    """Rubin's eight, in the centred form."""
    y, errors = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    mu, tau = np.meshgrid(np.linspace(-25, 30, 221), np.exp(np.linspace(-12, 5, 681)))
    grid = stats.norm.pdf(y, mu[..., None], np.hypot(errors, tau[..., None])).prod(axis=2)
    grid *= stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * tau * 0.25 * 0.025
    prior = {
        "mu": Normal(0.0, 5.0),
        "tau": HalfCauchy(5.0),
        "theta": lambda p: Normal(p["mu"], p["tau"]),
    }
    example = {"mu": 0.0, "tau": 1.0, "theta": y}
    return _of(lambda p: norm.logpdf(y, p["theta"], errors).sum(), prior, example), np.log(
        grid.sum()
    )


def transits() -> Case:
    """An offset and a scatter, whose posterior is a tiny part of their prior."""
    times = np.random.default_rng(0).normal(0.3, 0.002, 200)
    likelihood = le.Likelihood(lambda p, t: norm.logpdf(t, *p), le.Rows(times), (0.3, 0.1))
    exact = special.gammaln(99) - 99 * np.log(100 * times.var()) - 99.5 * np.log(2 * np.pi)
    prior = Uniform(0.0, 1.0), Uniform(1e-4, 0.5)
    return le.Posterior(likelihood, prior), exact - np.log(0.9998 * 200**0.5)


def modes() -> Case:
    """Three of equal mass. The narrowest stands above the others in 5e-5 of the prior."""
    centres, widths = np.array([[-4.0] * 4, [4] * 4, [4, -4] * 2]), np.array([[1], [0.3], [0.1]])

    def density(x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(norm.logpdf(x, centres, widths).sum(axis=1))

    return _of(density, Uniform(-10.0, 10.0), np.zeros(4)), np.log(3 / 20**4)


def measure(name: str, case: Case, seeds: int, draws: int) -> None:
    runs, evidences, warned = [], [], 0
    for key in map(jax.random.key, range(seeds)):
        with warnings.catch_warnings(record=True, action="always") as said:
            result = le.sample(case[0], sampler="smc", key=key, draws=draws, progress=False)
        warned += any("Monte Carlo noise" not in str(warning.message) for warning in said)
        runs.append(list(scalar_draws(result).values()))
        evidences.append([result.attrs["log_evidence"], result.attrs["log_evidence_error"]])

    # A median's error is that of a share of one half, once it is put as a rank among all draws.
    drawn, (values, errors) = np.array(runs), np.transpose(evidences)
    medians = np.median(drawn, axis=(2, 3))
    ranks = (drawn[None] < medians[:, None, :, None, None]).mean(axis=(1, 3, 4))
    of_medians = np.sqrt(ranks.var(axis=0, ddof=1).mean() / np.mean(0.25 / array_stats.ess(drawn)))
    error = np.sqrt(np.mean(errors**2))
    print(
        f"| {name} | {values.mean():.3f} | {case[1]:.3f} | {error:.3f} | "
        f"{values.std(ddof=1) / error:.2f} | {of_medians:.2f} | {warned} |",
        flush=True,
    )


def main() -> None:
    cases = {x.__name__: x for x in (ridges, funnel, schools, transits, modes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--config", type=pathlib.Path, help="an analysis, in place of the cases")
    parser.add_argument("--data", type=pathlib.Path, help="the folder of its files")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--draws", type=int, default=1000, help="of each of four chains")
    arguments = parser.parse_args()
    if config := arguments.config:
        cases = {
            config.stem: lambda: (posterior_of(config, arguments.data or config.parent), np.nan)
        }
    print("| case | log evidence | exact | claimed error | spread over that | medians' | warned |")
    print("|---" * 7 + "|")
    for name in cases if config else arguments.cases:
        measure(name, cases[name](), arguments.seeds, arguments.draws)


if __name__ == "__main__":
    main()
