"""Strong and weak scaling over devices and processes, with each process's peak memory.

``local`` starts every layout on this machine. ``point`` measures the layout that it is started
in, such as a Slurm step, and ``plot`` draws all the points in the output folder.
"""

import argparse
import itertools
import json
import os
import pathlib
import socket
import subprocess
import sys
from typing import Any

import jax
import numpy as np

import likelihood_engine as le
from likelihood_engine import _distributed, initialize_cluster

from . import timing, workloads
from .growth import peak_bytes

_EVENT_SAMPLES = 10_000


def point(arguments: argparse.Namespace) -> None:
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    if arguments.port:
        address = f"127.0.0.1:{arguments.port}"
        local = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, arguments.processes, arguments.index, **local)
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        initialize_cluster()
    samples = arguments.samples * (jax.device_count() if arguments.kind == "weak" else 1)
    work = workloads.simulated("gwtc3", 1, _EVENT_SAMPLES)

    def read(_: int, start: int, stop: int) -> workloads.Table:
        return {name: values[start:stop] for name, values in work.events[0].items()}

    events = le.Events.lazy([_EVENT_SAMPLES] * (samples // _EVENT_SAMPLES), read, log_ref_prior=0.0)
    likelihood, batch = (
        le.Likelihood(work.model, events, work.params),
        timing.batch_of(work.params, arguments.chains),
    )
    jax.block_until_ready(likelihood)
    placed = max(_distributed.gather(peak_bytes()))
    program, _ = timing.compile_batched(lambda p, whole: whole(p), batch, likelihood, gradient=True)
    # A fixed number of rounds, because every process must make the same calls.
    seconds = np.median(
        [timing.interleaved({0: lambda: program(batch, likelihood)}, 0)[0] for _ in range(3)]
    )
    if _distributed.is_leader():
        row = {
            "format_version": 1,
            "kind": arguments.kind,
            "processes": jax.process_count(),
            "devices": jax.device_count(),
        }
        row |= {
            "samples": samples,
            "chains": arguments.chains,
            "seconds": seconds,
            "peak_mb_after_placing": placed / 1e6,
        }
        with (arguments.output / "points.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        print(row, flush=True)


def _start(arguments: argparse.Namespace, kind: str, count: int, devices: int) -> None:
    """``count`` processes of that many devices, each held to its own cores or GPUs."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1] if count > 1 else 0
    cores, started = sorted(os.sched_getaffinity(0)), []
    for index in range(count):
        own = range(index * devices, (index + 1) * devices)
        options = {
            "kind": kind,
            "processes": count,
            "devices": devices,
            "index": index,
            "port": port,
        }
        options |= {name: getattr(arguments, name) for name in ("samples", "chains", "output")}
        command = [
            sys.executable,
            "-m",
            "benchmarks.scaling",
            "point",
            *(f"--{k}={v}" for k, v in options.items()),
        ]
        if arguments.gpus:
            command = ["env", f"CUDA_VISIBLE_DEVICES={','.join(map(str, own))}", *command]
        else:
            command = ["taskset", "-c", ",".join(str(cores[i]) for i in own), *command]
        started.append(subprocess.Popen(command))
    if any([process.wait() for process in started]):  # noqa: C419
        raise SystemExit(f"{count} processes of {devices} devices failed.")


def local(arguments: argparse.Namespace) -> None:
    (arguments.output / "points.jsonl").unlink(missing_ok=True)
    sizes = [2**n for n in range((arguments.gpus or len(os.sched_getaffinity(0))).bit_length())]
    layouts = [(1, size) for size in sizes] + [(size, 1) for size in sizes[1:]]
    for kind, layout in itertools.product(["strong", "weak"], layouts):
        if (kind, layout) != ("weak", (1, 1)):
            _start(arguments, kind, *layout)
    plot(arguments)


def plot(arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    rows: list[dict[str, Any]] = list(
        map(json.loads, (arguments.output / "points.jsonl").read_text().splitlines())
    )
    base = min(rows, key=lambda row: row["devices"])
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 2, sharey=True), ["strong", "weak"]):
        for label, several in [("one process", False), ("several processes", True)]:
            own = [
                base,
                *(row for row in rows if row["kind"] == kind and (row["processes"] > 1) == several),
            ]
            speed = [
                row["samples"] / row["seconds"] * base["seconds"] / base["samples"] for row in own
            ]
            axes.plot([row["devices"] for row in own], speed, "o-", label=label)
        devices = sorted({row["devices"] for row in rows})
        axes.plot(devices, np.array(devices) / devices[0], "k:", label="ideal")
        axes.set(
            title=f"{kind} scaling", xlabel="devices", ylabel="relative throughput", xticks=devices
        )
    axes.legend()
    figure.savefig(arguments.output / "scaling.png", dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["local", "point", "plot"])
    parser.add_argument("--kind", choices=["strong", "weak"], default="strong")
    parser.add_argument(
        "--samples", type=int, default=4_000_000, help="in all, or if weak on each device"
    )
    parser.add_argument("--chains", type=int, default=1)
    parser.add_argument("--gpus", type=int, help="how many this machine has")
    parser.add_argument("--output", type=pathlib.Path, default="results/scaling")
    for name, default in [("devices", 1), ("processes", 1), ("index", 0), ("port", 0)]:
        parser.add_argument(f"--{name}", type=int, default=default, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    {"local": local, "point": point, "plot": plot}[arguments.action](arguments)


if __name__ == "__main__":
    main()
