"""Standard NumPyro models on simulated data: ``from_numpyro`` beside NumPyro's own NUTS.

Each run is a process of its own, timed from the model to the draws.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro import distributions as dist
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan

import likelihood_engine as le

Model = Callable[[], None]
Random = np.random.Generator


def schools(random: Random) -> Model:
    """Eight of them, non-centred."""
    errors = random.uniform(9, 18, 8)
    y = random.normal(5, np.hypot(errors, 4))

    def model() -> None:
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        with plate("school", 8):
            theta = numpyro.deterministic("theta", mu + tau * sample("z", dist.Normal()))
            sample("y", dist.Normal(theta, errors), obs=y)

    return model


def radon(random: Random, rows: int = 919, counties: int = 85) -> Model:
    """An intercept for each county, centred."""
    county, floor = random.integers(counties, size=rows), random.integers(2, size=rows)
    y = random.normal(random.normal(1.5, 0.3, counties)[county] - 0.7 * floor, 0.75)

    def model() -> None:
        mu, tau = sample("mu", dist.Normal(0, 10)), sample("tau", dist.HalfNormal(1))
        slope, sigma = sample("slope", dist.Normal(0, 10)), sample("sigma", dist.HalfNormal(1))
        with plate("county", counties):
            level = sample("level", dist.Normal(mu, tau))
        with plate("house", rows):
            sample("y", dist.Normal(level[county] + slope * floor, sigma), obs=y)

    return model


def mixture(random: Random) -> Model:
    y = random.normal(random.choice([-2.0, 2.5], 1000, p=[0.35, 0.65]), 1)

    def model() -> None:
        shares, widths = (
            sample("shares", dist.Dirichlet(jnp.full(2, 2.0))),
            sample("widths", dist.LogNormal(0, 0.5).expand([2])),
        )
        ordered = dist.TransformedDistribution(
            dist.Normal(jnp.array([-1.0, 1.0]), 1), dist.transforms.OrderedTransform()
        )
        parts = dist.Normal(sample("means", ordered), widths)
        sample("y", dist.MixtureSameFamily(dist.Categorical(shares), parts), obs=y)

    return model


def item_response(random: Random) -> Model:
    """Two parameters for each of 12 items, which 150 people answer."""
    logits = random.lognormal(0, 0.3, 12) * (random.normal(size=(150, 1)) - random.normal(size=12))
    y = 1 * (random.logistic(size=logits.shape) < logits)

    def model() -> None:
        with plate("item", 12, dim=-1):
            sharpness, difficulty = (
                sample("sharpness", dist.LogNormal(0, 0.5)),
                sample("difficulty", dist.Normal(0, 2)),
            )
        with plate("person", 150, dim=-2):
            ability = sample("ability", dist.Normal())
        sample("y", dist.Bernoulli(logits=sharpness * (ability - difficulty)), obs=y)

    return model


def autoregression(random: Random) -> Model:
    """With a moving average too, so that each term depends on all the earlier data."""
    y, shocks = np.zeros(300), random.normal(0, 0.5, 300)
    for t in range(1, 300):
        y[t] = 0.2 + 0.6 * y[t - 1] + 0.3 * shocks[t - 1] + shocks[t]

    def model() -> None:
        level, sigma = sample("level", dist.Normal()), sample("sigma", dist.HalfNormal())
        memory, echo = (sample(x, dist.Uniform(-1, 1)) for x in ("memory", "echo"))

        def step(before: Any, now: Any) -> Any:
            mean = level + memory * before[0] + echo * before[1]
            sample("y", dist.Normal(mean, sigma), obs=now)
            return (now, now - mean), None

        scan(step, (y[0], 0.0), y[1:])

    return model


def logistic(random: Random, rows: int = 2000) -> Model:
    x = random.normal(size=(rows, 8)) + 0.5 * random.normal(size=(rows, 1))
    y = 1 * (random.logistic(size=rows) < x @ np.linspace(-1, 1, 8) - 0.5)

    def model() -> None:
        slopes = sample("slopes", dist.Normal(0, 2).expand([8]))
        sample("y", dist.Bernoulli(logits=sample("level", dist.Normal(0, 2)) + x @ slopes), obs=y)

    return model


def robust_line(random: Random) -> Model:
    x = random.uniform(20, 60, 400)
    y = 3 + 0.2 * x + random.standard_t(4, 400)

    def model() -> None:
        level, slope = sample("level", dist.Normal(0, 20)), sample("slope", dist.Normal())
        tails, sigma = sample("tails", dist.Gamma(2, 0.1)), sample("sigma", dist.HalfNormal(2))
        sample("y", dist.StudentT(tails, level + slope * (x - jnp.mean(x)), sigma), obs=y)

    return model


def counts(random: Random) -> Model:
    """Poisson, with a latent value for each row."""
    x = random.normal(size=200)
    y = random.poisson(np.exp(1 + 0.5 * x + random.normal(0, 0.5, 200)))

    def model() -> None:
        level, slope = sample("level", dist.Normal(0, 2)), sample("slope", dist.Normal())
        spread = sample("spread", dist.HalfNormal())
        with plate("row", 200):
            log_rate = sample("log_rate", dist.Normal(level + slope * x, spread))
            sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y)

    return model


def survival(random: Random) -> Model:
    """Weibull, with censoring."""
    x = random.normal(size=500)
    times = random.weibull(1.5, 500) * np.exp(0.5 * x)

    def model() -> None:
        shape, slope = sample("shape", dist.Gamma(2, 1)), sample("slope", dist.Normal())
        scale = jnp.exp(sample("level", dist.Normal()) + slope * x)
        sample("y", dist.Weibull(scale, shape).mask(times < 1.5), obs=np.minimum(times, 1.5))
        numpyro.factor("censored", jnp.where(times < 1.5, 0, -((1.5 / scale) ** shape)))

    return model


def volatility(random: Random) -> Model:
    y = random.normal(0, np.exp(random.normal(0, 0.1, 300).cumsum()))

    def model() -> None:
        log_width = sample(
            "log_width", dist.GaussianRandomWalk(sample("step", dist.Exponential(10)), 300)
        )
        sample("y", dist.Normal(0, jnp.exp(log_width)), obs=y)

    return model


SMALL = [
    schools,
    radon,
    mixture,
    item_response,
    autoregression,
    logistic,
    robust_line,
    counts,
    survival,
    volatility,
]
MODELS: dict[str, Callable[[Random], Model]] = {x.__name__: x for x in SMALL}
MODELS["large_logistic"] = lambda random: logistic(random, 10**6)
MODELS["large_grouped"] = lambda random: radon(random, 10**6, 500)


def draws_of(model: Model, sampler: str, draws: int, warmup: int) -> dict[str, np.ndarray]:
    """Four chains. NumPyro's run side by side, with no progress bar."""
    key = jax.random.key(0)
    if sampler == "numpyro":
        run = numpyro.infer.MCMC(
            numpyro.infer.NUTS(model),
            num_warmup=warmup,
            num_samples=draws,
            num_chains=4,
            progress_bar=False,
        )
        run.run(key)
        return jax.device_get(run.get_samples(group_by_chain=True))
    options = {"sampler": le.NUTS(warmup=warmup), "draws": draws, "progress": False}
    result = le.sample(le.Posterior.from_numpyro(model), key=key, **options)
    return {str(name): x.values for name, x in result["posterior"].data_vars.items()}


