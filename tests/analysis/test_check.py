import jax
import jax.numpy as jnp
import pytest
from numpyro.distributions import Uniform
from oracle import gaussian, likelihood, ragged

import likelihood_engine as le

KEY = jax.random.key(0)


def test_a_hard_edge_is_told_from_smooth_parameters():
    def model(p, x):
        return gaussian(p, x) + jnp.where(x < p["top"], 0, -jnp.inf)

    prior = {"mu": Uniform(-2.0, 2.0), "sigma": Uniform(0.5, 3.0), "top": Uniform(1.0, 2.0)}
    posterior = le.Posterior(
        likelihood(ragged([100] * 20), model, dict.fromkeys(prior, 1.0)), prior
    )
    outcome = le.analysis.check(posterior, key=KEY)
    (warning,) = [finding for finding in outcome.findings if finding.level != "ok"]
    assert outcome.can_start
    assert "finite difference in 'top'. " in warning.message
    assert "ms, with" in str(outcome)
    assert {
        f.level for f in le.analysis.check(posterior, key=KEY, hard_edges=["top"]).findings
    } == {"ok"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda a, x: a * jnp.log(x), "Event '1': the model is nan at sample 2 (value = -3."),
        (
            lambda a, x: jnp.where(x > 5 + a, 0.0, -jnp.inf),
            "no support in over 95% of the prior: '1'",
        ),
    ],
)
def test_faults_stop_the_run(model, message):
    outcome = le.analysis.check(
        le.Posterior(likelihood([[7.0], [1.0, 2.0, -3.0]], model, 1.0), Uniform(0.1, 1.0)), key=KEY
    )
    assert not outcome.can_start
    assert any(message in finding.message and finding.remedy for finding in outcome.findings)
