"""flowMC's spline flow, as a vector of weights, and its training."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree

from ..proposals.fitting import HELD_OUT_SHARE
from . import factors

_UNITS = 32
"""Of each of two hidden layers."""
_BINS = 8
_REACH = 5.0
"""A spline has so many bins, which reach so many widths to each side."""
_TRAINING_POINTS = 4096
_TRAINING_BATCH = 256
_RATE = 2e-3
"""Adam's."""
_BLUR = 0.15
"""Noise added to whitened training points, so that the flow is wider than its target."""


class Flow(NamedTuple):
    """It models points less the ``center``, whitened by the ``factor``."""

    weights: Any
    center: Any
    factor: Any

    @classmethod
    def untrained(cls, points: np.ndarray, layers: int, key: jax.Array) -> "Flow":
        weights = np.asarray(_first_weights(points.shape[1], layers, key))
        return cls(weights, points.mean(axis=0), factors.unit_factor(points.shape[1]))

    def trained(self, history: np.ndarray, layers: int, steps: int, key: jax.Array) -> "Flow":
        """Afresh, on ``(iterations, chains, size)``, so that it spans the modes of all chains."""
        # Chain by chain, so that the points held out are whole chains.
        points = history.swapaxes(0, 1).reshape(-1, history.shape[2])
        fresh = Flow.untrained(points, layers, key)
        factor = factors.fit_factor(points - fresh.center, self.factor).astype(points.dtype)
        fresh = fresh._replace(factor=factor)
        points = points[np.linspace(0, len(points) - 1, _TRAINING_POINTS).astype(int)]
        return fresh._replace(weights=np.asarray(_train(layers, steps, fresh, points, key)))

    def model(self, layers: int) -> Any:
        template = _new_model(len(self.center), layers, jax.random.key(0))
        return eqx.combine(_weights(template)[1](self.weights), template)


def _new_model(size: int, layers: int, key: jax.Array) -> Any:
    from flowMC.resource.model.nf_model.rqSpline import MaskedCouplingRQSpline

    hidden = [_UNITS, _UNITS]
    return MaskedCouplingRQSpline(size, layers, hidden, _BINS, key, spline_range=(-_REACH, _REACH))


def _weights(model: Any) -> tuple[jax.Array, Any]:
    return ravel_pytree(eqx.filter(model, eqx.is_inexact_array))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_weights(size: int, layers: int, key: jax.Array) -> jax.Array:
    return _weights(_new_model(size, layers, key))[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(layers: int, steps: int, flow: Flow, points: Any, key: jax.Array) -> jax.Array:
    """The weights that best fit the last of the points, which are not trained on.

    A flow that has learnt a few correlated points by heart has almost all its proposals refused.
    """
    points = jax.vmap(lambda x: factors.whiten(flow.factor, x - flow.center))(points)
    training, held_out = jnp.split(points, [int((1 - HELD_OUT_SHARE) * len(points))])
    held_out = held_out[:: len(held_out) // _TRAINING_BATCH]
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(_RATE))

    def losses(weights: jax.Array, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        model = flow._replace(weights=weights).model(layers)
        both = -jax.vmap(model.log_prob)(jnp.concatenate([batch, held_out]))
        return both[: len(batch)].mean(), both[len(batch) :].mean()

    def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
        weights, moments, best, least = carry
        for_choice, for_noise = jax.random.split(key)
        batch = jax.random.choice(for_choice, training, (_TRAINING_BATCH,))
        batch += _BLUR * jax.random.normal(for_noise, batch.shape)
        gradient, loss = jax.grad(losses, has_aux=True)(weights, batch)
        updates, moments = optimiser.update(jnp.nan_to_num(gradient), moments)
        best = jnp.where(loss < least, weights, best)
        least = jnp.fmin(loss, least)
        return (weights + updates, moments, best, least), None

    weights = flow.weights
    start = weights, optimiser.init(weights), weights, jnp.array(jnp.inf, weights.dtype)
    return lax.scan(step, start, jax.random.split(key, steps))[0][2]
