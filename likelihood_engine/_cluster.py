"""Joining the processes of a job, whichever launcher started them."""

import contextlib
import ipaddress
import os
import pathlib
import re
import socket
import time
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from . import _distributed, _node
from ._files import replacing

SECONDS_TO_NOTICE_A_DEATH = 30
_SECONDS_TO_MEET = 300
_PORTS = range(20_000, 30_000)
"""Below those that the system hands out by itself."""


class Launch(NamedTuple):
    launcher: str
    size: int
    rank: int
    on_this_node: int
    """Zero where the launcher does not say."""
    rank_on_node: int


def launch_of(environment: Mapping[str, str]) -> Launch | None:
    """How this process was started, if it is one of several. MPI may itself run under Slurm."""

    def numbers(*names: str) -> list[int]:
        return [int(environment.get(name, 0)) for name in names]

    if "OMPI_COMM_WORLD_SIZE" in environment:
        names = (f"OMPI_COMM_WORLD_{x}" for x in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"))
        launch = Launch("Open MPI", *numbers(*names))
    elif (
        int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "MPI_LOCALRANKID" not in environment
    ):
        count, index, node, local = numbers(
            "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"
        )
        # "4(x2),1" is two nodes of four tasks, and then a node of one.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        tasks = [int(each) for each, nodes in runs for _ in range(int(nodes or 1))]
        launch = Launch("Slurm", count, index, tasks[node] if tasks else count, local)
    else:
        # MPICH and Intel MPI have the first pair of names, and Cray's PALS has the others.
        pairs = [("MPI_LOCALNRANKS", "MPI_LOCALRANKID"), ("PMI_LOCAL_SIZE", "PMI_LOCAL_RANK")]
        pairs += [("PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID")]
        local_names = next((pair for pair in pairs if pair[0] in environment), pairs[0])
        launch = Launch("MPI", *numbers("PMI_SIZE", "PMI_RANK", *local_names))
    return launch if launch.size > 1 else None


def _cards_under(launch: Launch, environment: Mapping[str, str]) -> list[int] | None:
    if not launch.on_this_node:
        return None
    each = None
    if launch.launcher == "Slurm":
        # A task may see its own cards, those of a socket, or all of the node's.
        asked = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
        listed = re.search(r"gpu[^,]*?[:=](\d+)(,|$)", environment.get("SLURM_TRES_PER_TASK", ""))
        on_node = int(environment.get("SLURM_GPUS_ON_NODE", 0))
        if asked or listed:
            each = int(listed[1] if listed else asked)
        elif _node.visible_cards(environment) < on_node:
            each = max(on_node // launch.on_this_node, 1)
    return _node.own_cards(environment, launch.rank_on_node, launch.on_this_node, each)


def isolation_of_cards(environment: Mapping[str, str]) -> str | None:
    """What to do if Slurm has hidden from each task the cards of the others on its node.

    NCCL then cannot reach those cards, and as a rule fails (its issues 1066 and 1948).
    """
    launch, visible = launch_of(environment), _node.visible_cards(environment)
    if not (launch and launch.launcher == "Slurm" and visible) or launch.on_this_node < 2:
        return None
    if visible >= max(int(environment.get("SLURM_GPUS_ON_NODE", 0)), launch.on_this_node):
        return None
    return (
        f"each task sees only {visible} of its node's cards, so NCCL may fail to reach the others. "
        "Give srun --gpu-bind=none, and each task will take its own."
    )


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _job_number(environment: Mapping[str, str]) -> int:
    names = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"
    return zlib.crc32(repr([environment.get(name) for name in names]).encode())


def _meeting_file(environment: Mapping[str, str]) -> pathlib.Path:
    return pathlib.Path(f".likelihood-engine-{_job_number(environment):08x}")


def _open_mpi_coordinator(launch: Launch, environment: Mapping[str, str]) -> str:
    """Open MPI does not say where process 0 is, so that leaves its name in the working folder."""
    port, file = _PORTS[_job_number(environment) % len(_PORTS)], _meeting_file(environment)
    if launch.on_this_node == launch.size:
        return f"127.0.0.1:{port}"
    if launch.rank == 0:
        with replacing(file) as draft:
            draft.write_text(f"format_version 1\n{socket.gethostname()}:{port}")
    deadline = time.monotonic() + _SECONDS_TO_MEET
    # Listing the folder makes a network file system look again.
    while file.name not in os.listdir():
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Process 0 did not write {file.resolve()}. Start the job in a folder that all "
                "nodes share, or give --coordinator."
            )
        time.sleep(0.5)
    return file.read_text().split()[-1]


def arguments_for(
    environment: Mapping[str, str],
    coordinator: str | None,
    processes: int | None,
    process_id: int | None,
) -> dict[str, Any] | None:
    """Those of ``jax.distributed.initialize``, or None for a process that is alone."""
    launch, given = launch_of(environment), (coordinator, processes, process_id)
    if launch is None and given == (None, None, None):
        return None
    if launch is None and None in given:
        raise ValueError("--coordinator, --processes and --process-id go together. Give all three.")
    arguments: dict[str, Any] = {"num_processes": processes, "process_id": process_id}
    if launch is not None:
        arguments = {
            "num_processes": launch.size if processes is None else processes,
            "process_id": launch.rank if process_id is None else process_id,
            "local_device_ids": _cards_under(launch, environment),
        }
        coordinator = coordinator or environment.get("JAX_COORDINATOR_ADDRESS")
        if coordinator is None and launch.launcher == "Slurm":
            return arguments | {"cluster_detection_method": "slurm"}
        if coordinator is None and launch.launcher == "MPI":
            raise ValueError(
                f"This is one of {launch.size} processes, whose launcher does not say where the "
                "first is. Give --coordinator HOST:PORT, or start it with srun or Open MPI."
            )
    elif coordinator and processes and process_id is not None and _is_loopback(coordinator):
        # All are on this node. If each was given cards of its own, initialize_cluster finds out.
        with contextlib.suppress(ValueError):
            arguments["local_device_ids"] = _node.own_cards(environment, process_id, processes)
    coordinator = coordinator or _open_mpi_coordinator(launch, environment)  # type: ignore[arg-type]
    # A host's own name may mean its loopback address there, which no other node could reach.
    bound = coordinator if _is_loopback(coordinator) else None
    own = {"coordinator_address": coordinator, "coordinator_bind_address": bound}
    return arguments | own | {"cluster_detection_method": "deactivate"}


def initialize_cluster(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Join the other processes of a job, if there are any. Call it before anything else in JAX.

    Under Slurm or Open MPI it needs no arguments. Each node's GPUs are shared out.

    Args:
        coordinator: ``"HOST:PORT"`` of process 0.
        processes: How many there are.
        process_id: This one's number, from 0.
    """
    arguments = arguments_for(os.environ, coordinator, processes, process_id)
    if arguments is None or jax.distributed.is_initialized():
        return
    # That service would swallow SIGTERM, so a run could neither stop nor save itself.
    jax.config.update("jax_enable_preemption_service", False)
    # Some programs are compiled by the leader alone, which would wait for the others to help.
    if "xla_gpu_shard_autotuning" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()
    seconds = SECONDS_TO_NOTICE_A_DEATH
    launch = launch_of(os.environ)
    with contextlib.ExitStack() as held:
        must_ask = not (launch and launch.on_this_node) and _node.visible_cards(os.environ) > 1
        job = [arguments.get(x) for x in ("coordinator_address", "process_id", "num_processes")]
        neighbours = held.enter_context(_node.announced(*job)) if must_ask else None
        jax.distributed.initialize(
            **arguments, heartbeat_timeout_seconds=seconds, shutdown_timeout_seconds=seconds
        )
        # That has waited for every process, and JAX has not yet taken any card.
        if neighbours and (cards := _node.own_cards(os.environ, *neighbours())):
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, cards)))
        # The first exchange waits only 30 s for the others, so it is made while all are in step.
        try:
            _distributed.gather(None)
        except RuntimeError as error:
            if isolation := isolation_of_cards(os.environ):
                raise RuntimeError(f"{error}\nUnder Slurm, {isolation}") from error
            raise
    if _distributed.is_leader():
        _meeting_file(os.environ).unlink(missing_ok=True)
