"""This checkout beside another, such as the last release, on every workload and taking turns."""

import argparse
import functools
import importlib.util
import itertools
import pathlib
import sys
import time
import tomllib
from typing import Any

import jax

import likelihood_engine as le
from likelihood_engine._engine import offer_all_cores
from likelihood_engine._engine.llvm import kernel

from . import timing, workloads

_RELEASED = ["standard", "real", "full", "many", "spline", "gaussian", "tiny"]
"""The workloads that every release can run."""


def load(checkout: pathlib.Path) -> Any:
    """The other checkout's package, under a name of its own."""
    spec = importlib.util.spec_from_file_location(
        "other", checkout / "likelihood_engine/__init__.py"
    )
    assert spec and spec.loader
    sys.modules["other"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    # The other checkout may write the very same loop, and would then lose it to ours.
    kernel.TARGET_PREFIX += "here_"
    return package


def measure(work: workloads.Workload, other: Any, case: Any, seconds: float) -> None:
    built, building = {}, {}
    for library in (le, other):
        began = time.perf_counter()
        built[library] = work.likelihood(library)
        building[library] = time.perf_counter() - began
    for chains, quantity in itertools.product(case["chains"], case["quantities"]):
        batch, calls, scratch, ready = timing.batch_of(work.params, chains), {}, {}, {}
        for library, likelihood in built.items():
            program, compiling = timing.compile_batched(
                lambda params, whole: whole(params), batch, likelihood, quantity == "gradient"
            )
            placed = jax.device_put(batch, program.input_shardings[0][0])
            calls[library] = functools.partial(program, placed, likelihood)
            scratch[library] = program.memory_analysis().temp_size_in_bytes / 1e6
            ready[library] = building[library] + compiling
        times = timing.interleaved(calls, seconds)
        cells = [case["workload"], case["precision"], quantity, chains, f"{1e3 * times[le]:.3g}"]
        cells += [f"{times[le] / times[other]:.2f}"]
        cells += [f"{x[le]:.2g} / {x[other]:.2g}" for x in (scratch, ready)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=pathlib.Path, help="the other one")
    parser.add_argument("--config", type=pathlib.Path, default="configs/benchmark.toml")
    parser.add_argument("--only", nargs="+", default=_RELEASED, help="workloads to run")
    parser.add_argument("--data", type=pathlib.Path, help="the folder of the real catalogue")
    arguments = parser.parse_args()
    config, other = tomllib.loads(arguments.config.read_text()), load(arguments.checkout)
    offer_all_cores()
    print(timing.machine())
    print(
        "| workload | precision | quantity | chains | ms a call | time over the other's "
        "| scratch (MB), ours / other | build and compile (s), ours / other |"
    )
    for case in config["cases"]["cpu" if jax.default_backend() == "cpu" else "gpu"]:
        sizes = config["workloads"][case["workload"]]
        if case["workload"] in arguments.only and (sizes or arguments.data):
            jax.config.update("jax_enable_x64", case["precision"] == "float64")
            work = workloads.simulated(**sizes) if sizes else workloads.real(arguments.data)
            measure(work, other, case, config["seconds"])


if __name__ == "__main__":
    main()
