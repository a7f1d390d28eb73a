import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import (
    PARAMS,
    assert_close,
    finite_gradient,
    gaussian,
    gaussian_numpy,
    likelihood,
    mesh,
    ragged,
    reference,
    terms,
)

import likelihood_engine as le


def power(a, x):
    return a * jnp.log(x)


@pytest.mark.parametrize(
    ("seed", "data", "chains", "time", "budget", "as_gpu"),
    [(0, 3, 1, None, 12_000, False), (1, 4, 2, 2.5, None, False), (1, 4, 2, 2.5, None, True)],
)
def test_random_catalogues_match_numpy(request, kernel, seed, data, chains, time, budget, as_gpu):
    if as_gpu:
        request.getfixturevalue("planned_as_for_a_gpu")
    random = np.random.default_rng(seed)
    counts = [*random.integers(1, 40, 60), 900, *random.integers(1, 9, 30)]
    tables, found = ragged(counts, seed), random.normal(0, 2, 700)
    priors, drawn = [random.normal(0, 0.3, n) for n in counts], -(found**2) / 8
    names = [f"event {random.integers(1e9)}" for _ in counts]

    def expected(p):
        weights = [gaussian_numpy(p, x) - prior for x, prior in zip(tables, priors)]
        return reference(weights, gaussian_numpy(p, found) - drawn, 2000, time, taper_from=0.5)

    built = le.Likelihood(
        gaussian,
        le.Events(dict(zip(names, tables)), log_ref_prior=priors),
        PARAMS,
        selection=le.Injections(found, log_ref_prior=drawn, total=2000, time=time or 1.0),
        poisson=time is not None,
        max_variance=0.5,
        taper=True,
        mesh=mesh(data, chains),
        memory_budget=budget,
        kernel=kernel,
    )
    assert built.kernel == kernel
    points = [PARAMS, {"mu": -1.0, "sigma": 0.15}, {"mu": 0.0, "sigma": 3.0}]
    both = jax.jit(jax.vmap(lambda p: (jax.value_and_grad(built)(p), built.diagnostics(p))))
    for p, ((value, gradient), parts) in zip(points, le.unstack(both(le.stack(points)))):
        assert expected(p)[1] > 0.5
        assert_close((value, parts.variance), expected(p))
        assert_close(gradient, finite_gradient(lambda q: expected(q)[0], p, 1e-5), 1e-7)
        by_event = np.array([terms(gaussian_numpy(p, x) - r) for x, r in zip(tables, priors)]).T
        assert_close(
            [parts.event_log_likelihood, parts.event_variance, parts.event_n_eff], [*by_event]
        )
        log_xi, _, n_eff = terms(gaussian_numpy(p, found) - drawn, 2000)
        assert_close([parts.log_selection, parts.selection_n_eff], [log_xi, n_eff])
        assert parts.names == tuple(names)


def test_workers_that_begin_and_end_anywhere_in_an_event(planned_as_for_a_gpu):
    counts = [*np.random.default_rng(2).integers(1, 30, 40), 2000, 3, 700]
    # Rising weights make each worker raise its shift again and again.
    tables = [np.sort(x) for x in ragged(counts)]
    point, built = {"mu": 3.0, "sigma": 0.1}, likelihood(tables, gaussian, mesh=mesh(1))
    expected = lambda p: reference([gaussian_numpy(p, x) for x in tables])[0]  # noqa: E731
    assert_close(
        jax.value_and_grad(built)(point), (expected(point), finite_gradient(expected, point, 1e-5))
    )


def test_padded_rows():
    events = le.Events.from_padded(np.array([[1, 2, 3, 4], [4, 5, 6, np.nan]]), log_ref_prior=0.0)
    assert events.counts.tolist() == [4, 3]
    assert_close(le.Likelihood(power, events, 1.0)(1.0), np.log(2.5) + np.log(5))


@pytest.mark.parametrize(
    ("counts", "devices"),
    [*[([1, 2, 3, 4, 5], n) for n in (1, 2, 4, 8)], ([3, 3, 3], 2), ([5], 4), ([1, 1], 8)],
)
def test_unit_weights_give_zero(counts, devices):
    built = likelihood(ragged(counts), lambda p, x: 0.0, mesh=mesh(devices))
    assert_close(built(PARAMS), 0, 1e-14)


def test_two_small_events():
    value, gradient = jax.value_and_grad(likelihood([[2.0], [2.0, 4.0]], power, 1.0))(1.0)
    assert_close([value, gradient], [1.791759, 1.848392], 1e-6)


@pytest.mark.parametrize("devices", [3, 8])
def test_gradient_does_not_scale_with_the_devices(devices):
    built = likelihood(np.arange(4.0)[:, None], lambda a, x: a * x, 1.0, mesh=mesh(devices))
    assert_close(jax.value_and_grad(built)(0.7), (4.2, 6.0))


@pytest.mark.parametrize("poisson", [False, True])
def test_selection_variance(poisson):
    # 5,000 equal weights out of 10,000 give v_sel = 1e-4, and xi = 1/2.
    found = le.Injections(np.ones(5000), log_ref_prior=0.0, total=10_000, time=200.0)
    parts = likelihood(np.ones((100, 1)), power, 1.0, selection=found, poisson=poisson).diagnostics(
        1.0
    )
    assert_close(
        [parts.variance, parts.log_likelihood], [1.0, -100 if poisson else 100 * np.log(2)]
    )


def test_variance_cut():
    # An event with one live sample of two has a variance of 1/2.
    tables = [[0.0, float(edge)] for edge in range(1, 11)]
    built = likelihood(tables, lambda a, x: jnp.where(x <= a, 0.0, -jnp.inf), 1.0, max_variance=4)
    parts = jax.vmap(built.diagnostics)(jnp.array([4.0, 0.0]))
    assert_close(parts.variance, np.array([3.0, 5.0]))
    assert_close(parts.log_likelihood, np.array([6 * np.log(0.5), -np.inf]))


def test_float32_with_weights_far_outside_its_range(kernel):
    tables = [x + 40 for x in ragged([50, 300, 7])]
    expected = lambda p: reference([gaussian_numpy(p, x) for x in tables])[0]  # noqa: E731
    with jax.enable_x64(False):
        built = likelihood(tables, gaussian, mesh=mesh(2), kernel=kernel)
        value, gradient = jax.value_and_grad(built)(PARAMS)
    assert value.dtype == np.float32
    assert_close((value, gradient), (expected(PARAMS), finite_gradient(expected, PARAMS)), 1e-5)
    with pytest.raises(TypeError, match="jax_enable_x64 has changed"):
        built(PARAMS)


def test_float32_does_not_drift_over_many_events():
    with jax.enable_x64(False):
        value = likelihood(np.ones((50_000, 1)), lambda a, x: a * x, 1.0, mesh=mesh(1))(0.1)
    assert_close(value, 5000, 1e-6)
