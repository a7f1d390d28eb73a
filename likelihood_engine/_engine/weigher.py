"""Each sample's own weight, for a batch of chains."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from .._data.params import Flat
from .layout.mesh import BY_STRIP, CHAINS, DATA, EVERYWHERE, on_mesh
from .layout.placement import PlacedStrips
from .llvm.kernel import CompiledKernel, compile_loop, machine_for
from .reduce.reduction import Reducer
from .reduce.sums import Pass
from .trace.staging import Prepared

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
    def of(cls, reducer: Reducer) -> "Weigher":
        model, kernel = reducer.model.by_sample(), None
        if isinstance(reducer.kernels.value, CompiledKernel):
            machine = machine_for(reducer.mesh.local_devices, reducer.threads)
            dtype = np.dtype(jnp.result_type(float))
            kernel = compile_loop(model, reducer.planner.width, None, machine, dtype)
            kernel.start_compiling()
        return cls(dataclasses.replace(reducer, model=model), kernel)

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

    def mean_squares(
        self, prepared: Prepared, log_sums: jax.Array, strips: PlacedStrips
    ) -> jax.Array:
        """Each slot's squared share of its group's sum, averaged over a batch.

        ``log_sums`` has the groups' sums for each chain. The result is sharded as the samples
        are, and no weights are kept from one turn of chains to the next.
        """

        def on_device(turns: Any, strips: PlacedStrips) -> jax.Array:
            stored = self._spread(strips.stored)

            def add(total: jax.Array, turn: Any) -> tuple[jax.Array, None]:
                log_weights = self(turn[0], stored, _TOGETHER).reshape(_TOGETHER, *total.shape)
                own = jnp.take(turn[1], strips.event, axis=1, mode="clip")[..., None]
                squares = jnp.exp(2 * (log_weights - own))
                return sum(jnp.where(squares < jnp.inf, squares, 0), total), None

            blank = jnp.zeros((len(strips.event), self.reducer.planner.width))
            return lax.scan(add, blank, turns)[0] / count

        count = len(log_sums)
        turns = jax.tree.map(
            lambda x: x.reshape(count // _TOGETHER, _TOGETHER, *x.shape[1:]),
            (prepared, log_sums),
        )
        specs = (EVERYWHERE, BY_STRIP), BY_STRIP
        return on_mesh(on_device, self.reducer.mesh, *specs)(turns, strips._replace(groups=None))
