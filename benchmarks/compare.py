"""The engine beside its rivals: a table, JSON and a plot."""

import argparse
import functools
import itertools
import json
import pathlib
import time
import tomllib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from likelihood_engine._engine import offer_all_cores

from . import timing, workloads
from .rivals import DESIGNS, Design, closing_over, forms_of

Row = dict[str, Any]
_COLUMNS = {key: key for key in ("workload", "precision", "quantity", "chains", "design")} | {
    "form": "samples as",
    "ms": "ms a call",
    "other_form_ms": "ms in the other form",
    "ns": "ns per sample and chain",
    "ratio": "time over ours",
    "build_s": "build (s)",
    "compile_s": "compile (s)",
    "scratch_mb": "scratch (MB)",
}


def _tolerance(design: str, precision: str, work: workloads.Workload, value: float) -> float:
    rounding = (1e-9 if precision == "float64" else 1e-4) * (abs(value) + len(work.events))
    # gwpopulation normalises on grids, which are good to about this for each event.
    return rounding + (2e-3 * len(work.events) if design == "gwpopulation" else 0)


def _prepare(design: Design, form: str, batch: Any, gradient: bool, copies: int) -> tuple[Row, Any]:
    """What is known before timing, and the call to time if it fits in memory."""
    function, data = design if form == "argument" else closing_over(design)
    row: Row = {"form": form}
    try:
        program, row["compile_s"] = timing.compile_batched(function, batch, data, gradient)
        scratch = program.memory_analysis().temp_size_in_bytes
        row["scratch_mb"] = scratch / 1e6
        if scratch * copies > timing.free_bytes():
            return row, None
        call = functools.partial(
            program, jax.device_put(batch, program.input_shardings[0][0]), data
        )
        # The engine's first call may have to wait for its loop, which counts as compiling.
        row["compile_s"] += max(timing.seconds_for(call) - timing.seconds_for(call), 0)
        return row | {"value": float(jax.tree.leaves(call())[0][0])}, call
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return row, None


def measure(work: workloads.Workload, case: Row, seconds: float) -> Iterator[Row]:
    """A row for each design. A rival is timed in both forms, and its faster one is reported."""
    designs, building = {}, {}
    for name in ["engine", *case["rivals"]]:
        try:
            began = time.perf_counter()
            if design := DESIGNS[name](work):
                designs[name], building[name] = design, time.perf_counter() - began
        except ImportError:
            print(f"{name} is not installed, and is left out.")
    ours = ("engine", "argument")
    for chains, quantity in itertools.product(case["chains"], case["quantities"]):
        batch, rows, calls = timing.batch_of(work.params, chains), {}, {}
        for key in [(name, form) for name in designs for form in forms_of(name)]:
            name, form = key
            # CPU devices share one memory, and only this rival has much scratch on each.
            copies = jax.device_count() if (name, jax.default_backend()) == ("naive", "cpu") else 1
            rows[key], call = _prepare(designs[name], form, batch, quantity == "gradient", copies)
            if call:
                calls[key], value, expected = call, rows[key]["value"], rows[ours]["value"]
                if not abs(value - expected) <= _tolerance(name, case["precision"], work, expected):
                    raise SystemExit(f"In {case}, {key} gives {value} and the engine {expected}.")
        times = timing.interleaved(calls, seconds)
        for key, taken in times.items():
            rows[key] |= {
                "ms": 1e3 * taken,
                "ns": 1e9 * taken / chains / work.samples,
                "ratio": taken / times[ours],
            }
        shared = {key: case[key] for key in ("workload", "precision")}
        shared |= {"quantity": quantity, "chains": chains}
        for name in designs:
            forms = [rows[name, form] for form in forms_of(name)]
            best, *others = sorted(forms, key=lambda row: row.get("ms", np.inf))
            if others and "ms" in others[0]:
                best["other_form_ms"] = others[0]["ms"]
            yield shared | {"design": name, "build_s": building[name]} | best


def line(row: Row) -> str:
    def cell(key: str) -> str:
        value = row.get(key, "does not fit" if key == "ms" else "")
        if isinstance(value, str):
            return value
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return f"| {' | '.join(map(cell, _COLUMNS))} |"


def plot(rows: list[Row], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    def label(row: Row) -> str:
        return f"{row['workload']}, {row['precision']}, {row['quantity']}, {row['chains']} chain(s)"

    cases = list(dict.fromkeys(map(label, rows)))
    figure = Figure(figsize=(9, 1.2 + 0.28 * len(cases)), layout="constrained")
    axes = figure.add_subplot()
    for design, marker in [("dense", "o"), ("naive", "s"), ("gwpopulation", "^")]:
        own = [row for row in rows if row["design"] == design and "ratio" in row]
        axes.plot(
            [row["ratio"] for row in own],
            [cases.index(label(row)) for row in own],
            marker,
            label=design,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xscale="log",
        xlabel="time, over the engine's",
        yticks=np.arange(len(cases)),
        yticklabels=cases,
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=pathlib.Path, default="configs/benchmark.toml")
    parser.add_argument("--only", nargs="+", help="workloads to run")
    parser.add_argument("--selection", help="a list of the config's cases; by default cpu or gpu")
    parser.add_argument("--full", action="store_true", help="every combination, which takes hours")
    parser.add_argument("--data", type=pathlib.Path, help="the folder of the real catalogue")
    parser.add_argument("--output", type=pathlib.Path, default="results/benchmark")
    arguments = parser.parse_args()
    config = tomllib.loads(arguments.config.read_text())
    offer_all_cores()
    cases = config["cases"][
        arguments.selection or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    ]
    if arguments.full:
        grid = itertools.product(config["workloads"], ["float64", "float32"])
        cases = [
            config["full"] | {"workload": name, "precision": precision} for name, precision in grid
        ]
    lines = [line(_COLUMNS), "|---" * len(_COLUMNS) + "|"]
    print(timing.machine(), *lines, sep="\n")
    arguments.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for case in (
        case for case in cases if case["workload"] in (arguments.only or config["workloads"])
    ):
        name, sizes = case["workload"], config["workloads"][case["workload"]]
        if not sizes and not arguments.data:
            print(f"The {name} workload needs --data, and is left out.")
            continue
        jax.config.update("jax_enable_x64", case["precision"] == "float64")
        try:
            work = workloads.simulated(**sizes) if sizes else workloads.real(arguments.data)
        except ImportError as error:
            print(f"The {name} workload needs {error.name}, and is left out.")
            continue
        for row in measure(work, case, config["seconds"]):
            rows.append(row)
            print(line(row), flush=True)
        record = {"format_version": 1, "machine": timing.machine(), "rows": rows}
        (arguments.output / "results.json").write_text(json.dumps(record, indent=1))
    (arguments.output / "results.md").write_text("\n".join([*lines, *map(line, rows), ""]))
    try:
        plot(rows, arguments.output / "results.png")
    except ImportError:
        print("Matplotlib is not installed, so there is no plot.")


if __name__ == "__main__":
    main()
