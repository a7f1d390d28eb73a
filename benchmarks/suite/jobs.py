"""Runs, each in a process of its own, and the files that keep their outcomes."""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import os
import pathlib
import pickle
import queue
import re
import time
from typing import Any, NamedTuple

from tqdm import tqdm

from likelihood_engine._inference.smc.sampler import ParticleSampler

from . import catalogue, judging, runs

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


def _retune(changes: list[str]) -> None:
    for change in changes:
        stage, name, value = re.split("[.=]", change, maxsplit=2)
        tuning = ParticleSampler.tuning
        settings = dataclasses.replace(getattr(tuning, stage), **{name: json.loads(value)})
        ParticleSampler.tuning = dataclasses.replace(tuning, **{stage: settings})


def _work(job: Job, options: argparse.Namespace, core: int) -> None:
    os.sched_setaffinity(0, {core})
    _retune(options.tuning)
    problem = catalogue.problems(options.data, options.generator_seed)[job.problem]()
    answer_file = Job(job.problem, None).file(options.output)
    if job.sampler is None:
        answer_file.write_bytes(pickle.dumps(problem.answer()))
        return
    answer = pickle.loads(answer_file.read_bytes())
    try:
        run = runs.run(problem, job.sampler, job.seed)
    except Exception as error:
        job.store(options.output, {"error": f"{type(error).__name__}: {error}"})
    else:
        job.store(options.output, judging.judged(problem, answer, run))


def do(jobs: list[Job], options: argparse.Namespace) -> None:
    """A server that has made the imports forks each process, so that none pays for those."""
    context, cores = multiprocessing.get_context("forkserver"), queue.Queue()
    context.set_forkserver_preload([f"{__package__}.preloaded"])
    for core in sorted(os.sched_getaffinity(0))[: options.workers]:
        cores.put(core)

    def in_a_process(job: Job) -> None:
        core, began = cores.get(), time.perf_counter()
        process = context.Process(target=_work, args=(job, options, core))
        process.start()
        process.join(options.limit if job.sampler else None)
        process.kill()
        process.join()
        cores.put(core)
        if job.sampler and not job.file(options.output).exists():
            seconds = time.perf_counter() - began
            job.store(options.output, {"error": f"ended after {seconds:.0f} s", "seconds": seconds})

    pending = [job for job in jobs if not job.file(options.output).exists()]
    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        list(tqdm(pool.map(in_a_process, pending), total=len(pending), disable=None))
