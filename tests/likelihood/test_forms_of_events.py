"""Weights, exact sums, event data and event terms, alone and together."""

import functools
import pickle

import forms
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from forms import ALL, POINT, build
from jax.scipy.stats import norm
from numpyro.distributions import Uniform
from oracle import assert_close, flat_gradient, mesh
from scipy import stats

import likelihood_engine as le
from likelihood_engine._engine.reduce.two_sweeps import TwoSweeps


@pytest.mark.parametrize(
    ("case", "devices"),
    [
        ({"weighted": True, "form": "marginalised"}, (5, 1)),
        ({"weighted": True, "limit": 0.05}, (1, 1)),
        ({"weighted": True, "exact": True, "form": "poisson", "limit": 1e-4}, (2, 1)),
        ({"with_data": True, "form": "marginalised", "limit": 0.05}, (3, 1)),
        ({**ALL, "form": "marginalised", "limit": 0.01}, (4, 2)),
        ({"with_data": True, "with_term": True, "form": "poisson", "limit": 0.01}, (8, 1)),
    ],
    ids=lambda x: "-".join(map(str, x)),
)
def test_values_variances_and_gradients_match_numpy(case, devices, kernel):
    built, expected = (
        build(**case, mesh=mesh(*devices), kernel=kernel),
        functools.partial(forms.expected, **case),
    )
    points = [POINT, POINT | {"mu": -0.5, "sigma": 1.4}, POINT | {"share": 0.2}]
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(built)))(le.stack(points))
    assert_close(values, np.array([expected(p)[0] for p in points]))
    for p, gradient in zip(points, le.unstack(gradients)):
        assert_close(gradient, flat_gradient(lambda p: expected(p)[0], p), 1e-6)
    d, (value, variance, terms, variances) = built.diagnostics(POINT), expected(POINT)
    assert variance > case.get("limit", 0)
    assert_close((d.log_likelihood, d.variance, d.event_variance), (value, variance, variances))
    if case.get("with_term"):
        assert_close(d.event_term, terms)


@pytest.mark.slow
def test_all_together_under_transformations_and_a_pickle():
    case = {**ALL, "form": "marginalised", "limit": 0.01}
    built = build(**case, mesh=mesh(3), memory_budget=60_000)

    def along(mu, function=built):
        return function(POINT | {"mu": mu})

    def plain(mu):
        return along(mu, lambda p: forms.expected(p, **case)[0])

    grid = np.linspace(-1, 1, 35).reshape(5, 7)
    scanned = jax.lax.map(jax.vmap(along), grid)
    assert_close(scanned, np.vectorize(plain)(grid))
    assert_close(
        jax.hessian(along)(0.3), (plain(0.3001) - 2 * plain(0.3) + plain(0.2999)) / 1e-8, 1e-5
    )
    assert_close(pickle.loads(pickle.dumps(built))(POINT), plain(0.3))


def one(tables, **options):
    given = {
        key: options.pop(key) for key in ("log_weights", "event_data", "exact") if key in options
    }
    events = le.Events(tables, log_ref_prior=0.0, **given)
    return le.Likelihood(options.pop("model", lambda a, x: a * x), events, 1.0, **options)


def test_the_known_small_cases(kernel):
    d = one([[0.0, 2, 5]], log_weights=[[np.log(9), 0, -np.inf]], kernel=kernel).diagnostics(1.0)
    assert_close((d.log_likelihood, d.variance), (0.494029, 0.246196), 1e-6)
    built = one(
        [[0.0, 1.0], [2.0]],
        event_data={"n": [1.0, 3.0]},
        event_term=lambda a, log_z, event: jnp.logaddexp(log_z, jnp.log(event["n"])),
        kernel=kernel,
    )
    found = *jax.value_and_grad(built)(1.0), built.diagnostics(1.0).variance
    assert_close(found, (3.391274, 1.897836, 0.045147), 1e-6)


@pytest.mark.filterwarnings("error")
def test_a_random_effect_by_quadrature_has_its_closed_form():
    (nodes, weights), y = np.polynomial.hermite_e.hermegauss(20), np.array([0.3, -1.0, 2.0])
    built = one(
        [{"effect": nodes}] * 3,
        model=lambda tau, s: norm.logpdf(s["y"], tau * s["effect"]),
        log_weights=[np.log(weights)] * 3,
        event_data={"y": y},
        exact=True,
        max_variance=1e-9,
    )
    d = built.diagnostics(0.5)
    assert_close(d.log_likelihood, stats.norm.logpdf(y, 0, np.hypot(1, 0.5)).sum(), 1e-10)
    assert d.variance == 0 and np.isinf(d.event_n_eff).all()


