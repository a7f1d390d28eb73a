"""Small problems whose posteriors are known in closed form."""

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Normal, Pareto
from oracle import likelihood

import likelihood_engine as le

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


def assert_normal_mean(draws):
    assert abs(np.mean(draws) - MEAN) < 0.2 * SD
    assert abs(np.std(draws) / SD - 1) < 0.15
