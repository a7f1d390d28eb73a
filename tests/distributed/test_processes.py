"""Real processes, joined by gloo on the loopback address."""

import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import time

import forms
import numpy as np
import pytest
from oracle import PARAMS, assert_close, finite_gradient, gaussian_numpy, gaussian_reference
from problems import many_samples_on_a_grid
from scipy.special import logsumexp, softmax
from scipy.stats import norm
from worker import COUNTS, TABLES

pytestmark = pytest.mark.slow
HERE = pathlib.Path(__file__).parent


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch(commands):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, HERE.parents[:2]))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
    started = [
        subprocess.Popen([sys.executable, *map(str, command)], **pipes) for command in commands
    ]
    try:
        return [(*process.communicate(timeout=400), process.returncode) for process in started]
    finally:
        for process in started:
            process.kill()


def workers(task, count, folder, devices=1):
    port = free_port()
    return launch(
        [[HERE / "worker.py", task, port, count, i, devices, folder] for i in range(count)]
    )


def results(outcomes, task):
    assert all(status == 0 for *_, status in outcomes), "".join(x[1] for x in outcomes)
    return [json.loads(out.split("RESULT")[1].splitlines()[0])[task] for out, *_ in outcomes]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return workers(
        "value,faults,joint,from_numpyro,loops,subsets", 2, tmp_path_factory.mktemp("run")
    )


