"""The sums over all samples, for a batch of chains."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from ..._data.params import Flat
from ..layout.blocks import Block, BlockPlanner
from ..layout.mesh import BY_ROW, CHAINS, DATA, EVERYWHERE, on_mesh
from ..layout.placement import PlacedRows
from ..trace.staging import Prepared, StagedModel
from .collectives import Reduced, each, join, sum_over_devices
from .sums import FIRST, OPEN, Pass, State

Placed = tuple[PlacedRows, ...]
"""The rows of each set of groups: the events, then the injections."""


class Kernel(Protocol):
    """A way to make one chain's pass over one device's rows."""

    def plan(self, planner: BlockPlanner, chains: int, rows: int) -> Block:
        """How many of the chains and rows to take together."""

    def __call__(self, plan: Pass, prepared: Prepared, rows: PlacedRows) -> State: ...


@dataclasses.dataclass(frozen=True)
class Reducer:
    model: StagedModel
    mesh: Mesh
    least_shared: int
    """The smallest batch to share out along the chains axis."""
    planner: BlockPlanner
    groups: tuple[int, ...]
    """How many there are in each set."""

    def __call__(
        self, kernel: Kernel, params: Flat, placed: Placed, moments: int, per_group: bool
    ) -> list[Reduced]:
        """Reduce each set of groups for a batch of parameter sets.

        The batch is cut into a slice for each place on the mesh's chains axis. A device takes
        its slice in turns, each of as many chains as the memory budget allows.
        """
        chains, shards = len(params.reals), self.mesh.shape[DATA]
        slices = self.slices(chains)
        counts = [len(rows.ending) // shards for rows in placed]
        together = min(kernel.plan(self.planner, -(-chains // slices), n).chains for n in counts)
        turns = -(-chains // (slices * together))
        plans = [
            Pass(
                self.model,
                moments,
                groups if per_group else 0,
                kernel.plan(self.planner, together, count).rows,
                self.planner.on_cpu,
            )
            for groups, count in zip(self.groups, counts)
        ]
        # Spare places in the batch repeat the last chain.
        place = jnp.minimum(jnp.arange(slices * turns * together), chains - 1)
        padded = params if len(place) == chains else jax.tree.map(lambda x: x[place], params)
        padded = jax.tree.map(lambda x: x.reshape(slices, turns, together, x.shape[1]), padded)

        def on_device(params: Flat, placed: Placed) -> list[Reduced]:
            own = lax.axis_index(CHAINS) if slices > 1 else 0
            mine = jax.tree.map(lambda x: x[own], params)
            turn = functools.partial(each, lambda one: self._one_chain(kernel, plans, one, placed))
            states = lax.map(turn, mine) if turns > 1 else each(turn, mine)
            states = jax.tree.map(lambda x: x.reshape(turns * together, *x.shape[2:]), states)
            shares = join(states, placed, shards)
            axes = (CHAINS, DATA) if slices > 1 else (DATA,)
            return sum_over_devices(shares, axes, own, slices) if slices * shards > 1 else shares

        reduced = on_mesh(on_device, self.mesh, (EVERYWHERE, BY_ROW), EVERYWHERE)(padded, placed)
        return jax.tree.map(lambda x: x[:chains], reduced)

    def slices(self, chains: int) -> int:
        """Into how many slices a batch is cut."""
        return self.mesh.shape[CHAINS] if chains >= self.least_shared else 1

    def log_weights(self, params: Flat, placed: Placed) -> list[jax.Array]:
        """Every slot's log weight for one parameter set, sharded as the samples are."""

        def on_device(params: Flat, placed: Placed) -> list[jax.Array]:
            per_row = jax.vmap(functools.partial(self.model.log_weight, self.model.prepare(params)))
            blocks = [self.planner.plan(1, len(rows.ending)) for rows in placed]
            return [lax.map(per_row, x.stored, batch_size=b.rows) for x, b in zip(placed, blocks)]

        return on_mesh(on_device, self.mesh, (EVERYWHERE, BY_ROW), BY_ROW)(params, placed)

    def _one_chain(
        self, kernel: Kernel, plans: Sequence[Pass], params: Flat, placed: Placed
    ) -> list[State]:
        """A state for each set of groups, with its gradients carried back to the parameters."""
        if not plans[0].moments:
            prepared = self.model.prepare(params)
            none = jnp.zeros((3, 0, len(params.reals)), params.reals.dtype)
            return [kernel(p, prepared, x)._replace(gradients=none) for p, x in zip(plans, placed)]

        def prepare(reals: jax.Array) -> tuple[jax.Array, Prepared]:
            prepared = self.model.prepare(params._replace(reals=reals), True)
            flat = [x.ravel().astype(reals.dtype) for x in prepared.differentiable]
            return jnp.concatenate([reals[:0], *flat]), prepared

        _, pull_back, prepared = jax.vjp(prepare, params.reals, has_aux=True)
        states = [kernel(plan, prepared, rows) for plan, rows in zip(plans, placed)]
        # A lone group is never closed, and is either a device's first or its open one. One
        # gradient then serves for both, since the part without weight counts for nothing.
        cotangents = [
            (x.gradients[FIRST] + x.gradients[OPEN])[None] if groups == 1 else x.gradients
            for groups, x in zip(self.groups, states)
        ]
        (pulled,) = jax.vmap(jax.vmap(pull_back))(jnp.concatenate(cotangents))
        parts = lax.split(pulled, [len(x) for x in cotangents])
        parts = [x if len(x) > 1 else jnp.concatenate([jnp.zeros_like(x), x, x]) for x in parts]
        return [state._replace(gradients=part) for state, part in zip(states, parts)]
