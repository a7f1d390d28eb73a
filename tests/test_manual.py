"""The manual's teaching pages, run as they are written."""

import json
import pathlib
import re
import shlex
from unittest import mock

import h5py
import jax
import numpy as np
import pytest
from problems import assert_normal_mean, normal_mean
from scipy.special import expit, softmax
from scipy.stats import norm

import likelihood_engine as le
from likelihood_engine import analysis, gw
from likelihood_engine._cli.main import main
from likelihood_engine._inference.samplers import SAMPLERS

DOCS = pathlib.Path(__file__).parents[1] / "docs"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def page(name):
        names = {}
        blocks = r'```(python|sh|toml)(?: title="([\w.]+)")?\n(.*?)```'
        for language, file, code in re.findall(blocks, (DOCS / name).read_text(), re.DOTALL):
            if file:
                pathlib.Path(file).write_text(code)
            elif language == "sh":
                for line in code.splitlines():
                    assert main(shlex.split(line)[1:]) == 0
            elif language == "python":
                exec(compile(code, name, "exec"), names)
        return names

    return page


@pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
@pytest.mark.slow
def test_the_tutorial_finds_the_exact_posterior(run):
    names = run("tutorial.md")
    # With normal errors, the posterior needs neither samples nor injections.
    grid = {"mu": np.linspace(15, 45, 151), "sigma": np.linspace(3, 15, 61)}
    mu, width = grid["mu"][:, None, None], np.hypot(grid["sigma"], 3)[:, None]
    seen, x = names["measured"][names["is_noticed"]], np.linspace(-40, 110, 301)
    noticed = np.sum(norm.pdf(x, mu, width) * expit((x - 35) / 6), -1)
    exact = softmax(norm.logpdf(seen, mu, width).sum(-1) - len(seen) * np.log(noticed))
    for name, other_axis in ("mu", 1), ("sigma", 0):
        draws = names["result"]["posterior"][name].values
        mean = exact.sum(other_axis) @ grid[name]
        spread = np.sqrt(exact.sum(other_axis) @ (grid[name] - mean) ** 2)
        assert abs(draws.mean() - mean) < 0.3 * spread and abs(draws.std() / spread - 1) < 0.15
    assert "passed its checks" in pathlib.Path("report.html").read_text()


@pytest.mark.cpu_only
@pytest.mark.slow
def test_the_recipes_and_the_errors_that_they_promise(run):
    errors = run("recipes.md")["errors"]
    assert "should match" in errors["on the mesh"]
    assert "incompatible devices" in errors["on one device"]


@pytest.mark.slow
def test_the_worked_study_finds_its_subpopulations(run, capsys, monkeypatch):
    monkeypatch.setattr("likelihood_engine.analysis._pipeline._CURVE_DRAWS", 16)
    names = run("paper.md")
    assert re.search(r"log Bayes factor's error is .* from the injections", capsys.readouterr().out)
    assert analysis.compare(names["results"]).index[0] == "two kinds"
    assert pathlib.Path("runs/comparison.html").read_text().count("<img") == 2
    assert "Subpopulations</h2>" in pathlib.Path("runs/report.html").read_text()

    numbers = json.loads(pathlib.Path("runs/numbers.json").read_text())
    for name, truth in {"transition": 30, "sigma_heavy": 0.35}.items():
        draws = names["result"]["posterior"][name]
        assert abs(numbers["parameters"][name]["median"] - truth) < 3 * draws.std()
    macros = pathlib.Path("runs/numbers.tex").read_text()
    assert all(f"{x}}}" in macros for x in re.findall(r"\\pop\w+", (DOCS / "paper.md").read_text()))

    exported = gw.read_popsummary("runs/popsummary.h5")
    for result in (names["result"], exported):
        whole, light, heavy = (
            analysis.stored_curves(result, component=x) for x in (None, "light", "heavy")
        )
        for name in ("R(z)", "dR/dm1", "chi_eff"):
            total = light[name].density + heavy[name].density
            np.testing.assert_allclose(total, whole[name].density, 1e-8, 1e-8)
    with h5py.File("runs/popsummary.h5") as file:
        members = analysis.membership(names["likelihood"], names["result"])
        np.testing.assert_allclose(file["subpopulations/membership"], members, atol=1e-12)


@pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
@pytest.mark.slow
def test_the_page_for_numpyro_users(run):
    names = run("numpyro.md")
    county, radon = names["county"], names["radon"]
    means = np.bincount(county, radon) / np.bincount(county)
    assert abs(names["predicted"][..., county == 3].mean() - means[3]) < 0.02
    alphabetical = means[np.argsort(names["names"])]
    np.testing.assert_allclose(names["best"].params["level"], alphabetical, atol=0.01)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"\w+", (DOCS / "reference.md").read_text()))
    assert set(le.__all__) <= listed


@pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
def test_the_recipe_for_a_sampler_gives_one_that_resumes(tmp_path):
    recipe = (DOCS / "design.md").read_text().split("## Adding a sampler")[1].split("\n## ")[0]
    module, entry = re.findall(r"```python\n(.*?)```", recipe, re.DOTALL)
    exec(module, names := {})
    options = {"sampler": "walk", "key": jax.random.key(0), "progress": False}
    with mock.patch.dict(SAMPLERS, eval(f"{{{entry}}}", names)):
        le.sample(normal_mean(), output=tmp_path, draws=400, **options)
        extended = le.sample(normal_mean(), output=tmp_path, draws=800, **options)
        assert extended["posterior"].equals(
            le.sample(normal_mean(), draws=800, **options)["posterior"]
        )
        with pytest.raises(ValueError, match=r"step was 0\.7 and is now 2"):
            le.sample(
                normal_mean(), output=tmp_path, **options | {"sampler": names["Walk"](step=2)}
            )
    assert_normal_mean(extended["posterior"]["mu"].values)
    assert le.io.read_result(tmp_path / "posterior.nc").attrs["likelihood_calls"] == 4 * 900
