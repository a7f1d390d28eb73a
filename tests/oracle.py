"""A Gaussian population, and its likelihood in plain float64 NumPy."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from scipy.special import logsumexp

import likelihood_engine as le

PARAMS = {"mu": 0.3, "sigma": 1.2}


def mesh(data, chains=1):
    """Of that shape on the virtual CPU devices, and as near to it as a machine's GPUs allow."""
    data = min(data, jax.device_count())
    chains = min(chains, jax.device_count() // data)
    return Mesh(np.array(jax.devices()[: chains * data]).reshape(chains, data), ("chains", "data"))


def gaussian(params, x):
    return -0.5 * ((x - params["mu"]) / params["sigma"]) ** 2 - jnp.log(params["sigma"])


def gaussian_numpy(params, x):
    return -0.5 * ((x - params["mu"]) / params["sigma"]) ** 2 - np.log(params["sigma"])


def ragged(counts, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(random.normal(), 0.6, count) for count in counts]


def likelihood(tables, model=gaussian, params=PARAMS, **options):
    return le.Likelihood(model, le.Events(tables, log_ref_prior=0.0), params, **options)


def terms(log_weights, count=None):
    """log Z, its variance, and n_eff."""
    count = count or len(log_weights)
    n_eff = np.exp(2 * logsumexp(log_weights) - logsumexp(2 * log_weights))
    return logsumexp(log_weights) - np.log(count), 1 / n_eff - 1 / count, n_eff


def reference(events, found=None, total=None, time=None, taper_from=np.inf):
    """Value and variance from log weights. A time selects the Poisson form."""
    value, variance, _ = np.sum([terms(weights) for weights in events], axis=0)
    if found is not None:
        log_xi, spread, _ = terms(found, total)
        expected = len(events) if time is None else time * np.exp(log_xi)
        value -= expected * log_xi if time is None else expected
        variance += expected**2 * spread
    return value - 100 * max(variance - taper_from, 0) ** 2, variance


def gaussian_reference(tables, params):
    return reference([gaussian_numpy(params, x) for x in tables])[0]


def finite_gradient(function, params, step=1e-4):
    """Five-point finite differences of a function of a dict."""
    weights = {-2: 1 / 12, -1: -8 / 12, 1: 8 / 12, 2: -1 / 12}
    return {
        name: sum(w * function(params | {name: value + k * step}) for k, w in weights.items())
        / step
        for name, value in params.items()
    }


def flat_gradient(function, params, step=1e-5):
    """Central differences of a NumPy function of any pytree, in that pytree."""
    flat, unflatten = jax.flatten_util.ravel_pytree(params)

    def at(x):
        return function(jax.tree.map(np.asarray, unflatten(x)))

    steps = step * np.eye(len(flat))
    return unflatten(np.array([(at(flat + h) - at(flat - h)) / (2 * step) for h in steps]))


def assert_close(actual, expected, tolerance=1e-9):
    def compare(a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

    jax.tree.map(compare, actual, expected)
