"""Small problems whose posteriors are known in closed form."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro.distributions import (
    Dirichlet,
    Exponential,
    Gamma,
    Normal,
    Pareto,
    Poisson,
    TransformedDistribution,
    Uniform,
    transforms,
)
from oracle import PARAMS, gaussian, gaussian_numpy, likelihood
from scipy import stats
from scipy.special import gammaln

import likelihood_engine as le
from likelihood_engine._data.params import Structure
from likelihood_engine._inference.protocol import Draws
from likelihood_engine._inference.result import build_result
from likelihood_engine._posterior import Prior, density_of
from likelihood_engine._posterior.entries import Entries

X = np.random.default_rng(1).normal(1.0, 1.0, 12)
# With a N(0, 2) prior and unit noise.
MEAN, SD = X.sum() / 12.25, 12.25**-0.5


def location(p, x):
    return -0.5 * (x - p["mu"]) ** 2


def normal_mean(x=X, model=location, prior=None, **options):
    built = likelihood(np.repeat(x[:, None], 8, axis=1), model, {"mu": 0.0}, **options)
    return le.Posterior(built, {"mu": prior or Normal(0.0, 2.0)})


def with_hard_edge(**options):
    """The same mean, and the top of a uniform whose posterior is Pareto(0.9, 14)."""

    def model(p, s):
        return location(p, s["x"]) + jnp.where(s["y"] <= p["top"], -jnp.log(p["top"]), -jnp.inf)

    tables = [{"x": [x], "y": [y]} for x, y in zip(X, np.linspace(0.1, 0.9, 12))]
    built = likelihood(tables, model, {"mu": 0.0, "top": 1.0}, **options)
    return le.Posterior(built, {"mu": Normal(0.0, 2.0), "top": Pareto(0.1, 2.0)})


def of_function(log_likelihood, prior, example, **options):
    """The posterior of any function of the parameters, as one event of one sample."""
    built = likelihood([[0.0]], lambda p, x: log_likelihood(p) + x, example, **options)
    return le.Posterior(built, prior)


def with_selection(poisson):
    """A unit normal population, seen with probability exp(x), and its log evidence.

    Then xi = exp(mu + 1/2), so what is detected is normal about mu + 1. With a Gamma(3, 2) prior
    on the expected number of detections, the Poisson form gains a closed factor.
    """

    def model(p, x):
        log_rate = jnp.log(p["count"]) - p["mu"] - 0.5 if poisson else 0.0
        return location(p, x) + log_rate

    example = {"mu": 0.0} | ({"count": 1.0} if poisson else {})
    selection = (lambda p: jnp.log(p["count"])) if poisson else (lambda p: p["mu"] + 0.5)
    built = likelihood(X[:, None], model, example, selection=selection, poisson=poisson)
    prior = {"mu": Normal(0.0, 2.0)} | ({"count": Gamma(3.0, 2.0)} if poisson else {})
    of_shape = stats.multivariate_normal(np.ones(12), np.eye(12) + 4).logpdf(X)
    of_count = 3 * np.log(2) + gammaln(15) - gammaln(3) - 15 * np.log(3) if poisson else 0.0
    return le.Posterior(built, prior), of_shape + 6 * np.log(2 * np.pi) - X.sum() + of_count


def assert_normal_mean(draws):
    assert abs(np.mean(draws) - MEAN) < 0.2 * SD
    assert abs(np.std(draws) / SD - 1) < 0.15


def assert_follows(draws, law):
    """Under the right law the ranks' first three moments vanish, to within their own errors."""
    ranks = 2 * law.cdf(np.asarray(draws)) - 1
    for polynomial in map(np.polynomial.Legendre.basis, (1, 2, 3)):
        values = polynomial(ranks)
        error = values.std() / np.sqrt(array_stats.ess(values, method="mean"))
        assert abs(values.mean()) < 4 * error < 0.06


def shifted_exponential():
    """The mean of X + 10, under a prior that starts at 10."""
    prior = TransformedDistribution(Exponential(1.0), transforms.AffineTransform(10.0, 1.0))
    return normal_mean(X + 10, prior=prior)


