"""Slurm and MPI as their environments show them, and a real ``mpirun`` on the loopback address."""

import errno
import os
import pathlib
import shutil
import subprocess
import sys

import filelock
import pytest

from likelihood_engine import _cluster
from likelihood_engine._engine.layout.mesh import all_devices
from likelihood_engine._samplers.folder import Folder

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
    ],
)
def test_slurm_however_the_cards_are_bound(change, cards):
    found = arguments(SLURM | change)
    assert (found["num_processes"], found["process_id"], found["local_device_ids"]) == (8, 6, cards)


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
    with pytest.warns(UserWarning, match="initialize_cluster"), Folder(tmp_path, False).locked():
        pass


def test_the_lock_without_flock_and_after_a_node_has_died(tmp_path, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "FileLock", unsupported)
    with Folder(tmp_path, False).locked():
        assert (tmp_path / "run.marker").exists()
    (tmp_path / "run.marker").write_text("1\nanother-node\n")
    with (
        pytest.raises(RuntimeError, match=r"node has died, delete .*run\.marker"),
        Folder(tmp_path, False).locked(),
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
    assert done.stdout.count("of the portable kernel") == 2
