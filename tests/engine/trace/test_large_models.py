"""Networks, long mixtures and fields on the compiled loop, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, mesh

import likelihood_engine as le
from benchmarks import ordinary
from likelihood_engine._engine.llvm.lowering import program
from likelihood_engine._engine.trace import forms


@pytest.fixture(autouse=True)
def no_implicit_promotion():
    """Equinox and NumPyro rely on it."""


def compare(model, counts=(45, 3, 70), **options):
    function, params, columns = model
    random = np.random.default_rng(0)
    tables = [
        {name: random.uniform(size=(n, *shape)) for name, shape in columns.items()} for n in counts
    ]
    events = le.Events(tables, log_ref_prior=0.0)
    built = le.Likelihood(function, events, params, max_variance=1e-3, taper=True, **options)
    whole = jax.tree.map(lambda *x: np.concatenate(x), *tables)

    def plain(params):
        value = variance = 0.0
        for logs in jnp.split(jax.vmap(function, (None, 0))(params, whole), np.cumsum(counts)[:-1]):
            value += jax.nn.logsumexp(logs) - np.log(len(logs))
            variance += jnp.sum(jax.nn.softmax(logs) ** 2) - 1 / len(logs)
        return value - 100 * jnp.maximum(variance - 1e-3, 0) ** 2

    assert_close(jax.value_and_grad(built)(params), jax.jit(jax.value_and_grad(plain))(params))
    return built


@pytest.mark.parametrize(
    "name", ["network", "flow", "components", "moving_grid", "correlated", "kepler", "field_100"]
)
@pytest.mark.slow
def test_value_and_gradient(name):
    compare(ordinary.MODELS[name](), kernel="compiled", mesh=mesh(2))


@pytest.mark.parametrize("name", ["network", "field_100"])
def test_on_the_portable_kernel(name):
    compare(ordinary.MODELS[name](), kernel="portable", mesh=mesh(1))


def test_a_product_in_one_sweep_drops_samples_without_weight():
    def model(weights, s):
        hidden = jnp.log(s["x"] - 0.1) @ weights  # NaN for some samples.
        return jnp.where((s["x"] > 0.1).all(), jnp.tanh(hidden).sum(), -jnp.inf)

    weights, x = (
        np.random.default_rng(0).normal(size=(3, 9)),
        np.random.default_rng(1).uniform(size=(300, 3)),
    )
    built = le.Likelihood(
        model, le.Events([{"x": x}], log_ref_prior=0.0), weights, kernel="compiled"
    )
    kept = x[(x > 0.1).all(axis=1)]

    def plain(weights):
        return jax.nn.logsumexp(jnp.tanh(jnp.log(kept - 0.1) @ weights).sum(axis=1)) - np.log(300)

    assert_close(jax.value_and_grad(built)(weights), jax.value_and_grad(plain)(weights))


@pytest.mark.slow
def test_repeated_components_are_rolled_into_arrays():
    def model(p, s):
        terms = [
            jnp.log(p["w"][k])
            + (1 + k / 9) * jax.scipy.stats.cauchy.logpdf(s["x"], p["means"][k], p["widths"][k % 7])
            + jax.scipy.stats.norm.logpdf(s["x"], p["means"][k], 3 + k)
            for k in range(60)
        ]
        # The weight of zero is only compared, and so has no gradient to spoil.
        return jax.nn.logsumexp(jnp.stack(terms)) + jnp.where(jnp.log(p["w"][60]) < s["x"], 0, 1.0)

    params = {
        "w": np.linspace(1, 0, 61),
        "means": np.linspace(0, 1, 60),
        "widths": np.linspace(0.1, 1, 7),
    }
    built = compare((model, params, {"x": ()}), kernel="compiled", mesh=mesh(1))
    assert built._core._program.engine.reductions[0][0].model.loop_length < 150


def test_long_work_on_constants_alone_does_not_count_as_the_loops(monkeypatch):
    monkeypatch.setattr(program, "_MOST_OPERATIONS", 20)

    def model(a, x):
        constant = jnp.ones(())
        for _ in range(50):
            constant = constant * 0.5 + 1
        return a * x * constant

    built = le.Likelihood(model, le.Rows([1.0, 3.0]), 0.5, kernel="compiled")
    assert_close(built(0.5), 4.0)


@pytest.mark.slow
def test_a_model_too_long_to_compile_takes_the_portable_kernel_and_says_why():
    def model(a, x):
        for _ in range(2100):
            x = x * a + 1
        return x

    built = le.Likelihood(model, le.Rows([1.0]), 0.5)
    assert "operations, which would be slow to compile" in repr(built)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_exponential_for_large_arrays_of_parameters(dtype):
    info = np.finfo(dtype)
    x = np.linspace(np.log(info.tiny) + 1, np.log(info.max) - 1e-3, 5000)
    x = np.concatenate([x, [0, -1e9, 1e9, -np.inf, np.inf, np.nan]]).astype(dtype)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(jax.jit(forms.exp)(x), np.exp(x), 4 * info.eps)
