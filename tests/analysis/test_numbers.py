import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from likelihood_engine import analysis
from likelihood_engine.analysis._latex import rounded

AWKWARD = [
    *("mu_1", "mu1", "muOne", "Mu-1", "\u03bc", "mu", "\u8cea\u91cf", "_", "", "%", "\U0001f30c"),
    *(r"}\input{x}", "a\n\\bye", "a^^Mb", "log evidence", "x" * 300, "x" * 301, "end", "Median"),
]


@pytest.fixture
def written(tmp_path):
    random = np.random.default_rng(0)
    draws = {name: random.normal(index, 0.1, 400) for index, name in enumerate(AWKWARD)}
    draws |= {"tiny": 1e-9 * draws["mu"], "heights": random.normal(size=(400, 2, 2))}
    analysis.write_numbers(draws, tmp_path / "numbers", prefix="run 2")
    return draws, json.loads((tmp_path / "numbers.json").read_text())


def test_each_name_has_its_own_macro_and_its_quantiles(written, tmp_path):
    draws, numbers = written
    assert numbers["format_version"] == 1
    entries = numbers["parameters"]
    for name in AWKWARD:
        quantiles = [entries[name][key] for key in ("low", "median", "high")]
        np.testing.assert_allclose(quantiles, np.quantile(draws[name], [0.05, 0.5, 0.95]))
    assert entries["heights[1, 0]"]["macro"] == "runTwoValueHeightsOneZero"
    lines = (tmp_path / "numbers.tex").read_text().splitlines()
    form = r"\\newcommand\{\\([A-Za-z]+)\}\{\\ensuremath\{(?:[-+\d.^_{}() ]|\\times|\\pm)+\}\}"
    macros = [re.fullmatch(form, line)[1] for line in lines if not line.startswith("%")]
    assert len(set(macros)) == len(macros) == 4 * len(entries)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_tex_takes_every_macro(written, tmp_path):
    macros = [entry["macro"] for entry in written[1]["parameters"].values()]
    uses = "\n".join(rf"\{macro}{{}} and $x = \{macro}$\par" for macro in macros)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\input{{numbers}}\begin{{document}}{uses}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((3.5432, 0.587, 0.704), "3.54^{+0.70}_{-0.59}"),
        ((-9.073, 1.073, 1.073), r"-9.1 \pm 1.1"),
        ((12345.0, 230.0, 419.0), "12340^{+420}_{-230}"),
        ((-0.001, 0.996, 0.998), "0.0^{+1.0}_{-1.0}"),
        ((2.345e-9, 1.2e-10, 3.4e-10), r"2.34^{+0.34}_{-0.12} \times 10^{-9}"),
        ((7.0, 0.0, 0.0), "7.000"),
    ],
)
def test_a_number_is_rounded_by_its_errors(numbers, text):
    assert rounded(*numbers)[0] == text


def test_rounding_never_moves_a_number_by_much_of_its_error():
    random = np.random.default_rng(0)
    for size, ratio, skew in 10 ** random.uniform([-12, -4, -1], [12, 1, 1], (500, 3)):
        value, below = size * random.choice([-1, 1]), size * ratio
        printed = rounded(value, below, below * skew)[1].replace(r" \times 10^{", "e").strip("}")
        assert abs(float(printed) - value) <= 0.051 * min(below, below * skew)
