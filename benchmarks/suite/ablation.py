"""Switch off each mechanism in turn, on problems where it acts, and print what it buys.

The runs of one problem share a process, so their seconds leave out compiling. Finished runs are
kept in the output folder, and the same command goes on from there.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import json
import pathlib
import re

import numpy as np
import pandas as pd

from . import catalogue, jobs
from .jobs import Job
from .mechanisms import MECHANISMS, Mechanism


def _folder(without: Mechanism | None, given: Mechanism, output: pathlib.Path) -> pathlib.Path:
    """Mechanisms that are judged under the same settings share the runs that have them all on."""
    name = f"without {without.name}" if without else f"with all {given.setting}"
    folder = output / re.sub(r"\W+", "-", name.strip())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _work(name: str, chosen: list[str], options: argparse.Namespace) -> None:
    problem = catalogue.for_the_ablation(options.data, options.catalogue)[name]()
    problem = dataclasses.replace(problem, posterior=functools.cache(problem.posterior))
    answer = jobs.answer_of(name, problem, options.output)
    compiled = set()
    for mechanism in (x for x in MECHANISMS if x.name in chosen and name in x.problems):
        for seed in range(options.seeds):
            job = Job(name, mechanism.sampler, seed)
            for without in (None, mechanism):
                folder = _folder(without, mechanism, options.output)
                if job.file(folder).exists():
                    continue
                with mechanism.conditions(), without.off() if without else contextlib.nullcontext():
                    outcome = jobs.outcome_of(problem, answer, mechanism.sampler, seed)
                if folder not in compiled:
                    outcome.pop("seconds", None)
                    compiled.add(folder)
                job.store(folder, outcome)


def _line(mechanism: Mechanism, options: argparse.Namespace) -> str:
    def table(without: Mechanism | None) -> pd.DataFrame:
        rows = []
        for name in mechanism.problems:
            for seed in range(options.seeds):
                job = Job(name, mechanism.sampler, seed)
                file = job.file(_folder(without, mechanism, options.output))
                rows += [json.loads(file.read_text())] if file.exists() else []
        columns = ["problem", "is_right", "warnings", "effective", "seconds", "likelihood_calls"]
        return pd.DataFrame(rows).reindex(columns=columns)

    def failures(runs: pd.DataFrame) -> int:
        return int((runs["is_right"].ne(True) | runs["warnings"].map(bool)).sum())

    def ratios(column: str) -> str:
        def cost(runs: pd.DataFrame) -> pd.Series:
            return np.log(runs[column] / runs["effective"]).groupby(runs["problem"]).mean()

        logs = cost(off) - cost(on)
        return f"{np.exp(logs.mean()):.2f} ({np.exp(logs.min()):.2f} to {np.exp(logs.max()):.2f})"

    on, off = table(None), table(mechanism)
    cells = [mechanism.name, len(off), failures(on), failures(off)]
    return f"| {' | '.join(map(str, [*cells, ratios('likelihood_calls'), ratios('seconds')]))} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.suite.ablation", description=__doc__
    )
    add = parser.add_argument
    add("selection", nargs="*", default=["*"], help="patterns of names, such as '*flow*'")
    add("--data", type=pathlib.Path, help="the folder of posteriordb's, which are else left out")
    add("--catalogue", type=pathlib.Path, help="the folder of GWTC-3, which is else left out")
    add("--output", type=pathlib.Path, default="results/suite/ablation")
    add("--seeds", type=int, default=10)
    add("--workers", type=int, help="problems at a time; by default, one for each core")
    options = parser.parse_args()
    chosen = [x for x in MECHANISMS if any(fnmatch.fnmatch(x.name, y) for y in options.selection)]
    available = catalogue.for_the_ablation(options.data, options.catalogue)
    names = dict.fromkeys(name for x in chosen for name in x.problems if name in available)
    (options.output.parent / "answers").mkdir(parents=True, exist_ok=True)
    names = sorted(names, key=lambda name: not name.startswith("large"))  # The longest go first.
    tasks = [functools.partial(_work, name, [x.name for x in chosen], options) for name in names]
    jobs.in_processes([(task, None) for task in tasks], options.workers)
    print("Failures are runs that are not right, or are warned of. The last two columns are for an")
    print("effective draw, without the mechanism over with it: the geometric mean, and the range.")
    print("| mechanism | runs | failures with it | without it | calls | seconds |")
    print("|---" * 6 + "|")
    for mechanism in chosen:
        if available.keys() & mechanism.problems:
            print(_line(mechanism, options))


if __name__ == "__main__":
    main()
