"""This process's share of the cards and the cores of the node that it runs on."""

import collections
import contextlib
import functools
import glob
import os
import socket
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _distributed


def visible_cards(environment: Mapping[str, str]) -> int:
    """How many NVIDIA cards this process may use."""
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return sum(name.strip() not in ("", "-1", "NoDevFiles") for name in listed.split(","))


def own_cards(
    environment: Mapping[str, str], rank: int, processes: int, each: int | None = None
) -> list[int] | None:
    """Those of the visible cards that this process takes, or None to leave the choice to JAX.

    Args:
        rank: Its place among the node's processes.
        each: How many cards a process is meant to have, if the launcher says.
    """
    visible = visible_cards(environment)
    if not visible or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    if each is None and visible > 1 and visible % processes:
        raise ValueError(
            f"This node's {visible} GPUs cannot be shared equally among its {processes} "
            "processes. Start one process for each GPU, or one for each node."
        )
    each = each or max(visible // processes, 1)
    return sorted({(rank * each + card) % visible for card in range(each)})


@contextlib.contextmanager
def announced(job: Any, process: Any, processes: Any) -> Iterator[Callable[[], tuple[int, int]]]:
    """Yield a function that gives this process's rank among those with its cards, and their count.

    Without a launcher, nothing says which processes share a node. So each holds a name among
    Linux's abstract sockets, which only its own node can see and which end with the process.
    """
    key = zlib.crc32(repr([job, os.environ.get("CUDA_VISIBLE_DEVICES")]).encode())

    def is_here(other: int) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asking:
            return asking.connect_ex(f"\0likelihood-engine-{key}-{other}") == 0

    def neighbours() -> tuple[int, int]:
        found = list(filter(is_here, range(processes)))
        return found.index(process), len(found)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as own:
        own.bind(f"\0likelihood-engine-{key}-{process}")
        yield neighbours


def _cores() -> list[int]:
    affinity = getattr(os, "sched_getaffinity", None)
    return sorted(affinity(0) if affinity else range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(_cores())


@functools.cache
def cores_for_each_process() -> int:
    """The least share that any process has, so that all run one program. All must ask together."""
    places = _distributed.gather([socket.gethostname(), _cores()])
    users = collections.Counter((host, core) for host, cores in places for core in cores)
    shares = (sum(1 / users[host, core] for core in cores) for host, cores in places)
    return max(int(min(shares) + 1e-6), 1)
