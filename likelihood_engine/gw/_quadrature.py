"""Rules of quadrature, for normalisations and reference priors."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@functools.cache
def unit_rule(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and weights on ``[0, 1]``."""
    points, weights = np.polynomial.legendre.leggauss(nodes)
    return (points + 1) / 2, weights / 2


@functools.cache
def tanh_sinh_rule(half: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on ``[0, 1]`` that crowd towards its ends, for a spike or a kink there."""
    t = np.linspace(-2.6, 2.6, 2 * half + 1)
    inner = np.pi / 2 * np.sinh(t)
    weights = np.cosh(t) / np.cosh(inner) ** 2
    return (1 + np.tanh(inner)) / 2, weights / weights.sum()


def log_integral(
    log_function: Callable[[jax.Array], jax.Array], edges: Any, nodes: int
) -> jax.Array:
    """``log`` of the integral over the panels between ``edges``, smooth within each.

    ``log_function`` is called once, on a ``(panels, nodes)`` array.
    """
    points, weights = unit_rule(nodes)
    edges = jnp.asarray(edges)
    lengths = jnp.diff(edges)[:, None]
    logs = jnp.where(lengths > 0, log_function(edges[:-1, None] + lengths * points[None]), -jnp.inf)
    shift = jax.lax.stop_gradient(logs.max())
    return shift + jnp.log(jnp.sum(lengths * weights[None] * jnp.exp(logs - shift)))
