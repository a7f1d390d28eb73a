"""A robust regression on plain rows."""

import jax
import numpy as np
from jax.scipy import stats
from numpyro.distributions import HalfNormal, Normal

import likelihood_engine as le

TRUTH = {"slopes": np.array([1.5, -0.7, 0.0]), "intercept": 2.0, "scale": 0.5}


def model(params, row):
    mean = params["intercept"] + row["x"] @ params["slopes"]
    return stats.t.logpdf(row["y"], 4, mean, params["scale"])


def fit(count=20_000):
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 3))
    y = TRUTH["intercept"] + x @ TRUTH["slopes"] + TRUTH["scale"] * random.standard_t(4, count)

    likelihood = le.Likelihood(model, le.Rows({"x": x, "y": y}), TRUTH)
    prior = {"slopes": Normal(0.0, 5.0), "intercept": Normal(0.0, 5.0), "scale": HalfNormal(2.0)}
    return le.sample(le.Posterior(likelihood, prior), key=jax.random.key(0), draws=500)


if __name__ == "__main__":
    print(fit()["posterior"].median(["chain", "draw"]), f"The truth is {TRUTH}.", sep="\n")
