"""flowMC's local and global steps."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flowMC.resource.kernel.HMC import HMC
from flowMC.resource.kernel.NF_proposal import NFProposal
from flowMC.resource.model.nf_model.rqSpline import MaskedCouplingRQSpline
from jax import lax
from jax.flatten_util import ravel_pytree

from . import metric, tuning
from .gradient_sampler import GradientSampler
from .metropolis import calls_per_iteration
from .sampler import Arrays

_TARGET_ACCEPT = 0.6
_TRAINING_POINTS, _TRAINING_BATCH = 4096, 256
_BLUR = 0.15
"""Noise added to whitened training points, so that the flow is wider than its target."""


def _new_flow(size: int, layers: int, key: jax.Array) -> Any:
    return MaskedCouplingRQSpline(size, layers, [32, 32], 8, key, spline_range=(-5.0, 5.0))


def _weights(flow: Any) -> tuple[jax.Array, Any]:
    return ravel_pytree(eqx.filter(flow, eqx.is_inexact_array))


def _flow(size: int, layers: int, weights: jax.Array) -> Any:
    template = _new_flow(size, layers, jax.random.key(0))
    return eqx.combine(_weights(template)[1](weights), template)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _first_weights(size: int, layers: int, key: jax.Array) -> jax.Array:
    return _weights(_new_flow(size, layers, key))[0]


@functools.partial(jax.jit, static_argnums=0)
def _train(
    settings: Any, weights: Any, points: Any, center: Any, factor: Any, key: jax.Array
) -> jax.Array:
    """The weights that best fit the last quarter of the points, which are not trained on.

    A flow that has learnt a few correlated points by heart has almost all its proposals refused.
    """
    points = jax.vmap(lambda x: metric.whiten(factor, x - center))(points)
    training, held_out = jnp.split(points, [3 * len(points) // 4])
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))

    def losses(weights: jax.Array, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        flow = _flow(len(center), settings.flow_layers, weights)
        both = -jax.vmap(flow.log_prob)(jnp.concatenate([batch, held_out[::4]]))
        return both[: len(batch)].mean(), both[len(batch) :].mean()

    def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
        weights, moments, best, least = carry
        for_choice, for_noise = jax.random.split(key)
        batch = jax.random.choice(for_choice, training, (_TRAINING_BATCH,))
        batch += _BLUR * jax.random.normal(for_noise, batch.shape)
        gradient, loss = jax.grad(losses, has_aux=True)(weights, batch)
        updates, moments = optimiser.update(jnp.nan_to_num(gradient), moments)
        best, least = jnp.where(loss < least, weights, best), jnp.fmin(loss, least)
        return (weights + updates, moments, best, least), None

    start = weights, optimiser.init(weights), weights, jnp.array(jnp.inf, weights.dtype)
    return lax.scan(step, start, jax.random.split(key, settings.training_steps))[0][2]


class FlowSampler(GradientSampler):
    def init(self, points: np.ndarray, key: jax.Array) -> Arrays:
        size = points.shape[1]
        return super().init(points, key) | {
            "flow": np.asarray(_first_weights(size, self.settings.flow_layers, key)),
            "flow_center": points.mean(axis=0),
            "flow_factor": metric.unit_factor(size),
        }

    def adapt(self, state: Arrays, record: Arrays, key: jax.Array) -> Arrays:
        history = record["position"]
        # The flow must span all chains, in whichever modes they are.
        recent = history[len(history) // 2 :].swapaxes(0, 1).reshape(-1, history.shape[2])
        center = recent.mean(axis=0)
        factor = metric.fit_factor(recent - center, state["flow_factor"]).astype(center.dtype)
        # Chain by chain, so that the points held out are whole chains.
        points = recent[np.linspace(0, len(recent) - 1, _TRAINING_POINTS).astype(int)]
        fresh = _first_weights(len(center), self.settings.flow_layers, key)
        flow = np.asarray(_train(self.settings, fresh, points, center, factor, key))
        learnt = {"flow": flow, "flow_center": center, "flow_factor": factor}
        return super().adapt(state, record, key) | learnt

    def first_gradients(self, points: np.ndarray) -> np.ndarray:
        return self.density.gradients(points)

    def draws_and_gradients(self, state: Arrays, window: Arrays) -> tuple[np.ndarray, np.ndarray]:
        # flowMC's kernel does not give up its gradients. These cost a sixteenth more, by default.
        draws = window["position"]
        gradients = np.array([self.density.gradients(points) for points in draws])
        return draws[..., self.moved], gradients[..., self.moved]

    def calls(self, record: Arrays) -> tuple[int, int]:
        iterations, chains = record["lp"].shape
        values = (
            calls_per_iteration(self.density.prior, self.edges) + self.settings.global_steps + 1
        )
        if not len(self.moved):
            return values * iterations * chains, 0
        ends = [end for end in self.windows() if end <= iterations and not self.draws_alone]
        for_metric = sum(end - self.window_start(end) for end in ends)
        gradients = (self.settings.leapfrog_steps + 1) * iterations + for_metric
        return (values + 1) * iterations * chains, gradients * chains

    def move(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Any, Any, Arrays]:
        for_local, for_global = jax.random.split(key)
        x, value, accepted = self._local_step(state, for_local, warm)
        center, factor, steps = (
            state["flow_center"],
            state["flow_factor"],
            self.settings.global_steps,
        )

        def position(z: jax.Array) -> jax.Array:
            return center + metric.stretch(factor, z)

        proposal = NFProposal(_flow(len(x), self.settings.flow_layers, state["flow"]), steps)
        zs, values, jumped = proposal.kernel(
            for_global,
            metric.whiten(factor, x - center),
            value,
            lambda z, data: data["density"](position(z)),
            {"density": self.density, "n_steps": steps},
        )
        stats = {
            "lp": values[-1],
            "acceptance_rate": accepted.astype(float),
            "flow_acceptance_rate": jumped.astype(float).mean(),
        }
        shortfall = _TARGET_ACCEPT - stats["acceptance_rate"]
        return jnp.where(jumped.any(), position(zs[-1]), x), shortfall, stats

    def _local_step(
        self, state: Arrays, key: jax.Array, warm: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        size, value = len(self.moved), self.density(state["position"])
        if size == 0:
            return state["position"], value, jnp.array(False)
        for_length, for_step = jax.random.split(key)
        # A fixed length could match a period of the motion, and return to where it began.
        jitter = jax.random.uniform(for_length, minval=0.5)
        step = jitter * tuning.step_size(state["averaging"], warm)
        z, value, accepted = HMC(jnp.ones(size), step, self.settings.leapfrog_steps - 1).kernel(
            for_step,
            jnp.zeros(size),
            value,
            lambda z, data: data["density"](self.shifted(state, z)),
            {"density": self.density},
        )
        return self.shifted(state, z), value, accepted
