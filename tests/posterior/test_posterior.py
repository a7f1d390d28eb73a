from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Bernoulli, Dirichlet, Normal, Uniform
from oracle import PARAMS, assert_close, gaussian_reference, likelihood, ragged
from scipy import stats

import likelihood_engine as le

KEY, TABLES = jax.random.key(0), ragged([20, 30])


def test_density_with_a_dependent_prior():
    prior = {"sigma": Uniform(1.0, 3.0), "mu": lambda p: Uniform(0.0, p["sigma"])}
    posterior, x = le.Posterior(likelihood(TABLES), prior), np.array([0.4, -1.0])
    u = stats.norm.cdf(x)
    params = {"sigma": 1 + 2 * u[0], "mu": (1 + 2 * u[0]) * u[1]}
    expected = gaussian_reference(TABLES, params) + stats.norm.logpdf(x).sum()
    assert_close([posterior.logpdf(x, posterior.data), -posterior.potential_fn(x)], [expected] * 2)
    assert_close(posterior.to_params(x), params)
    assert posterior.to_params(np.zeros((3, 5, 2)))["mu"].shape == (3, 5)


def test_a_prior_of_another_structure_with_arrays_and_fixed_values():
    class Params(NamedTuple):
        weights: jax.Array
        means: jax.Array
        scale: float

    built = likelihood(TABLES, lambda p, x: p.scale * x, Params(np.ones(3), np.ones(3), 1.0))
    posterior = le.Posterior(built, Params(Dirichlet(np.ones(3)), Normal(0.0, 1.0), 2.0))
    assert posterior.dim == 5
    assert_close(posterior.to_params(np.zeros(5)), Params(np.ones(3) / 3, np.zeros(3), 2.0))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"mu": Normal()}, "prior lacks 'sigma'"),
        ({"mu": Normal(), "sigm": 1.0}, "unknown name 'sigm'.*Did you mean 'sigma'"),
        ({"mu": Normal(), "sigma": (1, 2)}, "prior of 'sigma' is"),
        ({"mu": Normal(np.zeros(3)), "sigma": 1.0}, "prior of 'mu' has shape"),
        ({"mu": Bernoulli(0.5), "sigma": 1.0}, "'mu' is discrete"),
        ({"mu": lambda p: Normal(p["sigma"]), "sigma": 1.0}, "'sigma', which is not an earlier"),
        (PARAMS, "fixes every parameter"),
    ],
)
def test_bad_priors(prior, message):
    with pytest.raises((TypeError, ValueError), match=message):
        le.Posterior(likelihood(TABLES), prior)


def test_starts_are_found_where_almost_no_prior_draw_passes():
    built = likelihood(ragged([200] * 5), max_variance=0.02)
    posterior = le.Posterior(built, {"mu": Uniform(-3000.0, 3000.0), "sigma": Uniform(0.1, 2.0)})
    starts = posterior.initial(KEY, 6)
    assert len(np.unique(starts[:, 0])) == 6
    assert all(
        built.diagnostics(p).variance <= 0.02 for p in le.unstack(posterior.to_params(starts))
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            lambda a, x: jnp.where(x < a, 0.0, -jnp.inf),
            {},
            "no sample has weight in the events '1'",
        ),
        (
            lambda a, x: 9 * (1 + a) * x,
            {"max_variance": 0.1},
            "above the limit.*0.5 from event '1'",
        ),
        (lambda a, x: jnp.where(x > 99, jnp.sqrt(a - 9), 0.0), {}, "finite gradient in 'params'"),
    ],
)
def test_the_culprit_is_named_where_there_is_no_start(model, options, message):
    built = likelihood([[0.0], [5.0, 7.0]], model, 0.5, **options)
    with pytest.raises(ValueError, match=message):
        le.Posterior(built, Uniform(0.0, 1.0)).initial(KEY, 2)
