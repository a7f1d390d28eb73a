"""What every strategy needs: a batch of chains shared out over the devices, and the kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from ..._data.params import Flat
from ..layout.blocks import Block, BlockPlanner
from ..layout.mesh import BY_STRIP, CHAINS, DATA, EVERYWHERE, on_mesh
from ..layout.placement import PlacedStrips, each_sample
from ..trace.staging import Prepared, StagedModel
from .collectives import each, sum_over_devices
from .sums import Added, Pass, State

Placed = tuple[PlacedStrips, ...]
"""The strips of each set of groups: the events, then the injections."""


def in_turns(turn: Callable[[Any], Any], chains: Any) -> Any:
    """Apply a function of a batch to each of ``(turns, together, ...)``, and join the results."""
    turns, together = jax.tree.leaves(chains)[0].shape[:2]
    results = lax.map(turn, chains) if turns > 1 else each(turn, chains)
    return jax.tree.map(lambda x: x.reshape(turns * together, *x.shape[2:]), results)


class Kernel(Protocol):
    """A way to make one chain's pass over one device's strips."""

    def plan(self, planner: BlockPlanner, chains: int, strips: int) -> Block:
        """How many of the chains and strips to take together."""

    def __call__(self, plan: Pass, prepared: Prepared, strips: PlacedStrips) -> State:
        """Sum the weights of each event."""

    def add_up(
        self, plan: Pass, prepared: Prepared, strips: PlacedStrips, factors: jax.Array | None
    ) -> Added:
        """Add up a plain sum, or else the gradients of the samples' log weights.

        Each gradient is then multiplied by ``w * (a + b * w + d * offset)``, where ``factors``
        has a column ``shift, a, b, d`` for each event, and ``w`` is in units of ``exp(shift)``.
        """


class Kernels(NamedTuple):
    value: Kernel
    gradient: Kernel
    fallback_reason: str | None
    """Why one of them is the portable kernel, if one is."""


@dataclasses.dataclass(frozen=True)
class Reducer:
    model: StagedModel
    mesh: Mesh
    least_shared: int
    """The smallest batch to share out along the chains axis."""
    threads: int
    planner: BlockPlanner
    groups: tuple[int, ...]
    """How many there are in each set. See ``Groups.terms``."""
    reaches: tuple[int, ...]
    """The most groups of each set that one device has a part of."""
    kernels: Kernels

    @property
    def shards(self) -> int:
        return self.mesh.shape[DATA]

    def kernel(self, moments: int) -> Kernel:
        return self.kernels.gradient if moments else self.kernels.value

    def together(self, moments: Sequence[int], chains: int, placed: Placed) -> int:
        """How many chains a device can take at once, within the budget, in each such pass."""
        own, counts = -(-chains // self.slices(chains)), [len(x.ending) for x in placed]
        prepared_bytes = self.model.prepared_elements * placed[0].ending.dtype.itemsize
        own, kernels = self.planner.in_one_turn(own, prepared_bytes), map(self.kernel, moments)
        return min(
            k.plan(self.planner, own, n // self.shards).chains for k in kernels for n in counts
        )

    def passes(self, together: int, placed: Placed, moments: int, per_group: bool) -> list[Pass]:
        planner, kernel = self.planner, self.kernel(moments)
        blocks = [kernel.plan(planner, together, len(x.ending) // self.shards) for x in placed]
        return [
            Pass(
                self.model, moments, reach * per_group, block.strips, planner.width, planner.on_cpu
            )
            for reach, block in zip(self.reaches, blocks)
        ]

    def on_devices(
        self, body: Callable[..., Any], batch: Any, placed: Placed, together: int
    ) -> Any:
        """The sum over the devices of ``body(its chains, its strips)``, for each chain of a batch.

        The batch is cut into a slice for each place on the mesh's chains axis. ``body`` gets its
        slice as ``(turns, together, ...)`` arrays, and gives results with one leading axis.
        """
        chains = len(jax.tree.leaves(batch)[0])
        slices = self.slices(chains)
        turns = -(-chains // (slices * together))
        # Spare places in the batch repeat the last chain.
        place = jnp.minimum(jnp.arange(slices * turns * together), chains - 1)
        padded = batch if len(place) == chains else jax.tree.map(lambda x: x[place], batch)
        padded = jax.tree.map(lambda x: x.reshape(slices, turns, together, *x.shape[1:]), padded)

        def on_device(batch: Any, placed: Placed) -> Any:
            own = lax.axis_index(CHAINS) if slices > 1 else 0
            shares = body(jax.tree.map(lambda x: x[own], batch), placed)
            axes = (CHAINS, DATA) if slices > 1 else (DATA,)
            is_alone = slices * self.shards == 1
            return shares if is_alone else sum_over_devices(shares, axes, own, slices)

        results = on_mesh(on_device, self.mesh, (EVERYWHERE, BY_STRIP), EVERYWHERE)(padded, placed)
        return jax.tree.map(lambda x: x[:chains], results)

    def slices(self, chains: int) -> int:
        """Into how many slices a batch is cut."""
        return self.mesh.shape[CHAINS] if chains >= self.least_shared else 1

    def log_weights(self, params: Flat, placed: Placed) -> list[jax.Array]:
        """Every slot's log weight for one parameter set, sharded as the samples are."""

        def on_device(params: Flat, placed: Placed) -> list[jax.Array]:
            return [self.weigh_slots(self.model.prepare(params), strips) for strips in placed]

        return on_mesh(on_device, self.mesh, (EVERYWHERE, BY_STRIP), BY_STRIP)(params, placed)

    def weigh_slots(self, prepared: Prepared, strips: PlacedStrips) -> jax.Array:
        def one_strip(strip: tuple[list[jax.Array], jax.Array]) -> jax.Array:
            weigh = functools.partial(self.model.log_weight, prepared)
            return each_sample(weigh, strip[0], self.planner.width)

        block = self.planner.plan(1, len(strips.ending))
        return lax.map(one_strip, (strips.stored, strips.ending), batch_size=block.strips)

    def prepare(self, params: Flat, moments: int) -> tuple[Prepared, Any]:
        """The work on parameters alone, and the map from a kernel's gradient to the reals'."""
        if not moments:
            return self.model.prepare(params), None

        def prepare(reals: jax.Array) -> tuple[jax.Array, Prepared]:
            prepared = self.model.prepare(params._replace(reals=reals), True)
            flat = [x.ravel().astype(reals.dtype) for x in prepared.differentiable]
            return jnp.concatenate([reals[:0], *flat]), prepared

        _, pull_back, prepared = jax.vjp(prepare, params.reals, has_aux=True)
        return prepared, lambda gradient: pull_back(gradient)[0]
