import pathlib
import runpy

import numpy as np
import pytest

import likelihood_engine as le

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


@pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "size"), [("regression", 1000), ("random_effects", 100), ("contaminants", 60)]
)
@pytest.mark.slow
def test_an_example_recovers_its_truth(name, size, tmp_path):
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    result = example["fit"](size)
    for parameter, true in example["TRUTH"].items():
        draws = result["posterior"][parameter].values
        spread = draws.std(axis=(0, 1))
        assert np.all(abs(draws.mean(axis=(0, 1)) - true) < 3 * spread)
        assert np.all(spread < 0.3 * np.maximum(np.abs(true), 0.5))
    le.analysis.write_report(result, tmp_path / "report.html")
    assert "passed its checks" in (tmp_path / "report.html").read_text()
