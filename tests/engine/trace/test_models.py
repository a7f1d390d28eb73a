"""Whatever a model does, staging and both kernels leave its value and gradient unchanged."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats
from numpyro import distributions
from oracle import assert_close, likelihood, mesh

import likelihood_engine as le

RANDOM = np.random.default_rng(3)
TABLES = [
    {
        "x": RANDOM.uniform(0.05, 0.95, n),
        "v": RANDOM.normal(size=(n, 3)),
        "kind": RANDOM.integers(0, 3, n),
        "flag": RANDOM.uniform(size=n) < 0.5,
    }
    for n in (40, 9, 70)
]
PARAMS = {"a": 1.3, "b": 0.7, "table": RANDOM.normal(size=70), "grid": RANDOM.normal(size=(3, 4))}


def plain(model, params):
    def total(params):
        logs = [jax.vmap(lambda sample: model(params, sample))(table) for table in TABLES]
        return sum(special.logsumexp(x) - np.log(len(x)) for x in logs)

    return eqx.filter_jit(eqx.filter_value_and_grad(total))(params)


def check(model, params, **options):
    params = jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array_like(x) else x, params)
    with jax.numpy_dtype_promotion("standard"):
        built = likelihood(TABLES, model, params, mesh=mesh(2), **options)
        assert_close(eqx.filter_value_and_grad(built)(params), plain(model, params), 1e-11)
    return built


def arithmetic(p, s):
    a, b, x = p["a"], p["b"], s["x"]
    terms = [
        x**-a + (x - 1) ** lax.stop_gradient(jnp.round(a)) + (a * x) ** (b * x) + (a + x) ** -2,
        stats.beta.logpdf(x, a, b) + jnp.logaddexp(a * x, b / x) + jnp.log1p(jnp.log2(1 + a * x)),
        jnp.tanh(a - 2 * x) + jax.nn.sigmoid(b * x) + jnp.expm1(-a * x) + lax.rsqrt(a + x),
        special.log_ndtr(a - 4 * x) + special.erf(b * x) + jnp.sin(9 * a * x) * jnp.cos(b - x),
        jnp.clip(a * x, 0.3, b) + jnp.abs(b - x) * jnp.sign(a - 2 * x) + jnp.floor(9 * x / a),
        jnp.where(s["flag"], a * s["kind"], b)
        + jnp.max(a * s["v"])
        + jnp.prod(s["v"][::-1][:2] - b),
    ]
    return jnp.stack(terms).sum() / 5


def lookups(p, s):
    return (
        jnp.interp(s["x"], np.linspace(0, 1, 70), p["table"])
        + jnp.interp(s["x"] * p["a"], p["b"] * np.linspace(0, 1.5, 70), p["table"])
        + p["table"][jnp.digitize(s["x"] * 9 * p["a"], np.arange(12))]
        + p["table"][(s["x"] * 40 * p["a"]).astype(int)] * p["b"]
        + jnp.sum(p["grid"][s["kind"]] * s["x"])
        + jnp.take(p["table"], 40 * s["kind"], fill_value=0.5)
        + jnp.asarray([0.1, 0.5, 0.2])[(s["x"] * p["a"] * 2).astype(int)]
    )


def products(p, s):
    basis = jnp.cos(np.arange(70.0) * s["x"])
    return 0.1 * basis @ p["table"] + jnp.tanh(p["grid"].T @ (p["a"] * s["v"])).sum()


@pytest.mark.parametrize("model", [arithmetic, lookups])
@pytest.mark.slow
def test_both_kernels(kernel, model):
    assert check(model, PARAMS, kernel=kernel).kernel == kernel


def test_lookups_compile_in_float32():
    with jax.numpy_dtype_promotion("standard"):
        expected = likelihood(TABLES, lookups, PARAMS, mesh=mesh(1))(PARAMS)
        with jax.enable_x64(False):
            built = likelihood(TABLES, lookups, PARAMS, mesh=mesh(1))
            assert "compiled loop" in repr(built)
            value = built(PARAMS)
    assert_close(value, expected, 1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_with_ties_and_nan(side):
    table = np.array([-np.inf, -1.0, 0.0, 0.0, 0.0, 2.0, 2.0, np.inf, np.nan])
    x = np.array([-np.inf, -3.0, -1.0, -0.0, 0.0, 1.0, 2.0, 3.0, np.inf, np.nan])

    def model(a, index):
        return jnp.searchsorted(table, a * jnp.asarray(x)[index], side=side).astype(float)

    built = likelihood(np.arange(len(x))[:, None], model, 1.0)
    assert "compiled loop" in repr(built)
    assert_close(built.diagnostics(1.0).event_log_likelihood, np.searchsorted(table, x, side))


def test_products_and_large_work_on_data_alone():
    stored = check(products, PARAMS)._core._inputs.placed[0].stored
    assert max(array[0, ..., 0].size for array in stored) == 3


def test_the_accelerator_path_has_no_scatter(kernel, planned_as_for_a_gpu):
    built = check(lookups, PARAMS, kernel=kernel)
    assert "scatter" not in jax.jit(jax.grad(built)).lower(PARAMS).as_text()
    small = [{name: x[row : row + 2] for name, x in TABLES[2].items()} for row in range(60)]
    many = likelihood(small, lambda p, s: p * s["x"], 1.0, kernel=kernel)
    assert_close(many(1.0), sum(np.log(np.exp(table["x"]).mean()) for table in small))


def test_switch_loop_and_numpyro():
    def model(p, s):
        chosen = lax.switch(
            p["which"], [lambda x: -p["a"] * x, lambda x: jnp.sin(p["a"] * x)], s["x"]
        )
        looped = lax.fori_loop(0, 3, lambda _, total: 0.5 * total + p["a"] * s["x"], 0.0)
        return chosen + looped + distributions.Normal(p["a"], 2.0).log_prob(s["x"])

    assert "compiled loop" in repr(check(model, {"which": 1, "a": 0.8}))


def test_a_loop_of_varying_length_has_a_value():
    def model(a, x):
        return lax.while_loop(lambda y: y < 10, lambda y: a * y, x)

    built = likelihood([[1.0], [3.0]], model, 2.0)
    assert "portable (the model uses a function that JAX cannot differentiate)" in repr(built)
    assert_close(built(2.0), 16 + 12)


def test_equinox_network():
    network = eqx.nn.MLP(3, "scalar", 8, 2, activation=jnp.tanh, key=jax.random.key(0))
    check(lambda net, s: net(s["v"]), network)


def test_a_division_that_feeds_a_step_keeps_its_rounding():
    x = np.arange(1.0, 50) * 49
    assert (np.floor(x * (1 / 49)) != x / 49).any()
    built = likelihood(x[:, None], lambda width, x: jnp.floor(x / width), 49.0)
    assert built(49.0) == np.sum(x / 49)


def test_powers_of_zero_and_negative_data():
    built = likelihood([[0.0, -2.0, 3.0]], lambda a, x: jnp.log(10 + x**a), 1.0)
    expected = [np.log(10 + np.mean(np.array([0.0, -2.0, 3.0]) ** a)) for a in (0.0, 2.0, 3.0)]
    assert_close(jax.vmap(built)(jnp.array([0.0, 2.0, 3.0, 0.5])), np.array([*expected, np.nan]))


def test_a_changed_closure_is_not_served_from_the_cache():
    state = {}

    def model(a, x):
        return a * x * state["scale"]

    for state["scale"] in (1.0, 2.0):
        assert_close(likelihood([[3.0]], model, 1.0)(1.0), 3 * state["scale"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    slope: float
    column: str = dataclasses.field(default="x", metadata={"static": True})


class Pair(NamedTuple):
    slope: float


class Module(eqx.Module):
    slope: float
    column: str = eqx.field(default="x", static=True)


@pytest.mark.parametrize("kind", [Record, Pair, Module])
def test_stacked_parameter_objects(kind):
    sets = [kind(slope) for slope in (0.5, 1.0, 2.0)]
    built = likelihood(TABLES, lambda p, s: p.slope * s[getattr(p, "column", "x")], sets[0])
    loop = [sum(np.log(np.exp(p.slope * table["x"]).mean()) for table in TABLES) for p in sets]
    assert_close(jax.vmap(built)(le.stack(sets)), np.array(loop))
    back = le.unstack(le.stack(sets))
    assert [(type(p), float(p.slope)) for p in back] == [(kind, p.slope) for p in sets]


def test_a_models_own_products_never_run_in_tf32():
    def model(p, x):
        return jax.lax.scan(lambda v, _: (jnp.tanh(p @ v), None), p @ x, length=40)[0].sum()

    with jax.enable_x64(False):
        matrix, rows = np.eye(3, dtype=np.float32), le.Rows(np.ones((8, 3)))
        built = le.Likelihood(model, rows, matrix, kernel="portable")
        program = jax.jit(jax.value_and_grad(built)).lower(matrix).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
