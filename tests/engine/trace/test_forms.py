import functools
import itertools

import jax
import numpy as np
import pytest

from likelihood_engine._engine.trace import forms


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["log", "log1p", "logaddexp"])
def test_within_a_few_roundings_of_numpy(name, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    wide = np.exp(random.uniform(np.log(info.tiny) + 2, np.log(info.max) - 2, 4000))
    special = [0, 1, -1, np.inf, -np.inf, np.nan, 1e4, -1e4, np.log(info.max) - 0.01]
    x = np.concatenate([wide, np.log(wide), random.uniform(-1, 2, 4000), special]).astype(dtype)
    arguments = [x, np.abs(np.roll(x, 1))] if name == "logaddexp" else [x]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*(a.astype(np.longdouble) for a in arguments)).astype(dtype)
    form = getattr(forms, name)
    form = form if name == "logaddexp" else functools.partial(form, False)
    np.testing.assert_allclose(jax.jit(form)(*arguments), expected, rtol=4 * info.eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logarithm_of_a_softplus(dtype):
    x = np.append(np.exp(-np.geomspace(1e-6, 80, 4000)), [0, 1, np.nan]).astype(dtype)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(forms.log1p_up_to_one)))(x)
    np.testing.assert_allclose(
        [values, slopes], [np.log1p(x), 1 / (1 + x)], 4 * np.finfo(dtype).eps
    )


def test_logaddexp_at_infinities():
    a, b = np.array([-np.inf, -np.inf, 2.0]), np.array([-np.inf, 1.0, 2.0])
    values, gradients = jax.vmap(jax.value_and_grad(forms.logaddexp, (0, 1)))(a, b)
    np.testing.assert_allclose(values, np.logaddexp(a, b))
    np.testing.assert_allclose(gradients, [[0.5, 0, 0.5], [0.5, 1, 0.5]])


def test_derivatives_of_a_division():
    x, y = np.random.default_rng(0).normal(size=(2, 50))
    gradients = jax.vmap(jax.grad(forms.divide, (0, 1)))(x, y)
    np.testing.assert_allclose(gradients, [1 / y, -x / y**2], rtol=1e-14)
    np.testing.assert_allclose(jax.vmap(jax.hessian(forms.divide, 1))(x, y), 2 * x / y**3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sum_of_logarithms_whose_product_would_overflow(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    wide = np.exp(random.uniform(np.log(info.tiny) + 2, np.log(info.max) - 2, (2000, 5)))
    edges = list(itertools.product([0, -1, 0.9, info.max, np.inf, -np.inf, np.nan], repeat=5))
    a, b, c, d, e = np.concatenate([wide, edges, random.uniform(0, 2, (2000, 5))]).T.astype(dtype)
    d, e = np.where(d > 9, d / info.max, d), np.where(e == info.max, 3, e)
    kinds = (False, 1), (False, 1), (True, 1), (True, 2)
    found = jax.jit(functools.partial(forms.sum_of_logarithms, kinds))(a, b, c, d, np.minimum(e, 9))
    with np.errstate(all="ignore"):
        terms = [
            *np.log([a, b, c], dtype=np.longdouble),
            np.logaddexp(d, np.minimum(e, 9.0), dtype=np.longdouble),
        ]
        expected, size = terms[0] + terms[1] - terms[2] - terms[3], 1 + np.abs(terms).sum(axis=0)
    found, finite = np.asarray(found), np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite].astype(dtype))
    assert (np.abs(found[finite] - expected[finite]) < 3 * info.eps * size[finite]).all()
