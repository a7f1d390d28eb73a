"""What a release stored opens whole and resumes. Each wrote the files in the folder of its name."""

import errno
import pathlib
import pickle
import shutil
import warnings

import jax
import numpy as np
import pytest
import record
from numpyro.distributions import Uniform
from oracle import assert_close
from problems import (
    X,
    assert_normal_mean,
    bounded_mean,
    counts_in_two_plates,
    curved_ridge,
    joint,
    location,
    normal_mean,
    shifted_exponential,
    sparse_shares,
    with_hard_edge,
)
from scipy import integrate, stats

import likelihood_engine as le
from likelihood_engine._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::likelihood_engine.ConvergenceWarning")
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
        ("c84cfd2/joint", joint, 5),
        ("b1656f3/finished", normal_mean, 5),
        ("b1656f3/joint", joint, 5),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tunes again")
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


@pytest.mark.parametrize("release", ["c84cfd2", "b1656f3"])
def test_a_finished_particle_run_is_given_back(release, tmp_path):
    folder = shutil.copytree(HERE / release / "finished-smc", tmp_path / "run")
    stored = le.io.read_result(folder / "posterior.nc")
    again = le.sample(normal_mean(), sampler=SMC, output=folder, draws=60, **OPTIONS)
    assert_close(again["posterior"]["mu"].values, stored["posterior"]["mu"].values)
    assert_close(again.attrs["log_evidence"], stored.attrs["log_evidence"])


def positions_in(folder):
    """Of the draws, in any format."""
    with np.load(folder / "checkpoint.npz") as arrays:
        if "record.position" in arrays:
            return arrays["record.position"][40:]
        return arrays.get("state/run/draws/position", arrays.get("state/draws/position", []))


@pytest.mark.parametrize(
    ("name", "sampler", "edges"),
    [
        ("6ee9660/in-warm-up", NUTS, ["top"]),
        ("6ee9660/flowmc", FLOW, ["top"]),
        ("c84cfd2/in-warm-up", NUTS, ["top"]),
        ("c84cfd2/flowmc", FLOW, ["top"]),
        ("b1656f3/nuts-in-warm-up", record.SAMPLERS["nuts"], None),
        ("b1656f3/nuts-sampling", record.SAMPLERS["nuts"], None),
        ("b1656f3/hmc-sampling", record.SAMPLERS["hmc"], None),
        ("b1656f3/flowmc-sampling", record.SAMPLERS["flowmc"], None),
    ],
)
@pytest.mark.slow
def test_stopped_chains_keep_every_draw_and_go_on_to_the_posterior(name, sampler, edges, tmp_path):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    before = positions_in(folder)
    options = {"sampler": sampler, "output": folder, "draws": 500, "hard_edges": edges}
    with pytest.warns(UserWarning, match="tunes again"):
        result = le.sample(with_hard_edge(), **options, **OPTIONS)
    after = positions_in(folder)
    assert len(after) == 500
    np.testing.assert_array_equal(after[: len(before)].ravel(), np.ravel(before))
    assert_normal_mean(result["posterior"]["mu"].values)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.n*")}


# Both posteriors are a normal that is cut off: its mean, its lower end and its upper end.
WIDTH = 12**-0.5
CUT_NORMALS = {
    bounded_mean: (X.mean(), 1.2, 3.0),
    shifted_exponential: (X.mean() + 10 - 1 / 12, 10.0, np.inf),
}


def assert_drawn_from(problem, draws):
    mean, low, high = CUT_NORMALS[problem]
    law = stats.truncnorm((low - mean) / WIDTH, (high - mean) / WIDTH, mean, WIDTH)
    assert stats.kstest(draws.ravel(), law.cdf).statistic < 0.06


