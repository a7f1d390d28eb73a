"""What release 6ee9660 stored, in format 1, opens whole and resumes. It wrote every file here."""

import pathlib
import pickle
import shutil

import jax
import numpy as np
import pytest
from oracle import assert_close
from problems import normal_mean, with_hard_edge

import likelihood_engine as le

pytestmark = pytest.mark.filterwarnings(
    "ignore::likelihood_engine._samplers.run.ConvergenceWarning"
)
HERE = pathlib.Path(__file__).parent
OPTIONS = {"key": jax.random.key(0), "chains": 2, "progress": False}


def test_a_finished_run_opens_and_extends(tmp_path):
    folder = shutil.copytree(HERE / "finished", tmp_path / "run")
    stored = le.io.read_result(folder / "posterior.nc")
    assert stored["posterior"]["mu"].shape == (2, 5)
    longer = le.sample(normal_mean(), sampler=le.NUTS(warmup=40), output=folder, draws=9, **OPTIONS)
    np.testing.assert_array_equal(longer["posterior"]["mu"][:, :5], stored["posterior"]["mu"])
    for group in ("sample_stats", "log_likelihood"):
        for name, values in stored[group].data_vars.items():
            assert_close(longer[group][name].values[:, :5], values.values)


@pytest.mark.parametrize(
    ("name", "sampler", "last_draws"),
    [
        ("in-warm-up", le.NUTS(warmup=40), [1.03712028, 1.07930318]),
        ("flowmc", le.FlowMC(warmup=40, training_steps=5, flow_layers=1), [0.98304432, 1.457724]),
    ],
)
def test_a_stopped_run_ends_as_the_release_would_have_ended_it(name, sampler, last_draws, tmp_path):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    options = {"sampler": sampler, "output": folder, "draws": 8, "hard_edges": ["top"]}
    result = le.sample(with_hard_edge(), **options, **OPTIONS)
    assert_close(result["posterior"]["mu"].values[:, -1], np.array(last_draws), 1e-6)
    before, after = (
        np.load(x / "checkpoint.npz")["record.position"] for x in (HERE / name, folder)
    )
    np.testing.assert_array_equal(after[: len(before)], before)


def test_pickled_inputs_diagnostics_and_settings_open():
    events, found, diagnostics, settings = pickle.loads((HERE / "objects.pickle").read_bytes())
    built = le.Likelihood(lambda a, sample: a * sample["x"], events, 1.0, selection=found)
    assert_close(built.diagnostics(1.0), diagnostics)
    assert (diagnostics.names, found.time, settings) == (("a", "b"), 2.0, le.NUTS(warmup=7))
