"""What NUTS and flowMC share: chains that each move alone, under one learnt metric."""

import abc
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import lax

from . import tuning
from .edges import move_edges
from .sampler import Arrays, Sampler

_PER_CHAIN = ("position", "averaging", "edge_steps")


class GradientSampler(Sampler):
    edges: tuple[int, ...] = eqx.field(static=True)
    """The coordinates that get Metropolis steps in place of gradient steps."""

    @property
    def moved(self) -> np.ndarray:
        """The coordinates that the gradient steps move."""
        return np.setdiff1d(np.arange(self.density.prior.size), self.edges)

    def shifted(self, state: Arrays, z: jax.Array) -> jax.Array:
        """One chain's position after a step of ``z`` in whitened coordinates."""
        return state["position"].at[self.moved].add(tuning.stretch(state["factor"], z))

    @abc.abstractmethod
    def move(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Any, Any, Arrays]:
        """One chain's new position, the shortfall of its acceptance rate, and its statistics."""

    def in_turn(self, chains: int) -> bool:
        """Whether the chains move one after another rather than as a batch."""
        return False

    def init(self, points: np.ndarray, key: jax.Array) -> Arrays:
        return {
            "position": points,
            "averaging": tuning.fresh_step_sizes(len(points), len(self.moved)),
            "edge_steps": np.zeros((len(points), len(self.edges))),
            "factor": tuning.unit_factor(len(self.moved)),
        }

    def step(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Arrays, Arrays]:
        def chain(own: Arrays, key: jax.Array) -> tuple[Arrays, Arrays]:
            for_move, for_edges = jax.random.split(key)
            x, shortfall, stats = self.move(state | own, for_move, warm)
            start = x, stats["lp"], own["edge_steps"]
            x, value, steps = move_edges(self.density, self.edges, start, for_edges, warm)
            averaging = tuning.learn_step_size(own["averaging"], shortfall, warm)
            stats |= {
                "position": x,
                "lp": value,
                "step_size": tuning.step_size(own["averaging"], warm),
            }
            return {"position": x, "averaging": averaging, "edge_steps": steps}, stats

        chains = len(state["position"])
        inputs = {name: state[name] for name in _PER_CHAIN}, jax.random.split(key, chains)
        if self.in_turn(chains):
            own, stats = lax.map(lambda x: chain(*x), inputs)
        else:
            own, stats = jax.vmap(chain)(*inputs)
        return state | own, stats

    def windows(self) -> list[int]:
        ends = {int(share * self.settings.warmup) for share in (0.08, 0.16, 0.3, 0.5, 0.8)}
        return sorted(end for end in ends if end >= 10)

    def adapt(self, state: Arrays, history: np.ndarray, key: jax.Array) -> Arrays:
        recent = history[len(history) // 2 :, :, self.moved]
        return state | {
            "averaging": tuning.fresh_step_sizes(history.shape[1], len(self.moved)),
            "factor": tuning.fit_factor(tuning.within_chains(recent), state["factor"]),
        }
