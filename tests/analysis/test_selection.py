"""The rate of any model, the columns of a reference prior, and the reach of the injections."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpyro.distributions import Uniform
from oracle import mesh
from problems import result_at

import likelihood_engine as le
from likelihood_engine import analysis
from likelihood_engine._inference.diagnostics import concerns

RANDOM = np.random.default_rng(0)
SCALES = {"a": np.linspace(0.8, 1.2, 40)}


def between(x, low, high):
    return jnp.where((x > low) & (x < high), 0.0, -jnp.inf)


def rates_of(model, shape=(), **options):
    """Over what they would be if the model's integral were 1."""
    found = le.Injections(RANDOM.uniform(0.05, 0.95, (300, *shape)), log_ref_prior=0.0, total=900)
    events = le.Events(RANDOM.uniform(0.2, 0.8, (5, 20, *shape)), log_ref_prior=0.0)
    options = {"selection": found, "mesh": mesh(1)} | options
    built = le.Likelihood(lambda p, x: model(p["a"], x), events, {"a": 1.0}, **options)
    result = result_at(le.Posterior(built, {"a": Uniform(0.5, 2.0)}), SCALES)
    rate, log_xi = result["posterior"]["rate"], result["sample_stats"]["log_selection"]
    counts = np.random.default_rng([0]).gamma(5, size=40)
    return np.ravel(rate * np.exp(log_xi)) / counts, rate.attrs


@pytest.mark.parametrize(
    ("model", "shape", "integral"),
    [
        (lambda a, x: -0.5 * (x / a) ** 2, (), lambda a: a * (2 * np.pi) ** 0.5),
        (lambda a, x: -jnp.log1p((x / a) ** 2), (), lambda a: a * np.pi),
        (lambda a, x: (a - 1.4) * jnp.log(x) + between(x, 0, 1), (), lambda a: 1 / (a - 0.4)),
        (
            lambda a, x: -2.5 * a * jnp.log1p(x) + between(x, 0, np.inf),
            (),
            lambda a: 1 / (2.5 * a - 1),
        ),
        (lambda a, x: stats.norm.logpdf(x, 0.5 * a, 0.01) + 3, (), lambda a: np.e**3),
        (lambda a, x: -jnp.abs(x).sum() / a, (5,), lambda a: (2 * a) ** 5),
        (
            lambda a, x: -0.5 * (x[0] / a) ** 2 - 50 * (x[1] - x[0]) ** 2,
            (2,),
            lambda a: 0.2 * np.pi * a,
        ),
    ],
)
def test_the_rate_is_the_number_of_sources_whatever_the_models_integral(model, shape, integral):
    found, attrs = rates_of(model, shape)
    np.testing.assert_allclose(found, integral(SCALES["a"]), 0.01)
    assert attrs["units"] == "per unit of the injections' time"


@pytest.mark.parametrize(
    "model",
    [
        lambda a, x: stats.cauchy.logpdf(x, 0, a),
        lambda a, x: stats.beta.logpdf(x, a / 2, a / 2),
        lambda a, x: stats.gamma.logpdf(x, a / 2, scale=30),
    ],
)
def test_a_normalised_models_rate_has_no_error_of_integration(model):
    found, attrs = rates_of(model)
    np.testing.assert_allclose(found, 1, 1e-12)
    assert "units" in attrs


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda a, x: -a * jnp.log(x), {}),
        (lambda a, x: -(a + 0.2) * jnp.log(x) + between(x, 0, 1), {}),
        (lambda a, x: a * jnp.tanh(x), {}),
        (lambda a, x: -0.5 * (x / a) ** 2, {"selection": lambda p: -p["a"]}),
    ],
)
def test_a_rate_whose_unit_is_not_known_claims_none(model, options):
    found, attrs = rates_of(model, **options)
    np.testing.assert_allclose(found, 1, 1e-12)
    assert "units" not in attrs and "factor" in attrs["description"]


