"""Whole runs at two sizes, ten times apart, each in processes of its own."""

import argparse
import concurrent.futures
import pathlib
import socket
import tempfile
import warnings
from typing import Any

import jax
import numpy as np
from jax.scipy.stats import norm
from numpyro.distributions import HalfNormal, Normal

import likelihood_engine as le

from . import timing

_SIZES = {"rows": 100_000, "groups": 10_000, "samples": 2_000_000}
_SAMPLES_OF_AN_EVENT = 20_000


def of_rows(count: int, output: str) -> None:
    rows = le.Rows(np.random.default_rng(0).normal(size=count))
    built = le.Likelihood(lambda p, y: norm.logpdf(y, p["m"], p["s"]), rows, {"m": 0.0, "s": 1.0})
    posterior = le.Posterior(built, {"m": Normal(), "s": HalfNormal(2.0)})
    le.sample(posterior, key=jax.random.key(0), draws=62, output=output)


def of_groups(count: int, output: str) -> None:
    random = np.random.default_rng(0)
    group = np.repeat(np.arange(count), 3)
    rows = le.Rows({"y": random.normal(random.normal(size=count)[group]), "group": group})
    example = {"mu": 0.0, "tau": 1.0, "s": 1.0, "a": np.zeros(count)}
    built = le.Likelihood(
        lambda p, x: norm.logpdf(x["y"], p["a"][x["group"]], p["s"]), rows, example
    )
    prior = {"mu": Normal(), "tau": HalfNormal(2.0), "s": HalfNormal(2.0)}
    posterior = le.Posterior(built, prior | {"a": lambda p: Normal(p["mu"], p["tau"])})
    le.sample(
        posterior, sampler=le.NUTS(warmup=200), key=jax.random.key(0), draws=100, output=output
    )


def of_samples(count: int, output: str) -> None:
    """The Monte Carlo error of events that are read lazily."""

    def read(event: int, start: int, stop: int) -> np.ndarray:
        return np.sin(event) + np.sin(np.arange(start, stop, dtype=float))

    counts = [_SAMPLES_OF_AN_EVENT] * (count // _SAMPLES_OF_AN_EVENT)
    built = le.Likelihood(
        lambda p, x: norm.logpdf(x, p), le.Events.lazy(counts, read, log_ref_prior=0.0), 0.0
    )
    options: Any = {"sampler": le.NUTS(warmup=10, max_tree_depth=2), "chains": 1, "draws": 32}
    result = le.sample(le.Posterior(built, Normal()), key=jax.random.key(0), **options)
    le.analysis.monte_carlo_error(built, result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=_SIZES, default=list(_SIZES))
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        count, output, port, index = arguments.one
        if arguments.processes > 1:
            cluster = {"processes": arguments.processes, "process_id": int(index)}
            le.initialize_cluster(coordinator=f"localhost:{port}", **cluster)
        with warnings.catch_warnings(action="ignore", category=le.ConvergenceWarning):
            return globals()[f"of_{arguments.kinds[0]}"](int(count), output)
    print(
        timing.machine(),
        "| kind | size | seconds | peak MB of a process |",
        "|---" * 4 + "|",
        sep="\n",
    )
    for kind in arguments.kinds:
        for count in (_SIZES[kind], 10 * _SIZES[kind]):
            seconds, peak = _measured(kind, count, arguments.processes)
            print(f"| {kind} | {count:,} | {seconds:.1f} | {peak:,.0f} |", flush=True)


def _measured(kind: str, count: int, processes: int) -> tuple[float, float]:
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as output, concurrent.futures.ThreadPoolExecutor() as pool:
        command = [__spec__.name, "--kinds", kind, "--processes", processes, "--one", count, output]
        runs = [
            pool.submit(timing.timed_command, [*command, port, index], pathlib.Path())
            for index in range(processes)
        ]
        rows = [run.result() for run in runs]
    return max(row["seconds"] for row in rows), max(row["peak MB"] for row in rows)


if __name__ == "__main__":
    main()
