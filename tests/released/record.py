"""Stores runs with the installed version. ``python record.py FOLDER`` records those of a release.

Run it with the folder of the tests on ``PYTHONPATH``.
"""

import contextlib
import pathlib
import pickle
import sys
import warnings
from unittest import mock

import jax
import numpy as np
from problems import X, counts_in_two_plates, joint, normal_mean, sparse_shares, with_hard_edge

import likelihood_engine as le
from likelihood_engine._cli.main import main
from likelihood_engine._inference.samplers import sampler_for

OPTIONS = {"key": jax.random.key(0), "chains": 2, "progress": False}
SAMPLERS = {
    "nuts": le.NUTS(warmup=40),
    "hmc": le.HMC(warmup=40),
    "flowmc": le.FlowMC(warmup=40, training_steps=5, flow_layers=1),
    "smc": le.SMC(particles=256),
}
MODEL = """from likelihood_engine import gw


def model(p, s):
    mass = s["mass_1_source"]
    masses = gw.power_law(mass, -p["alpha"], 4.0, 100.0) + gw.taper(mass, 4.0, 6.0)
    ratios = gw.power_law(s["mass_ratio"], 1.0, 0.0, 1.0)
    return masses + ratios + gw.redshift_power_law(s["redshift"], 2.0, z_max=2.3)
"""
CONFIG = """[events]
reader = "lvk"
files = "events"
table = "events.csv"
ifar_threshold = 1
spins = false

[injections]
reader = "lvk"
file = "injections.hdf5"
ifar_threshold = 1
snr_threshold = 10
spins = false

[model]
function = "model.py:model"

[priors]
alpha = { distribution = "Uniform", low = 1, high = 6 }

[truth]
alpha = 3.0

[sampler]
name = "nuts"
seed = 0
chains = 2
draws = 8
nuts = { warmup = 40 }
"""


class Stopped(Exception):
    pass


def stopped(posterior, sampler, folder, label, least=1):
    """Leaves the checkpoint of the first step whose progress has that label and that count."""
    kind = sampler_for(sampler)[0]
    step = kind.step

    def step_or_stop(self, state, request):
        progress = self.progress(state, request)
        if label in progress.label and progress.done >= least:
            raise Stopped
        if hasattr(state, "chunk"):
            state.chunk = 5
        return step(self, state, request)

    with mock.patch.object(kind, "step", step_or_stop), contextlib.suppress(Stopped):
        options = {"draws": 5000, "output": folder, "checkpoint_seconds": 0}
        le.sample(posterior, sampler=sampler, **options, **OPTIONS)


def record_runs(folder):
    finished = {
        "finished": (normal_mean, "nuts", 5),
        "finished-smc": (normal_mean, "smc", 60),
        "joint": (joint, "nuts", 5),
        "two-plates": (counts_in_two_plates, "nuts", 5),
        "sparse-shares": (sparse_shares, "nuts", 5),
    }
    for name, (problem, sampler, draws) in finished.items():
        options = {"sampler": SAMPLERS[sampler], "draws": draws, "output": folder / name}
        le.sample(problem(), **options, **OPTIONS)
    stopped(with_hard_edge(), SAMPLERS["nuts"], folder / "nuts-in-warm-up", "warm-up", 15)
    for name in ("nuts", "hmc", "flowmc"):
        stopped(with_hard_edge(), SAMPLERS[name], folder / f"{name}-sampling", "sampling", 50)
    for name, label in [("tempering", "tempering"), ("last-round", "effective draws")]:
        stopped(with_hard_edge(), SAMPLERS["smc"], folder / f"smc-{name}", label)


def record_command(folder):
    """Its model is not normalised, since the taper takes some of the power law away."""
    source = folder.with_name("source")
    source.mkdir(parents=True)
    (source / "model.py").write_text(MODEL)
    (source / "config.toml").write_text(CONFIG)
    sizes = ["--events", "6", "--samples", "40", "--injections", "400"]
    main(["simulate", "--config", str(source / "config.toml"), "--output", str(folder), *sizes])
    main(["run", str(folder / "config.toml"), "--output", str(folder / "run"), "--no-cache"])
    main(["export", str(folder / "run")])
    (folder / "run/report.html").unlink()
    for path in list(source.iterdir()):
        path.unlink()
    source.rmdir()


def record_objects(path):
    events = le.Events([{"x": X[:5]}, {"x": X[5:]}], log_ref_prior=0.0)
    found = le.Injections({"x": X}, log_ref_prior=0.0, total=100)
    path.write_bytes(pickle.dumps((events, found, le.Rows({"x": np.arange(3.0)}), SAMPLERS)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    release = pathlib.Path(sys.argv[1])
    record_runs(release)
    record_command(release / "command")
    record_objects(release / "objects.pickle")
    for lock in list(release.rglob("run.lock")):
        lock.unlink()