@pytest.mark.parametrize(
    ("name", "problem"),
    [("6ee9660/bounded-prior", bounded_mean), ("c84cfd2/transformed-prior", shifted_exponential)],
)
@pytest.mark.slow
def test_chains_in_other_coordinates_keep_their_draws_and_tune_again(name, problem, tmp_path):
    folder, posterior = shutil.copytree(HERE / name, tmp_path / "run"), problem()
    stored, files = le.io.read_result(folder / "posterior.nc"), contents(folder)
    options = {"sampler": NUTS, "output": folder, **OPTIONS}
    with warnings.catch_warnings(record=True, action="always") as caught:
        again = le.sample(posterior, draws=60, **options)
    assert not [x for x in caught if "tunes again" in str(x.message)]
    assert contents(folder) == files
    assert_close(again["posterior"]["mu"].values, stored["posterior"]["mu"].values, 1e-12)
    with pytest.warns(UserWarning, match="keeps its draws, tunes again from the stored points"):
        longer = le.sample(posterior, draws=1000, **options)
    drawn = longer["posterior"]["mu"].values
    assert_close(drawn[:, :60], stored["posterior"]["mu"].values, 1e-12)
    assert_drawn_from(problem, drawn[:, 60:])
    # The log density of the old draws is in the present coordinates too.
    points = posterior.from_params({"mu": drawn[0, 55:65]})
    assert_close(
        longer["sample_stats"]["lp"].values[0, 55:65], -jax.vmap(posterior.potential_fn)(points)
    )
    assert len(positions_in(folder)) == 1000
    old, new = (le.evidence(posterior, x, key=jax.random.key(0)) for x in (stored, longer))
    assert abs(old.log_evidence - new.log_evidence) < 4 * np.hypot(old.error, new.error)
    other = le.Posterior(posterior.likelihood, {"mu": Uniform(0.0, 20.0)})
    with pytest.raises(ValueError, match="another prior"):
        le.evidence(other, stored, key=jax.random.key(0))


@pytest.mark.filterwarnings("ignore:.*tunes again")
def test_an_earlier_warm_up_begins_again_from_where_it_was(tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / "6ee9660/in-warm-up", tmp_path / "run")
    reached = np.load(folder / "checkpoint.npz")["record.position"][-1]

    def stop(stage, context):
        np.testing.assert_array_equal(stage.points, reached)
        raise InterruptedError

    monkeypatch.setattr("likelihood_engine._inference.mcmc.stages.StartStage.step", stop)
    with pytest.raises(InterruptedError):
        le.sample(with_hard_edge(), sampler=NUTS, output=folder, hard_edges=["top"], **OPTIONS)


@pytest.mark.parametrize("name", ["transformed-smc", "transformed-tempering"])
def test_particles_in_other_coordinates_go_on_to_the_exact_evidence(name, tmp_path):
    folder, posterior = (
        shutil.copytree(HERE / "c84cfd2" / name, tmp_path / "run"),
        shifted_exponential(),
    )
    options = {"sampler": SMC, "output": folder, **OPTIONS}
    if (folder / "posterior.nc").exists():
        stored, again = (
            le.io.read_result(folder / "posterior.nc"),
            le.sample(posterior, draws=60, **options),
        )
        assert_close(again["posterior"]["mu"].values, stored["posterior"]["mu"].values, 1e-12)
        assert_close(again.attrs["log_evidence"], stored.attrs["log_evidence"])
    with pytest.warns(UserWarning, match="tunes again"):
        result = le.sample(posterior, draws=2000, **options)
    assert_drawn_from(shifted_exponential, result["posterior"]["mu"].values)
    exact = integrate.quad(lambda mu: np.exp(location({"mu": mu}, X).sum() - mu), 0, 9)[0]
    error = result.attrs["log_evidence_error"]
    assert abs(result.attrs["log_evidence"] - np.log(exact)) < 4 * error < 0.1


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"prior": Uniform(1.2, 3.1)}, "the prior of 'mu' has changed"),
        ({"prior": Uniform(1.2, 3.0), "x": X + 1e-6}, "the checksum of the sample array"),
        ({"prior": Uniform(1.2, 3.0), "model": lambda p, x: 2 * location(p, x)}, "the model has"),
    ],
)
@pytest.mark.slow
def test_a_changed_run_is_refused_through_its_migration(changed, message, tmp_path):
    folder = shutil.copytree(HERE / "6ee9660/bounded-prior", tmp_path / "run")
    with pytest.raises(ValueError, match=message):
        le.sample(normal_mean(**changed), sampler=NUTS, output=folder, draws=70, **OPTIONS)
    assert contents(folder) == contents(HERE / "6ee9660/bounded-prior")


def test_the_old_files_stay_if_the_new_ones_cannot_be_written(tmp_path, monkeypatch):
    def full(*arguments, **arrays):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = shutil.copytree(HERE / "c84cfd2/finished", tmp_path / "run")
    monkeypatch.setattr(pathlib.Path, "write_bytes", full)
    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(OSError, match="Free some space"):
        le.sample(normal_mean(), sampler=NUTS, output=folder, draws=9, **OPTIONS)
    assert contents(folder) == contents(HERE / "c84cfd2/finished")