def test_a_model_that_leaves_out_a_column_of_the_reference_prior_is_given_the_line_it_lacks():
    table = {"mass": RANDOM.uniform(1, 2, 500), "tilt": RANDOM.uniform(-1, 1, 500)}
    options = {"log_ref_prior": -np.log(2), "ref_prior_columns": ["mass", "tilt"]}
    events, found = le.Events([table], **options), le.Injections(table, total=500, **options)

    def model(p, sample):
        return stats.uniform.logpdf(sample["mass"], 1, p)

    for given in (events, le.Events([table], log_ref_prior=0.0)):
        with pytest.raises(ValueError, match="density in 'tilt' too") as refusal:
            le.Likelihood(model, given, 1.0, selection=found)
    line = str(refusal.value).rpartition(": ")[2]
    mended = eval(f"lambda p, sample: model(p, sample) {line}", locals() | vars(stats))
    built = le.Likelihood(mended, events, 1.0, selection=found)
    assert abs(built.diagnostics(1.0).log_selection) < 1e-12
    with pytest.raises(ValueError, match=r"'tlit', which the samples lack. Did you mean 'tilt'"):
        le.Events([table], log_ref_prior=0.0, ref_prior_columns=["tlit"])


def reaching(chance, top, samples_end=130):
    """An even population up to ``top``, and injections up to 100 that are found by that chance."""
    random = np.random.default_rng(1)
    made = random.uniform(0, 100, 20_000)
    table = {"mass": made[random.random(len(made)) < chance(made)]}
    found = le.Injections(table, log_ref_prior=-np.log(100), total=len(made))
    tables = [{"mass": random.uniform(0, samples_end, 500)} for _ in range(20)]
    built = le.Likelihood(
        lambda p, s: between(s["mass"], 0, p["top"]) - jnp.log(p["top"]),
        le.Events(tables, log_ref_prior=0.0),
        {"top": top},
        selection=found,
        mesh=mesh(1),
    )
    posterior = le.Posterior(built, {"top": Uniform(top - 1, top + 1)})
    return posterior, concerns(result_at(posterior, {"top": np.full(3, top)}), [])


def test_a_population_beyond_the_injections_stops_the_check_and_fails_the_verdict():
    posterior, (concern,) = reaching(lambda mass: 0.5, 150.0)
    assert "above 100 in column 'mass'" in concern and "End the model" in concern
    at_stake = float(concern.partition("about ")[2].split()[0])
    assert abs(at_stake / (20 * np.log(1.5)) - 1) < 0.25
    outcome = analysis.check(posterior, key=jax.random.key(0))
    assert not outcome.can_start and "above 100 in column 'mass'" in repr(outcome)


@pytest.mark.parametrize(
    ("chance", "top", "samples_end"),
    [
        (lambda mass: 0.5, 99.0, 130),
        (lambda mass: np.exp(-mass / 8), 150.0, 130),
        (lambda mass: np.clip(1 - mass / 70, 0, 1) ** 2, 150.0, 130),
        (lambda mass: 0.5, 150.0, 100),
    ],
    ids=["within", "fading", "horizon", "the column's own bound"],
)
def test_no_alarm_where_nothing_is_missing(chance, top, samples_end):
    assert not [x for x in reaching(chance, top, samples_end)[1] if "injections end" in x]


def test_every_use_of_a_result_refuses_another_likelihood_unless_that_is_meant(tmp_path):
    table = {"redshift": RANDOM.uniform(0.1, 1, 200)}
    events = le.Events([table], log_ref_prior=0.0)
    found = le.Injections({"redshift": RANDOM.uniform(0, 1, 200)}, log_ref_prior=0.0, total=500)
    own, other = (
        le.Likelihood(
            lambda p, s, width=width: stats.norm.logpdf(s["redshift"], p["a"], width),
            events,
            {"a": 1.0},
            selection=found,
        )
        for width in (0.5, 0.1)
    )
    result = result_at(le.Posterior(own, {"a": Uniform(0.5, 2.0)}), SCALES)
    uses = [
        analysis.reweighted_samples,
        analysis.variance_advice,
        analysis.population_curves,
        analysis.monte_carlo_error,
        lambda *pair: analysis.joint_density(*pair, "redshift", "mass"),
        lambda *pair: analysis.conditional_density(*pair, "redshift", given={}),
        lambda *pair: analysis.predictive_check(*pair, key=jax.random.key(0)),
        lambda *pair: le.gw.merger_rates(*pair, redshift=0.2),
        lambda x, result: analysis.write_report(result, tmp_path / "page.html", likelihood=x),
        lambda x, result: le.gw.write_popsummary(result, tmp_path / "file.h5", likelihood=x),
    ]
    for use in uses:
        with pytest.raises(ValueError, match="came from another likelihood"):
            use(other, result)
    (event,) = analysis.reweighted_samples(other, result, other_likelihood=True).values()
    weights = np.exp(-50 * (table["redshift"] - SCALES["a"][:, None]) ** 2)
    np.testing.assert_allclose(event.weights, (weights / weights.sum(1, keepdims=True)).mean(0))
