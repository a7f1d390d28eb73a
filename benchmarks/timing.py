"""Compiling and timing, with the contenders taking turns."""

import collections
import os
import pathlib
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from likelihood_engine._engine.llvm.targets import ffi
from likelihood_engine._node import usable_cores

_TURN_SECONDS = 0.1


def batch_of(params: Any, chains: int) -> Any:
    scale = 1 + 1e-3 * np.linspace(0, 1, chains)
    return jax.tree.map(
        lambda x: np.multiply.outer(scale, x).astype(jax.numpy.result_type(float)), params
    )


def compile_batched(
    function: Callable[..., Any], batch: Any, data: Any, gradient: bool
) -> tuple[Any, float]:
    """The program, and the seconds to trace and compile it."""
    began = time.perf_counter()
    one = jax.value_and_grad(function) if gradient else function
    program = jax.jit(jax.vmap(one, (0, None))).lower(batch, data).compile()
    return program, time.perf_counter() - began


def seconds_for(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def _turn(call: Callable[[], Any]) -> list[float]:
    """Calls back to back, as a sampler makes them."""
    jax.block_until_ready(call())  # This one pays for what the previous contender left behind.
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        times.append(seconds_for(call))
    return times


def interleaved(calls: dict[Any, Callable[[], Any]], seconds: float) -> dict[Any, float]:
    """The median seconds of each call, over at least three rounds that each begin with another."""
    times: dict[Any, list[float]] = {name: [] for name in calls}
    deadline, order, rounds = time.perf_counter() + seconds, collections.deque(calls), 0
    while rounds < 3 or time.perf_counter() < deadline:
        for name in order:
            times[name] += _turn(calls[name])
        order.rotate()
        rounds += 1
    return {name: float(np.median(values)) for name, values in times.items()}


def timed_command(
    command: list[Any], checkout: pathlib.Path, cache: pathlib.Path | None = None
) -> dict[str, float]:
    """Of a module, on the cores that this process has just now. Without a ``cache`` it is cold.

    It also notes when ``run`` said that it had stored the draws.
    """
    environment = {n: x for n, x in os.environ.items() if n != "PYTHONDONTWRITEBYTECODE"}
    if cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    else:
        environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", *map(str, command)],
        cwd=checkout,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    lines = [(time.perf_counter(), line) for line in child.stdout or ()]
    _, child.returncode, usage = os.wait4(child.pid, 0)
    ended = time.perf_counter()
    if child.returncode:
        raise SystemExit("".join(line for _, line in lines))
    drawn = max((when for when, line in lines if "The draws are in" in line), default=ended)
    return {
        "seconds": ended - began,
        "after the draws": ended - drawn,
        "peak MB": usage.ru_maxrss / 1024,
    }


def free_bytes() -> int:
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return int(0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def machine() -> dict[str, Any]:
    info = pathlib.Path("/proc/cpuinfo")
    names = (
        [
            x.split(":")[1].strip()
            for x in info.read_text().splitlines()
            if x.startswith("model name")
        ]
        if info.exists()
        else []
    )
    return {
        "processor": names[0] if names else platform.processor(),
        "cores": usable_cores(),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "jax": jax.__version__,
        "kernel": f"portable ({ffi.fallback_reason()})"
        if ffi.fallback_reason()
        else "compiled loop",
    }
