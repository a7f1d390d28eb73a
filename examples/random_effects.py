"""Successes in many groups, each with a random effect that a quadrature integrates out."""

import jax
import numpy as np
from jax.nn import log_sigmoid
from numpyro.distributions import HalfNormal, Normal
from scipy.special import expit

import likelihood_engine as le

TRUTH = {"base": -0.5, "dose_effect": 1.0, "spread": 0.8}


def model(params, sample):
    """``effect`` is a node of the quadrature, and the other columns belong to the group."""
    odds = params["base"] + params["dose_effect"] * sample["dose"]
    odds += params["spread"] * sample["effect"]
    return sample["successes"] * log_sigmoid(odds) + sample["failures"] * log_sigmoid(-odds)


def fit(groups=300):
    random = np.random.default_rng(0)
    dose, effect = random.normal(size=(2, groups))
    odds = TRUTH["base"] + TRUTH["dose_effect"] * dose + TRUTH["spread"] * effect
    successes = random.binomial(12, expit(odds))

    # The weights are those of a standard normal, so the model leaves that density out.
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    events = le.Events(
        [{"effect": nodes}] * groups,
        log_ref_prior=0.0,
        log_weights=[np.log(weights)] * groups,
        event_data={"dose": dose, "successes": successes, "failures": 12 - successes},
        exact=True,
    )
    prior = {"base": Normal(0.0, 2.0), "dose_effect": Normal(0.0, 2.0), "spread": HalfNormal(1.0)}
    posterior = le.Posterior(le.Likelihood(model, events, TRUTH), prior)
    return le.sample(posterior, key=jax.random.key(0), draws=500)


if __name__ == "__main__":
    print(fit()["posterior"].median(), f"The truth is {TRUTH}.", sep="\n")
