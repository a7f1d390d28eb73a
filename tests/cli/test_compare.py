import json
import pathlib
import re
import shutil

import numpy as np
import pytest
from scipy import stats

import likelihood_engine as le
from likelihood_engine._cli.main import main

X = np.random.default_rng(0).normal(0.5, 1, 20)
MODELS = """
from jax.scipy.stats import norm
def normal(p, s):
    return norm.logpdf(s["x"], p["mu"], p["sigma"])
"""
CONFIG = """
events = {{ files = "{data}", event_column = "event", log_ref_prior = 0.0 }}
model = {{ function = "models.py:normal"{model} }}
priors = {{ mu = {{ distribution = "Normal", loc = 0.0, scale = {scale} }} }}
fixed = {{ sigma = {sigma} }}
sampler = {{ name = "{sampler}", seed = 0, draws = {draws}, nuts = {{ warmup = 100 }} }}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "models.py").write_text(MODELS)
    for name, spread in [("exact", 0.0), ("noisy", 0.1)]:
        rows = [f"e{i},{x + sign * spread}" for i, x in enumerate(X) for sign in (-1, 1)]
        (folder / f"{name}.csv").write_text("\n".join(["event,x", *rows]))

    def run(name, draws=300, **changes):
        given = {"data": "exact.csv", "model": "", "scale": 2, "sigma": 1.0, "sampler": "smc"}
        (folder / f"{name}.toml").write_text(CONFIG.format(**given | changes, draws=draws))
        assert (
            main(
                ["run", str(folder / f"{name}.toml"), "--output", str(folder / name), "--no-report"]
            )
            == 0
        )
        return str(folder / name)

    return run


def test_a_bayes_factor_between_particles_and_chains(run, capsys):
    # With so many draws, the leave-one-out score's own noise is about 0.02.
    good, wide = run("good"), run("wide", 3000, sigma=2.0, sampler="nuts")
    assert "The log evidence is" in capsys.readouterr().out
    assert main(["compare", wide, good]) == 0
    _, first, second, *_ = capsys.readouterr().out.splitlines()
    exact = [stats.multivariate_normal(cov=s**2 * np.eye(20) + 4).logpdf(X) for s in (1, 2)]
    numbers = [float(x) for x in re.findall(r"(-?[\d.]+) \+-", second)]
    assert (first.split()[0], second.split()[0]) == (good, wide)
    np.testing.assert_allclose(numbers[:2], [exact[1], exact[1] - exact[0]], atol=0.05)
    left_out = stats.norm((X.sum() - X) / 20, np.sqrt(4 + 4 / 20)).logpdf(X).sum()
    np.testing.assert_allclose(numbers[2], left_out, atol=0.1)
    assert main(["report", good]) == 0
    with open(f"{good}/report.html") as page:
        assert "The log evidence is" in page.read()


def test_errors_with_and_without_the_samples_noise_and_different_data(run, capsys, tmp_path):
    limited = {"data": "noisy.csv", "model": ", max_variance = 0.5"}
    narrow, broad = run("narrow", **limited), run("broad", scale=20, **limited)
    capsys.readouterr()
    assert main(["compare", narrow, broad]) == 0
    said = capsys.readouterr().out
    assert "would move" not in said and "without the noise" not in said
    # Each run's evidence has the samples' noise, and nearly all of it cancels between the two.
    own, shared = [float(x) for x in re.findall(r"\+- ([\d.]+)", said.splitlines()[2])[:2]]
    weights = stats.norm.pdf(np.c_[X - 0.1, X + 0.1], X.mean())
    expected = np.sqrt(np.sum((weights / weights.sum(axis=1, keepdims=True) - 0.5) ** 2))
    assert abs(own - expected) < 0.02 and shared < 0.04

    lacking = shutil.copytree(narrow, tmp_path / "lacking")
    result = le.io.read_result(lacking / "posterior.nc").drop_nodes("monte_carlo")
    del result.attrs["monte_carlo_error"]
    result.to_netcdf(lacking / "posterior.nc", engine="h5netcdf")
    assert main(["compare", str(lacking), broad]) == 0
    said = capsys.readouterr().out
    assert "Bayes factor's error is" in said and "alone, without the noise of the samples" in said
    assert f"{lacking} lacks its samples' noise" in said
    assert (
        main(["compare", str(lacking), broad, "--config", f"{narrow}.toml", f"{broad}.toml"]) == 0
    )
    assert "without the noise" not in capsys.readouterr().out

    # A result of format 1 has its checksums only in the checkpoint beside it.
    older = shutil.copytree(run("good"), tmp_path / "older")
    result = le.io.read_result(older / "posterior.nc")
    del result.attrs["data"]
    result.attrs["format_version"] = 1
    result.to_netcdf(older / "posterior.nc", engine="h5netcdf")
    assert main(["compare", narrow, str(older)]) == 0
    assert "no Bayes factor between them: the checksum of" in capsys.readouterr().out
    for folders, message in [
        ([narrow, narrow], "two or more different folders"),
        ([narrow, tmp_path], "is missing or is not a result"),
    ]:
        assert main(["compare", *map(str, folders)]) == 2
        assert message in capsys.readouterr().err


def test_looking_at_a_folder_never_runs_its_code(run, capsys, tmp_path):
    runs = run("good"), run("wide", 3000, sigma=2.0, sampler="nuts")
    folders = [shutil.copytree(x, tmp_path / name) for x, name in zip(runs, "ab")]
    result = le.io.read_result(folders[1] / "posterior.nc")
    own = pathlib.Path(json.loads(result.attrs["paths"])["config"])
    evidence = result.attrs.pop("log_evidence")
    (tmp_path / "models.py").write_text("raise SystemExit('This has run.')")
    result.attrs["paths"] = json.dumps(
        {"config": str(tmp_path / "a.toml"), "data": str(own.parent)}
    )
    result.to_netcdf(folders[1] / "posterior.nc", engine="h5netcdf")
    good, wide = map(str, folders)
    assert main(["report", wide]) == main(["compare", good, wide]) == 0
    assert f"likelihood-engine report {wide} --config CONFIG.toml" in capsys.readouterr().out

    own.with_name("other.toml").write_text(own.read_text().replace("exact.csv", "noisy.csv"))
    assert main(["report", wide, "--config", str(own.with_name("other.toml"))]) == 2
    assert "another likelihood than the one that was sampled" in capsys.readouterr().err
    assert main(["report", wide, "--config", str(own)]) == 0
    assert le.io.read_result(folders[1] / "posterior.nc").attrs["log_evidence"] == pytest.approx(
        evidence
    )
    with_config = (folders[1] / "report.html").read_text()
    assert main(["report", wide]) == 0
    assert (folders[1] / "report.html").read_text() == with_config
    assert "Predictive check</h2>" in with_config
