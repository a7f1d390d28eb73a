"""Tests and timings on this machine's cards, in at most nine minutes, as one file to send us.

Each step is a command in a process of its own, so one that fails or hangs loses no other. This
process never starts JAX, which would take most of a card's memory.
"""

import argparse
import contextlib
import importlib.util
import os
import pathlib
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from typing import NamedTuple

FORMAT_VERSION = 1
_CHECKOUT = pathlib.Path(__file__).parents[1]
_LAST_LINES = 60
_FOR_A_RUN = "arviz_stats", "filelock", "h5netcdf", "pydantic", "xarray"
_FULL_SIZE = "--events 150 --samples 10000 --injections 1000000"
_SMALL_SIZE = "--events 20 --samples 100 --injections 20000"


class Step(NamedTuple):
    name: str
    title: str
    arguments: list[str]
    """Those of ``python -m``."""
    share: float
    """Its weight when the time that is left is shared among the steps that are left."""
    needs: tuple[str, ...] = ()
    """Modules, without which it is skipped."""


def steps(folder: pathlib.Path, is_small: bool) -> list[Step]:
    tests = ["pytest", "-q", "--tb=short", "-m", "not slow", "--dist=worksteal"]
    tests += ["--numprocesses=auto", "--maxprocesses=12"]
    if is_small:
        tests += ["tests/engine/reduce/test_edges.py"]
    else:
        tests += ["tests/engine/differential", "tests/engine/reduce"]
    calls = ["benchmarks.compare", "--output", str(folder / "calls")]
    calls += ["--selection", "small" if is_small else "quick"]
    mock = ["likelihood_engine", "simulate", "--output", str(folder / "mock")]
    mock += _SMALL_SIZE.split() if is_small else ["--population", "gwtc3", *_FULL_SIZE.split()]

    def run(sampler: str, draws: int) -> list[str]:
        paths = [str(folder / "mock" / "config.toml"), "--output", str(folder / sampler)]
        options = f"--sampler {sampler} --draws {draws} --no-report --no-cache"
        return ["likelihood_engine", "run", *paths, *options.split()]

    return [
        Step("doctor", "The devices", ["likelihood_engine", "doctor"], 1.5, _FOR_A_RUN),
        Step("tests", "The engine beside plain JAX and NumPy", tests, 4, ("pytest", "xdist")),
        Step("calls", "A call beside dense jit", calls, 3),
        Step("mock", "A mock catalogue", mock, 1, _FOR_A_RUN),
        Step("smc", "A run of the particle sampler", run("smc", 1000), 1.5, _FOR_A_RUN),
        Step("hmc", "A run of HMC", run("hmc", 125), 3, (*_FOR_A_RUN, "blackjax")),
    ]


@contextlib.contextmanager
def _watching_the_cards() -> Iterator[list[float]]:
    """After the block, the list has the driver's readings of the share of time in kernels."""
    shares: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield shares
        return
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    query.append("--loop-ms=200")
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        query.append(f"--id={visible}")
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(query, stdout=log, stderr=subprocess.DEVNULL) as watcher:
            try:
                yield shares
            finally:
                watcher.terminate()
        log.seek(0)
        shares += [int(line) / 100 for line in log if line.strip().isdigit()]


def _execute(arguments: list[str], seconds: float) -> tuple[int | None, str]:
    """The command's status, or None if it was stopped, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=_CHECKOUT,
            env=os.environ | {"TQDM_MININTERVAL": "10"},
            stdout=log,
            stderr=log,
            start_new_session=True,  # So that the tests' workers can be stopped with it.
        )
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        return status, log.read()


def take(step: Step, seconds: float) -> tuple[bool, str]:
    """Whether nothing failed, and the step's part of the file."""
    heading = f"## {step.title}"
    if missing := [name for name in step.needs if not importlib.util.find_spec(name)]:
        return True, f"{heading}\n\nSkipped, because {', '.join(missing)} is not installed."
    began = time.perf_counter()
    with _watching_the_cards() as shares:
        status, printed = _execute(step.arguments, seconds)
    verdict = {0: "Passed", None: "STOPPED at its time limit"}.get(status, "FAILED")
    outcome = f"{verdict}, after {time.perf_counter() - began:.0f} s."
    if shares:
        outcome += f" The cards were computing for {statistics.fmean(shares):.0%} of that."
    last_lines = "\n".join(printed.strip().splitlines()[-_LAST_LINES:])
    return status == 0, f"{heading}\n\n{outcome}\n\n{textwrap.indent(last_lines, ' ' * 4)}"


def take_all(chosen: list[Step], seconds: float, output: pathlib.Path) -> bool:
    """The file is written again after each step, so an interrupt loses only the step in hand."""
    deadline = time.perf_counter() + seconds
    parts = [f"# likelihood-engine on this machine\n\nFormat version {FORMAT_VERSION}."]
    all_is_well = True
    for index, step in enumerate(chosen):
        share = step.share / sum(later.share for later in chosen[index:])
        is_well, part = take(step, share * (deadline - time.perf_counter()))
        all_is_well &= is_well
        parts.append(part)
        print(part, end="\n\n", flush=True)
        output.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return all_is_well


def main() -> int:
    names = [step.name for step in steps(pathlib.Path(), is_small=True)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=pathlib.Path, default="results/gpu.md")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, help="runs need the mock"
    )
    parser.add_argument("--minutes", type=float, default=9, help="for all the steps together")
    parser.add_argument("--small", action="store_true", help="sizes that a CPU can try it with")
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        chosen = [x for x in steps(pathlib.Path(folder), options.small) if x.name in options.only]
        all_is_well = take_all(chosen, 60 * options.minutes, options.output)
    print(f"All of this is in {options.output}.")
    return 0 if all_is_well else 1


if __name__ == "__main__":
    sys.exit(main())
