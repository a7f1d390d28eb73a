import jax
import numpy as np
import pytest

from likelihood_engine._engine import numerics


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
