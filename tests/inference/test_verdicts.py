import json

import arviz
import jax
import numpy as np
import pytest
import xarray as xr
from numpyro import distributions as dist
from problems import normal_mean, of_function, result_at
from scipy import stats

import likelihood_engine as le
from likelihood_engine._cli.printing import summary_lines
from likelihood_engine._inference.diagnostics import concerns, summarise
from likelihood_engine.analysis._loo import leave_one_out

pytestmark = pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
OPTIONS = {"key": jax.random.key(0), "sampler": le.NUTS(warmup=150), "progress": False}


def result_of(draws):
    groups = {
        "/": xr.Dataset(attrs={"settings": json.dumps({"max_variance": None})}),
        "posterior": xr.Dataset({"a": (("chain", "draw"), draws)}),
        "sample_stats": xr.Dataset({"likelihood_variance": (("chain", "draw"), 0 * draws)}),
    }
    return xr.DataTree.from_dict(groups)


@pytest.mark.parametrize("widths", [[0, 1, 1, 1], [1 / 3, 1, 1, 1], [0, 0, 0, 0], [0]])
def test_a_frozen_or_narrow_chain_is_a_concern(widths):
    result = result_of(np.random.default_rng(0).normal(size=(len(widths), 1000)) * np.c_[widths])
    assert "R-hat is not below" in concerns(result, summarise(result))[0]


@pytest.mark.parametrize("chains", [1, 4])
def test_the_figures_are_arvizs(chains):
    draws = np.random.default_rng(0).standard_cauchy((chains, 1000))
    (row,) = summarise(result_of(draws))
    expected = [arviz.ess(draws), arviz.ess(draws, method="tail", prob=0.05)]
    np.testing.assert_allclose([row.effective, row.tail], expected, rtol=1e-6)
    assert not concerns(result_of(draws), [row])


@pytest.mark.slow
def test_entries_that_a_matrix_fixes_are_skipped():
    result = le.sample(of_function(lambda _: 0.0, dist.LKJCholesky(2, 2.0), np.eye(2)), **OPTIONS)
    assert [row.name for row in summarise(result)] == ["params[1, 0]", "params[1, 1]"]


@pytest.mark.parametrize("sampler", [le.NUTS(warmup=150), "smc"])
def test_an_angle_crosses_from_pi_to_minus_pi(sampler):
    posterior = of_function(lambda _: 0.0, dist.VonMises(3.1, 100.0), 0.0)
    drawn = le.sample(posterior, **OPTIONS | {"sampler": sampler})["posterior"]["params"].values
    assert abs(np.mean(drawn < 0) - stats.vonmises(100).sf(np.pi - 3.1)) < 0.035


def test_arviz_scores_a_stored_result_as_the_manual_says(tmp_path):
    result = le.sample(normal_mean(), output=tmp_path, **OPTIONS)
    loo = arviz.loo(arviz.from_netcdf(tmp_path / "posterior.nc"))
    total = loo.elpd_loo if hasattr(loo, "elpd_loo") else loo.elpd
    np.testing.assert_allclose(leave_one_out(result, "events")[0].sum(), total, atol=0.02)


def test_a_stuck_parameter_counts_wherever_it_comes():
    posterior = of_function(
        lambda p: -0.5 * jax.numpy.sum(p["a"] ** 2), {"a": dist.Normal()}, {"a": np.zeros(2)}
    )
    result = le.sample(posterior, draws=300, **OPTIONS)
    stuck = result.copy(deep=True)
    stuck["posterior"]["b"] = 0 * result["posterior"]["a"][..., 0]
    assert "at least 0 effective draws" in "".join(summary_lines(stuck, {}))
    drawn = {"a": result["posterior"]["a"].values[0] * [1, 0]}
    with pytest.warns(UserWarning, match="have not mixed"):
        le.evidence(posterior, result_at(posterior, drawn), key=OPTIONS["key"])
