"""Chains start well from vague priors, flat ones, and those whose draws are of no use."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from problems import X, assert_follows, likelihood, of_function
from scipy import optimize, stats

import likelihood_engine as le
from likelihood_engine._inference.mcmc.mass_matrix import MassMatrix
from likelihood_engine._inference.mcmc.mass_matrix_fit import fit_mass_matrix

pytestmark = pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def sample(posterior, seed=0, **options):
    return le.sample(posterior, key=jax.random.key(seed), progress=False, **options)["posterior"]


@pytest.mark.parametrize(
    ("prior", "scale"), [(dist.Normal(0.0, 2.5), 1), (dist.Normal(0.0, 1e3), 100), (FLAT, 1)]
)
def test_a_poisson_regression(prior, scale):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 25))
    y = random.poisson(np.exp(1 + x @ random.normal(0, 0.15, 25)))
    x = np.c_[np.ones(300), x]

    def model():
        slopes = numpyro.sample("slopes", prior.expand([26]))
        numpyro.sample("y", dist.Poisson(jnp.exp(scale * x @ slopes)), obs=y)

    def loss(b):
        return np.exp(x @ b).sum() - y @ x @ b, x.T @ (np.exp(x @ b) - y)

    best = optimize.minimize(loss, np.zeros(26), jac=True).x
    widths = np.diag(np.linalg.inv(x.T * np.exp(x @ best) @ x)) ** 0.5
    posterior = le.Posterior.from_numpyro(model)
    for seed in range(3):
        drawn = scale * sample(posterior, seed, draws=400)["slopes"].values
        assert (abs(drawn.mean(axis=(0, 1)) - best) < 0.35 * widths).all()
        np.testing.assert_allclose(drawn.std(axis=(0, 1)), widths, 0.15)


def test_a_poisson_mixed_model_under_the_priors_of_bugs():
    random = np.random.default_rng(0)
    group, effects = np.repeat(np.arange(20), 10), random.normal(0, 0.7, 20)
    y = random.poisson(np.exp(2 + effects[group]))

    def model():
        level = numpyro.sample("level", dist.Normal(0.0, 1000.0))
        precision = numpyro.sample("precision", dist.Gamma(0.001, 0.001))
        own = numpyro.sample("own", dist.Normal(0.0, precision**-0.5).expand([20]))
        numpyro.sample("y", dist.Poisson(jnp.exp(level + own[group])), obs=y)

    posterior = le.Posterior.from_numpyro(model)
    for seed in range(3):
        drawn = sample(posterior, seed, draws=400)
        assert abs(drawn["level"].mean() - 2 - effects.mean()) < 0.1
        assert abs(drawn["precision"].median() ** -0.5 / effects.std() - 1) < 0.2


class Bumps(dist.Distribution):
    support = dist.constraints.real

    def log_prob(self, x):
        return jnp.logaddexp(-50 * (x + 1) ** 2, -50 * (x - 1.4) ** 2)

    def sample(self, key, sample_shape=()):
        return jnp.zeros(sample_shape)


def test_a_distribution_whose_draws_are_all_zero_shows_both_its_bumps():
    posterior = of_function(lambda p: 0 * p["x"], {"x": Bumps()}, {"x": 0.0})
    for seed in range(10):
        with warnings.catch_warnings(action="ignore"):
            assert 0 < np.mean(sample(posterior, seed, draws=20)["x"] > 0) < 1
    with pytest.raises(ValueError, match="'x' gives the same draw every time"):
        sample(posterior, sampler="smc")


def test_a_flat_prior_far_from_the_posterior():
    built = le.Likelihood(lambda mu, x: -0.5 * ((x - mu) / 1e3) ** 2, le.Rows(1e6 + 1e3 * X), 0.0)
    drawn = sample(le.Posterior(built, FLAT), draws=2000)["params"]
    assert_follows(drawn, stats.norm(1e6 + 1e3 * X.mean(), 1e3 / 12**0.5))


@pytest.mark.parametrize("seed", range(20))
def test_any_draws_and_gradients_give_a_metric(seed):
    random = np.random.default_rng(seed)
    size = random.choice([3, 25, 80])
    draws, gradients = random.normal(size=(2, 28, size)) * 10 ** random.uniform(
        -150, 150, (2, 28, 1)
    )
    mass_matrix = fit_mass_matrix(draws, gradients, MassMatrix.unit(size))
    assert np.isfinite(mass_matrix.whitened(np.ones((1, size)))).all()


@pytest.mark.parametrize("sampler", ["nuts", "hmc", pytest.param("flowmc", marks=pytest.mark.slow)])
def test_a_posterior_whose_only_parameter_is_a_hard_edge(sampler):
    def model(p, x):
        return jnp.where(x <= p["top"], -jnp.log(p["top"]), -jnp.inf)

    built = likelihood(np.linspace(5, 50, 20)[:, None], model, {"top": 60.0})
    posterior = le.Posterior(built, {"top": dist.Uniform(10.0, 200.0)})
    result = le.sample(
        posterior, sampler=sampler, key=jax.random.key(0), draws=2000, progress=False
    )
    assert_follows(result["posterior"]["top"], stats.pareto(19, scale=50))
    assert result["sample_stats"]["lp"].all()