def test_results_of_every_release_and_of_this_one_are_compared(tmp_path, capsys):
    le.sample(normal_mean(), sampler=NUTS, output=tmp_path, draws=5, **OPTIONS)
    same = [str(x) for x in (tmp_path, *sorted(HERE.glob("*/finished")))]
    assert main(["compare", *same]) == 0
    assert "different data" not in capsys.readouterr().out
    assert main(["compare", same[0], str(HERE / "c84cfd2/transformed-prior")]) == 0
    assert "no Bayes factor between them: the checksum of the sample" in capsys.readouterr().out


def log_evidence_of_the_hard_edge():
    normal = -0.5 * (np.log(4 * 12.25) + np.sum(X**2) - X.sum() ** 2 / 12.25)
    return normal + np.log(2 * 0.1**2 / 14 * 0.9**-14)


@pytest.mark.parametrize(
    ("name", "problem", "log_evidence"),
    [
        ("c84cfd2/smc-tempering", with_hard_edge, log_evidence_of_the_hard_edge()),
        ("c84cfd2/smc-importance", curved_ridge, 2 * np.log(2 * np.pi * 0.1 / 270)),
        ("b1656f3/smc-tempering", with_hard_edge, log_evidence_of_the_hard_edge()),
        ("b1656f3/smc-last-round", with_hard_edge, log_evidence_of_the_hard_edge()),
    ],
)
@pytest.mark.slow
def test_stopped_particles_go_on_to_the_exact_evidence(name, problem, log_evidence, tmp_path):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    result = le.sample(problem(), sampler=SMC, output=folder, draws=200, **OPTIONS)
    error = result.attrs["log_evidence_error"]
    assert abs(result.attrs["log_evidence"] - log_evidence) < 4 * error < 0.3


@pytest.mark.slow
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


def test_a_run_of_two_plates_goes_on_and_gains_a_term_for_each_observation(tmp_path):
    folder = shutil.copytree(HERE / "b1656f3/two-plates", tmp_path / "run")
    stored = le.io.read_result(folder / "posterior.nc")
    longer = le.sample(counts_in_two_plates(), sampler=NUTS, output=folder, draws=9, **OPTIONS)
    assert_close(longer["posterior"]["rate"].values[:, :5], stored["posterior"]["rate"].values)
    by_trap = longer["log_likelihood"]["count"].sum("night").values[:, :5]
    assert_close(by_trap, stored["log_likelihood"]["count"].values)


def test_a_run_with_mass_at_a_bound_keeps_its_draws(tmp_path):
    folder = shutil.copytree(HERE / "b1656f3/sparse-shares", tmp_path / "run")
    stored = le.io.read_result(folder / "posterior.nc")["posterior"]["shares"].values
    longer = le.sample(sparse_shares(), sampler=NUTS, output=folder, draws=9, **OPTIONS)
    assert_close(longer["posterior"]["shares"].values[:, :5], stored)


@pytest.mark.slow
def test_the_same_command_corrects_the_stored_rate_of_a_model_that_is_not_normalised(tmp_path):
    folder = shutil.copytree(HERE / "b1656f3/command", tmp_path / "analysis")
    stored = le.io.read_result(folder / "run/posterior.nc")
    assert main(["report", str(folder / "run")]) == main(["export", str(folder / "run")]) == 0
    command = ["run", str(folder / "config.toml"), "--output", str(folder / "run"), "--no-report"]
    assert main(command) == 0
    again = le.io.read_result(folder / "run/posterior.nc")
    assert again["curves"].identical(stored["curves"])
    mass, slopes = np.linspace(4, 100, 100_001), stored["posterior"]["alpha"].values[..., None]
    density = np.exp(le.gw.power_law(mass, -slopes, 4.0, 100.0) + le.gw.taper(mass, 4.0, 6.0))
    expected = stored["posterior"]["rate"].values * np.trapezoid(density, mass)
    np.testing.assert_allclose(again["posterior"]["rate"], expected, 0.005)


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


def test_pickled_samples_and_the_settings_of_all_four_samplers_open():
    events, found, rows, settings = unpickled("b1656f3/objects.pickle")
    built = le.Likelihood(lambda a, s: a * s["x"], events, 1.0, selection=found)
    means = [np.exp(x).mean() for x in (X[:5], X[5:])]
    assert_close(built(1.0), np.log(means).sum() - 2 * np.log(np.exp(X).sum() / 100))
    assert le.Likelihood(lambda a, s: a * s["x"], rows, 1.0)(2.0) == 6
    assert settings == record.SAMPLERS
