"""Run the samplers' defaults on posteriors whose answers are known, and print one table.

Each run has a process and a core to itself, so it compiles all that it needs. Finished runs and
answers are kept in the output folder, and the same command goes on from there.
"""

import argparse
import fnmatch
import json
import pathlib
from collections.abc import Callable
from typing import Any

from . import catalogue, runs, table
from .jobs import Job, do


def _jobs(name: str, made: Callable[[], Any], options: argparse.Namespace) -> list[Job]:
    problem = made()
    samplers = [options.sampler or problem.sampler]
    if problem.numpyro_model:
        samplers += [rival for rival in options.rivals if rival.startswith("numpyro")]
    if samplers[0] == "smc":
        samplers += [rival for rival in options.rivals if rival == "nautilus"]
    return [Job(name, sampler, seed) for seed in range(options.seeds) for sampler in samplers]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    add = parser.add_argument
    add("selection", nargs="*", default=["*"], help="patterns, such as 'hard/*' or '*/mixture*'")
    add("--data", type=pathlib.Path, help="the folder of posteriordb's, which are else left out")
    add("--output", type=pathlib.Path, default="results/suite/runs")
    add("--seeds", type=int, default=3, help="runs of each problem")
    add("--generator-seed", type=int, default=0, help="report on one that you have not worked on")
    add("--sampler", choices=["smc", "nuts", "hmc", "flowmc"], help="in place of the advised one")
    add("--rivals", nargs="+", choices=runs.RIVALS, default=[])
    add("--tuning", nargs="+", default=[], help="changes, such as adaptation.uses_flow=false")
    add("--perturb", action="store_true", help="move all the samplers' numbers, anew for each run")
    add("--workers", type=int, help="runs at a time; by default, one for each core")
    add("--limit", type=float, default=600, help="the seconds after which a run is stopped")
    options = parser.parse_args()

    if options.seeds < 1:
        parser.error("--seeds must be 1 or more.")
    problems = catalogue.problems(options.data, options.generator_seed)
    names = [x for x in problems if any(fnmatch.fnmatch(x, own) for own in options.selection)]
    if not names:
        parser.error(f"No problem matches. The problems are {', '.join(problems)}.")
    for folder in (options.output, options.output.parent / "answers"):
        folder.mkdir(parents=True, exist_ok=True)
    do([Job(name, None) for name in names], options)
    if unknown := [name for name in names if not Job(name, None).file(options.output).exists()]:
        print(f"No answer was found for {', '.join(unknown)}, which are left out.")
        names = [name for name in names if name not in unknown]
    jobs = [job for name in names for job in _jobs(name, problems[name], options)]
    do(jobs, options)
    print(table.report([json.loads(job.file(options.output).read_text()) for job in jobs]))


if __name__ == "__main__":
    main()
