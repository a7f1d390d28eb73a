"""Simulation-based calibration: truths drawn from the prior must rank uniformly in the draws."""

import argparse
import dataclasses
import json
import pathlib
import warnings

import jax
import numpy as np
from matplotlib.figure import Figure
from numpyro.distributions import Uniform
from scipy import stats
from tqdm import trange

import likelihood_engine as le
from likelihood_engine._cli.functions import MODELS
from likelihood_engine._mocks.scalar import POPULATIONS, simulate

POPULATION = POPULATIONS["masses"]
TREATMENTS = ("with selection", "selection left out")
SAMPLERS = {"smc": ("smc", 1), "nuts": (le.NUTS(warmup=100), 1), "hmc": (le.HMC(warmup=60), 8)}
"""Each one's settings and chains."""


def ranks(seed: int, injections: le.Injections, sampler: str) -> list[list[float]]:
    random = np.random.default_rng([seed, 2])
    truth = {name: random.uniform(*bounds) for name, bounds in POPULATION.prior_ranges.items()}
    events = simulate(dataclasses.replace(POPULATION, truth=truth), 40, 200, 1, seed).as_events()
    prior = {name: Uniform(*bounds) for name, bounds in POPULATION.prior_ranges.items()}
    found, (settings, chains) = [], SAMPLERS[sampler]
    for selection in (injections, None):
        posterior = le.Posterior(
            le.Likelihood(MODELS["masses"], events, truth, selection=selection), prior
        )
        result = le.sample(
            posterior,
            sampler=settings,
            key=jax.random.key(seed),
            chains=chains,
            draws=200 // chains,
            progress=False,
        )
        found.append(
            [
                float(np.mean(result["posterior"][name].values < true))
                for name, true in truth.items()
            ]
        )
    return found


def plot(all_ranks: np.ndarray, path: pathlib.Path) -> None:
    count, levels = len(all_ranks), np.linspace(0, 1, 201)
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    for axes, title, treatment in zip(
        figure.subplots(1, 2), TREATMENTS, all_ranks.transpose(1, 2, 0)
    ):
        axes.fill_between(
            levels,
            *np.array(stats.binom.interval(0.99, count, levels)) / count,
            color="0.88",
            label="99% band",
        )
        for name, values in zip(POPULATION.truth, treatment):
            p = stats.kstest(values, "uniform").pvalue
            print(f"{title}, {name}: Kolmogorov-Smirnov p = {p:.2g}")
            axes.ecdf(values, label=f"{name} (p = {p:.2g})")
        axes.set(
            title=title, xlabel="rank of the truth", ylabel="share of catalogues below", xlim=(0, 1)
        )
        axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalogues", type=int, default=300)
    parser.add_argument("--sampler", choices=SAMPLERS, default="smc")
    parser.add_argument("--output", type=pathlib.Path, default="results/calibration")
    arguments = parser.parse_args()
    warnings.filterwarnings(
        "ignore", module="benchmarks|__main__"
    )  # The chains are short by design.
    injections = simulate(POPULATION, 1, 1, 30_000, seed=10**6).as_injections()
    all_ranks = np.array(
        [ranks(seed, injections, arguments.sampler) for seed in trange(arguments.catalogues)]
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    record = {"format_version": 1, "parameters": list(POPULATION.truth)} | dict(
        zip(TREATMENTS, all_ranks.swapaxes(0, 1).tolist())
    )
    (arguments.output / "ranks.json").write_text(json.dumps(record))
    plot(all_ranks, arguments.output / "calibration.png")


if __name__ == "__main__":
    main()
