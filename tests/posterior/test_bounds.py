"""A prior keeps its mass, however near to a bound that lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import distributions as dist
from oracle import assert_close
from problems import of_function, prior_of, sparse_shares
from scipy import stats
from scipy.special import betaln, gammaln

import likelihood_engine as le

OPTIONS = {"key": jax.random.key(0), "progress": False}
SPARSE = dist.Beta(0.05, 0.05)
LAWS = {
    "beta": SPARSE,
    "lopsided beta": dist.Beta(0.002, 3.0),
    "gamma": dist.Gamma(0.001, 0.001),
    "inverse gamma": dist.InverseGamma(0.001, 0.001),
    "log normal": dist.LogNormal(0.0, 1000.0),
    "weibull": dist.Weibull(1.0, 0.02),
    "pareto": dist.Pareto(2.0, 0.002),
    "scaled": dist.TransformedDistribution(SPARSE, dist.transforms.AffineTransform(10.0, 3.0)),
    "mixture": dist.MixtureSameFamily(
        dist.Categorical(np.array([0.3, 0.7])), dist.Beta(np.array([0.05, 2.0]), 0.05)
    ),
    "dirichlet": dist.Dirichlet(np.array([0.05, 0.02])),
    "correlation": dist.LKJCholesky(2, 0.05),
}


@pytest.mark.parametrize("name", LAWS)
def test_the_coordinate_has_all_the_mass_and_the_draws_follow_it(name):
    prior = prior_of(np.zeros(LAWS[name].shape()), LAWS[name])
    x = np.sinh(np.linspace(-11, 11, 40_001))
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda x: prior.constrain(x)[1])))
    logs, slopes = both(x[:, None])
    below = np.cumsum(np.exp(logs) * np.gradient(x))
    assert abs(below[-1] - 1) < 2e-3
    assert np.isfinite(slopes[logs > -30]).all()
    draws = jax.jit(jax.vmap(prior.draw))(jax.random.split(OPTIONS["key"], 4000))[:, 0]
    assert stats.kstest(draws, lambda y: np.interp(y, x, below)).statistic < 0.03


@pytest.mark.parametrize(
    "law",
    [
        dist.Dirichlet(np.array([[0.5, 2, 3, 1], [1, 1, 4, 0.2]])),
        dist.LKJCholesky(4, 1.5),
        dist.LKJ(3, 0.7),
        dist.Gamma(2.0, 3.0).expand([3]).to_event(1),
    ],
    ids=type,
)
def test_away_from_the_bounds_the_density_is_numpyros(law):
    prior = prior_of(np.zeros(law.shape()), law)
    x, transform = np.random.default_rng(0).normal(size=prior.size), dist.biject_to(law.support)
    value = transform(free := x.reshape(transform.inverse_shape(law.shape())))
    expected = law.log_prob(value).sum() + transform.log_abs_det_jacobian(free, value).sum()
    assert_close(prior.constrain(x), (value, expected))


def successes():
    return of_function(lambda p: 20 * jnp.log(p["p"]), {"p": SPARSE}, {"p": 0.5})


def no_counts():
    return of_function(lambda p: -10 * p["rate"], {"rate": LAWS["gamma"]}, {"rate": 1.0})


EVIDENCES = {
    sparse_shares: gammaln([30.05, 5.05, 0.15]).sum() - gammaln([35.15, 0.05, 0.05]).sum(),
    successes: betaln(20.05, 0.05) - betaln(0.05, 0.05),
    no_counts: 0.001 * np.log(0.001 / 10.001),
}


@pytest.mark.parametrize("problem", EVIDENCES)
def test_the_evidence_from_particles_and_from_their_stored_draws(problem, tmp_path):
    result = le.sample(posterior := problem(), sampler="smc", output=tmp_path, **OPTIONS)
    assert abs(result.attrs["log_evidence"] - EVIDENCES[problem]) < 0.03
    stored = le.io.read_result(tmp_path / "posterior.nc")
    bridged = le.evidence(posterior, stored, key=OPTIONS["key"])
    assert abs(bridged.log_evidence - EVIDENCES[problem]) < 0.03


def test_nuts_gives_each_half_of_a_sparse_beta_its_share():
    posterior = of_function(lambda p: 0 * p["p"], {"p": SPARSE}, {"p": 0.5})
    # With so many draws the share's standard error is 0.0035.
    drawn = le.sample(posterior, draws=40_000, **OPTIONS)["posterior"]["p"].values
    assert abs(np.mean(drawn > 0.5) - 0.5) < 0.015
