import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from oracle import (
    PARAMS,
    assert_close,
    finite_gradient,
    gaussian_reference,
    likelihood,
    mesh,
    ragged,
    reference,
)
from scipy.special import softmax

import likelihood_engine as le

TABLES = ragged([5, 70, 1, 33])


def expected(params):
    return gaussian_reference(TABLES, params)


def at(mu):
    return PARAMS | {"mu": mu}


@pytest.fixture(scope="module")
def built():
    return likelihood(TABLES, mesh=mesh(2, chains=2))


def test_jit_and_parameters_on_one_device(built):
    assert_close(jax.jit(built)(PARAMS), expected(PARAMS))
    assert_close(built(jax.device_put(PARAMS, jax.devices()[-1])), expected(PARAMS))


def test_nested_vmap(built):
    mus, sigmas = jnp.linspace(-1, 1, 3), jnp.linspace(1, 2, 5)
    grid = jax.vmap(lambda m: jax.vmap(lambda s: built({"mu": m, "sigma": s}))(sigmas))(mus)
    assert_close(grid, np.array([[expected({"mu": m, "sigma": s}) for s in sigmas] for m in mus]))


def test_jvp_and_grad_of_vmap(built):
    _, tangent = jax.jvp(built, (PARAMS,), ({"mu": 1.0, "sigma": 0.0},))
    summed = jax.grad(lambda mus: jax.vmap(lambda m: built(at(m)))(mus).sum())(jnp.array([0.3]))
    assert_close([tangent, summed[0]], [finite_gradient(expected, PARAMS)["mu"]] * 2)


def test_hessian(built):
    second = {
        name: finite_gradient(lambda p, n=name: finite_gradient(expected, p, 1e-3)[n], PARAMS, 1e-3)
        for name in PARAMS
    }
    assert_close(jax.jit(jax.hessian(built))(PARAMS), second, 1e-7)


def test_grad_through_scan_with_the_likelihood_as_an_argument(built):
    def total(mu, built):
        return lax.scan(lambda sum_, x: (sum_ + built(at(mu + x)), None), 0.0, jnp.arange(2.0))[0]

    gradient = jax.jit(jax.grad(total))(0.3, built)
    assert_close(gradient, sum(finite_gradient(expected, at(mu))["mu"] for mu in (0.3, 1.3)))


def test_vmap_of_while_loop_that_carries_the_data(built):
    def walk(mu):
        step = lambda c: (c[0] + 1, c[1] + c[2](at(c[0])), c[2])  # noqa: E731
        return lax.while_loop(lambda c: c[0] < 2, step, (mu, 0.0, built))[1]

    totals = [expected(at(0.0)) + expected(at(1.0)), expected(at(1.5))]
    assert_close(jax.jit(jax.vmap(walk))(jnp.array([0.0, 1.5])), np.array(totals))


def test_diagnostics_are_differentiable(built):
    gradient = jax.grad(lambda p: built.diagnostics(p).log_likelihood)(PARAMS)
    assert_close(gradient, finite_gradient(expected, PARAMS))


def test_derivatives_with_respect_to_samples_are_refused(built):
    with pytest.raises(TypeError, match="no derivative with respect to its samples"):
        eqx.filter_grad(lambda whole: whole(PARAMS))(built)


@pytest.mark.parametrize("setting", ["committed", "explicit", "in auto", "in explicit", "manual"])
def test_a_mala_kernel_on_any_mesh(setting):
    samples = np.random.default_rng(0).normal(size=(64, 1000, 4))
    start = np.array([[0.1, 0.2, 0.3, 0.4, 2.0], [0.0, -0.5, 0.5, 1.0, 1.5]])

    def model(p, d):
        return -jnp.sum(((d - p[:4] - jnp.zeros_like(p)[:4]) / p[4]) ** 2)

    def in_numpy(p):
        z = (samples - p[:4]) / p[4]
        logs = -np.sum(z**2, axis=2) - 0.25
        inner = np.concatenate([z, np.sum(z**2, axis=2, keepdims=True)], axis=2) * 2 / p[4]
        return reference(logs)[0], np.einsum("es,esp->p", softmax(logs, axis=1), inner)

    kind = {"explicit": AxisType.Explicit, "manual": AxisType.Manual}.get(setting.split()[-1])
    own = Mesh(np.array(jax.devices()), "x", axis_types=(kind or AxisType.Auto,))
    with jax.set_mesh(own if setting.startswith("in") else None):
        built = le.Likelihood(model, le.Events(samples, log_ref_prior=0.25), start[0], mesh=own)

        def step(p, _):
            value, gradient = jax.value_and_grad(built)(p)
            return p + 1e-3 * gradient, value

        x = (
            start
            if setting == "manual"
            else jax.device_put(start, NamedSharding(own, PartitionSpec()))
        )
        values = jax.jit(jax.vmap(lambda p: lax.scan(step, p, length=2)[1]))(x)
    steps = [[in_numpy(p)[0], in_numpy(p + 1e-3 * in_numpy(p)[1])[0]] for p in start]
    assert_close(values, np.array(steps))


def test_closing_over_large_data_warns_once_where_jax_bakes_it_in():
    built = likelihood([np.zeros(1_100_000)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.jit(lambda whole: whole(PARAMS)).trace(built)
        assert not caught
        texts = [jax.jit(lambda p: built(p)).lower(PARAMS).as_text() for _ in range(2)]
    assert len(caught) == (len(texts[0]) > 10**6)
    assert all("as an argument" in str(warning.message) for warning in caught)
