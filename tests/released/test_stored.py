"""What a release stored opens whole and resumes. Each wrote the files in the folder of its name."""

import pathlib
import pickle
import shutil

import jax
import numpy as np
import pytest
from oracle import assert_close
from problems import X, curved_ridge, location, normal_mean, shifted_exponential, with_hard_edge

import likelihood_engine as le
from likelihood_engine._cli.main import main

pytestmark = pytest.mark.filterwarnings(
    "ignore::likelihood_engine._samplers.run.ConvergenceWarning"
)
HERE = pathlib.Path(__file__).parent
OPTIONS = {"key": jax.random.key(0), "chains": 2, "progress": False}
NUTS, SMC = le.NUTS(warmup=40), le.SMC(particles=256)
FLOW = le.FlowMC(warmup=40, training_steps=5, flow_layers=1)


@pytest.mark.parametrize(
    ("name", "problem", "draws"),
    [
        ("6ee9660/finished", normal_mean, 5),
        ("c84cfd2/finished", normal_mean, 5),
        ("c84cfd2/float32", normal_mean, 5),
        ("c84cfd2/transformed-prior", shifted_exponential, 60),
    ],
)
def test_a_finished_run_opens_and_extends(name, problem, draws, tmp_path):
    folder, x64 = shutil.copytree(HERE / name, tmp_path / "run"), "float32" not in name
    stored = le.io.read_result(folder / "posterior.nc")
    assert stored["posterior"]["mu"].shape == (2, draws)
    with jax.enable_x64(x64):
        longer = le.sample(problem(), sampler=NUTS, output=folder, draws=draws + 4, **OPTIONS)
    for group in ("posterior", "sample_stats", "log_likelihood"):
        for variable, values in stored[group].data_vars.items():
            found = longer[group][variable].values[:, :draws]
            assert_close(found, values.values, 1e-12 if x64 else 1e-5)


def test_a_finished_particle_run_is_given_back(tmp_path):
    folder = shutil.copytree(HERE / "c84cfd2/finished-smc", tmp_path / "run")
    stored = le.io.read_result(folder / "posterior.nc")
    again = le.sample(normal_mean(), sampler=SMC, output=folder, draws=60, **OPTIONS)
    assert_close(again["posterior"]["mu"].values, stored["posterior"]["mu"].values)
    assert_close(again.attrs["log_evidence"], stored.attrs["log_evidence"])


@pytest.mark.parametrize(
    ("name", "sampler", "last_draws"),
    [
        ("6ee9660/in-warm-up", NUTS, [1.03712028, 1.07930318]),
        ("6ee9660/flowmc", FLOW, [0.98304432, 1.457724]),
        ("c84cfd2/in-warm-up", NUTS, [1.04389538, 1.55469177]),
        ("c84cfd2/flowmc", FLOW, [1.07615202, 1.3991332]),
    ],
)
def test_stopped_chains_end_as_the_release_would_have_ended_them(
    name, sampler, last_draws, tmp_path
):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    options = {"sampler": sampler, "output": folder, "draws": 8, "hard_edges": ["top"]}
    result = le.sample(with_hard_edge(), **options, **OPTIONS)
    assert_close(result["posterior"]["mu"].values[:, -1], np.array(last_draws), 1e-6)
    before, after = (
        np.load(x / "checkpoint.npz")["record.position"] for x in (HERE / name, folder)
    )
    np.testing.assert_array_equal(after[: len(before)], before)


def log_evidence_of_the_hard_edge():
    normal = -0.5 * (np.log(4 * 12.25) + np.sum(X**2) - X.sum() ** 2 / 12.25)
    return normal + np.log(2 * 0.1**2 / 14 * 0.9**-14)


@pytest.mark.parametrize(
    ("name", "problem", "log_evidence"),
    [
        ("smc-tempering", with_hard_edge, log_evidence_of_the_hard_edge()),
        ("smc-importance", curved_ridge, 2 * np.log(2 * np.pi * 0.1 / 270)),
    ],
)
def test_stopped_particles_go_on_to_the_exact_evidence(name, problem, log_evidence, tmp_path):
    folder = shutil.copytree(HERE / "c84cfd2" / name, tmp_path / "run")
    result = le.sample(problem(), sampler=SMC, output=folder, draws=200, **OPTIONS)
    error = result.attrs["log_evidence_error"]
    assert abs(result.attrs["log_evidence"] - log_evidence) < 4 * error < 0.3


def test_a_commands_folder_is_reported_and_extended(tmp_path):
    folder = shutil.copytree(HERE / "c84cfd2/command", tmp_path / "analysis")
    stored = le.io.read_result(folder / "run/posterior.nc")
    assert list(le.analysis.stored_curves(stored)) == ["mass"]
    assert main(["report", str(folder / "run")]) == 0
    assert "Population density" in (folder / "run/report.html").read_text()
    command = ["run", str(folder / "config.toml"), "--output", str(folder / "run")]
    assert main([*command, "--draws", "64", "--no-report"]) == 0
    longer = le.io.read_result(folder / "run/posterior.nc")
    assert_close(longer["posterior"]["mu"].values[:, :60], stored["posterior"]["mu"].values)


def unpickled(name):
    return pickle.loads((HERE / name).read_bytes())


def test_pickled_inputs_diagnostics_and_settings_open():
    events, found, diagnostics, settings = unpickled("6ee9660/objects.pickle")
    built = le.Likelihood(lambda a, sample: a * sample["x"], events, 1.0, selection=found)
    assert_close(built.diagnostics(1.0), diagnostics)
    assert (diagnostics.names, found.time, settings) == (("a", "b"), 2.0, le.NUTS(warmup=7))


def test_pickled_weights_event_data_rows_and_a_posterior_open():
    events, found, rows, settings = unpickled("c84cfd2/objects.pickle")
    built = le.Likelihood(lambda a, s: a * s["x"] * s["k"], events, 1.0, selection=found)
    first = np.log((np.e + np.e**3) / (1 + np.e))
    assert_close(built(1.0), first + 6 - 2 * np.log(np.exp([1, 2, 8]).sum() / 10))
    assert (le.Likelihood(lambda a, s: a * s["x"], rows, 1.0)(2.0), settings) == (6, SMC)
    posterior = unpickled("c84cfd2/posterior.pickle")
    assert_close(posterior.log_likelihood({"mu": 0.5}), location({"mu": 0.5}, X).sum())
