"""What every sampler has in common: one compiled function that advances all chains."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._engine.stream import Rows
from . import tuning
from .density import Density
from .edges import move_edges

Arrays = dict[str, Any]
LONGEST_ADVANCE = 64
_PER_CHAIN = ("position", "averaging", "edge_steps")


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A sampler. Its state is a flat dict of arrays, which is all that a checkpoint needs."""

    density: Density
    settings: Any
    edges: tuple[int, ...]

    @property
    def moved(self) -> np.ndarray:
        """The coordinates that the gradient steps move."""
        return np.setdiff1d(np.arange(self.density.prior.size), self.edges)

    def shifted(self, state: Arrays, z: jax.Array) -> jax.Array:
        """One chain's position after a step of ``z`` in whitened coordinates."""
        return state["position"].at[self.moved].add(tuning.stretch(state["factor"], z))

    def windows(self) -> list[int]:
        """The iterations after which the sampler is retuned."""
        ends = {int(share * self.settings.warmup) for share in (0.08, 0.16, 0.3, 0.5, 0.8)}
        return sorted(end for end in ends if end >= 10)

    def move(
        self, state: Arrays, key: jax.Array, warm: jax.Array, rows: Rows
    ) -> tuple[Any, Any, Arrays]:
        """One chain's new position, the shortfall of its acceptance rate, and its statistics."""
        raise NotImplementedError

    def in_turn(self, chains: int, rows: Rows) -> bool:
        """Whether the chains move one after another rather than as a batch."""
        return False

    def start(self, points: np.ndarray, key: jax.Array) -> Arrays:
        return {
            "position": points,
            "averaging": tuning.fresh_step_sizes(len(points), len(self.moved)),
            "edge_steps": np.zeros((len(points), len(self.edges))),
            "factor": tuning.unit_factor(len(self.moved)),
        }

    def retune(self, state: Arrays, history: np.ndarray, key: jax.Array) -> Arrays:
        """Learn from the later half of the ``(iterations, chains, size)`` positions so far."""
        recent = history[len(history) // 2 :, :, self.moved]
        return state | {
            "averaging": tuning.fresh_step_sizes(history.shape[1], len(self.moved)),
            "factor": tuning.fit_factor(tuning.within_chains(recent), state["factor"]),
        }

    def _iterate(
        self, state: Arrays, key: jax.Array, warm: jax.Array, rows: Rows
    ) -> tuple[Arrays, Arrays]:
        def chain(own: Arrays, key: jax.Array) -> tuple[Arrays, Arrays]:
            for_move, for_edges = jax.random.split(key)
            x, shortfall, stats = self.move(state | own, for_move, warm, rows)
            start = x, stats["lp"], own["edge_steps"]
            x, value, steps = move_edges(
                lambda x: self.density(x, rows), self.edges, start, for_edges, warm
            )
            averaging = tuning.learn_step_size(own["averaging"], shortfall, warm)
            stats |= {
                "position": x,
                "lp": value,
                "step_size": tuning.step_size(own["averaging"], warm),
            }
            return {"position": x, "averaging": averaging, "edge_steps": steps}, stats

        chains = len(state["position"])
        inputs = {name: state[name] for name in _PER_CHAIN}, jax.random.split(key, chains)
        if self.in_turn(chains, rows):
            own, stats = lax.map(lambda x: chain(*x), inputs)
        else:
            own, stats = jax.vmap(chain)(*inputs)
        return state | own, stats


@functools.partial(jax.jit, static_argnums=0)
def advance(
    kernel: Kernel,
    state: Arrays,
    key_data: jax.Array,
    first: jax.Array,
    count: jax.Array,
    rows: Rows,
) -> tuple[Arrays, Arrays]:
    """Run ``count`` iterations. Each has its own key, so it does not matter where a run pauses."""

    @jax.jit
    def iterate(state: Arrays, iteration: jax.Array, key_data: jax.Array, rows: Rows) -> Any:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data), iteration)
        return kernel._iterate(state, key, iteration < kernel.settings.warmup, rows)

    def step(index: jax.Array, carry: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        state, stats = iterate(carry[0], first + index, key_data, rows)
        return state, {name: carry[1][name].at[index].set(stats[name]) for name in stats}

    shapes = iterate.eval_shape(state, first, key_data, rows)[1]
    record = {name: jnp.zeros((LONGEST_ADVANCE, *x.shape), x.dtype) for name, x in shapes.items()}
    return lax.fori_loop(jnp.zeros_like(count), count, step, (state, record))
