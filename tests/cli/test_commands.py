import json
import pathlib
import subprocess
import sys
import time

import numpy as np
import pytest

import likelihood_engine as le
from likelihood_engine._cli.config import read_config
from likelihood_engine._cli.main import main

CONFIGS = pathlib.Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mock")
    assert (
        main(
            [
                "simulate",
                "--output",
                str(folder),
                "--events",
                "60",
                "--samples",
                "50",
                "--injections",
                "3000",
            ]
        )
        == 0
    )
    path = folder / "config.toml"
    extra = "chains = 2\ndraws = 150\ncheckpoint_seconds = 0\nnuts = { warmup = 100 }\n"
    extra += "[compute]\ndevices = 1\n"
    path.write_text(path.read_text() + extra)
    return path


@pytest.mark.slow
def test_run_killed_resumed_and_reported(config, tmp_path, capsys):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [
        sys.executable,
        "-m",
        "likelihood_engine",
        "run",
        str(config),
        "--output",
        str(killed),
        "--draws",
        "100000",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (killed / "checkpoint.npz").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    for folder in (killed, whole):
        assert main(["run", str(config), "--output", str(folder), "--no-report"]) == 0
    result, again = (le.io.read_result(folder / "posterior.nc") for folder in (whole, killed))
    assert result["posterior"].equals(again["posterior"])
    for name, true in {"mu": 30, "sigma": 8}.items():
        draws = result["posterior"][name].values
        assert abs(np.median(draws) - true) < 3 * draws.std() < 8
    assert result.attrs["config"] == config.read_text()
    assert result.attrs["format_version"] == 3
    assert "jax" in json.loads(result.attrs["versions"])
    assert "R-hat       true" in capsys.readouterr().out
    assert main(["report", str(whole), "--config", str(config)]) == 0
    assert "Predictive check</h2>" in (whole / "report.html").read_text()
    config.with_name("more.py").write_text("def twice(s): return 2 * s['mass']")
    more = config.with_name("more.toml")
    more.write_text(config.read_text() + '\n[curves]\ntwice = "more.py:twice"')
    assert main(["report", str(whole), "--config", str(more)]) == 0
    curves = le.analysis.stored_curves(le.io.read_result(whole / "posterior.nc"))
    medians = [curves[name].percentile(50) for name in ("twice", "mass")]
    np.testing.assert_allclose(medians[0], 2 * medians[1], 0.005)
    assert main(["run", str(config), "--output", str(whole), "--no-report", "--overwrite"]) == 0
    assert not (whole / "report.html").exists()


def test_check_with_a_model_in_the_users_file(config, capsys):
    (config.parent / "own.py").write_text(
        "import jax.numpy as jnp\ndef model(p, s):\n    return jnp.log(s['mass'] - p['mu']) / "
        "p['sigma']\n"
    )
    own = config.with_name("own.toml")
    own.write_text(config.read_text().replace('"masses"', '"own.py:model"'))
    assert main(["check", str(own)]) == 1
    assert "): the model is nan, for mu =" in " ".join(capsys.readouterr().out.split())
    assert main(["check", str(config)]) == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "event_column",
            "event_colum",
            "line 5: events.event_colum is not a known key. Did you mean 'event_column'?",
        ),
        ("event_column", "frame", 'events.frame has no use with reader = "table"'),
        ('"events.h5"', '["events.h5", 3]', "events.files has the entry 3. Give text."),
        ("[model]", "[modle]", "modle is not a known key. Did you mean 'model'?"),
        ('"nuts"', '"nut"', "sampler.name is 'nut'. Did you mean 'nuts'?"),
        ("chains = 2", "chains = true", "sampler.chains is True. Give a whole number"),
        ("chains = 2", "chains = -2", "sampler.chains is -2. Give a positive"),
        ("warmup = 100", "target_accept = 2", "sampler.nuts has a bad value"),
        ("seed = 0\n", "", "sampler.seed is missing"),
        ("time = 1.0\n", "", "injections.time is missing"),
        ("log_ref_prior = 0.0\n", "", "events.log_ref_prior or ref_prior must be given"),
        ('"total_generated"', '"total"', "Did you mean 'total_generated'?"),
        ('"masses"', '"gwtc5"', "model.function is 'gwtc5'"),
        ('"masses"', '"absent.py:model"', "absent.py, which does not exist"),
        (
            "sigma = {",
            "sigm = {",
            "priors.sigm is not a parameter of the model. Did you mean 'sigma'?",
        ),
        ('"Uniform"', '"Unifrom"', "priors.mu.distribution is 'Unifrom'. Did you mean 'Uniform'?"),
        (", high = 50.0", "", "priors.mu.high is missing"),
        ("high = 50.0", "high = 5.0", "priors.mu.distribution has bad arguments"),
        ("high = 50.0", 'high = "sigma"', "'sigma', which is not an earlier parameter"),
        ("[truth]", "[fixed]", "fixed.mu also has a prior"),
        ("devices = 1", "devices = 99", "compute.devices is 99"),
        ("[model]", "[model", "not valid TOML"),
    ],
)
def test_bad_configs(config, tmp_path, capsys, old, new, message):
    (tmp_path / "bad.toml").write_text(config.read_text().replace(old, new))
    assert (
        main(
            [
                "run",
                str(tmp_path / "bad.toml"),
                "--data",
                str(config.parent),
                "--output",
                str(tmp_path / "out"),
            ]
        )
        == 2
    )
    error = capsys.readouterr().err
    assert "bad.toml" in error
    assert message in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("error", [KeyError("x"), np.linalg.LinAlgError("singular")])
def test_a_bug_is_not_shown_as_refused_input(config, monkeypatch, capsys, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("likelihood_engine._cli.commands.build_posterior", fail)
    assert main(["check", str(config)]) == 70
    shown = capsys.readouterr().err
    assert "Traceback" in shown and "This is a bug" in shown


def test_simulate_keeps_what_is_there(config, capsys):
    assert main(["simulate", "--output", str(config.parent)]) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["quickstart", "eccentricities", "gwtc3", "gwtc4"])
@pytest.mark.slow
def test_shipped_configs_build(name, request):
    from likelihood_engine._cli.problem import build_posterior

    data = request.getfixturevalue("real_data") / "gwtc3" if name.startswith("gwtc") else CONFIGS
    posterior = build_posterior(read_config(CONFIGS / f"{name}.toml"), data)
    assert posterior.dim == {"gwtc3": 13, "gwtc4": 20}.get(name, 2)
