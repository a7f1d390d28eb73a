import jax
import numpy as np
import pytest
from numpyro.distributions import Pareto, Uniform
from oracle import mesh
from problems import X, assert_follows, normal_mean, with_hard_edge
from scipy import stats

import likelihood_engine as le
from likelihood_engine._inference.mcmc.transition import advance

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "sampler",
    [
        le.NUTS(warmup=200),
        le.HMC(warmup=200),
        le.FlowMC(warmup=200, training_steps=40, flow_layers=2),
    ],
    ids=["nuts", "hmc", "flowmc"],
)
def test_known_posterior_with_a_hard_edge(sampler, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edged, settings = with_hard_edge(mesh=mesh(2)), dict(jax.config.values)
    prior = {"mu": Uniform(1.2, 3.0), "top": Pareto(0.1, 2.0)}
    posterior, compiled = le.Posterior(edged.likelihood, prior), advance._cache_size()
    result = le.sample(
        posterior, sampler=sampler, key=KEY, chains=4, draws=3000, hard_edges=["top"]
    )
    assert result["posterior"]["mu"].shape == (4, 3000)
    ends = (np.array([1.2, 3.0]) - X.mean()) * 12**0.5
    assert_follows(result["posterior"]["mu"], stats.truncnorm(*ends, X.mean(), 12**-0.5))
    assert_follows(result["posterior"]["top"], stats.pareto(14, scale=0.9))
    if not isinstance(sampler, le.FlowMC):
        assert not result["sample_stats"]["diverging"].any()
    else:
        assert result["sample_stats"]["flow_acceptance_rate"].mean() > 0.3
    top, mu = (result["posterior"][name].values[2, 7] for name in ("top", "mu"))
    expected = posterior.likelihood({"top": top, "mu": mu})
    np.testing.assert_allclose(result["log_likelihood"]["events"][2, 7].sum(), expected)

    assert advance._cache_size() == compiled + 1
    assert dict(jax.config.values) == settings
    assert not list(tmp_path.iterdir())
    total = result.attrs["warmup"] + 3000
    assert f"{total}/{total}" in capsys.readouterr().err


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


@pytest.mark.filterwarnings("ignore::likelihood_engine.ConvergenceWarning")
def test_chains_start_from_a_point_a_batch_or_a_result(tmp_path):
    posterior, options = with_hard_edge(), {"key": KEY, "chains": 2, "draws": 4, "progress": False}
    options["hard_edges"] = []

    def starts(initial):
        sampler = le.NUTS(warmup=0, max_tree_depth=1)
        result = le.sample(
            posterior, sampler=sampler, initial=initial, output=tmp_path, overwrite=True, **options
        )
        return np.load(tmp_path / "checkpoint.npz")["probes/points"][:, 0], result

    assert starts({"mu": 0.5, "top": 1.0})[0].tolist() == [0.5, 0.5]
    assert starts([{"mu": 0.5, "top": 1.0}, {"mu": 2.0, "top": 3.0}])[0].tolist() == [0.5, 2]
    found, result = starts({"mu": np.arange(4.0), "top": np.ones(4)})
    assert found.tolist() == [0, 2]
    # Two points are tried, and then each chain takes a gradient and four steps of one more.
    assert result.attrs["likelihood_calls"] == 2 + 2 * 5
    np.testing.assert_array_equal(starts(result)[0], result["posterior"]["mu"][:, -1])
    for initial, message in [
        ({"mu": 0.5, "top": 0.01}, "'top' is 0.01, where its prior is zero"),
        ({"mu": 0.5, "top": 0.5}, "Chain 0 cannot start.*no sample has weight in the events"),
        ({"mu": 0.5}, "lacks 'top'"),
    ]:
        with pytest.raises(ValueError, match=message):
            starts(initial)
