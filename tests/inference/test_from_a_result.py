"""Runs that start from the result of another posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from numpyro.distributions import Normal, Uniform
from problems import (
    PRIOR,
    assert_normal_mean,
    many_samples,
    many_samples_on_a_grid,
    normal_mean,
    of_function,
)

import likelihood_engine as le
from benchmarks.suite import judging, pairs, runs

OPTIONS = {"key": jax.random.key(0), "progress": False}


def result_of(**draws):
    variables = {name: (("chain", "draw"), x.reshape(4, -1)) for name, x in draws.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


@pytest.mark.slow
def test_old_draws_that_help_mislead_or_lie_outside_the_prior(any_subset):
    posterior, random = many_samples(), np.random.default_rng(0)
    log_evidence, means, widths, _ = many_samples_on_a_grid()
    options = {"sampler": "smc", "draws": 500, **OPTIONS}
    fresh = le.sample(posterior, **options)
    calls = {}
    for name, initial in {
        "its own": fresh,
        "in a corner": result_of(
            mu=random.normal(2.5, 0.02, 400), sigma=random.normal(0.4, 0.01, 400)
        ),
        "of one parameter": result_of(mu=random.normal(0, 0.1, 400), other=np.ones(400)),
        "outside": result_of(mu=random.normal(9, 0.1, 400)),
    }.items():
        result = le.sample(posterior, initial=initial, **options)
        draws = np.array([result["posterior"][each].values.ravel() for each in PRIOR])
        assert abs(result.attrs["log_evidence"] - log_evidence) < 0.05, name
        assert np.all(abs(draws.mean(axis=1) - means) < 0.1 * widths), name
        np.testing.assert_allclose(draws.std(axis=1), widths, 0.1, err_msg=name)
        calls[name] = result.attrs["subset_calls"] / fresh.attrs["subset_calls"]
    assert calls["its own"] < 1 and max(calls.values()) < 1.5


@pytest.mark.slow
def test_a_new_mode_of_a_population_on_subsets():
    problem = pairs.problems()["new_mode_in_the_prior"]()
    outcome = judging.judged(problem, problem.answer(), runs.run(problem, "smc", 0))
    assert outcome["subset_calls"] and outcome["is_right"], outcome


def test_a_new_mode_where_calls_are_cheap():
    def two_modes(p):
        return jnp.logaddexp(-50 * (p["x"] - 3) ** 2, jnp.log(3.0) - 50 * (p["x"] + 3) ** 2)

    posterior = of_function(two_modes, {"x": Uniform(-5, 5)}, {"x": 0.0})
    initial = result_of(x=np.random.default_rng(0).normal(3, 0.1, 400))
    result = le.sample(posterior, sampler="smc", initial=initial, draws=500, **OPTIONS)
    assert abs(np.mean(result["posterior"]["x"].values < 0) - 0.75) < 0.04
    assert abs(result.attrs["log_evidence"] - np.log(0.04 * np.sqrt(2 * np.pi))) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [le.NUTS, le.HMC])
def test_chains_take_their_tuning_from_it(sampler):
    """So short a warm-up could not learn scales that lie a thousandfold apart."""
    random = np.random.default_rng(0)

    def ridge(p):
        return -0.5 * ((p["a"] - p["b"]) / 1e-3) ** 2

    posterior = of_function(ridge, {"a": Normal(0, 100), "b": Normal(0, 1)}, {"a": 0.0, "b": 0.0})
    b = random.normal(size=2000)
    initial = result_of(a=random.normal(b, 1e-3), b=b)
    result = le.sample(posterior, sampler=sampler(warmup=30), initial=initial, draws=500, **OPTIONS)
    assert abs(result["posterior"]["b"].std() - 1) < 0.1
    assert result.attrs["gradient_calls"] < 10 * 4 * 530


def test_chains_ignore_draws_outside_their_prior_and_refuse_a_stranger():
    posterior = normal_mean(prior=Uniform(-4, 4))
    outside = result_of(mu=np.random.default_rng(0).normal(9, 0.1, 400))
    result = le.sample(posterior, sampler=le.NUTS(warmup=100), initial=outside, **OPTIONS)
    assert_normal_mean(result["posterior"]["mu"].values)
    with pytest.raises(ValueError, match="initial has no draws of 'mu'"):
        le.sample(posterior, sampler="smc", initial=result_of(nu=np.ones(4)), **OPTIONS)
