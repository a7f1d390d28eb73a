import math

import jax
import numpy as np
import pytest

from likelihood_engine._engine import numerics
from likelihood_engine._engine.native import special
from likelihood_engine._engine.segments import over_run


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["log", "log1p", "exp", "expm1", "logaddexp"])
def test_within_a_few_roundings_of_numpy(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    wide = np.exp(random.uniform(np.log(info.tiny) + 2, np.log(info.max) - 2, 4000))
    special = [0, 1, -1, np.inf, -np.inf, np.nan, 1e4, -1e4, np.log(info.max) - 0.01]
    x = np.concatenate([wide, np.log(wide), random.uniform(-1, 2, 4000), special]).astype(dtype)
    arguments = [x, np.abs(np.roll(x, 1))] if name == "logaddexp" else [x]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*(a.astype(np.longdouble) for a in arguments)).astype(dtype)
    np.testing.assert_allclose(
        jax.jit(getattr(numerics, name))(*arguments), expected, rtol=4 * info.eps
    )


def test_logaddexp_at_infinities():
    a, b = np.array([-np.inf, -np.inf, 2.0]), np.array([-np.inf, 1.0, 2.0])
    values, slopes = jax.vmap(jax.value_and_grad(numerics.logaddexp, (0, 1)))(a, b)
    np.testing.assert_allclose(values, np.logaddexp(a, b))
    np.testing.assert_allclose(slopes, [[0.5, 0, 0.5], [0.5, 1, 0.5]])


def test_derivatives_of_a_division():
    x, y = np.random.default_rng(0).normal(size=(2, 50))
    slopes = jax.vmap(jax.grad(numerics.divide, (0, 1)))(x, y)
    np.testing.assert_allclose(slopes, [1 / y, -x / y**2], rtol=1e-14)
    np.testing.assert_allclose(jax.vmap(jax.hessian(numerics.divide, 1))(x, y), 2 * x / y**3)


@pytest.mark.parametrize(("count", "scatter"), [(10, True), (500, True), (5000, False)])
def test_sums_and_maxima_over_runs(count, scatter):
    random = np.random.default_rng(count)
    values, labels = random.normal(size=count), np.cumsum(random.uniform(size=count) < 0.2)
    labels -= labels[0]
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    for kind, combine in [("sum", np.add), ("max", np.maximum)]:
        result = jax.jit(over_run, static_argnums=(0, 3))(kind, values, labels, scatter)
        np.testing.assert_allclose(result, combine.reduceat(values, starts)[labels], atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["erf", "erfc", "sin", "cos"])
def test_special_functions_are_as_accurate_as_their_argument(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.concatenate([10 ** random.uniform(-20, 3, 4000), random.uniform(0, 6, 4000)])
    x = np.concatenate([sizes, -sizes, [0, np.pi, np.inf, -np.inf, np.nan]]).astype(dtype)
    exact = np.vectorize(getattr(math, name)) if "erf" in name else getattr(np, name)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
    actual = np.asarray(jax.jit(getattr(special, name))(x))
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    # Half a rounding of x moves erfc by x^2 roundings.
    roundings = 6 + (np.clip(x, 0, 30) ** 2 if name == "erfc" else 0)
    assert not (
        np.abs(actual - expected) > roundings * info.eps * np.abs(expected) + 3 * info.tiny
    ).any()
