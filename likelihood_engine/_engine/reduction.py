"""The sums over all samples, for a batch of chains. The only ``shard_map`` is here."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from .._params import Flat
from .blocks import Block, BlockPlanner
from .mesh import CHAINS, DATA
from .native import NativeKernel
from .portable import portable_kernel
from .staging import Prepared, StagedModel
from .stream import CLOSED, FIRST, OPEN, Pass, Rows, State, Sums, combine, scaled, stream

EVERYWHERE, BY_ROW = PartitionSpec(), PartitionSpec(DATA)
Sweep = Callable[[Pass, Prepared, Rows], State]


class Reduced(NamedTuple):
    """The results for each chain, on every device."""

    totals: jax.Array
    """``(2, 2)``: ``sum log Z`` and ``sum v`` of the events, then ``log sum w`` and
    ``sum w^2 / (sum w)^2`` of the injections."""
    jacobian: jax.Array
    """``(2, moments, reals)``: derivatives of ``totals[:, :moments]``."""
    per_event: jax.Array
    """``(3, events)``: ``log Z``, ``v`` and ``n_eff``."""


def on_mesh(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    """``shard_map``. JAX 0.11 crashes on an empty argument, so one gets in with a stand-in."""

    def stand_in(x: jax.Array) -> jax.Array:
        return x if x.size else jnp.zeros([max(length, 1) for length in x.shape], x.dtype)

    def emptied(x: jax.Array, given: jax.Array) -> jax.Array:
        return x if given.size else x[tuple(slice(length) for length in given.shape)]

    def call(*given: Any) -> Any:
        def body(*arguments: Any) -> Any:
            return function(*jax.tree.map(emptied, arguments, given))

        # The check of varying axes would refuse loops in a model, and move sums into the scan.
        mapped = jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        return mapped(*jax.tree.map(stand_in, given))

    return call


def map_rows(function: Callable[..., Any], arrays: list[jax.Array], block_rows: int) -> Any:
    """Apply a function of many samples to ``(rows, width)`` arrays, a block at a time."""
    return lax.map(function, arrays, batch_size=block_rows)


def _each(function: Callable[..., Any], *batches: Any) -> Any:
    """``vmap``, but without its tracing time for a batch of one, which every call traces first."""
    if len(jax.tree.leaves(batches)[0]) > 1:
        return jax.vmap(function)(*batches)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batches)))


@dataclasses.dataclass(frozen=True)
class Reducer:
    model: StagedModel
    mesh: Mesh
    least_shared: int
    planner: BlockPlanner
    events: int
    native: NativeKernel

    def __call__(
        self,
        params: Flat,
        rows: Rows,
        *,
        moments: int = 0,
        per_event: bool = False,
        differentiable: bool = False,
    ) -> Reduced:
        """Reduce for a batch of parameter sets, with at most two collectives."""
        chains = len(params.reals)
        lanes = self.lanes(chains)
        sweep, block = self._choose(-(-chains // lanes), rows, moments, differentiable)
        groups = -(-chains // (lanes * block.chains))
        events = self.events if per_event else 0
        plan = Pass(self.model, moments, events, block.rows, self.planner.on_cpu)
        # Spare places in the batch repeat the last chain.
        place = jnp.minimum(jnp.arange(lanes * groups * block.chains), chains - 1)
        padded = params if len(place) == chains else jax.tree.map(lambda x: x[place], params)
        padded = jax.tree.map(lambda x: x.reshape(lanes, groups, block.chains, x.shape[1]), padded)

        def on_device(params: Flat, rows: Rows) -> Reduced:
            lane = lax.axis_index(CHAINS) if lanes > 1 else 0
            mine = jax.tree.map(lambda x: x[lane], params)
            one_group = functools.partial(_each, lambda one: self._scan(sweep, plan, one, rows))
            state = lax.map(one_group, mine) if groups > 1 else _each(one_group, mine)
            state = jax.tree.map(lambda x: x.reshape(groups * block.chains, *x.shape[2:]), state)
            return self._sum_devices(self._join(state, rows), lane, lanes)

        reduced = on_mesh(on_device, self.mesh, (EVERYWHERE, BY_ROW), EVERYWHERE)(padded, rows)
        return jax.tree.map(lambda x: x[:chains], reduced)

    def lanes(self, chains: int) -> int:
        """Into how many parts a batch is cut."""
        return self.mesh.shape[CHAINS] if chains >= self.least_shared else 1

    def log_weights(self, params: Flat, rows: Rows) -> jax.Array:
        """Every slot's log weight for one parameter set, sharded as the samples are."""

        def on_device(params: Flat, stored: list[jax.Array]) -> jax.Array:
            prepared, block = self.model.prepare(params), self.planner.plan(1, len(stored[0]))
            per_row = jax.vmap(lambda sample: self.model.log_weight(prepared, sample))
            return map_rows(per_row, stored, block.rows)

        return on_mesh(on_device, self.mesh, (EVERYWHERE, BY_ROW), BY_ROW)(params, rows.stored)

    def _choose(self, chains: int, rows: Rows, moments: int, plain: bool) -> tuple[Sweep, Block]:
        count = len(rows.ending) // self.mesh.shape[DATA]
        if plain or self.native.obstacle(moments):
            return functools.partial(stream, portable_kernel), self.planner.plan(chains, count)
        return self.native, self.native.plan(self.planner, chains, count, moments)

    def _scan(self, sweep: Sweep, plan: Pass, params: Flat, rows: Rows) -> State:
        """One chain's state, with its slopes carried back to the real parameters."""
        if not plan.moments:
            state = sweep(plan, self.model.prepare(params), rows)
            return state._replace(slopes=jnp.zeros((3, 0, len(params.reals)), params.reals.dtype))

        def prepare(reals: jax.Array) -> tuple[jax.Array, Prepared]:
            prepared = self.model.prepare(params._replace(reals=reals))
            flat = [x.ravel().astype(reals.dtype) for x in prepared.smooth]
            return jnp.concatenate([reals[:0], *flat]), prepared

        _, pull_back, prepared = jax.vjp(prepare, params.reals, has_aux=True)
        state = sweep(plan, prepared, rows)
        return state._replace(slopes=jax.vmap(jax.vmap(pull_back))(state.slopes)[0])

    def _whole(self, state: State, label: jax.Array) -> Sums:
        """The sums over all devices of this one's first event, its open one, and the injections."""
        if self.mesh.shape[DATA] == 1:
            return Sums(*(jnp.stack([x, y, y], axis=1) for x, y in zip(state.first, state.open)))
        # Two entries a device. Labels travel as floats, split so that float32 holds them exactly.
        dtype, chains = state.totals.dtype, len(state.totals)
        halves = [jnp.tile(half.astype(dtype), (chains, 1)) for half in divmod(label, 4096)]
        mine = jnp.stack([*(jnp.stack(x, axis=1) for x in zip(state.first, state.open)), *halves])
        everyone = lax.all_gather(mine, DATA, axis=2, tiled=True)
        labels = everyone[3, 0].astype(jnp.int32) * 4096 + everyone[4, 0].astype(jnp.int32)
        wanted = jnp.append(label, jnp.int32(self.events))
        matches, parts = wanted[None, :, None] == labels[None, None], Sums(*everyone[:3, :, None])
        shift = jnp.where(matches, parts.shift, jnp.finfo(dtype).min).max(axis=2)
        scale = jnp.exp(parts.shift - shift[..., None])
        first = jnp.where(matches, scale * parts.first, 0).sum(axis=2)
        return Sums(shift, first, jnp.where(matches, scale**2 * parts.second, 0).sum(axis=2))

    def _join(self, state: State, rows: Rows) -> Reduced:
        """This device's share of the results, once events that span devices are made whole."""
        label = jnp.stack([rows.event[0], rows.event[-1]])
        leads = self.mesh.shape[DATA] == 1 or lax.axis_index(DATA) == 0

        def join(state: State, whole: Sums) -> Reduced:
            ended = Sums(*(x[0] for x in whole)).terms(state.first_count)
            injections = jnp.where(leads, jnp.stack([whole.log_sum[2], whole.concentration[2]]), 0)
            factors = whole.slope_factors()
            of_first, of_open = (
                combine(
                    scaled(factors[:, i], jnp.exp(sums.shift - whole.shift[i])), state.slopes[group]
                )
                for i, (group, sums) in enumerate([(FIRST, state.first), (OPEN, state.open)])
            )
            is_event = label[1] < self.events
            of_events = state.slopes[CLOSED] + of_first + jnp.where(is_event, of_open, 0)
            is_first = jnp.arange(state.per_event.shape[1], dtype=label.dtype) == label[0]
            return Reduced(
                jnp.stack([state.totals + ended[:2], injections]),
                jnp.stack([of_events, jnp.where(is_event, 0, of_open)]),
                state.per_event + jnp.where(is_first[None], ended[:, None], 0),
            )

        return _each(join, state, self._whole(state, label))

    def _sum_devices(self, share: Reduced, lane: Any, lanes: int) -> Reduced:
        """Add the devices' shares, and line up the lanes' chains, in one exchange."""
        if lanes * self.mesh.shape[DATA] == 1:
            return share
        flat = jnp.concatenate([x.reshape(len(x), x[0].size) for x in share], axis=1)
        in_lane = jnp.arange(lanes, dtype=jnp.int32) == lane
        flat = jnp.where(in_lane[:, None, None], flat[None], 0).reshape(-1, flat.shape[1])
        flat = lax.psum(flat, (CHAINS, DATA) if lanes > 1 else DATA)
        parts = lax.split(flat, [x[0].size for x in share], axis=1)
        return Reduced(*(part.reshape(len(flat), *x.shape[1:]) for part, x in zip(parts, share)))
