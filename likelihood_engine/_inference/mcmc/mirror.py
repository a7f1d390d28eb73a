"""A step across the cut of each angle.

An angle's coordinate runs from -pi at minus infinity to pi at plus infinity, so no trajectory
crosses between them. Its negative is the mirror image, just across that cut.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .chain import Chain


@dataclasses.dataclass(frozen=True)
class Mirror:
    coordinates: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.coordinates)

    def propose(self, chain: Chain, index: Any, key: jax.Array, chance: Any) -> tuple[Any, Any]:
        image = chain.position.at[jnp.array(self.coordinates)[index]].multiply(-1)
        # Barker's rule (1965), since under Metropolis' it could flip to and fro in every iteration.
        return image, jnp.log(chance / (1 - chance))

    def learn(self, chain: Chain, index: Any, accepted: Any) -> Chain:
        return chain