def test_a_sample_of_no_weight_adds_nothing_even_where_the_model_is_nan(kernel):
    options = {"log_weights": [[0.0, 1.0, -np.inf]], "model": lambda a, x: jnp.log(a * x)}
    built = one([[1.0, 2.0, -1.0]], kernel=kernel, **options)
    assert_close(jax.value_and_grad(built)(2.0), (np.log(2 * (1 + 2 * np.e) / (1 + np.e)), 0.5))


def test_an_event_without_weight_fails_only_if_its_term_does(kernel):
    def model(a, x):
        return jnp.where(x < 5, a * x, -jnp.inf)

    options = {
        "model": model,
        "kernel": kernel,
        "max_variance": 1.0,
        "taper": True,
        "mesh": mesh(8),
    }
    floored = one(
        [[1.0], [7.0, 8.0]], event_term=lambda a, z, _: jnp.logaddexp(a * z, a), **options
    )
    assert_close(jax.value_and_grad(floored)(1.0), (2 + np.log(2), 2.5))
    assert floored.diagnostics(1.0).variance == 0
    tempered = one([[1.0], [7.0, 8.0]], event_term=lambda a, z, _: a * z, **options)
    assert jax.value_and_grad(tempered)(1.0) == (-np.inf, 0)


def test_a_selection_model_and_a_selection_with_its_variance():
    found = le.Injections({"d": [1.0, 3.0]}, log_ref_prior=0.0, total=4)
    built = one([[1.0], [2.0]], selection=found, selection_model=lambda a, s: jnp.log(a * s["d"]))
    assert_close(jax.value_and_grad(built)(2.0), (6 - 2 * np.log(2), 2.0))
    assert_close(built.diagnostics(2.0).variance, 4 * (10 / 16 - 1 / 4))
    noisy = one([[1.0], [2.0]], selection=lambda a: (a, a**2 / 4), max_variance=3.0, taper=True)
    assert_close(jax.value_and_grad(noisy)(2.0), (2.0 - 100, 1.0 - 800))
    assert np.isnan(one([[1.0]], selection=lambda a: (a, -a))(1.0))


def test_parameters_of_an_events_own_need_no_gradient_vector_for_each_event(kernel):
    random, count = np.random.default_rng(0), 10_000
    x, means = random.normal(size=(count, 8)), random.normal(size=count)
    order = random.permutation(count)
    events = le.Events.from_padded({"x": x}, log_ref_prior=0.0, event_data={"own": order})
    built = le.Likelihood(
        lambda means, s: -0.5 * (s["x"] - means[s["own"]]) ** 2,
        events,
        means,
        kernel=kernel,
        mesh=mesh(3),
    )
    deviations = x - means[order, None]
    weights = np.exp(-0.5 * deviations**2)
    assert_close(jax.grad(built)(means)[order], (weights * deviations).sum(1) / weights.sum(1))
    assert isinstance(built._core._program.engine.reductions[0][1], TwoSweeps)
    (index,) = (x for x in built._core._inputs.placed[0].stored if x.dtype == np.int64)
    assert index.size < count + 3  # It is stored for each event, and not for each sample.


@pytest.mark.parametrize("count", [3, 1200])
def test_every_way_of_making_events_takes_weights_and_data(count):
    random, names = np.random.default_rng(0), [f"e{i}" for i in range(count)]
    x, log_u, y = (
        random.normal(size=(count, 4)),
        random.normal(size=(count, 4)),
        random.normal(size=count),
    )
    log_u[0, 3] = -np.inf
    tables = [{"x": a, "log_weight": b} for a, b in zip(x, log_u)]
    padded = {"x": x.copy()}
    padded["x"][0, 3] = np.nan
    shuffled = pd.DataFrame({"y": y}, index=names).iloc[::-1]
    shared = {"log_ref_prior": 0.0, "names": names}
    u = np.exp(log_u)
    expected = np.log((u * np.exp(x * y[:, None])).sum(1) / u.sum(1)).sum()
    for events in [
        le.Events(tables, log_weights="log_weight", event_data={"y": y}, **shared),
        le.Events(tables, log_weights=lambda t: t["log_weight"], event_data=shuffled, **shared),
        le.Events.from_padded(
            padded, log_weights=log_u, event_data=shuffled.reset_index(), **shared
        ),
        le.Events.lazy(
            [4] * count,
            lambda i, start, stop: {name: v[start:stop] for name, v in tables[i].items()},
            log_weights="log_weight",
            event_data=shuffled.to_dict("index"),
            **shared,
        ),
    ]:
        built = le.Likelihood(lambda a, s: a * s["x"] * s["y"], events, 1.0, mesh=mesh(2))
        assert_close(built(1.0), expected)


