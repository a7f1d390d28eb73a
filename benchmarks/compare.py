"""The engine beside its rivals: a table, JSON and a plot."""

import argparse
import functools
import itertools
import json
import pathlib
import tomllib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from likelihood_engine._engine.mesh import offer_all_cores

from . import timing, workloads
from .rivals import DESIGNS

Row = dict[str, Any]


def _tolerance(design: str, precision: str, work: workloads.Workload, value: float) -> float:
    rounding = (1e-9 if precision == "float64" else 1e-4) * (abs(value) + len(work.events))
    # gwpopulation normalises on grids, which are good to about this for each event.
    return rounding + (2e-3 * len(work.events) if design == "gwpopulation" else 0)


def measure(name: str, work: workloads.Workload, case: Row, seconds: float) -> Iterator[Row]:
    designs = {}
    for design in ["engine", *case["rivals"]]:
        try:
            designs[design] = DESIGNS[design](work)
        except ImportError:
            print(f"{design} is not installed, and is left out.")
    for chains, quantity in itertools.product(case["chains"], case["quantities"]):
        batch, rows, calls = timing.batch_of(work.params, chains), {}, {}
        for design, (function, data) in ((d, x) for d, x in designs.items() if x):
            program, compiling = timing.compile_batched(
                function, batch, data, quantity == "gradient"
            )
            scratch = program.memory_analysis().temp_size_in_bytes
            rows[design] = {
                "workload": name,
                "precision": case["precision"],
                "chains": chains,
                "quantity": quantity,
            }
            rows[design] |= {"design": design, "compile_s": compiling, "scratch_mb": scratch / 1e6}
            sharing = (
                jax.device_count() if design == "naive" and jax.default_backend() == "cpu" else 1
            )
            if scratch * sharing > timing.free_bytes():
                continue
            calls[design] = functools.partial(
                program, jax.device_put(batch, program.input_shardings[0][0]), data
            )
            rows[design]["value"] = value = float(jax.tree.leaves(calls[design]())[0][0])
            ours = rows["engine"]["value"]
            if not abs(value - ours) <= _tolerance(design, case["precision"], work, ours):
                raise SystemExit(f"On {name}, {design} gives {value} and the engine {ours}.")
        times = timing.interleaved(calls, seconds)
        for design, row in rows.items():
            if design in times:
                row |= {
                    "ns": 1e9 * times[design] / chains / work.samples,
                    "ratio": times[design] / times["engine"],
                }
            yield row


def line(row: Row) -> str:
    speed = f"{row['ns']:.4g} | {row['ratio']:.2f}" if "ns" in row else "does not fit | "
    case = " | ".join(
        str(row[key]) for key in ("workload", "precision", "quantity", "chains", "design")
    )
    return f"| {case} | {speed} | {row['compile_s']:.1f} | {row['scratch_mb']:.3g} |"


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
    parser.add_argument("--full", action="store_true", help="every combination, which takes hours")
    parser.add_argument("--data", type=pathlib.Path, help="the folder of the real catalogue")
    parser.add_argument("--output", type=pathlib.Path, default="results/benchmark")
    arguments = parser.parse_args()
    config = tomllib.loads(arguments.config.read_text())
    offer_all_cores()
    cases = config["cases"]
    if arguments.full:
        grid = itertools.product(config["workloads"], ["float64", "float32"])
        cases = [
            config["full"] | {"workload": name, "precision": precision} for name, precision in grid
        ]
    lines = [
        "| workload | precision | quantity | chains | design | ns per sample and chain | time "
        "over ours | compile (s) | scratch (MB) |",
        "|---" * 9 + "|",
    ]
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
        work = workloads.simulated(**sizes) if sizes else workloads.real(arguments.data)
        for row in measure(name, work, case, config["seconds"]):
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
