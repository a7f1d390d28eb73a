import jax
import numpy as np
import pytest
from numpyro.distributions import Normal, Uniform
from oracle import likelihood
from problems import X, normal_mean, with_selection

import likelihood_engine as le

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("poisson", "sampler"),
    [
        (False, le.NUTS(warmup=100)),
        (True, le.NUTS(warmup=100)),
        (True, le.FlowMC(warmup=60, training_steps=5, flow_layers=1)),
    ],
)
def test_against_a_closed_form_with_selection(poisson, sampler):
    posterior, expected = with_selection(poisson)
    result = le.sample(posterior, sampler=sampler, key=KEY, draws=400, progress=False)
    found = le.evidence(posterior, result, key=KEY)
    assert abs(found.log_evidence - expected) < 4 * found.error < 0.04
    assert found.prior_share_kept == 1


def test_what_the_variance_limit_removes_counts_as_zero():
    # With two samples the variance is tanh(a)^2 / 2, and the likelihood cosh(a).
    built = likelihood([[-1.0, 1.0]], lambda a, x: a * x, 0.0, max_variance=0.125)
    posterior, edge = le.Posterior(built, Uniform(-50.0, 50.0)), np.arctanh(0.5)
    result = le.sample(posterior, sampler="smc", key=KEY, progress=False)
    found = le.evidence(posterior, result, key=KEY)
    assert abs(found.log_evidence - np.log(np.sinh(edge) / 50)) < 4 * found.error < 0.05
    # One run's share has a skewed error, so many are judged together, on their mean and spread.
    runs = [le.evidence(posterior, result, key=jax.random.key(seed)) for seed in range(25)]
    shares, errors = np.transpose([(x.prior_share_kept, x.prior_share_error) for x in runs])
    assert abs(shares.mean() - edge / 50) < 4 * errors.mean() / 5 < edge / 500
    assert 2 / 3 < shares.std(ddof=1) / errors.mean() < 3 / 2


@pytest.mark.parametrize(
    ("other", "message"),
    [({"x": X + 0.01}, "another likelihood"), ({"prior": Normal(0.0, 2.1)}, "another prior")],
)
def test_the_result_of_another_posterior_is_refused(other, message):
    result = le.sample(normal_mean(), sampler="smc", key=KEY, draws=100, progress=False)
    with pytest.raises(ValueError, match=message):
        le.evidence(normal_mean(**other), result, key=KEY)
