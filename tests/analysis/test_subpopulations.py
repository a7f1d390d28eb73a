"""Two normal components in two columns, against plain NumPy."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import Uniform
from oracle import assert_close, finite_gradient, mesh, reference
from scipy import special, stats

import likelihood_engine as le
from likelihood_engine import analysis

PARAMS = {"share": 0.3, "mu": 2.0, "count": 5.0}
DRAWS = pd.DataFrame({"share": [0.3, 0.6, 0.1], "mu": [2.0, 1.5, 2.5], "count": [5.0, 6.0, 4.0]})
NAMES = "low", "<b>high</b>"
RANDOM = np.random.default_rng(0)


def table(count, x=1.0, spread=2.0):
    return {"x": RANDOM.normal(x, spread, count), "y": RANDOM.normal(0, 1.5, count)}


TABLES = [table(count, x, 0.5) for count, x in [(40, -1.0), (7, 0.9), (130, 3.0), (64, 1.2)]]
WEIGHTS = [RANDOM.normal(0, 0.5, len(each["x"])) for each in TABLES]
FOUND = table(900)
FOUND_PRIOR = stats.norm.logpdf(FOUND["x"], 0, 3) + stats.norm.logpdf(FOUND["y"], 0, 1.5)


def parts(p, s, xp=np, normal=stats.norm.logpdf):
    low = xp.log((1 - p["share"]) * p["count"]) + normal(s["x"], 0, 1) + normal(s["y"], 0, 1)
    high = xp.log(p["share"] * p["count"]) + normal(s["x"], p["mu"], 0.5) + normal(s["y"], 1, 0.7)
    return low, high


def model(p, s):
    return dict(zip(NAMES, parts(p, s, jnp, jax.scipy.stats.norm.logpdf)))


def built(**options):
    events = le.Events(TABLES, log_ref_prior=0.0, log_weights=WEIGHTS, names=[*"abcd"])
    found = le.Injections(FOUND, log_ref_prior=FOUND_PRIOR, total=2000, time=1.5)
    return le.Likelihood(model, events, PARAMS, selection=found, **options)


def shares_of_samples(s, log_weights):
    """(draws, components, samples), each draw's summing to 1."""
    logs = np.array([parts(p, s) for _, p in DRAWS.iterrows()]) + log_weights
    return special.softmax(logs, axis=(1, 2))


@pytest.fixture(scope="module")
def likelihood():
    return built(mesh=mesh(3))


@pytest.mark.parametrize(("poisson", "shape"), [(False, (1, 1)), (True, (4, 2))])
def test_the_likelihood_is_that_of_the_sum(kernel, poisson, shape):
    def expected(p):
        events = [
            np.logaddexp(*parts(p, s)) + special.log_softmax(w) + np.log(len(w))
            for s, w in zip(TABLES, WEIGHTS)
        ]
        found = np.logaddexp(*parts(p, FOUND)) - FOUND_PRIOR
        return reference(events, found, 2000, 1.5 if poisson else None)[0]

    ours = jax.value_and_grad(built(kernel=kernel, poisson=poisson, mesh=mesh(*shape)))(PARAMS)
    assert_close(ours, (expected(PARAMS), finite_gradient(expected, PARAMS)), 1e-7)


def test_membership_and_the_samples_of_one_component(likelihood, monkeypatch):
    # Then a piece ends within an event.
    monkeypatch.setattr("likelihood_engine._likelihood.components._WEIGHTS_IN_A_PIECE", 1)
    monkeypatch.setattr("likelihood_engine._likelihood.components._SHORTEST_PIECE", 100)
    expected = [shares_of_samples(*each).mean(axis=0) for each in zip(TABLES, WEIGHTS)]
    members = analysis.membership(likelihood, DRAWS)
    assert (list(members.index), tuple(members.columns)) == (list("abcd"), NAMES)
    assert_close(members.to_numpy(), np.array([each.sum(axis=1) for each in expected]))
    reweighted = analysis.reweighted_samples(likelihood, DRAWS, component=NAMES[1])
    for (_, weights), (_, high) in zip(reweighted.values(), expected):
        assert_close(weights, high / high.sum())


