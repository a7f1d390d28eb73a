"""``make gpu``, on virtual CPU devices."""

import os
import pathlib
import subprocess
import sys

import pytest

from benchmarks import gpu


def test_a_failure_a_hang_and_a_missing_library_lose_no_other_step(tmp_path):
    steps = [
        gpu.Step("", "Fails", ["timeit", "1 / 0"], 10),
        gpu.Step("", "Hangs", ["timeit", "while True: pass"], 0.1),
        gpu.Step("", "Lacks", ["this"], 1, ("no_such_library",)),
        gpu.Step("", "Works", ["platform"], 10),
    ]
    assert not gpu.take_all(steps, 60, tmp_path / "gpu.md")
    head, fails, hangs, lacks, works = (tmp_path / "gpu.md").read_text().split("\n## ")
    assert "Format version 1" in head
    assert "FAILED" in fails and "ZeroDivisionError" in fails
    assert "STOPPED" in hangs
    assert "no_such_library is not installed" in lacks
    assert "Passed" in works


@pytest.mark.slow
def test_its_commands_run_at_a_small_size(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--output", tmp_path / "gpu.md"]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run(
        [*command, "--only", "calls", "mock", "hmc"],
        cwd=pathlib.Path(__file__).parents[1],
        env=os.environ | devices,
        check=True,
    )
    report = (tmp_path / "gpu.md").read_text()
    assert report.count("Passed") == 3
    assert "| 256 | dense |" in report and "effective draws" in report
