"""The sums over all samples, for a batch of chains."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from ..._data.params import Flat
from ..layout.blocks import Block, BlockPlanner
from ..layout.mesh import BY_ROW, CHAINS, DATA, EVERYWHERE, on_mesh, own_shard
from ..layout.placement import PlacedRows, each_sample
from ..trace.staging import Prepared, StagedModel
from .collectives import Reduced, all_of, among_all, each, share_of, sum_over_devices, whole_ends
from .sums import FIRST, OPEN, Added, Pass, State

Placed = tuple[PlacedRows, ...]
"""The rows of each set of groups: the events, then the injections."""


def in_turns(turn: Callable[[Any], Any], chains: Any) -> Any:
    """Apply a function of a batch to each of ``(turns, together, ...)``, and join the results."""
    turns, together = jax.tree.leaves(chains)[0].shape[:2]
    results = lax.map(turn, chains) if turns > 1 else each(turn, chains)
    return jax.tree.map(lambda x: x.reshape(turns * together, *x.shape[2:]), results)


class Kernel(Protocol):
    """A way to make one chain's pass over one device's rows."""

    def plan(self, planner: BlockPlanner, chains: int, rows: int) -> Block:
        """How many of the chains and rows to take together."""

    def __call__(self, plan: Pass, prepared: Prepared, rows: PlacedRows) -> State:
        """Sum the weights of each event."""

    def add_up(
        self, plan: Pass, prepared: Prepared, rows: PlacedRows, factors: jax.Array | None
    ) -> Added:
        """Add up a plain sum, or else the gradients of the samples' log weights.

        Each gradient is then multiplied by ``w * (a + b * w + d * offset)``, where ``factors``
        has a column ``shift, a, b, d`` for each event, and ``w`` is in units of ``exp(shift)``.
        """


@dataclasses.dataclass(frozen=True)
class Reducer:
    model: StagedModel
    mesh: Mesh
    least_shared: int
    """The smallest batch to share out along the chains axis."""
    threads: int
    planner: BlockPlanner
    groups: tuple[int, ...]
    """How many there are in each set. Each term of a plain sum counts as one."""
    reaches: tuple[int, ...]
    """The most groups of each set that one device has a part of."""

    @property
    def shards(self) -> int:
        return self.mesh.shape[DATA]

    def __call__(
        self, kernel: Kernel, params: Flat, placed: Placed, moments: int, per_group: bool
    ) -> list[Reduced]:
        """Reduce each set of groups for a batch of parameter sets."""
        together = self.together([kernel], len(params.reals), placed)
        plans = self.passes(kernel, together, placed, moments, per_group)

        def of_events(mine: Flat, placed: Placed) -> list[Reduced]:
            one = functools.partial(self._one_chain, kernel, plans, placed)
            states = in_turns(functools.partial(each, one), mine)
            wholes = whole_ends(states, placed, self.shards)
            return [
                each(functools.partial(share_of, rows, groups * per_group), state, whole)
                for rows, groups, state, whole in zip(placed, self.groups, states, wholes)
            ]

        def of_whole_events(mine: Flat, placed: Placed) -> list[Reduced]:
            one = functools.partial(self._whole_events, kernel, plans, placed)
            return in_turns(functools.partial(each, one), mine)

        def of_a_plain_sum(mine: Flat, placed: Placed) -> list[Reduced]:
            one = functools.partial(self._plain_sum, kernel, plans[0], placed[0])
            return [in_turns(functools.partial(each, one), mine)]

        body = of_events if self.shards > 1 else of_whole_events
        body = of_a_plain_sum if self.model.kind.is_plain_sum else body
        return self.on_devices(body, params, placed, together)

    def together(self, kernels: Sequence[Kernel], chains: int, placed: Placed) -> int:
        """How many chains a device can take at once, within the memory budget."""
        own, counts = -(-chains // self.slices(chains)), [len(x.ending) for x in placed]
        own = self.planner.in_one_turn(
            own, self.model.prepared_elements * placed[0].ending.dtype.itemsize
        )
        return min(
            k.plan(self.planner, own, n // self.shards).chains for k in kernels for n in counts
        )

    def passes(
        self, kernel: Kernel, together: int, placed: Placed, moments: int, per_group: bool
    ) -> list[Pass]:
        planner = self.planner
        blocks = [kernel.plan(planner, together, len(x.ending) // self.shards) for x in placed]
        return [
            Pass(self.model, moments, reach * per_group, block.rows, planner.width, planner.on_cpu)
            for reach, block in zip(self.reaches, blocks)
        ]

    def on_devices(
        self, body: Callable[..., Any], batch: Any, placed: Placed, together: int
    ) -> Any:
        """The sum over the devices of ``body(its chains, its rows)``, for each chain of a batch.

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

        results = on_mesh(on_device, self.mesh, (EVERYWHERE, BY_ROW), EVERYWHERE)(padded, placed)
        return jax.tree.map(lambda x: x[:chains], results)

    def slices(self, chains: int) -> int:
        """Into how many slices a batch is cut."""
        return self.mesh.shape[CHAINS] if chains >= self.least_shared else 1

    def log_weights(self, params: Flat, placed: Placed) -> list[jax.Array]:
        """Every slot's log weight for one parameter set, sharded as the samples are."""

        def on_device(params: Flat, placed: Placed) -> list[jax.Array]:
            return [self._weigh_slots(self.model.prepare(params), rows) for rows in placed]

        return on_mesh(on_device, self.mesh, (EVERYWHERE, BY_ROW), BY_ROW)(params, placed)

    def _weigh_slots(self, prepared: Prepared, rows: PlacedRows) -> jax.Array:
        def one_row(row: tuple[list[jax.Array], jax.Array]) -> jax.Array:
            weigh = functools.partial(self.model.log_weight, prepared)
            return each_sample(weigh, row[0], self.planner.width)

        block = self.planner.plan(1, len(rows.ending))
        return lax.map(one_row, (rows.stored, rows.ending), batch_size=block.rows)

    def prepare_with_pull_back(self, params: Flat) -> tuple[Prepared, Callable[..., jax.Array]]:
        """The work on parameters alone, and the map from a kernel's gradient to the reals'."""

        def prepare(reals: jax.Array) -> tuple[jax.Array, Prepared]:
            prepared = self.model.prepare(params._replace(reals=reals), True)
            flat = [x.ravel().astype(reals.dtype) for x in prepared.differentiable]
            return jnp.concatenate([reals[:0], *flat]), prepared

        _, pull_back, prepared = jax.vjp(prepare, params.reals, has_aux=True)
        return prepared, lambda gradient: pull_back(gradient)[0]

    def _plain_sum(self, kernel: Kernel, plan: Pass, rows: PlacedRows, params: Flat) -> Reduced:
        if plan.moments:
            prepared, pull_back = self.prepare_with_pull_back(params)
        else:
            prepared = self.model.prepare(params)
        totals, gradient = kernel.add_up(plan._replace(events=0), prepared, rows, None)
        totals = jnp.where(totals == jnp.inf, jnp.nan, totals)
        jacobian = pull_back(gradient)[None] if plan.moments else params.reals[None][:0]
        per_group = jnp.zeros((3, 0), totals.dtype)
        if plan.events:
            terms = self._weigh_slots(prepared, rows).ravel()
            terms = jnp.where(terms == jnp.inf, jnp.nan, terms)
            columns = jnp.stack([terms, jnp.zeros_like(terms), jnp.ones_like(terms)])
            per_group = among_all(columns, own_shard(self.shards) * len(terms), self.groups[0])
        return Reduced(totals, jacobian, per_group)

    def _whole_events(
        self, kernel: Kernel, plans: Sequence[Pass], placed: Placed, params: Flat
    ) -> list[Reduced]:
        """With no exchange to wait for, each set has one gradient to carry back, and not three."""
        moments = plans[0].moments
        if moments:
            prepared, pull_back = self.prepare_with_pull_back(params)
        else:
            prepared = self.model.prepare(params)
        found = [all_of(kernel(plan, prepared, rows)) for plan, rows in zip(plans, placed)]
        if not moments:
            return [x._replace(jacobian=params.reals[None][:0]) for x in found]
        pulled = each(pull_back, jnp.concatenate([x.jacobian for x in found]))
        return [x._replace(jacobian=own) for x, own in zip(found, jnp.split(pulled, len(found)))]

    def _one_chain(
        self, kernel: Kernel, plans: Sequence[Pass], placed: Placed, params: Flat
    ) -> list[State]:
        """A state for each set of groups, with its gradients carried back to the parameters."""
        if not plans[0].moments:
            prepared = self.model.prepare(params)
            none = jnp.zeros((3, 0, len(params.reals)), params.reals.dtype)
            return [kernel(p, prepared, x)._replace(gradients=none) for p, x in zip(plans, placed)]

        prepared, pull_back = self.prepare_with_pull_back(params)
        states = [kernel(plan, prepared, rows) for plan, rows in zip(plans, placed)]
        # A lone group is never closed, and is either a device's first or its open one. One
        # gradient then serves for both, since the part without weight counts for nothing.
        cotangents = [
            (x.gradients[FIRST] + x.gradients[OPEN])[None] if groups == 1 else x.gradients
            for groups, x in zip(self.groups, states)
        ]
        pulled = jax.vmap(jax.vmap(pull_back))(jnp.concatenate(cotangents))
        parts = lax.split(pulled, [len(x) for x in cotangents])
        parts = [x if len(x) > 1 else jnp.concatenate([jnp.zeros_like(x), x, x]) for x in parts]
        return [state._replace(gradients=part) for state, part in zip(states, parts)]
