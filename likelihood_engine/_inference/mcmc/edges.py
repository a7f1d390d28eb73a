"""A random walk in each coordinate that moves a hard edge, which no gradient can see."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .chain import Chain

_SWEEPS, _TARGET_ACCEPT, _LEARNING_RATE = 3, 0.4, 0.15
"""In one dimension the best rate is about 0.44 (Gelman, Roberts and Gilks, 1996)."""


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
        change = _LEARNING_RATE * (accepted - _TARGET_ACCEPT)
        return chain._replace(edge_steps=chain.edge_steps.at[edge].add(change))
