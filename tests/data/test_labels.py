"""Tables as people hold them."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import Normal
from oracle import assert_close

import likelihood_engine as le
from likelihood_engine._inference.diagnostics import summarise

FRAME = pd.DataFrame(
    {
        "y": [1.0, 2.0, 3.0, 5.0],
        "county": ["Pine", "<b>Cook", "Pine", "Lake"],
        "size": pd.Categorical(["small", "large", "large", "small"], ["small", "large", "huge"]),
        "floor": pd.array([0, 1, 0, 1], "Int64"),
        "day": pd.date_range("2020-01-01", periods=4),
        "gap": [1.0, np.nan, 0.0, 0.0],
        "note": ["a", None, "", "b"],
        7: [[1], {}, None, 2],
    },
    index=["h1", "h2", "h3", "h4"],
)
EXAMPLE = {"mu": 0.0, "z": np.zeros(3), "by_size": np.zeros(3), "other": np.zeros(3)}
OPTIONS = {"key": jax.random.key(0), "draws": 400, "progress": False}


def model(p, row):
    level = (p["mu"] + 2 * p["z"])[row["county"]] + p["by_size"][row["size"]]
    return -0.5 * (row["y"] - level - row["floor"] * p["other"].sum()) ** 2


@pytest.fixture(scope="module")
def posterior():
    return le.Posterior(
        le.Likelihood(model, le.Rows(FRAME), EXAMPLE), dict.fromkeys(EXAMPLE, Normal())
    )


def test_labels_index_parameters_and_become_coordinates(posterior, tmp_path):
    params = EXAMPLE | {"z": np.array([1.0, 2.5, 1.0]), "by_size": np.array([0.0, 1.0, 9.0])}
    assert_close(posterior.likelihood.diagnostics(params).event_log_likelihood, [-0.5, -0.5, 0, 0])
    le.sample(
        posterior,
        dims={"other": ["axis"]},
        coords={"axis": list("xyz")},
        output=tmp_path,
        **OPTIONS,
    )
    result = le.io.read_result(tmp_path / "posterior.nc")
    assert result["posterior"]["z"]["county"].values.tolist() == ["<b>Cook", "Lake", "Pine"]
    assert result["log_likelihood"]["event"].values.tolist() == ["h1", "h2", "h3", "h4"]
    assert {"by_size[huge]", "z[Pine]", "other[y]"} <= {row.name for row in summarise(result)}
    le.analysis.write_report(result, tmp_path / "page.html", likelihood=posterior.likelihood)
    assert "z[&lt;b&gt;Cook]" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, row: row["gap"], "'gap' has no finite number in row h2"),
        (lambda p, row: p["z"][row["note"]], "'note' has no label in row h2"),
        (lambda p, row: 1.0 * row["day"], "'day' holds datetime"),
        (lambda p, row: p["mu"] * row["county"], "'county' holds labels.*can only index"),
    ],
)
def test_a_column_is_refused_only_once_it_is_used(function, message):
    with pytest.raises(ValueError, match=message):
        le.Likelihood(function, le.Rows(FRAME), EXAMPLE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"zz": ["a"]}}, "'zz', which is no parameter"),
        ({"dims": {"z": ["a", "b"]}}, "its shape is"),
        ({"dims": {"z": ["mu"]}}, "names a parameter"),
        ({"coords": {"country": [1, 2, 3]}}, "no axis.*'county'"),
        ({"coords": {"county": [1, 2]}}, "has 3 entries"),
    ],
)
def test_bad_axes_are_refused_before_the_run(posterior, options, message):
    with pytest.raises(ValueError, match=message):
        le.sample(posterior, **options, **OPTIONS)
