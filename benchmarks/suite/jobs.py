"""Runs, each in a process of its own, and the files that keep their outcomes."""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import multiprocessing
import os
import pathlib
import pickle
import queue
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from . import catalogue, judging, runs
from .mechanisms import retuned
from .perturbation import perturbed
from .problem import Answer, Problem

FORMAT_VERSION = 1


class Job(NamedTuple):
    problem: str
    sampler: str | None
    """None finds the problem's answer."""
    seed: int = 0

    def file(self, output: pathlib.Path) -> pathlib.Path:
        stem = self.problem.replace("/", ".")
        if self.sampler is None:
            return output.parent / "answers" / f"{stem}.pickle"
        return output / f"{stem}.{self.sampler}.{self.seed}.json"

    def store(self, output: pathlib.Path, outcome: dict[str, Any]) -> None:
        row = {"format_version": FORMAT_VERSION} | self._asdict() | outcome
        self.file(output).write_text(json.dumps(row))


def answer_of(name: str, problem: Problem, output: pathlib.Path) -> Answer:
    """It is found once, and then read from its file."""
    file = Job(name, None).file(output)
    if not file.exists():
        file.write_bytes(pickle.dumps(problem.answer()))
    return pickle.loads(file.read_bytes())


def outcome_of(problem: Problem, answer: Answer, sampler: str, seed: int) -> dict[str, Any]:
    try:
        run = runs.run(problem, sampler, seed)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return judging.judged(problem, answer, run)


def _work(job: Job, options: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        for change in options.tuning:
            stage, name, value = re.split("[.=]", change, maxsplit=2)
            stack.enter_context(retuned(stage, **{name: json.loads(value)}))
        if options.perturb:
            random = np.random.default_rng([job.seed, *job.problem.encode()])
            stack.enter_context(perturbed(random))
        problem = catalogue.problems(options.data, options.generator_seed)[job.problem]()
        answer = answer_of(job.problem, problem, options.output)
        if job.sampler:
            job.store(options.output, outcome_of(problem, answer, job.sampler, job.seed))


def do(jobs: list[Job], options: argparse.Namespace) -> None:
    pending = [job for job in jobs if not job.file(options.output).exists()]
    tasks = [
        (functools.partial(_work, job, options), options.limit if job.sampler else None)
        for job in pending
    ]
    for job, seconds in zip(pending, in_processes(tasks, options.workers)):
        if job.sampler and not job.file(options.output).exists():
            job.store(options.output, {"error": f"ended after {seconds:.0f} s", "seconds": seconds})


def _on_a_core(task: Callable[[], None], core: int) -> None:
    os.sched_setaffinity(0, {core})
    task()


def in_processes(
    tasks: list[tuple[Callable[[], None], float | None]], workers: int | None
) -> list[float]:
    """Do each within its limit of seconds, and give the seconds that it took.

    A server that has made the imports forks each process, so that none pays for those.
    """
    context, cores = multiprocessing.get_context("forkserver"), queue.Queue()
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    for core in sorted(os.sched_getaffinity(0))[:workers]:
        cores.put(core)

    def in_a_process(task: Callable[[], None], limit: float | None) -> float:
        core, began = cores.get(), time.perf_counter()
        process = context.Process(target=_on_a_core, args=(task, core))
        process.start()
        process.join(limit)
        process.kill()
        process.join()
        cores.put(core)
        return time.perf_counter() - began

    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        started = [pool.submit(in_a_process, *task) for task in tasks]
        return [future.result() for future in tqdm(started, disable=None)]
