"""A prior's coordinates cover the support of the distribution that was built, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import distributions as dist
from numpyro.distributions import transforms
from oracle import assert_close
from problems import X, prior_of, shifted_exponential
from scipy import stats

import likelihood_engine as le

Affine, Transformed = transforms.AffineTransform, dist.TransformedDistribution
HALVES = dist.Categorical(np.array([0.5, 0.5]))


@pytest.mark.parametrize(
    ("law", "exact"),
    [
        (Transformed(dist.Exponential(1.0), Affine(10.0, 1.0)), stats.expon(10)),
        (Transformed(dist.Exponential(1.0), Affine(2.0, -1.0)), stats.weibull_max(1, 2)),
        (Transformed(dist.Beta(2.0, 3.0), Affine(5.0, 4.0)), stats.beta(2, 3, 5, 4)),
        (
            Transformed(dist.Uniform(0.0, 2.0), transforms.ExpTransform()),
            stats.loguniform(1, np.e**2),
        ),
        (Transformed(dist.LogNormal(0.0, 0.5), Affine(3.0, 1.0)), stats.lognorm(0.5, 3)),
        (
            Transformed(
                dist.Normal(),
                transforms.ComposeTransform([transforms.ExpTransform(), Affine(3.0, 1.0)]),
            ),
            stats.lognorm(1, 3),
        ),
        (
            dist.MixtureGeneral(HALVES, [dist.Uniform(0.0, 1.0), dist.Uniform(1.0, 2.0)]),
            stats.uniform(0, 2),
        ),
        (dist.TruncatedNormal(0.0, 1.0, low=1.0, high=np.inf), stats.truncnorm(1, np.inf)),
    ],
)
def test_the_coordinates_carry_all_of_the_distribution(law, exact):
    prior = prior_of(1.0, law)
    grid = np.linspace(-20, 20, 8001)[:, None] + 1e-3
    values, log_density = map(np.asarray, jax.jit(jax.vmap(prior.constrain))(grid))
    low, high = exact.support()
    assert low <= values.min() and values.max() <= high
    mass = 0.005 * np.exp(np.nan_to_num(log_density, nan=-np.inf))
    assert_close([mass.sum(), mass @ values], [1, exact.mean()], 1e-3)
    tried = np.array([low - 0.5 if low > -np.inf else high + 0.5, exact.ppf(0.7)])
    x, terms = jax.jit(jax.vmap(prior.unconstrain))({"params": tried})
    assert_close(terms[:, 0], exact.logpdf(tried))
    assert_close(prior.constrain(x[1])[0], tried[1])


def test_arrays_and_bounds_that_depend_on_other_parameters():
    entries = {
        "low": dist.Normal(),
        "above": lambda p: Transformed(dist.Exponential(1.0), Affine(p["low"], 1.0)),
        "shares": Transformed(dist.Dirichlet(np.ones(3)), Affine(0.0, 5.0)),
    }
    prior = prior_of({"low": 0.0, "above": np.zeros(2), "shares": np.ones(3)}, entries)
    x = np.random.default_rng(0).normal(0, 3, (50, prior.size))
    values, log_density = jax.jit(jax.vmap(prior.constrain))(x)
    assert (values["above"] > values["low"][:, None]).all() and jnp.isfinite(log_density).all()
    assert_close(values["shares"].sum(axis=1), 5.0)


def test_no_draw_diverges_under_a_shifted_exponential():
    result = le.sample(shifted_exponential(), key=jax.random.key(0), draws=500, progress=False)
    mean, sd = 10 + X.mean() - 1 / 12, 12**-0.5
    exact = stats.truncnorm((10 - mean) / sd, np.inf, mean, sd)
    assert not result["sample_stats"]["diverging"].any()
    assert abs(result["posterior"]["mu"].mean() - exact.mean()) < 0.15 * exact.std()
