"""A random walk in each coordinate that moves a hard edge, which no gradient can see."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .chain import Chain
from .metropolis import LEARNING_RATE

_SWEEPS = 3
"""The steps of each such coordinate in an iteration."""
_TARGET_ACCEPT = 0.44
"""The best in one dimension (Gelman, Roberts and Gilks, 1996)."""


@dataclasses.dataclass(frozen=True)
class EdgeWalk:
    coordinates: tuple[int, ...]

    @property
    def count(self) -> int:
        return _SWEEPS * len(self.coordinates)

    def propose(self, chain: Chain, index: Any, key: jax.Array, chance: Any) -> tuple[Any, Any]:
        edge = index % len(self.coordinates)
        step = jnp.exp(chain.edge_steps[edge]) * jax.random.normal(key)
        return chain.position.at[jnp.array(self.coordinates)[edge]].add(step), jnp.log(chance)

    def learn(self, chain: Chain, index: Any, accepted: Any) -> Chain:
        edge = index % len(self.coordinates)
        change = LEARNING_RATE * (accepted - _TARGET_ACCEPT)
        return chain._replace(edge_steps=chain.edge_steps.at[edge].add(change))
