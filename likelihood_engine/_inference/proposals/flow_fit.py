"""Training a flow by regression on the log density's values.

Every call of the likelihood then tells it something, even at a point of no weight. A fit to draws
would need many times the calls, and could not tell the end of the posterior from that of the draws.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..._posterior import quick_jit
from .flow import Flow, layer, masks
from .maps import DEGREES, log_student

_STEPS = 1250
"""Of an epoch, which is one compiled call."""
_BATCH = 128
_RATE = 8e-3
"""Adam's highest. It rises to that and falls again, in straight lines (Smith, 2017)."""
_TOO_HIGH = 0.25
"""What a value counts for that the flow puts too high, beside one that it puts too low."""
_FAR = 1e6
"""It keeps the squares of far points and of low values within float32."""


class Examples(NamedTuple):
    x: Any
    log_density: Any
    """The one that the flow should have at each point."""
    floor: Any
    """Where the density is below this, the flow need only be below it too."""


def trained(
    flow: Flow, examples: Examples, priorities: np.ndarray, epochs: int, random: np.random.Generator
) -> Flow:
    """After that much more training, in which each example comes up as its priority says."""
    size = len(flow.centre)
    standardised = Examples(
        flow.standardised(examples.x).T,
        examples.log_density - flow.log_scale,
        examples.floor - flow.log_scale,
    )
    standardised = jax.tree.map(lambda a: a.clip(-_FAR, _FAR).astype(np.float32), standardised)
    weights = [flow.hidden.astype(np.float32), flow.output.astype(np.float32)]
    # The optimiser begins with zeros. Made in NumPy, they need no program compiled.
    shapes = jax.eval_shape(_adam().init, weights)
    moments = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
    shuffles = np.eye(size, dtype=np.float32)[flow.orders]
    for rates in _RATE * np.bartlett(epochs * _STEPS).reshape(epochs, _STEPS):
        chosen = random.choice(len(priorities), (_STEPS, _BATCH), p=priorities / priorities.sum())
        batches = Examples(*(array[chosen] for array in standardised))
        weights, moments = _epoch(weights, moments, shuffles, rates.astype(np.float32), batches)
    hidden, output = (np.asarray(matrices, np.float64) for matrices in weights)
    return flow._replace(hidden=hidden, output=output)


def _adam() -> optax.GradientTransformation:
    """At a rate of 1, which each step scales."""
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1.0, eps_root=1e-16))


def _log_density(weights: list[jax.Array], shuffles: jax.Array, x: jax.Array) -> jax.Array:
    def one_layer(u: jax.Array, matrices: Any) -> tuple[jax.Array, jax.Array]:
        shuffle, hidden, output = matrices
        return layer(jnp, shuffle @ u, hidden, output)

    masked = [matrices * mask for matrices, mask in zip(weights, masks(x.shape[1]))]
    images, log_volumes = lax.scan(one_layer, x.T, [shuffles, *masked])
    log_base = log_student(jnp, images.clip(-_FAR, _FAR), np.full(1, DEGREES, np.float32))
    return log_base - log_volumes.sum(axis=0)


def _loss(weights: list[jax.Array], shuffles: jax.Array, batch: Examples) -> jax.Array:
    """A pseudo-Huber loss, under which a few large errors do no harm."""
    lack = jnp.maximum(batch.log_density, batch.floor) - _log_density(weights, shuffles, batch.x)
    # Where the flow is too low the importance weights are large, which is the worse fault.
    counts = jnp.where(lack < 0, jnp.float32(_TOO_HIGH), batch.log_density > batch.floor)
    return jnp.mean(counts * jnp.sqrt(1 + lack**2))


@functools.partial(quick_jit, effort=1)
def _epoch(
    weights: Any, moments: Any, shuffles: jax.Array, rates: jax.Array, batches: Examples
) -> Any:
    def step(state: Any, scheduled: Any) -> tuple[Any, None]:
        weights, moments = state
        rate, batch = scheduled
        gradients = jax.tree.map(jnp.nan_to_num, jax.grad(_loss)(weights, shuffles, batch))
        moves, moments = _adam().update(gradients, moments)
        return ([old + rate * move for old, move in zip(weights, moves)], moments), None

    with jax.default_matmul_precision("highest"):
        return lax.scan(step, (weights, moments), (rates, batches))[0]
