"""A catalogue in which some events are noise, whose share is inferred with the population."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from numpyro.distributions import Uniform

import likelihood_engine as le

TRUTH = {"mu": 30.0, "sigma": 5.0, "noise_share": 0.25}
ERROR, NOISE_MEAN, NOISE_WIDTH = 3.0, 50.0, 20.0


def model(params, sample):
    return norm.logpdf(sample["mass"], params["mu"], params["sigma"])


def signal_or_noise(params, log_z, event):
    share = params["noise_share"]
    return jnp.logaddexp(jnp.log1p(-share) + log_z, jnp.log(share) + event["log_noise"])


def fit(count=400):
    random = np.random.default_rng(0)
    signals = random.normal(random.normal(TRUTH["mu"], TRUTH["sigma"], count), ERROR)
    noise = random.normal(NOISE_MEAN, NOISE_WIDTH, count)
    measured = np.where(random.uniform(size=count) < TRUTH["noise_share"], noise, signals)

    # Under a flat reference prior, Z is the density of the measurement if the event is a signal.
    # The noise's density of the same measurement is known, and is stored once for each event.
    events = le.Events(
        [{"mass": random.normal(mass, ERROR, 500)} for mass in measured],
        log_ref_prior=0.0,
        event_data={"log_noise": norm.logpdf(measured, NOISE_MEAN, NOISE_WIDTH)},
    )
    likelihood = le.Likelihood(model, events, TRUTH, event_term=signal_or_noise)
    prior = {"mu": Uniform(20, 40), "sigma": Uniform(2, 12), "noise_share": Uniform(0, 1)}
    return le.sample(le.Posterior(likelihood, prior), key=jax.random.key(0), draws=500)


if __name__ == "__main__":
    print(fit()["posterior"].median(), f"The truth is {TRUTH}.", sep="\n")
