"""A way to the sums and their gradient. The plan chooses one for each loop, once."""

import abc
import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
from jax.sharding import Mesh

from ..._data.catalogue import Groups
from ..._data.params import Flat
from ..layout.packing import Packing
from ..layout.placement import PlacedStrips
from .reduction import Placed, Reducer


class Finisher(Protocol):
    """What the caller makes of the first set of groups.

    ``extras`` is a vector for each chain, which the engine only hands on.
    """

    def group(
        self, params: Flat, extras: jax.Array, log_z: jax.Array, variance: jax.Array, data: Any
    ) -> jax.Array:
        """What one group adds to the totals. Only ``TwoSweeps`` allows for more than those two."""

    def objective(self, params: Flat, extras: jax.Array, totals: jax.Array) -> jax.Array:
        """The number whose gradient is wanted."""


class Finished(NamedTuple):
    """For each chain. What was not asked for is empty."""

    totals: jax.Array
    by_reals: jax.Array
    by_extras: jax.Array
    """These two are the objective's gradient."""
    per_group: jax.Array
    """``log Z``, its variance, ``n_eff`` and then the finisher's vector, along the second axis."""


@dataclasses.dataclass(frozen=True)
class Strategy(abc.ABC):
    """It works in two steps, because the first set's extras come from the other sets' results."""

    moments: int
    """How many gradient vectors its kernel keeps: none, one, or one more for the variance."""

    @property
    def for_values(self) -> "Strategy":
        return dataclasses.replace(self, moments=0)

    def completed(
        self, strips: PlacedStrips, groups: Groups, packing: Packing, mesh: Mesh
    ) -> PlacedStrips:
        """The placed samples, with whatever else it needs on the devices."""
        return strips

    @abc.abstractmethod
    def sweep(self, reducer: Reducer, params: Flat, placed: Placed, per_group: bool) -> list[Any]:
        """Each set's ``Reduced``, or None if that has to wait for the extras."""

    @abc.abstractmethod
    def finish(
        self,
        reducer: Reducer,
        finisher: Finisher,
        batch: tuple[Flat, jax.Array],
        strips: PlacedStrips,
        swept: Any,
        per_group: bool,
    ) -> Finished:
        """The first set, from the parameters and the extras, and from what ``sweep`` gave."""