def test_the_shares_and_the_curves_add_up(likelihood):
    shares = analysis.component_shares(likelihood, DRAWS)
    np.testing.assert_allclose(shares["population"].sel(component=NAMES[1]), DRAWS["share"], 0.005)
    assert_close(shares["detections"].values, shares_of_samples(FOUND, -FOUND_PRIOR).sum(axis=2))

    options = {"derived": {"sum": lambda s: s["x"] + s["y"]}}
    whole, low, high = (
        analysis.population_curves(likelihood, DRAWS, component=name, **options)
        for name in (None, *NAMES)
    )
    for name, curve in whole.items():
        assert_close(low[name].density + high[name].density, curve.density)
    share, mu, count = DRAWS.to_numpy().T[..., None]
    x, density = high["x"]
    np.testing.assert_allclose(density, count * share * stats.norm.pdf(x, mu, 0.5), 0.01, 1e-6)
    x, density = high["sum"]
    expected = count * share * stats.norm.pdf(x, mu + 1, np.hypot(0.5, 0.7))
    np.testing.assert_allclose(density, expected, atol=0.03)


def test_rows_belong_to_components_too():
    rows = le.Likelihood(model, le.Rows(FOUND), PARAMS, mesh=mesh(1))
    expected = special.softmax([parts(p, FOUND) for _, p in DRAWS.iterrows()], axis=1).mean(axis=0)
    assert_close(analysis.membership(rows, DRAWS).to_numpy(), expected.T)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda x: {}, "Give each component a name"),
        (lambda x: {1: x}, "Give each component a name"),
        (lambda x: {"a": x, "b": jnp.stack([x, x])}, "component 'b'"),
    ],
)
def test_a_dict_that_is_not_of_components(returned, message):
    with pytest.raises((ValueError, TypeError), match=message):
        le.Likelihood(lambda p, x: returned(p * x), le.Rows([1.0]), 1.0)


def test_a_component_that_the_model_lacks(likelihood):
    with pytest.raises(ValueError, match=r"no component 'lo'.*'low'"):
        analysis.population_curves(likelihood, DRAWS, component="lo")
    with pytest.raises(ValueError, match="no components"):
        analysis.membership(le.Likelihood(lambda p, x: p * x, le.Rows([1.0]), 1.0), DRAWS)


@pytest.mark.slow
def test_a_joint_analysis_on_subsets_recovers_the_shares_of_a_mock(any_subset, tmp_path):
    random = np.random.default_rng(1)
    is_high = random.random(600) < 0.25
    measured = random.normal(np.where(is_high, 4.0, 0.0), np.hypot(1, 0.5))
    is_seen = random.random(600) < special.expit(measured - 2)
    samples = random.normal(measured[is_seen, None], 0.5, (is_seen.sum(), 1500))
    injected = random.uniform(-6, 10, 40_000)
    found = injected[random.random(40_000) < special.expit(random.normal(injected, 0.5) - 2)]

    def two(p, x):
        low = jnp.log1p(-p["share"]) + jax.scipy.stats.norm.logpdf(x)
        return {"low": low, NAMES[1]: jnp.log(p["share"]) + jax.scipy.stats.norm.logpdf(x, p["mu"])}

    sky = le.Likelihood(
        two,
        le.Events(list(samples), log_ref_prior=0.0),
        {"share": 0.5, "mu": 3.0},
        selection=le.Injections(found, log_ref_prior=-np.log(16), total=40_000),
        mesh=mesh(1),
    )
    both = {"sky": sky, "gauge": lambda p: -0.5 * (p["mu"] - 4) ** 2}
    posterior = le.Posterior(both, {"share": Uniform(0, 1), "mu": Uniform(1, 7)})
    result = le.sample(posterior, sampler="smc", key=jax.random.key(0), draws=200, progress=False)
    assert result.attrs["subset_calls"]

    analysis.write_numbers(result, tmp_path / "numbers", likelihood=posterior.likelihood)
    shares = json.loads((tmp_path / "numbers.json").read_text())["shares"]["sky"][NAMES[1]]
    assert abs(shares["population"]["median"] - 0.25) < 0.1
    assert abs(shares["detections"]["median"] - is_high[is_seen].mean()) < 0.05
    members = analysis.membership(sky, result)[NAMES[1]]
    assert np.mean((members > 0.5) == is_high[is_seen]) > 0.9
    analysis.write_report(result, tmp_path / "report.html", likelihood=posterior.likelihood)
    page = (tmp_path / "report.html").read_text()
    assert "Subpopulations: sky" in page and "&lt;b&gt;high" in page and "<b>" not in page