def measure(name: str, sampler: str, arguments: argparse.Namespace) -> dict[str, Any]:
    if sampler == "numpyro":
        numpyro.set_host_device_count(4)
    model, _ = MODELS[name](np.random.default_rng(0)), le.sample  # Imports are left out of both.
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        drawn = draws_of(model, sampler, arguments.draws, arguments.warmup)
    seconds = time.perf_counter() - began
    flat = np.concatenate([drawn[x].reshape(4, arguments.draws, -1) for x in sorted(drawn)], axis=2)
    effective = array_stats.ess(np.moveaxis(flat, 2, 0))
    errors = flat.std(axis=(0, 1)) / np.sqrt(
        array_stats.ess(np.moveaxis(flat, 2, 0), method="mean")
    )
    return {
        "seconds": seconds,
        "effective": effective.min(),
        "means": flat.mean(axis=(0, 1)).tolist(),
        "errors": errors.tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--draws", type=int, default=1000, help="of each chain")
    parser.add_argument("--warmup", type=int, default=500)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return print(json.dumps(measure(*arguments.one, arguments)))
    print(
        "| model | our seconds | effective | NumPyro's seconds | effective | ratio | largest pull |"
    )
    print("|---" * 7 + "|")
    for name in arguments.models:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--one", name]
        own = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        both = [
            json.loads(subprocess.check_output([*command, x], env=own)) for x in ("ours", "numpyro")
        ]
        rates = [x["effective"] / x["seconds"] for x in both]
        pulls = np.subtract(*(x["means"] for x in both)) / np.hypot(*(x["errors"] for x in both))
        cells = " | ".join(f"{x['seconds']:.1f} | {x['effective']:,.0f}" for x in both)
        print(
            f"| {name} | {cells} | {rates[0] / rates[1]:.2f} | {np.abs(pulls).max():.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
