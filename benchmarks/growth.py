"""How the engine's cost grows: with the samples, with raggedness, and at placement."""

import functools
import resource
import sys
import time

import jax

from likelihood_engine._engine import offer_all_cores

from . import timing, workloads
from .rivals import engine


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def placement() -> None:
    workloads.simulated("gaussian", 8, 1000).likelihood()
    before, work = peak_bytes(), workloads.simulated("gaussian", 1000, 10_000)
    size, began = (
        sum(x.nbytes for table in work.events for x in table.values()),
        time.perf_counter(),
    )
    jax.block_until_ready(work.likelihood())
    seconds, ratio = time.perf_counter() - began, (peak_bytes() - before) / size
    print(
        f"Placing {work.samples:,} samples: {seconds:.1f} s; peak memory {ratio:.2f} times the data"
    )


def compare(title: str, chains: int, *works: workloads.Workload) -> None:
    calls, scratch = {}, []
    for index, work in enumerate(works):
        (function, data), batch = engine(work), timing.batch_of(work.params, chains)
        program, _ = timing.compile_batched(function, batch, data, gradient=True)
        calls[index] = functools.partial(program, batch, data)
        scratch.append(program.memory_analysis().temp_size_in_bytes / 1e6)
    first, second = timing.interleaved(calls, 4).values()
    per_sample = second / first * works[0].samples / works[1].samples
    print(
        f"{title}: {per_sample:.2f} times the time per sample; scratch {scratch[0]:.2f} and "
        f"{scratch[1]:.2f} MB"
    )


def main() -> None:
    offer_all_cores()
    print(timing.machine())
    placement()
    simulated = workloads.simulated
    compare(
        "Ten times the samples, Gaussian, 64 chains",
        64,
        simulated("gaussian", 200, 2000),
        simulated("gaussian", 2000, 2000),
    )
    compare(
        "Ten times the samples, GWTC-3",
        1,
        simulated("gwtc3", 80, 4096),
        simulated("gwtc3", 800, 4096),
    )
    compare(
        "Ragged over equal events, GWTC-3",
        1,
        simulated("gwtc3", 60, 11_000),
        simulated("gwtc3", 60, [2000, 20_000]),
    )


if __name__ == "__main__":
    main()
