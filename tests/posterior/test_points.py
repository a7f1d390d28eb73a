"""What nested samplers and optimisers ask of a prior, against SciPy."""

import jax
import numpy as np
import pytest
from numpyro import distributions as dist
from oracle import assert_close
from problems import of_function, with_selection
from scipy import stats

import likelihood_engine as le

KEY, U = jax.random.key(0), np.array([1e-4, 0.03, 0.5, 0.77, 0.999])


def flat(prior, example=0.0):
    return of_function(lambda _: 0.0, prior, example)


class OnlyADensity(dist.Distribution):
    support = dist.constraints.real

    def log_prob(self, value):
        return dist.Logistic(1e4, 0.1).log_prob(value)


def test_scalar_priors_with_and_without_an_inverse_of_their_own():
    laws = {
        "a": (dist.LogUniform(1.0, 9.0), stats.loguniform(1, 9)),
        "b": (dist.Beta(0.5, 3.0), stats.beta(0.5, 3)),
        "c": (dist.Gamma(2.0, 1e-3), stats.gamma(2, scale=1e3)),
        "d": (dist.StudentT(3.0, 5.0, 2.0), stats.t(3, 5, 2)),
        "e": (dist.TruncatedNormal(0.0, 1.0, low=1.0), stats.truncnorm(1, np.inf)),
        "f": (dist.VonMises(0.0, 2.0), stats.vonmises(2.0)),
        "g": (OnlyADensity(), stats.logistic(1e4, 0.1)),
    }
    posterior = flat({name: law for name, (law, _) in laws.items()}, dict.fromkeys(laws, 0.0))
    params = posterior.from_unit_cube(np.tile(U[:, None], len(laws)))
    for name, (_, peer) in laws.items():
        np.testing.assert_allclose(peer.cdf(params[name]), U, atol=2e-6 if name in "fg" else 1e-9)
    expected = sum(peer.logpdf(params[name]) for name, (_, peer) in laws.items())
    assert_close(posterior.log_prior(params), expected)
    assert_close(posterior.to_params(posterior.from_params(params)), params)


@pytest.mark.slow
def test_the_cube_gives_the_moments_of_multivariate_priors():
    concentration, covariance = np.array([1.0, 2.0, 5.0]), np.array([[4.0, -1.0], [-1.0, 1.0]])
    prior = {
        "d": dist.Dirichlet(concentration),
        "m": dist.MultivariateNormal(1.0, covariance),
        "r": dist.LKJ(4, 2.0),
    }
    posterior = flat(prior, {"d": np.ones(3), "m": np.ones(2), "r": np.eye(4)})
    drawn = posterior.from_unit_cube(stats.qmc.Sobol(posterior.dim, seed=0).random(1024))
    assert_close(np.cov(drawn["d"].T), stats.dirichlet(concentration).cov(), 3e-4)
    assert_close(np.cov(drawn["m"].T), covariance, 0.02)
    assert_close(np.var(drawn["r"], axis=0), (1 - np.eye(4)) / 7, 0.006)


@pytest.mark.parametrize("prior", [le.gw.gwtc3_prior(), le.gw.gwtc4_prior()])
@pytest.mark.slow
def test_the_shipped_priors_cube_and_draws_agree(prior):
    posterior = flat(prior, dict.fromkeys(prior, 0.0))
    mapped = posterior.from_unit_cube(np.random.default_rng(0).uniform(size=(2000, posterior.dim)))
    drawn = posterior.sample_prior(KEY, 2000)
    assert min(stats.ks_2samp(mapped[name], drawn[name]).pvalue for name in prior) > 1e-4
    assert np.ptp(posterior.log_prior(mapped)) < 1e-6  # Both are uniform over their regions.


def test_a_dependent_prior_outside_its_support_and_under_transformations():
    prior = {"top": dist.Uniform(1.0, 3.0), "x": lambda p: dist.Uniform(0.0, p["top"]), "c": 1.0}
    posterior = flat(prior, dict.fromkeys(prior, 0.0))
    values = posterior.log_prior(
        {"top": np.array([2.0, 2.0, -1.0]), "x": np.array([1.0, 2.5, 1.0])}
    )
    assert_close(values, np.array([np.log(0.25), -np.inf, -np.inf]))
    assert_close(
        jax.jit(jax.grad(lambda top: posterior.log_prior({"top": top, "x": 1.0})))(2.0), -0.5
    )
    assert_close(
        jax.jit(posterior.from_unit_cube)(np.array([0.5, 0.25])), {"top": 2, "x": 0.5, "c": 1}
    )


def test_what_cannot_be_done_is_said():
    improper = flat(dist.ImproperUniform(dist.constraints.positive, (), ()))
    for action, message in [
        (lambda: improper.sample_prior(KEY, 3), "'params' cannot be drawn from"),
        (lambda: improper.from_unit_cube([0.5]), "'params', ImproperUniform has no inverse"),
        (lambda: improper.from_unit_cube([1.5]), r"outside \[0, 1\]"),
        (lambda: improper.from_unit_cube([0.5, 0.5]), "Give 1 numbers"),
        (lambda: improper.from_params(-1.0), "'params' is -1.0, where its prior is zero"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


@pytest.mark.slow
def test_nautilus_drives_the_likelihood_as_the_manual_says():
    nautilus = pytest.importorskip("nautilus")
    posterior, expected = with_selection(poisson=True)

    @jax.jit
    def log_likelihood(likelihood, u):
        return jax.vmap(likelihood)(posterior.from_unit_cube(u))

    sampler = nautilus.Sampler(
        lambda u: u,
        lambda u: np.asarray(log_likelihood(posterior.likelihood, u)),
        n_dim=posterior.dim,
        vectorized=True,
        n_live=300,
        n_networks=0,
        seed=0,
    )
    sampler.run(n_eff=3000)
    assert abs(sampler.log_z - expected) < 0.06