def curved_ridge():
    """No mixture fits it well."""

    def ridge(p):
        return -0.5 * jnp.sum(p["a"] ** 2 + ((p["b"] - p["a"] ** 2) / 0.1) ** 2)

    prior = {"a": Uniform(-5.0, 5.0), "b": Uniform(-2.0, 25.0)}
    return of_function(ridge, prior, {"a": np.zeros(2), "b": np.zeros(2)})


def bounded_mean():
    """The mean under a uniform prior that cuts its posterior near the middle."""
    return normal_mean(prior=Uniform(1.2, 3.0))


def joint():
    """Events with data of their own and injections, beside rows and a plain factor."""
    events = le.Events(
        [{"x": X[:5]}, {"x": X[5:]}], log_ref_prior=0.0, event_data={"k": [1.0, 2.0]}
    )
    found = le.Injections({"x": X, "k": np.ones(12)}, log_ref_prior=0.0, total=2000)
    sky = le.Likelihood(
        lambda p, s: s["k"] * location(p, s["x"]), events, {"mu": 0.0}, selection=found
    )
    parts = {"it's sky": sky, "lab": le.Likelihood(location, le.Rows(X), {"mu": 0.0})}
    return le.Posterior(parts | {"gauge": lambda p: -(p["mu"] ** 2)}, {"mu": Uniform(-3.0, 3.0)})


COUNTS = np.random.default_rng(2).poisson(3.0, (4, 3))


def counts_in_two_plates():
    def model():
        rate = numpyro.sample("rate", Gamma(2.0, 1.0))
        with numpyro.plate("trap", 4, dim=-2), numpyro.plate("night", 3, dim=-1):
            numpyro.sample("count", Poisson(rate), obs=COUNTS)

    return le.Posterior.from_numpyro(model)


def sparse_shares():
    """Much of the empty category's posterior is within rounding of zero."""

    def counted(p):
        return 30 * jnp.log(p["shares"][0]) + 5 * jnp.log(p["shares"][1])

    return of_function(counted, {"shares": Dirichlet(np.full(3, 0.05))}, {"shares": np.ones(3) / 3})


SOURCES = [x + 0.3 * i for i, x in enumerate(np.random.default_rng(5).normal(0, 0.7, (6, 3000)))]
FOUND = np.random.default_rng(6).normal(1, 1.5, 6000)
PRIOR = {"mu": Uniform(-2.0, 3.0), "sigma": Uniform(0.3, 2.0)}


def many_samples(events=None, **options):
    """Six events and some injections, of which a subset can drop nine tenths."""
    found = le.Injections(FOUND, log_ref_prior=stats.norm.logpdf(FOUND, 0, 2), total=9000)
    events = events or le.Events(SOURCES, log_ref_prior=0.0)
    built = le.Likelihood(gaussian, events, PARAMS, selection=found, **options)
    return le.Posterior(built, PRIOR)


@functools.cache
def many_samples_on_a_grid(limit=np.inf):
    """The log evidence, each parameter's mean and width, and the prior's share within the limit."""
    steps = (np.arange(90) + 0.5) / 90
    grid = np.reshape(np.meshgrid(-2 + 5 * steps, 0.3 + 1.7 * steps), (2, -1))

    def terms(samples, log_prior, count):
        logs = gaussian_numpy({"mu": grid[0, :, None], "sigma": grid[1, :, None]}, samples)
        weights = np.exp(logs - log_prior)
        total = weights.sum(axis=1)
        return np.stack([np.log(total / count), (weights**2).sum(axis=1) / total**2 - 1 / count])

    events = sum(terms(x, 0, len(x)) for x in SOURCES)
    values, variances = events + [[-6], [36]] * terms(FOUND, stats.norm.logpdf(FOUND, 0, 2), 9000)
    weights = np.exp(values) * (variances <= limit)
    means = grid @ weights / weights.sum()
    widths = np.sqrt((grid - means[:, None]) ** 2 @ weights / weights.sum())
    return np.log(weights.mean()), means, widths, np.mean(variances <= limit)


def result_at(posterior, params):
    """As if a chain had drawn those."""
    x = np.asarray(posterior.from_params(params))
    drawn = Draws(x[:, None], {"lp": density_of(posterior).evaluate(x).log_density[:, None]}, {})
    settings = json.dumps(density_of(posterior).likelihood.settings())
    return build_result(density_of(posterior), drawn, [0], {"settings": settings})


def prior_of(example, entries):
    structure = Structure.of(example)
    return Prior(structure, Entries(structure, entries))