@pytest.fixture(scope="module")
def unlike_pair(tmp_path_factory):
    """The second process has fewer of x86's instructions, and so rounds differently."""
    return workers("draws,curvature,unlike", 2, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(("count", "devices"), [(1, 64), (2, 1), (4, 1)])
def test_same_answer_anywhere_from_each_process_its_own_share(count, devices, pair):
    found = results(pair if count == 2 else workers("value", count, ".", devices), "value")
    assert len({json.dumps([one["value"], one["gradient"]]) for one in found}) == 1
    assert_close(found[0]["value"], gaussian_reference(TABLES, PARAMS), 1e-13)
    assert_close(
        found[0]["gradient"], finite_gradient(lambda p: gaussian_reference(TABLES, p), PARAMS)
    )
    assert max(one["read"] for one in found) < 1.25 * sum(COUNTS) / count


def test_a_joint_analysis_of_every_form(pair):
    def expected(p):
        p = forms.POINT | p
        sky = forms.expected(p, **forms.ALL, form="marginalised", limit=0.01)[0]
        return sky + gaussian_numpy(p, TABLES[0]).sum()

    first, second = results(pair, "joint")
    assert first == second
    assert_close(first, [expected({}), finite_gradient(expected, {"mu": 0.3})["mu"]], 1e-8)


def test_a_numpyro_model(pair):
    (mu, lp), second = results(pair, "from_numpyro")
    assert [mu, lp] == second and len(set(mu)) > 3
    terms = norm.logpdf(TABLES[0] - TABLES[0].mean(), np.c_[mu])
    assert_close(np.array(lp), norm.logpdf(mu) + terms.sum(axis=1))


def test_each_sampler_gives_every_process_the_same_draws(unlike_pair):
    first, second = results(unlike_pair, "draws")
    assert first == second
    assert np.shape(first) == (4, 2, 10)
    assert all(len(np.unique(draws)) > 5 for draws in first)
    first, second = results(unlike_pair, "curvature")
    assert first == second and len(np.unique(first)) > 10
    assert ["sampling" in errors for _, errors, _ in unlike_pair] == [True, False]


def test_a_subset_is_made_of_samples_that_no_process_holds_all_of(pair):
    first, second = results(pair, "subsets")
    log_evidence, error, later_calls, subset_calls, _ = first
    assert first[:4] == second[:4] and later_calls > subset_calls > 0
    assert abs(log_evidence - many_samples_on_a_grid()[0]) < 4 * error < 0.1
    assert max(first[4], second[4]) < 0.6 * 18_000


def test_the_leader_decides_loops_and_branches(pair):
    assert results(pair, "loops") == [3, 3]


def test_unlike_processors_hold_one_state_and_use_all_cores(unlike_pair):
    first, second = results(unlike_pair, "unlike")
    assert first == second
    draws, best, layout = first
    mu, sigma = np.meshgrid(np.linspace(-0.5, 0.5, 41), np.linspace(0.5, 1.5, 41))
    grid = {"mu": mu[..., None], "sigma": sigma[..., None]}
    weights = softmax(sum(logsumexp(gaussian_numpy(grid, x), axis=-1) for x in TABLES))
    mean = np.sum(weights * mu)
    sd = np.sqrt(np.sum(weights * (mu - mean) ** 2))
    assert abs(np.mean(draws) - mean) < 0.25 * sd and abs(np.std(draws) / sd - 1) < 0.2
    assert abs(best - mean) < 0.25 * sd
    assert "with up to 2 threads" in layout


def test_disagreements_and_one_processs_bad_data_are_refused_in_all(pair):
    for data, setting, broken, seed in results(pair, "faults"):
        assert "disagree on the checksum of the sample array of the events" in data
        assert "disagree on max_variance: process 0 has 1.0 and process 1 has 2.0" in setting
        assert "Event '89': the sample array is nan" in broken
        assert "disagree on the seed" in seed


def test_a_death_ends_the_others_with_an_error(tmp_path):
    survivor, dead = (status for *_, status in workers("death", 2, tmp_path))
    assert dead == 9
    assert survivor != 0


def test_the_command_line_prints_and_writes_once(tmp_path):
    config = (HERE.parents[1] / "configs" / "quickstart.toml").read_text()
    small = (
        config.replace("600_000", "2000")
        .replace("events = 200", "events = 12")
        .replace("warmup = 200", "warmup = 15")
        .replace("chains = 4", "chains = 1")
    )
    (tmp_path / "run.toml").write_text(small + "[compute]\ndevices = 4\n")
    command = [
        "-m",
        "likelihood_engine",
        "run",
        tmp_path / "run.toml",
        "--output",
        tmp_path,
        "--draws",
        10,
    ]
    command += ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", 2, "--process-id"]
    outcomes = launch([[*command, 0], [*command, 1]])
    assert [status for *_, status in outcomes] == [0, 0], outcomes
    assert ["R-hat" in out for out, *_ in outcomes] == [True, False]
    assert "in 2 process(es)" in outcomes[0][0]
    assert "Predictive check</h2>" in (tmp_path / "report.html").read_text()


SLOW_MODEL = """
import pathlib, time, jax
pathlib.Path(__file__).with_name(f"loading-{jax.process_index()}").touch()
time.sleep(DELAY * jax.process_index())
def model(p, s):
    return -0.5 * (s["x"] - p["mu"]) ** 2
"""
ROWS = """
rows.file = "rows.csv"
model.function = "slow.py:model"
priors.mu = { distribution = "Normal", loc = 0, scale = 1 }
sampler = { name = "nuts", seed = 0, chains = 1, draws = 10_000_000, checkpoint_seconds = 2 }
"""


@pytest.mark.parametrize(("delay", "awaited"), [(35, "out/checkpoint.npz"), (600, "loading-1")])
def test_a_late_process_is_waited_for_and_sigterm_stops_all(tmp_path, delay, awaited):
    files = {
        "slow.py": SLOW_MODEL.replace("DELAY", str(delay)),
        "run.toml": ROWS,
        "rows.csv": "x\n1\n2\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "likelihood_engine", "run", "run.toml", "--output", "out"]
    command += ["--coordinator", f"127.0.0.1:{free_port()}", "--processes", "2", "--process-id"]
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(HERE.parents[1])},
        "stderr": subprocess.DEVNULL,
    }
    started = [subprocess.Popen([*command, index], **options) for index in "01"]
    try:
        while not (tmp_path / awaited).exists():
            assert all(process.poll() is None for process in started)
            time.sleep(0.05)
        saved = (tmp_path / awaited).stat().st_mtime_ns
        for process in started:
            process.send_signal(signal.SIGTERM)
        statuses = [process.wait(100) for process in started]
    finally:
        for process in started:
            process.kill()
    if awaited.endswith(".npz"):
        assert statuses == [143, 143] and (tmp_path / awaited).stat().st_mtime_ns > saved
    else:
        assert statuses == [-signal.SIGTERM] * 2
