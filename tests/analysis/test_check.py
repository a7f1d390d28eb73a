import jax
import jax.numpy as jnp
import pytest
from numpyro.distributions import Uniform
from oracle import gaussian, likelihood, ragged

import likelihood_engine as le
from likelihood_engine._engine.llvm.lowering import rules
from likelihood_engine._engine.llvm.math import special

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
        (lambda a, x: a * jnp.log(x), "Event '1', sample 2 (value = -3.): the model is nan"),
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


def stops(model, after_the_build=lambda: None):
    built = likelihood(ragged([50, 9, 200]), model, 1.0)
    posterior = le.Posterior(built, Uniform(0.5, 2.0))
    after_the_build()
    return [x for x in le.analysis.check(posterior, key=KEY).findings if x.level == "stop"]


def test_a_wrong_value_in_the_compiled_loop_stops_the_run(monkeypatch):
    monkeypatch.setitem(rules.RULES, "tanh", rules.elementwise(lambda x: special.tanh(x * 1.001)))
    (stop,) = stops(lambda a, x: jnp.tanh(a * x) + 0.7311)
    assert "Event '0', sample 0: the engine's log weight is" in stop.message
    assert 'kernel="portable"' in stop.remedy


def test_a_wrong_gradient_in_the_compiled_loop_stops_the_run(monkeypatch):
    monkeypatch.setitem(rules.RULES, "cos", rules.elementwise(special.sin))
    (stop,) = stops(lambda a, x: jnp.sin(a * x) + 0.7312)
    assert "the engine's gradient in 'params'" in stop.message


def test_a_model_that_changed_after_the_build_stops_the_run():
    scale = [1.0]
    (stop,) = stops(lambda a, x: scale[0] * a * x, after_the_build=lambda: scale.insert(0, 2.0))
    assert "build the likelihood again" in stop.remedy


def test_a_clamped_index_is_no_disagreement():
    assert not stops(lambda a, x: (a * jnp.arange(3.0))[jnp.array([9, 1]) + (x > 0)].sum())
