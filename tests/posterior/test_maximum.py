import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import distributions as dist
from oracle import assert_close, likelihood
from problems import MEAN, SD, X, of_function, with_hard_edge

import likelihood_engine as le

pytestmark = pytest.mark.filterwarnings("error")
KEY = jax.random.key(0)


def test_under_a_uniform_prior_it_is_the_likelihoods_maximum():
    prior = {"mu": dist.Uniform(-5.0, 20.0), "sigma": dist.Uniform(0.1, 30.0)}
    found = le.maximise(le.Posterior(likelihood(X[:, None]), prior), key=KEY)
    assert_close(found.params, {"mu": X.mean(), "sigma": X.std()}, 1e-6)
    assert_close(found.covariance, np.diag([1 / 12, 1 / 24]) * X.var(), 1e-6)
    assert_close(found.log_density, -6 - 12 * np.log(X.std()) - np.log(25 * 29.9))
    assert (found.names, found.at_an_edge) == (("mu", "sigma"), ())


def test_a_simplex_has_the_multinomials_covariance():
    counts = np.array([30.0, 15.0, 5.0])
    posterior = of_function(lambda p: counts @ jnp.log(p), dist.Dirichlet(np.ones(3)), np.ones(3))
    found, shares = le.maximise(posterior, key=KEY), counts / 50
    assert_close(found.params, shares, 1e-6)
    assert_close(found.covariance, (np.diag(shares) - np.outer(shares, shares)) / 50, 1e-7)


def test_a_maximum_on_a_hard_edge_is_found_and_named():
    with pytest.warns(UserWarning, match="no smooth peak in 'top'"):
        found = le.maximise(with_hard_edge(), key=KEY)
    assert_close(found.params, {"mu": MEAN, "top": 0.9}, 1e-4)
    assert_close(found.covariance, np.array([[SD**2, np.nan], [np.nan, np.nan]]), 1e-6)


def test_a_maximum_on_a_bound_of_the_prior():
    posterior = of_function(lambda x: -((x - 2) ** 2), dist.Uniform(0.0, 1.0), 0.5)
    with pytest.warns(UserWarning, match="no smooth peak"):
        found = le.maximise(posterior, key=KEY)
    assert_close(found.params, 1.0, 1e-6)
    assert found.at_an_edge == ("params",)
