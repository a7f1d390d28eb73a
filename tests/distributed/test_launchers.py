"""Slurm and MPI as their environments show them, and a real ``mpirun`` on the loopback address."""

import errno
import fcntl
import os
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import pytest

from likelihood_engine import _cluster, _node
from likelihood_engine._cli import commands
from likelihood_engine._cli.main import main
from likelihood_engine._engine.layout.mesh import all_devices
from likelihood_engine._store.lock import locked

ROOT = pathlib.Path(__file__).parents[2]
SLURM = {
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "6",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "2",
}
SLURM |= {"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
MPIRUNS = os.environ.get("LIKELIHOOD_ENGINE_MPIRUN", shutil.which("mpirun") or "").split()


def arguments(environment, coordinator=None):
    return _cluster.arguments_for(environment, coordinator, None, None)


@pytest.mark.parametrize(
    ("change", "cards"),
    [
        ({}, [2]),
        ({"CUDA_VISIBLE_DEVICES": "2", "SLURM_GPUS_ON_NODE": "4"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, [0]),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=4"}, [0, 1, 2, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x8)", "SLURM_LOCALID": "0"}, [0, 1, 2, 3]),
        ({"SLURM_STEP_TASKS_PER_NODE": "6,2", "SLURM_LOCALID": "1"}, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
        ({"PMI_SIZE": "8", "PMI_LOCAL_SIZE": "4", "PMI_LOCAL_RANK": "2"}, [2]),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "4"}, [2]),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=1"}, [2]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4", "SLURM_LOCALID": "3"}, [1]),
    ],
)
def test_slurm_however_the_cards_are_bound(change, cards):
    found = arguments(SLURM | change)
    assert (found["num_processes"], found["process_id"], found["local_device_ids"]) == (8, 6, cards)


@pytest.mark.parametrize(
    ("change", "is_isolated"),
    [
        ({}, False),
        ({"SLURM_GPUS_PER_TASK": "1", "SLURM_GPUS_ON_NODE": "4"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_PER_TASK": "1"}, True),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_ON_NODE": "4"}, True),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x8)"}, False),
    ],
)
def test_doctor_says_how_to_let_tasks_see_their_neighbours_cards(
    change, is_isolated, monkeypatch, capsys
):
    for name, value in (SLURM | change).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(commands, "start_jax", lambda *_: None)
    monkeypatch.setattr(commands, "examine", lambda: ([], True))
    assert main(["doctor"]) == is_isolated
    assert ("--gpu-bind=none" in capsys.readouterr().out) == is_isolated


