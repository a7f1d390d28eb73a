"""What NUTS and flowMC share: chains that each move alone, under one learnt metric."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import metric, tuning
from .metropolis import metropolis_steps
from .sampler import Arrays, Sampler

_PER_CHAIN = ("position", "averaging", "edge_steps", "lp", "gradient", "jump_reach")


class GradientSampler(Sampler):
    edges: tuple[int, ...] = eqx.field(static=True)
    """The coordinates that get Metropolis steps in place of gradient steps."""
    draws_alone: bool = eqx.field(static=True, default=False)
    """Whether the metric ignores the gradients, as in a run that was begun in format 1."""

    @property
    def moved(self) -> np.ndarray:
        """The coordinates that the gradient steps move."""
        return np.setdiff1d(np.arange(self.density.prior.size), self.edges)

    def shifted(self, state: Arrays, z: jax.Array) -> jax.Array:
        """One chain's position after a step of ``z`` in whitened coordinates."""
        return state["position"].at[self.moved].add(metric.displacement(state, z))

    @abc.abstractmethod
    def move(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Any, Any, Arrays]:
        """One chain's new position, the shortfall of its acceptance rate, and its statistics.

        A ``"gradient"`` among them, in whitened coordinates, is handed to the next move. It is
        NaN there if it has gone out of date.
        """

    @abc.abstractmethod
    def draws_and_gradients(self, state: Arrays, window: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Some of a window's positions and the gradients there, in the ``moved`` coordinates."""

    @abc.abstractmethod
    def first_gradients(self, points: np.ndarray) -> np.ndarray:
        """Rows that are finite where the gradient at a starting point is."""

    def in_turn(self, chains: int) -> bool:
        """Whether the chains move one after another rather than as a batch."""
        return False

    def init(self, points: np.ndarray, key: jax.Array) -> Arrays:
        return {
            "position": points,
            "averaging": tuning.fresh_step_sizes(len(points), len(self.moved)),
            "edge_steps": np.zeros((len(points), len(self.edges))),
            **metric.unit_metric(len(self.moved)),
            **self.nothing_known(len(points)),
        }

    def nothing_known(self, chains: int) -> Arrays:
        return {"lp": np.zeros(chains), "gradient": np.full((chains, len(self.moved)), np.nan)}

    def step(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Arrays, Arrays]:
        def chain(own: Arrays, key: jax.Array) -> tuple[Arrays, Arrays]:
            for_move, for_edges = jax.random.split(key)
            moved, shortfall, stats = self.move(state | own, for_move, warm)
            after = own | {"position": moved, "lp": stats["lp"]}
            after |= metropolis_steps(self.density, self.edges, state | after, for_edges, warm)
            is_still = (after["position"] == moved).all()
            after["gradient"] = jnp.where(is_still, (own | stats)["gradient"], jnp.nan)
            after["averaging"] = tuning.learn_step_size(own["averaging"], shortfall, warm)
            stats["step_size"] = tuning.step_size(own["averaging"], warm)
            return after, stats | {"position": after["position"], "lp": after["lp"]}

        chains = len(state["position"])
        inputs = {x: state[x] for x in _PER_CHAIN if x in state}, jax.random.split(key, chains)
        if self.in_turn(chains):
            own, stats = lax.map(lambda x: chain(*x), inputs)
        else:
            own, stats = jax.vmap(chain)(*inputs)
        return state | own, stats

    def windows(self) -> list[int]:
        ends = {int(share * self.settings.warmup) for share in (0.08, 0.16, 0.3, 0.5, 0.8)}
        return sorted(end for end in ends if end >= 10)

    def window_start(self, end: int) -> int:
        """The first window leaves out the chains' fall from their starting points."""
        return max([end // 3, *(earlier for earlier in self.windows() if earlier < end)])

    def adapt(self, state: Arrays, record: Arrays, key: jax.Array) -> Arrays:
        done, chains = record["position"].shape[:2]
        fresh = {"averaging": tuning.fresh_step_sizes(chains, len(self.moved))}
        state = state | fresh | self.nothing_known(chains)
        if self.draws_alone or not len(self.moved):
            recent = metric.within_chains(record["position"][done // 2 :, :, self.moved])
            return state | {"factor": metric.fit_factor(recent, state["factor"])}
        # The gradients are in the coordinates of the present metric, which began with this window.
        window = {name: x[self.window_start(done) :] for name, x in record.items()}
        found = self.draws_and_gradients(state, window)
        draws, gradients = (metric.within_chains(x).reshape(-1, len(self.moved)) for x in found)
        return state | metric.fit_metric(draws, np.nan_to_num(gradients, posinf=0, neginf=0), state)
