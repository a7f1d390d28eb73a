"""The manual's teaching pages, run as they are written."""

import pathlib
import re
import shlex

import numpy as np
import pytest

import likelihood_engine as le
from likelihood_engine._cli.main import main

DOCS = pathlib.Path(__file__).parents[1] / "docs"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def page(name):
        names = {}
        for language, code in re.findall(
            r"```(python|sh)\n(.*?)```", (DOCS / name).read_text(), re.DOTALL
        ):
            if language == "sh":
                assert main(shlex.split(code)[1:]) == 0
            else:
                exec(compile(code, name, "exec"), names)
        return names

    return page


@pytest.mark.filterwarnings("error::likelihood_engine._samplers.run.ConvergenceWarning")
def test_the_tutorial_recovers_its_truth(run):
    names = run("tutorial.md")
    for name, true in names["example"].items():
        low, high = np.quantile(names["result"]["posterior"][name], [0.025, 0.975])
        assert low < true < high
    assert "passed its checks" in pathlib.Path("report.html").read_text()


@pytest.mark.cpu_only
def test_the_recipes_and_the_errors_that_they_promise(run):
    errors = run("recipes.md")["errors"]
    assert "should match" in errors["on the mesh"]
    assert "incompatible devices" in errors["on one device"]


def test_the_worked_analysis_finds_its_peak(run):
    assert run("paper.md")["log_bayes_factor"] > 0
    assert pathlib.Path("popsummary.h5").exists()


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"\w+", (DOCS / "reference.md").read_text()))
    assert set(le.__all__) <= listed
