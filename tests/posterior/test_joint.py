"""Several likelihoods, plain factors and hyperparameters, under each sampler."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import Normal
from oracle import assert_close, mesh
from scipy import stats

import likelihood_engine as le

A, B = np.random.default_rng(0).normal([[0.5], [1.5]], 1, (2, 12))
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore::likelihood_engine.ConvergenceWarning")


def joint(centre=1.0):
    """A linear model: rows about mu, events about mu + gap, and a measurement of the gap."""
    rows = le.Likelihood(lambda p, y: norm.logpdf(y, p["mu"]), le.Rows(A), {"mu": 0.0})
    events = le.Events(
        [{"effect": NODES}] * 12,
        log_ref_prior=0.0,
        log_weights=[np.log(WEIGHTS)] * 12,
        event_data={"y": B},
        exact=True,
    )
    survey = le.Likelihood(
        lambda p, s: norm.logpdf(s["y"], p["mu"] + p["gap"] + 0.75 * s["effect"]),
        events,
        {"mu": 0.0, "gap": 0.0},
        selection=lambda p: 0.0 * p["mu"],
        mesh=mesh(2),
    )
    factors = {"lab": rows, "survey": survey, "gauge": lambda p: norm.logpdf(centre, p["gap"], 0.5)}
    prior = {"mu": lambda p: Normal(p["level"], 1.0), "gap": Normal(0.0, 1.0)}
    return le.Posterior(factors, prior, hyperparameters={"level": Normal(0.0, 2.0)})


def closed_form():
    """The posterior of (level, mu, gap), and the log evidence."""
    prior = np.array([[4, 4, 0], [4, 5, 0], [0, 0, 1.0]])
    design = np.repeat([[0, 1, 0], [0, 1, 1], [0, 0, 1]], [12, 12, 1], axis=0)
    total = design @ prior @ design.T + np.diag(np.repeat([1, 1.25**2, 0.25], [12, 12, 1]))
    gain, y = prior @ design.T @ np.linalg.inv(total), np.concatenate([A, B, [1.0]])
    spread = np.sqrt(np.diag(prior - gain @ design @ prior))
    return gain @ y, spread, stats.multivariate_normal(cov=total).logpdf(y)


@pytest.fixture(scope="module")
def posterior():
    return joint()


def test_the_density_is_the_product(posterior):
    at = {"level": 0.2, "mu": 0.4, "gap": 0.9}
    value = stats.norm.logpdf(A, 0.4).sum() + stats.norm.logpdf(B, 1.3, 1.25).sum()
    value += stats.norm.logpdf(1.0, 0.9, 0.5)
    log_prior = stats.norm.logpdf([0.2, 0.4, 0.9], [0, 0.2, 0], [2, 1, 1]).sum()
    assert_close((posterior.log_likelihood(at), posterior.log_prior(at)), (value, log_prior))
    x = posterior.from_params(at)
    assert_close(posterior.to_params(x), at)
    for each in (posterior, pickle.loads(pickle.dumps(posterior))):
        assert_close(jax.jit(each.logpdf)(x, each.data), value + log_prior)
    best = le.maximise(posterior, key=KEY).params
    assert_close(np.array([best[name] for name in at]), closed_form()[0], 1e-5)


@pytest.mark.parametrize(
    "sampler", ["smc", le.NUTS(warmup=150), le.FlowMC(warmup=150, training_steps=20, flow_layers=1)]
)
@pytest.mark.slow
def test_each_sampler_finds_the_closed_form(posterior, sampler):
    result = le.sample(posterior, sampler=sampler, key=KEY, draws=400, progress=False)
    mean, spread, log_evidence = closed_form()
    draws = np.array([result["posterior"][name].values.ravel() for name in ("level", "mu", "gap")])
    assert (abs(draws.mean(axis=1) - mean) < 0.15 * spread).all()
    np.testing.assert_allclose(draws.std(axis=1), spread, rtol=0.12)
    assert (
        abs(le.evidence(posterior, result, key=KEY, draws=1000).log_evidence - log_evidence) < 0.1
    )
    assert_close(result["log_likelihood"]["lab"].values[0, 0], stats.norm.logpdf(A, draws[1, 0]))
    assert result["log_likelihood"]["survey"].dims == ("chain", "draw", "survey_event")
    assert "rate_survey" in result["posterior"] and "rate_lab" not in result["posterior"]
    names = "total_log_likelihood_lab", "total_log_likelihood_survey", "log_factor_gauge"
    parts = sum(result["sample_stats"][name].values for name in names)
    assert_close(parts, result["sample_stats"]["total_log_likelihood"].values)


@pytest.mark.slow
def test_check_restart_and_report(posterior, tmp_path):
    checked = le.analysis.check(posterior, key=KEY)
    assert {finding.level for finding in checked.findings} == {"ok"}
    assert repr(checked).count("agrees with the plain model") == 2
    options = {"sampler": le.NUTS(warmup=150), "key": KEY, "progress": False}
    le.sample(posterior, output=tmp_path, draws=10, **options)
    result = le.sample(posterior, output=tmp_path, draws=40, **options)
    assert result["posterior"].equals(le.sample(posterior, draws=40, **options)["posterior"])
    with pytest.raises(ValueError, match="the factor 'gauge' has changed"):
        le.sample(joint(centre=1.1), output=tmp_path, draws=50, **options)
    stored = le.io.read_result(tmp_path / "posterior.nc")
    le.analysis.write_report(stored, tmp_path / "page.html", likelihood=posterior.likelihood)
    page = (tmp_path / "page.html").read_text()
    for words in (
        "Rows: lab",
        "Events: survey",
        "Rows have no population",
        "each event has its own",
    ):
        assert words in page


class Line(NamedTuple):
    mu: float


def test_hyperparameters_beside_parameters_that_are_no_dict():
    built = le.Likelihood(lambda p, y: norm.logpdf(y, p.mu), le.Rows(A), Line(0.0))
    prior = Line(lambda p: Normal(p["level"].sum(), 1.0))
    posterior = le.Posterior([built], prior, hyperparameters={"level": Normal(jnp.zeros(2), 1.0)})
    params = posterior.to_params(np.array([0.1, 0.2, 0.7]))
    assert_close(params, {"level": np.array([0.1, 0.2]), "params": Line(0.7)})
    assert_close(posterior.log_likelihood(params), stats.norm.logpdf(A, 0.7).sum())
    assert list(posterior.likelihood) == ["likelihood_0"]


def test_each_likelihood_keeps_its_own_limit_and_is_blamed_by_name():
    events = le.Events([[0.0, 30.0]], log_ref_prior=0.0)
    loose, tight = (
        le.Likelihood(lambda p, x: x + p["a"], events, {"a": 0.0}, max_variance=x)
        for x in (0.6, 0.4)
    )
    assert le.Posterior([loose, loose], {"a": Normal(0.0, 1.0)}).initial(KEY, 1).shape == (1, 1)
    with pytest.raises(ValueError, match=r"in 'tight', the variance is 0\.5, above the limit"):
        le.Posterior({"loose": loose, "tight": tight}, {"a": Normal(0.0, 1.0)}).initial(KEY, 1)


@pytest.mark.parametrize(
    ("others", "hyperparameters", "message"),
    [
        ([3.0], None, "'factor_1' is a float"),
        ([lambda p: p["level"]], {"level": Normal(0.0, 1.0)}, "'factor_1' asks for 'level'"),
        ([], {"mu": Normal(0.0, 1.0)}, "cannot be named 'mu'"),
        ([{"mu": np.zeros(2)}], None, "'mu' differs in shape"),
    ],
)
def test_bad_products_are_explained(others, hyperparameters, message):
    def built(example):
        return le.Likelihood(lambda p, y: y * jnp.sum(p["mu"]), le.Rows(A), example)

    factors = [built(x) if isinstance(x, dict) else x for x in [{"mu": 0.0}, *others]]
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        le.Posterior(factors, {"mu": Normal(0.0, 1.0)}, hyperparameters=hyperparameters)
