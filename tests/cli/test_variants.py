import json
import re

import numpy as np
import pytest
from scipy import stats

import likelihood_engine as le
from likelihood_engine import analysis
from likelihood_engine._cli.config import Study
from likelihood_engine._cli.main import main
from likelihood_engine._likelihood import core_of

X = np.append(np.random.default_rng(0).normal(0.5, 1, 11), 9.0)
MODELS = """
from jax.scipy.stats import norm
def normal(p, s):
    return norm.logpdf(s["x"], p["mu"], p["sigma"])
"""
BASE = """
events = { files = "events.csv", event_column = "event", log_ref_prior = 0.0 }
model = { function = "models.py:normal", max_variance = 4 }
priors = { mu = { distribution = "Normal", loc = 0.0, scale = 2.0 } }
fixed = { sigma = 1.0 }
sampler = { name = "smc", seed = 0, draws = 300 }
"""
VARIANTS = """
[variants.misspelt]
events.exclude = ["e111"]
[variants.no-outlier]
events.exclude = ["e11"]
[variants.wide]
priors.mu.scale = 20.0
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    rows = [f"e{index},{x}" for index, x in enumerate(X) for _ in range(2)]
    (tmp_path / "events.csv").write_text("\n".join(["event,x", *rows]))
    (tmp_path / "study.toml").write_text(BASE + VARIANTS)
    return tmp_path / "study.toml"


def log_evidence(x, scale):
    return stats.multivariate_normal(cov=np.eye(len(x)) + scale**2).logpdf(x)


@pytest.mark.slow
def test_a_study_outlives_a_failure_resumes_and_is_compared(config, capsys, monkeypatch):
    output = config.parent / "runs"
    command = ["run", str(config), "--output", str(output), "--no-report"]
    assert main(command) == 2
    said = capsys.readouterr()
    assert "nearest names are 'e11'" in said.err and "These have failed: 'misspelt'" in said.out
    folders = {"base": output, "no-outlier": output / "no-outlier", "wide": output / "wide"}
    written = [(x / "posterior.nc").stat().st_mtime_ns for x in folders.values()]
    config.write_text(BASE + VARIANTS.replace("e111", "e0"))
    assert main(command) == 0
    assert written == [(x / "posterior.nc").stat().st_mtime_ns for x in folders.values()]
    printed = capsys.readouterr().out

    results = {name: le.io.read_result(x / "posterior.nc") for name, x in folders.items()}
    table = analysis.compare(results).loc[list(folders)]
    exact = [log_evidence(X, 2), log_evidence(X[:-1], 2), log_evidence(X, 20)]
    np.testing.assert_allclose(table["log evidence"], exact, atol=0.05)
    np.testing.assert_allclose(
        table["log Bayes factor"], [0, np.nan, exact[2] - exact[0]], atol=0.05
    )
    factor, error = table.loc["wide", ["log Bayes factor", "log Bayes factor error"]]
    assert re.search(rf"wide .* {factor:.2f} \+- {error:.2f}", printed)
    summary = analysis.summary(results["no-outlier"])
    assert f"{summary.loc['mu', 'median']:11.4g}" in printed
    assert all(note in printed for note in summary.attrs["notes"])

    assert main(["compare", str(output)]) == 0
    page = (output / "comparison.html").read_text()
    move = (X[:-1].sum() / 11.25 - X.sum() / 12.25) * 12.25**0.5
    assert np.min(abs(np.array(re.findall(r"([-+][\d.]+) sd", page), float) - move)) < 0.2
    assert "no Bayes factor between them" in page and page.count("<img") == 1


def test_one_variant_alone_with_a_setting_that_is_stored(config, capsys):
    output = config.parent / "runs"
    command = ["run", str(config), "--output", str(output), "--no-report", "--variant", "wide"]
    assert main([*command, "--set", "priors.mu.scale=0.5"]) == 0
    assert [path.name for path in output.iterdir()] == ["wide"]
    attrs = le.io.read_result(output / "wide/posterior.nc").attrs
    assert (attrs["variant"], json.loads(attrs["overrides"])) == ("wide", ["priors.mu.scale=0.5"])
    assert abs(attrs["log_evidence"] - log_evidence(X, 0.5)) < 0.05
    assert main(command) == 2 and "prior" in capsys.readouterr().err


def test_load_gives_a_variants_posterior(config):
    posterior = le.load(config, variant="no-outlier")
    assert core_of(posterior.likelihood).names[-1] == "e10"
    value = posterior.likelihood({"mu": 0.3, "sigma": 1.0})
    np.testing.assert_allclose(value, stats.norm.logpdf(X[:-1], 0.3).sum())
    with pytest.raises(ValueError, match=r"no variant 'wid'.*'wide'"):
        le.load(config, variant="wid")


def test_what_a_variant_replaces(config):
    changes = """
    [variants.other]
    remove = ["model.max_variance"]
    fixed.mu = 1.0
    priors.sigma = { distribution = "HalfNormal", scale = 1.0 }
    [variants.flat]
    priors.mu = { distribution = "Uniform", low = 0, high = 1 }
    """
    study = Study(BASE + changes, config, ["sampler.name=nuts", "variants.flat.priors.mu.high=3"])
    other = study.config("other")
    assert (list(other.priors), list(other.fixed)) == (["sigma"], ["mu"])
    assert (other.model.max_variance, other.sampler.name) == (None, "nuts")
    assert study.config("flat").priors["mu"] == {"distribution": "Uniform", "low": 0, "high": 3}
    assert study.config().model.max_variance == 4


@pytest.mark.parametrize(
    ("changes", "setting", "message"),
    [
        ('[variants."../up"]', None, "names a folder"),
        ("[variants.Base]", None, "name of the base"),
        ("[variants.a]\n[variants.A]", None, "another variant"),
        ("[variants.a]\nmodel.tapr = true", None, r"variants\.a\.model\.tapr.*'taper'"),
        ("[variants.a]\ncompute.precision = 'float32'", None, "one for all variants"),
        ("[variants.a]\nremove = ['model.limit']", None, "which the base lacks"),
        ("[variants.a]", "sampler.seed", "Give KEY=VALUE"),
        ("[variants.a]", "sampler.seed=x", r"--set.*sampler\.seed|sampler\.seed.*--set"),
    ],
)
def test_a_fault_is_named_where_it_was_made(config, changes, setting, message):
    with pytest.raises(ValueError, match=message):
        Study(BASE + changes, config, [setting] if setting else []).config("a")