@pytest.mark.parametrize(
    "names", ["PMI_LOCAL_SIZE PMI_LOCAL_RANK", "MPI_LOCALNRANKS MPI_LOCALRANKID"]
)
def test_other_mpi_launchers_give_each_process_a_card(names):
    job = {"PMI_SIZE": "8", "PMI_RANK": "6", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert arguments(job | dict(zip(names.split(), "42")), "node:1")["local_device_ids"] == [2]


def test_processes_started_by_hand_find_those_on_their_node(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert _cluster.arguments_for(os.environ, "127.0.0.1:1", 4, 2)["local_device_ids"] == [2]
    chosen = {}
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: None)
    monkeypatch.setattr(jax.config, "update", chosen.__setitem__)
    with _node.announced(f"node:{os.getpid()}", 4, 6):
        _cluster.initialize_cluster(f"node:{os.getpid()}", 6, 5)
    assert chosen["jax_cuda_visible_devices"] == "2,3"


def test_the_cores_of_a_node_are_shared_out(monkeypatch):
    for places, share in [
        ([["a", range(16)], ["a", range(16)]], 8),
        ([["a", range(4)], ["a", range(4, 8)], ["b", range(6)]], 4),
        ([["a", [0]], ["a", [0]]], 1),
    ]:
        monkeypatch.setattr(_node._distributed, "gather", lambda _, places=places: places)
        assert _node.cores_for_each_process.__wrapped__() == share


def test_one_task_is_left_alone_with_all_its_cards_and_an_uneven_share_is_refused():
    assert arguments(SLURM | {"SLURM_STEP_NUM_TASKS": "1"}) is None
    with pytest.raises(ValueError, match="3 GPUs cannot be shared equally among its 4"):
        arguments(SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2"})


def test_open_mpi_on_two_nodes_meets_through_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_cluster.socket, "gethostname", lambda: "first-node")
    job = {
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
        "PMIX_NAMESPACE": "job@1",
    }
    first, second = (arguments(job | {"OMPI_COMM_WORLD_RANK": rank}) for rank in "01")
    assert first["coordinator_address"] == second["coordinator_address"]
    assert second["coordinator_address"].startswith("first-node:") and second["process_id"] == 1
    assert first["coordinator_bind_address"] is None


def test_copies_that_cannot_find_one_another_are_never_silent(tmp_path, monkeypatch):
    job = {"PMI_SIZE": "4", "PMI_RANK": "3"}
    with pytest.raises(ValueError, match=r"one of 4 processes.*--coordinator"):
        arguments(job)
    assert arguments(job, "127.0.0.1:1")["process_id"] == 3
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.warns(UserWarning, match="initialize_cluster"), locked(tmp_path):
        pass


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, 524])
def test_the_lock_without_flock_and_after_a_node_has_died(tmp_path, monkeypatch, number):
    def unsupported(*_):
        raise OSError(number, "Not supported")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with locked(tmp_path):
        assert (tmp_path / "run.marker").exists()
    (tmp_path / "run.marker").write_text("1\nanother-node\n")
    with (
        pytest.raises(RuntimeError, match=r"node has died, delete .*run\.marker"),
        locked(tmp_path),
    ):
        pass


@pytest.mark.cpu_only
@pytest.mark.skipif("JAX_PLATFORMS" in os.environ, reason="the platform has been chosen")
def test_a_card_that_jax_does_not_see_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.warns(RuntimeWarning, match="NVIDIA card that JAX does not see"):
        all_devices()


def test_the_job_script_requeues_only_after_sigterm(tmp_path):
    for name, text in {"srun": 'exit "$STATUS"', "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    for status, said in [("143", "requeue 7\n"), ("0", ""), ("2", "")]:
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "STATUS": status,
            "SLURM_JOB_ID": "7",
        }
        command = ["bash", ROOT / "configs" / "run.slurm", "a.toml", "out"]
        assert (
            subprocess.run(command, env=environment, capture_output=True, text=True).stdout == said
        )


def test_the_scaling_script_gives_each_task_one_card(tmp_path):
    for name in ("srun", "python"):
        (tmp_path / name).write_text('#!/bin/sh\necho "$@"\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment |= {"SLURM_NTASKS": "8", "SLURM_NTASKS_PER_NODE": "4"}
    said = subprocess.check_output(
        ["bash", ROOT / "configs/scaling.slurm"], env=environment, text=True
    )
    steps = re.findall(r"--nodes=(\d+) --ntasks=(\d+) .*--gpus-per-node=(\d+)", said)
    assert {(int(n) * int(cards), int(tasks)) for n, tasks, cards in steps} == {
        (x, x) for x in (1, 2, 4, 8)
    }


@pytest.mark.skipif(not MPIRUNS, reason="there is no mpirun: name some in LIKELIHOOD_ENGINE_MPIRUN")
@pytest.mark.parametrize("mpirun", MPIRUNS or [""])
def test_the_doctor_under_a_real_mpirun(mpirun, tmp_path):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    command = [mpirun, *options, sys.executable, "-m", "likelihood_engine", "doctor"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMPI_MCA_plm_rsh_agent": "false"}
    done = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("2 process(es) under Open MPI") == 1
    assert done.stdout.count("agrees with plain JAX") == 2
