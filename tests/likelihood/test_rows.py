import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, flat_gradient, mesh

import likelihood_engine as le

RANDOM = np.random.default_rng(0)
TABLE = {"x": RANDOM.normal(size=2501), "y": RANDOM.normal(size=2501), "group": np.arange(2501) % 7}
POINT = {"slope": 0.4, "sigma": 1.3, "levels": np.linspace(-1, 1, 7)}


def model(p, row, xp=jnp):
    mean = p["slope"] * row["x"] + p["levels"][row["group"]]
    return -0.5 * ((row["y"] - mean) / p["sigma"]) ** 2 - xp.log(p["sigma"])


def plain(p):
    return model(p, TABLE, np).sum()


@pytest.mark.parametrize("devices", [(1, 1), (3, 2)])
def test_the_sum_and_its_derivatives_match_numpy(kernel, devices):
    rows = le.Rows.lazy(2501, lambda start, stop: {n: x[start:stop] for n, x in TABLE.items()})
    built = le.Likelihood(model, rows, POINT, mesh=mesh(*devices), kernel=kernel, memory_budget=3e5)
    points = [POINT, POINT | {"slope": -1.0}, POINT | {"sigma": 0.6}]
    values, gradients = jax.vmap(jax.value_and_grad(built))(le.stack(points))
    assert_close(values, np.array(list(map(plain, points))))
    assert_close(le.unstack(gradients)[1], flat_gradient(plain, points[1]), 1e-6)
    d = built.diagnostics(POINT)
    assert_close(
        (d.log_likelihood, d.event_log_likelihood), (plain(POINT), model(POINT, TABLE, np))
    )
    assert (d.variance, d.names[2500], len(d.names)) == (0, "2500", 2501)
    curvature = jax.hessian(lambda slope: built(POINT | {"slope": slope}))(0.4)
    assert_close(curvature, -np.sum(TABLE["x"] ** 2) / 1.3**2)
    assert "2,501 rows" in repr(built)


def test_a_failed_row_fails_the_sum_and_padding_does_not(kernel):
    def cut(a, x):
        return jnp.where(x < a, -a * x, jnp.where(a > 0, -jnp.inf, jnp.inf))

    built = le.Likelihood(cut, le.Rows([1.0, 2.0, 3.0]), 1.0, mesh=mesh(8), kernel=kernel)
    values, gradients = jax.vmap(jax.value_and_grad(built))(np.array([4.0, 2.5, -1.0]))
    np.testing.assert_array_equal([values, gradients], [[-24, -np.inf, np.nan], [-6, 0, np.nan]])


def test_exactly_measured_sources_with_a_selection():
    found = le.Injections([0.0, 1.0], log_ref_prior=np.log([0.5, 2.0]), total=4)
    built = le.Likelihood(lambda a, x: a * x, le.Rows([1.0, 2.0]), 1.0, selection=found)
    xi = (2 + np.e / 2) / 4
    assert_close(jax.value_and_grad(built)(1.0), (3 - 2 * np.log(xi), 3 - np.e / 4 / xi))


def test_float32_keeps_its_digits_over_a_million_rows():
    x = np.random.default_rng(0).normal(size=10**6)
    with jax.enable_x64(False):
        built = le.Likelihood(lambda a, x: -0.5 * (x - a) ** 2, le.Rows(x), 0.0, mesh=mesh(1))
        assert abs(built(0.5) + 0.5 * np.sum((x - 0.5) ** 2)) < 0.15


@pytest.mark.cpu_only
def test_scratch_does_not_grow_with_the_rows(kernel):
    step = jax.jit(lambda whole, batch: jax.vmap(jax.value_and_grad(whole))(batch))
    for count in (10**5, 10**6):
        built = le.Likelihood(lambda a, x: a * x, le.Rows(np.zeros(count)), 0.0, kernel=kernel)
        assert (
            step.lower(built, np.zeros(64)).compile().memory_analysis().temp_size_in_bytes < 2**23
        )