@pytest.mark.parametrize("count", [2, 1200])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "log_weights is nan at sample 1"),
        ([np.inf, 1], "inf at sample 0"),
        ([0, 0], "every sample"),
    ],
)
def test_bad_weights_are_refused_by_event(count, weights, message):
    tables = [{"x": [0.0, 1.0], "weight": x} for x in [[1, 1]] * (count - 1) + [weights]]
    options = {"log_ref_prior": 0.0, "log_weights": lambda t: np.log(t["weight"])}
    with pytest.raises(ValueError, match=f"Event '{count - 1}'.*{message}"):
        le.Events(tables, **options)
    lazy = le.Events.lazy(
        [2] * count, lambda i, a, b: {n: v[a:b] for n, v in tables[i].items()}, **options
    )
    with pytest.raises(ValueError, match=f"Event '{count - 1}'.*{message}"):
        le.Likelihood(lambda a, s: a * s["x"], lazy, 1.0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"y": [1.0]}, {}, "2 events, but event_data has 1 rows"),
        ({"event": ["a", "c"], "y": [1, 2]}, {}, "no row for the events 'b'"),
        ({"event": ["a", "b", "b"], "y": [1, 2, 3]}, {}, "several rows for 'b'"),
        ({"id": ["A", "B"], "y": [1, 2]}, {}, "none of it is an event's name"),
        ({"y": [1.0, np.nan]}, {}, "'y' is nan for event 'b'"),
        ({"x": [1, 2], "y": [1, 2]}, {}, "both have 'x'"),
        (
            {"y": [1, 2]},
            {"selection": le.Injections({"x": [1.0]}, log_ref_prior=0, total=2)},
            "selection_model",
        ),
        (
            {"y": [1, 2]},
            {"event_term": lambda a, z, event: event["z"]},
            "'z', which event_data lacks",
        ),
        ({"y": [1, 2]}, {"selection_model": lambda a, s: a}, "weighs injections"),
    ],
)
def test_bad_event_data_is_explained(data, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        events = le.Events(
            {"a": {"x": [1.0]}, "b": {"x": [2.0]}}, log_ref_prior=0.0, event_data=data
        )
        le.Likelihood(lambda a, s: a * s["x"] * s["y"], events, 1.0, **options)


def test_a_column_of_weights_is_not_ignored_in_silence(recwarn):
    tables = [{"x": [1.0, 2.0], "weight": [1.0, 3.0]}]
    one(tables, model=lambda a, s: a * s["x"] * s["weight"])
    one(tables, model=lambda a, s: a * s["x"], log_weights=0.0)
    assert not recwarn.list
    with pytest.raises(ValueError, match=r"Event '0' has a column 'weight'.*log_weights="):
        one(tables, model=lambda a, s: a * s["x"])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_injections_weights_are_used_or_refused(is_lazy):
    table = {"x": np.array([1.0, 2.0]), "weights": np.array([1.0, 3.0])}

    def built(**options):
        options |= {"log_ref_prior": 0.0, "total": np.array([90]), "time": np.array([0.5])}
        found = le.Injections(table, **options)
        if is_lazy:
            found = le.Injections.lazy(
                2, lambda a, b: {n: x[a:b] for n, x in table.items()}, **options
            )
        assert (found.total, found.time) == (90, 0.5)
        events = le.Events([{"x": [0.0]}], log_ref_prior=0.0)
        return le.Likelihood(lambda a, s: a * s["x"], events, 1.0, selection=found)

    with pytest.raises(ValueError, match="injection set has a column 'weights'"):
        built()
    assert_close(built(log_weights=0.0)(1.0), -np.log((np.e + np.e**2) / 90))
    weighted = built(log_weights=lambda table: np.log(table["weights"]))
    assert_close(weighted(1.0), -np.log((np.e + 3 * np.e**2) / 90))


@pytest.mark.slow
def test_all_together_through_check_a_restart_and_the_report(tmp_path):
    built = build(**ALL, form="marginalised", limit=5.0, mesh=mesh(2))
    posterior = le.Posterior(built, POINT | {"mu": Uniform(-1.0, 1.0), "share": Uniform(0.1, 0.9)})
    options = {"key": jax.random.key(0), "sampler": le.SMC(particles=256), "progress": False}
    checked = le.analysis.check(posterior, key=options["key"])
    assert checked.can_start and "agrees with the plain model" in repr(checked)
    le.sample(posterior, draws=50, output=tmp_path, **options)
    result = le.sample(posterior, draws=100, output=tmp_path, **options)
    at = POINT | {name: result["posterior"][name].values[0, 0] for name in ("mu", "share")}
    terms = forms.expected(at, **ALL, form="marginalised")[2]
    assert_close(result["log_likelihood"]["events"].values[0, 0], terms)
    weights = le.analysis.reweighted_samples(built, result, draws=3)["1"].weights
    assert_close((weights.sum(), weights[1::5].sum()), (1, 0))
    le.analysis.write_report(result, tmp_path / "report.html", likelihood=built)
    assert "There is no predictive check" in (tmp_path / "report.html").read_text()
