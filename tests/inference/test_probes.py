"""The probe chains, and the neck of a funnel that only they can find."""

import jax
import numpy as np
import pytest
from numpyro import distributions as dist
from oracle import assert_close
from problems import of_function
from scipy import stats

import likelihood_engine as le
from benchmarks.suite import catalogue
from likelihood_engine._inference.smc import probes
from likelihood_engine._posterior import density_of


def test_a_step_in_a_width_scales_what_it_governs_and_has_hastings_ratio():
    prior = {"tau": dist.LogNormal(), "theta": lambda p: dist.Normal(3.0, p["tau"])}
    posterior = of_function(lambda p: 0 * p["tau"], prior, {"tau": 1.0, "theta": np.zeros(5)})
    random = np.random.default_rng(0)
    x = random.normal(size=(32, 6))
    own = density_of(posterior).prior
    moved, log_hastings = probes._with_another_width(own, x, np.ones(6), random)
    rises = moved[:, 0] - x[:, 0]
    assert stats.iqr(rises) > 0.5
    assert_close(moved[:, 1:] - 3, (x[:, 1:] - 3) * np.exp(rises)[:, None])
    assert_close(log_hastings, 5 * rises)


@pytest.mark.slow
def test_a_long_neck_with_a_hundredth_of_the_posterior_is_reached():
    """The data are sharp, so the funnel's mouth says nothing of the shape of its neck."""
    problem = catalogue.problems(None, seed=4426)["generated/hierarchy-4426.0"]()
    mean, sd = problem.answer().moments["log tau"]
    posterior = problem.posterior()
    results = [
        le.sample(posterior, sampler="smc", key=jax.random.key(seed), progress=False)
        for seed in range(3)
    ]
    scores = (np.log([result["posterior"]["tau"].values for result in results]) - mean) / sd
    assert np.mean(scores < -3.6) > 0.005  # The exact share is 0.01.
    assert abs(scores.std() - 1) < 0.15
