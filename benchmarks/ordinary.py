"""Ordinary models beyond the standard ones, each as its function, an example and its columns."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special, stats
from numpyro import distributions as dist

RANDOM = np.random.default_rng(0)


class Model(NamedTuple):
    function: Callable[[Any, Any], Any]
    params: Any
    columns: dict[str, tuple[int, ...]]
    """The shape of one sample of each. Their values are between 0 and 1."""


def dot(p, s):
    return stats.norm.logpdf(s["y"], s["x"] @ p["slopes"], p["sigma"])


def line(p, s):
    return stats.norm.logpdf(s["y"], p["a"] + p["b"] * s["x"], p["sigma"])


def correlated(p, s):
    """A normal in three dimensions, whose covariance changes from sample to sample."""
    covariance = p["root"] @ p["root"].T + s["y"] * jnp.eye(3)
    return stats.multivariate_normal.logpdf(s["x"], p["mean"], covariance)


def gamma_regression(p, s):
    return stats.gamma.logpdf(s["y"], jnp.exp(p["a"] + p["b"] * s["x"]), scale=p["sigma"])


def von_mises(p, s):
    return dist.VonMises(jnp.arctan2(s["x"], p["a"]), jnp.exp(p["b"] * s["x"])).log_prob(s["y"])


def copula(p, s):
    u, v = (special.ndtri(s[name] ** p["a"]) for name in "xy")
    w = special.erfinv(jnp.tanh(p["b"] * s["x"]))
    return stats.norm.logpdf(u, p["b"] * v + w, p["sigma"])


def branches(p, s):
    def low():
        return stats.norm.logpdf(s["y"], p["a"] * s["x"], p["sigma"])

    def high():
        return -jnp.sqrt(s["x"] - p["b"]) * jnp.exp(p["a"] * s["y"])

    return lax.cond(s["x"] <= p["b"], low, high)


def kepler(p, s):
    def newton(_, anomaly):
        residual = anomaly - p["b"] * jnp.sin(anomaly) - 6 * s["x"]
        return anomaly - residual / (1 - p["b"] * jnp.cos(anomaly))

    return stats.norm.logpdf(s["y"], p["a"] * lax.fori_loop(0, 5, newton, 6 * s["x"]), p["sigma"])


def order_statistics(p, s):
    return jnp.polyval(p["slopes"], jnp.cumsum(jnp.sort(s["x"] * p["slopes"]))[2])


def moving_grid(p, s):
    return jnp.interp(s["y"], np.linspace(0, 1, 24) * (1 + p["b"] * s["x"]), p["heights"])


def components(p, s):
    """A mixture written with arrays."""
    each = stats.norm.logpdf(s["x"], p["means"], p["widths"])
    return special.logsumexp(each + jax.nn.log_softmax(p["logits"]))


def components_one_by_one(p, s):
    """A mixture in three dimensions, written with a Python loop as GWKokab's are."""
    terms = [
        p["logits"][k]
        + sum(
            stats.truncnorm.logpdf(
                s[n], -p["means"][k, i] / w, (1 - p["means"][k, i]) / w, p["means"][k, i], w
            )
            for i, (n, w) in enumerate(zip("xyz", p["widths"][k]))
        )
        for k in range(len(p["logits"]))
    ]
    return special.logsumexp(jnp.stack(terms))


def network(width, depth):
    built = eqx.nn.MLP(4, "scalar", width, depth, jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(built, eqx.is_array)
    return Model(lambda p, s: eqx.combine(p, rest)(s["x"]), weights, {"x": (4,)})


def flow():
    """Four affine couplings in four dimensions."""
    keys = jax.random.split(jax.random.key(0), 4)
    weights, rest = eqx.partition(
        [eqx.nn.MLP(2, 4, 16, 1, jnp.tanh, key=k) for k in keys], eqx.is_array
    )

    def log_density(p, s):
        (kept, moved), log_jacobian = jnp.split(s["x"], 2), 0.0
        for layer in eqx.combine(p, rest):
            shift, log_scale = jnp.split(layer(kept), 2)
            kept, moved = moved * jnp.exp(log_scale) + shift, kept
            log_jacobian += log_scale.sum()
        return stats.norm.logpdf(jnp.concatenate([kept, moved])).sum() + log_jacobian

    return Model(log_density, weights, {"x": (4,)})


def field(side):
    def log_density(p, s):
        i, j = ((side * s[name]).astype(int) for name in "xy")
        return (p["heights"] - special.logsumexp(p["heights"]))[i, j]

    return Model(log_density, {"heights": RANDOM.normal(0, 0.3, (side, side))}, XY)


def mixture(function, *shape):
    example = {"means": RANDOM.uniform(size=shape), "widths": RANDOM.uniform(0.1, 0.3, shape)}
    return Model(function, example | {"logits": np.zeros(shape[0])}, XY | {"z": ()})


def incomplete_gamma(p, s):
    """The compiled loop lacks this function."""
    return jnp.log(special.gammainc(2.0, p["a"] + s["x"])) + line(p, s)


def determinant(p, s):
    """The compiled loop lacks an LU factorisation."""
    return jnp.linalg.slogdet(p["root"] + s["y"] * jnp.eye(4))[1] + line(p, s)


XY, LINE = {"x": (), "y": ()}, {"a": 0.7, "b": 0.4, "sigma": 1.2}
MODELS = {
    "line": lambda: Model(line, LINE, XY),
    "dot": lambda: Model(dot, {"slopes": np.ones(8) / 8, "sigma": 1.2}, XY | {"x": (8,)}),
    "correlated": lambda: Model(
        correlated, {"root": np.tri(3), "mean": np.zeros(3)}, XY | {"x": (3,)}
    ),
    **{
        f.__name__: functools.partial(Model, f, LINE, XY)
        for f in (gamma_regression, von_mises, copula)
    },
    **{
        f.__name__: functools.partial(Model, f, LINE, XY)
        for f in (branches, kepler, incomplete_gamma)
    },
    "determinant": lambda: Model(determinant, LINE | {"root": np.tri(4)}, XY),
    "order_statistics": lambda: Model(order_statistics, {"slopes": np.ones(5) / 3}, {"x": (5,)}),
    "moving_grid": lambda: Model(moving_grid, {"b": 0.4, "heights": RANDOM.normal(size=24)}, XY),
    "components": lambda: mixture(components, 50),
    "components_one_by_one": lambda: mixture(components_one_by_one, 30, 3),
    "network": lambda: network(32, 2),
    "wide_network": lambda: network(128, 2),
    "flow": flow,
    **{f"field_{side}": functools.partial(field, side) for side in (100, 200, 500)},
}
"""Built on demand, once the precision is set."""
