"""A NaN from the model stops every sampler, and an overflow at an absurd point stops none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.stats import norm
from numpyro import distributions as dist
from problems import X, of_function

import likelihood_engine as le
from likelihood_engine._posterior import density_of, require_no_fault_in_the_prior

OPTIONS = {"key": jax.random.key(0), "progress": False, "draws": 100}
SAMPLERS = ["nuts", "smc", "hmc", pytest.param("flowmc", marks=pytest.mark.slow)]


def two_modes(beyond, prior=None):
    def model(p, s):
        modes = jnp.logaddexp(*(norm.logpdf(s["x"], p["mu"] + x, 0.5) for x in (-5, 5)))
        return modes + 0 * jnp.sqrt(beyond - p["mu"])

    events = le.Events({"first": {"x": np.zeros(3)}}, log_ref_prior=0.0)
    built = le.Likelihood(model, events, {"mu": -1.0})
    return le.Posterior(built, {"mu": prior or dist.Normal(0.0, 10.0)})


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("beyond", [0.0, 5.0])
def test_a_nan_in_the_prior_stops_the_run(sampler, beyond):
    message = r"Event 'first', sample 0 \(x = 0\.\): the model is nan, for mu = .*Return -inf"
    with pytest.raises(ValueError, match=message):
        le.sample(two_modes(beyond), sampler=sampler, **OPTIONS)


@pytest.mark.parametrize("sampler", SAMPLERS[:2])
def test_a_nan_that_no_prior_draw_meets_stops_the_run_if_it_borders_on_the_posterior(sampler):
    def log_likelihood(p):
        return norm.logpdf(p["mu"], 6.0, 0.1) + 0 * jnp.sqrt(6.0 - p["mu"])

    posterior = of_function(log_likelihood, {"mu": dist.Normal()}, {"mu": 0.0})
    with pytest.raises(ValueError, match=r"for mu = 6.*borders on the posterior"):
        le.sample(posterior, sampler=sampler, **OPTIONS)


def test_a_nan_beyond_where_the_posterior_has_died_out_stops_nothing():
    built = le.Likelihood(lambda s, x: -0.5 * (x / s) ** 2 - jnp.log(s), le.Rows(0.1 * X[:3]), 1.0)
    posterior = le.Posterior(built, dist.Normal(5.0, 1.0))
    with pytest.warns(UserWarning):
        result = le.sample(posterior, **OPTIONS | {"draws": 20})
    assert (result["posterior"]["params"] > 0).all()


def in_a_loop(step):
    return lambda a: -(jax.lax.scan(lambda x, _: (step(a, x), None), 1.0, length=500)[0] ** 2)


def by_hand(a):
    chance, y = jax.nn.sigmoid(a * X), X > 1
    return jnp.sum(y * jnp.log(chance) + ~y * jnp.log(1 - chance))


def smooth_process(a):
    covariance = jnp.exp(-(np.subtract.outer(X, X) ** 2) / (1 + a**2))
    return -jnp.log(jnp.linalg.cholesky(covariance).diagonal()).sum()


OVERFLOWS = [
    lambda a: jnp.log1p(jnp.exp(a)) - jnp.exp(a),
    lambda a: norm.logpdf(1.0, 0.0, jnp.exp(a)),
    lambda a: stats.gamma.logpdf(2.0, jnp.exp(a)),
    by_hand,
    smooth_process,
    in_a_loop(lambda a, x: a * x - x),
]
FAULTS = [
    lambda a: -jnp.log(a),
    lambda a: dist.Poisson(a).log_prob(3),
    lambda a: jnp.where(a > 900, jnp.nan, 0.0),
    lambda a: 0 * jnp.log(jnp.maximum(a, 0)),
    lambda a: jnp.exp(a) - jnp.exp(a) + 0 * jnp.log(a + 100),
    lambda a: jnp.linalg.cholesky(jnp.array([[1e3, a], [a, 1e3]])).sum(),
    in_a_loop(lambda a, x: jnp.tanh(x + jnp.sqrt(a))),
]


@pytest.mark.parametrize("function", OVERFLOWS + FAULTS)
def test_overflow_under_a_vague_prior_is_told_from_a_fault(function):
    density = density_of(of_function(function, dist.Normal(0.0, 1000.0), 1.0))
    random = np.random.default_rng(0)
    assert np.isnan(density.evaluate(density.prior_draws(256, random)).log_likelihood).any()
    if function in OVERFLOWS:
        require_no_fault_in_the_prior(density, random)
        return
    with pytest.raises(ValueError, match="the model is nan"):
        require_no_fault_in_the_prior(density, random)
