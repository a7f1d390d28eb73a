import jax
import numpy as np
import pytest
from oracle import mesh
from problems import assert_normal_mean, normal_mean, with_hard_edge
from scipy import stats

import likelihood_engine as le
from likelihood_engine._samplers.sampler import advance

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "sampler", [le.NUTS(warmup=200), le.FlowMC(warmup=200, training_steps=40, flow_layers=2)]
)
def test_known_posterior_with_a_hard_edge(sampler, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    posterior, settings = with_hard_edge(mesh=mesh(2)), dict(jax.config.values)
    compiled = advance._cache_size()
    result = le.sample(posterior, sampler=sampler, key=KEY, chains=4, draws=500, hard_edges=["top"])

    assert result["posterior"]["mu"].shape == (4, 500)
    assert_normal_mean(result["posterior"]["mu"].values)
    assert (
        stats.kstest(
            result["posterior"]["top"].values.ravel(), stats.pareto(14, scale=0.9).cdf
        ).statistic
        < 0.06
    )
    if isinstance(sampler, le.NUTS):
        assert not result["sample_stats"]["diverging"].any()
    else:
        assert result["sample_stats"]["flow_acceptance_rate"].mean() > 0.3
    top, mu = (result["posterior"][name].values[2, 7] for name in ("top", "mu"))
    expected = posterior.likelihood({"top": top, "mu": mu})
    np.testing.assert_allclose(result["log_likelihood"]["events"][2, 7].sum(), expected)

    assert advance._cache_size() == compiled + 1
    assert dict(jax.config.values) == settings
    assert not list(tmp_path.iterdir())
    assert "700/700" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "nut"}, "Did you mean 'nuts'"),
        ({"chains": 0}, "chains is 0"),
        ({"draws": 2.5}, "draws is 2.5"),
        ({"hard_edges": ["mv"]}, "'mv', which is not sampled"),
        ({"key": 3}, "jax.random.key"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        le.sample(normal_mean(), **{"key": KEY} | options)
