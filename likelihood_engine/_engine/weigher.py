"""Each sample's own weight, for a batch of chains."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from .._data.params import Flat
from .kernels import choose_weight_loop
from .layout.mesh import BY_STRIP, CHAINS, DATA, EVERYWHERE, on_mesh
from .layout.placement import PlacedStrips
from .llvm.kernel import CompiledKernel
from .reduce.reduction import Reducer
from .reduce.sums import Pass
from .task import Task
from .trace.staging import Prepared
from .verify import fault_of_weights

BY_CHAIN = PartitionSpec((CHAINS, DATA))
"""Every device of the mesh takes its own part of a batch."""
_TOGETHER = 4
"""So many chains' weights are in memory at once, in a pass over all the samples."""


@dataclasses.dataclass(frozen=True)
class Weigher:
    """Its strips may mix events, so what belongs to an event is stored for each of its samples.

    The work on parameters alone is a program of its own, which is then compiled only once.
    """

    reducer: Reducer
    kernel: CompiledKernel | None

    @classmethod
    def of(cls, reducer: Reducer, task: Task, example: Flat) -> "Weigher":
        """All processes call it together."""
        # It adds nothing up, so catalogues with other events can share its compiled programs.
        model = reducer.model.by_sample()
        by_sample = dataclasses.replace(reducer, model=model, groups=(), reaches=())

        def verify(kernel: CompiledKernel) -> str | None:
            return fault_of_weights(reducer, cls(by_sample, kernel).of_strips, task, example)

        return cls(by_sample, choose_weight_loop(by_sample, verify))

    def of_component(self, name: str, task: Task, example: Flat) -> "Weigher":
        """The same for one component of the task's model. All processes call it together."""
        traced = task.model.component(name)
        reducer = dataclasses.replace(
            self.reducer, model=self.reducer.model.like(traced, task.groups.kind)
        )
        return Weigher.of(reducer, task._replace(model=traced), example)

    def of_strips(self, params: Flat, stored: list[jax.Array]) -> jax.Array:
        """As a call does, but from a batch of parameters and strips as they were placed."""
        return self(self.prepare(params), self._spread(stored), len(params.reals))

    def prepare(self, params: Flat) -> Prepared:
        """For a batch."""
        return jax.vmap(self.reducer.model.prepare)(params)

    def __call__(self, prepared: Prepared, stored: list[jax.Array], chains: int) -> jax.Array:
        """On one device, the log weights of some strips as ``(chains, slots)``."""
        planner, count = self.reducer.planner, len(stored[0])
        strips = PlacedStrips(stored, jnp.zeros(count, jnp.int32), jnp.zeros(count))
        weigh: Any = self.reducer.weigh_slots
        if self.kernel:
            block = self.kernel.plan(planner, chains, count)
            plan = Pass(self.reducer.model, 0, 0, block.strips, planner.width, planner.on_cpu)
            weigh = functools.partial(self.kernel.log_weights, plan)
        return jax.vmap(weigh, (0, None), axis_size=chains)(prepared, strips).reshape(chains, -1)

    def _spread(self, stored: list[jax.Array]) -> list[jax.Array]:
        return [jnp.broadcast_to(x, (*x.shape[:-1], self.reducer.planner.width)) for x in stored]

    def blank(self, strips: PlacedStrips) -> jax.Array:
        """A zero for each slot, sharded as the samples are."""
        shape = len(strips.event), self.reducer.planner.width
        sharding, dtype = NamedSharding(self.reducer.mesh, BY_STRIP), jnp.result_type(float)
        zeros = np.zeros(sharding.shard_shape(shape), dtype)
        return jax.make_array_from_callback(shape, sharding, lambda _: zeros)

    def of_placed(self, prepared: Prepared, strips: PlacedStrips, chains: int) -> jax.Array:
        """The ``(chains, strips, width)`` log weights of all the slots, sharded as those are."""

        def on_device(prepared: Prepared, stored: list[jax.Array]) -> jax.Array:
            logs = self(prepared, self._spread(stored), chains)
            return logs.reshape(chains, -1, self.reducer.planner.width)

        specs = EVERYWHERE, BY_STRIP
        sharded = on_mesh(on_device, self.reducer.mesh, specs, PartitionSpec(None, DATA))
        return sharded(prepared, strips.stored)

    def shares(
        self,
        prepared: Prepared,
        log_sums: jax.Array,
        factors: jax.Array,
        power: jax.Array,
        so_far: jax.Array,
        against: jax.Array,
        strips: PlacedStrips,
    ) -> tuple[jax.Array, jax.Array]:
        """Each slot's share of its group's sum to a ``power``, times its group's factor.

        ``log_sums`` and ``factors`` have a row for each chain. The first result is ``so_far`` plus
        the sum over the chains. The second is each shard's dot product with ``against``, for each
        chain. No weights are kept from one turn of chains to the next.
        """

        def on_device(turns: Any, power: jax.Array, own: Any) -> Any:
            (strips, so_far, against), stored = own, self._spread(own[0].stored)

            def add(total: jax.Array, turn: Any) -> tuple[jax.Array, jax.Array]:
                log_weights = self(turn[0], stored, _TOGETHER).reshape(_TOGETHER, *total.shape)
                log_sum, factor = (
                    jnp.take(x, strips.event, 1, mode="clip")[..., None] for x in turn[1:]
                )
                terms = jnp.exp(power * (log_weights - log_sum))
                terms = jnp.where(terms < jnp.inf, factor * terms, 0)
                return sum(terms, total), jnp.sum(terms * against, (1, 2))

            total, dots = lax.scan(add, so_far, turns)
            return total, dots.reshape(1, -1)

        turns = jax.tree.map(
            lambda x: x.reshape(len(log_sums) // _TOGETHER, _TOGETHER, *x.shape[1:]),
            (prepared, log_sums, factors),
        )
        specs = EVERYWHERE, EVERYWHERE, BY_STRIP
        sharded = strips._replace(groups=None), so_far, against
        return on_mesh(on_device, self.reducer.mesh, specs, BY_STRIP)(turns, power, sharded)
