"""One chain's pass over one device's strips, in memory that does not depend on their number.

An event that begins and ends on the device goes straight into the totals. Only two are kept
as running sums: the one that is still open, and the device's first, which may have begun on
another device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..layout.placement import PlacedStrips
from ..trace.staging import Prepared
from .segments import over_run
from .sums import CLOSED, FIRST, GROUPS, OPEN, Pass, State, Sums, combine, scaled


class StripSums(NamedTuple):
    """The sums of each strip of a block, and a way to add up their derivatives.

    ``pull_back(factors, in_group)`` takes ``a, b, c`` of ``Sums.gradient_factors`` for each strip,
    and gives the ``(groups, moments, n)`` sums over the strips of each group.
    """

    sums: Sums
    pull_back: Callable[[jax.Array, jax.Array], jax.Array]


WeighBlock = Callable[[Pass, Prepared, list[jax.Array], jax.Array], StripSums]
"""Weighs the block of strips that starts at a given one."""


def stream(weigh: WeighBlock, plan: Pass, prepared: Prepared, strips: PlacedStrips) -> State:
    """Scan the strips, a block at a time."""
    empty = Sums.empty(strips.ending.dtype, plan.is_weighted)

    def step(state: State, begin: jax.Array, fresh: jax.Array) -> State:
        event, count = block_of([strips.event, strips.ending], begin, plan)
        block = weigh(plan, prepared, strips.stored, begin)
        sums = jax.tree.map(lambda x, nothing: jnp.where(fresh, x, nothing), block.sums, empty)
        labels = jnp.maximum(event, event[jnp.argmax(fresh)]), jnp.where(fresh, count, 0)
        return _absorb(plan, state, block._replace(sums=sums), *labels, strips.event[0])

    return scan_blocks(step, _blank(plan, strips.ending.dtype), len(strips.ending), plan)


def scan_blocks(step: Callable[..., Any], state: Any, strips: int, plan: Pass) -> Any:
    """``step(state, first strip, which strips are new)`` for each block.

    The last block moves back to fit, and must skip the strips that it then shares.
    """

    def one(state: Any, begin: jax.Array) -> tuple[Any, None]:
        moved = jnp.minimum(begin, strips - plan.block_strips)
        fresh = moved + jnp.arange(plan.block_strips, dtype=begin.dtype) >= begin
        return step(state, moved, fresh), None

    return lax.scan(one, state, jnp.arange(0, strips, plan.block_strips, dtype=jnp.int32))[0]


def block_of(arrays: list[jax.Array], begin: jax.Array, plan: Pass) -> list[jax.Array]:
    return [lax.dynamic_slice_in_dim(x, begin, plan.block_strips) for x in arrays]


def merge(plan: Pass, shares: State, strips: PlacedStrips) -> State:
    """One state from those of workers that each took an equal share of the strips.

    ``shares`` are stacked in order, but for ``per_event``, which all workers wrote to. A worker
    leaves two events unfinished: its first, which may have begun in the share before, and its
    last, which may go on in the next. Such a part of an event is no different from a strip. So the
    parts are lined up, two for each worker, and ``_absorb`` joins those of the same event.
    """
    workers = len(shares.totals)
    if workers == 1:
        return jax.tree.map(lambda x: x[0], shares)._replace(per_event=shares.per_event)

    def paired(first: jax.Array, open: jax.Array) -> jax.Array:
        return jnp.stack([first, open], axis=1).ravel()

    def pull_back(factors: jax.Array, in_group: jax.Array) -> jax.Array:
        own = jnp.where(in_group[None], factors[:, None], 0).reshape(3, -1, workers, 2, 1, 1)
        return combine(own, shares.gradients[None, :, FIRST:]).sum(axis=(1, 2))

    bounds = np.arange(workers + 1) * len(strips.ending) // workers
    last = bounds[1:] - 1
    event = paired(
        strips.event[bounds[:-1]], strips.event[last] + (strips.ending[last] > 0).astype("i4")
    )
    count = paired(shares.first_count, jnp.zeros_like(shares.first_count))
    is_closed = (np.array(GROUPS) == CLOSED)[:, None, None]
    closed = _blank(plan, count.dtype)._replace(
        totals=shares.totals.sum(axis=0),
        gradients=jnp.where(is_closed, shares.gradients[:, CLOSED].sum(axis=0)[None], 0),
        per_event=shares.per_event,
    )
    block = StripSums(jax.tree.map(paired, shares.first, shares.open), pull_back)
    # The events that a worker has closed are skipped, which the scatter does not allow for.
    return _absorb(plan._replace(scatter=False), closed, block, event, count, strips.event[0])


def _blank(plan: Pass, dtype: Any) -> State:
    zero, empty = jnp.zeros((), dtype), Sums.empty(dtype, plan.is_weighted)
    gradients = jnp.zeros((len(GROUPS), plan.moments, plan.model.gradient_size), dtype)
    per_event = jnp.zeros((4 + plan.is_weighted, plan.events), dtype)
    return State(jnp.zeros(2, dtype), empty, zero, empty, gradients, per_event)


def _absorb(
    plan: Pass,
    state: State,
    block: StripSums,
    event: jax.Array,
    count: jax.Array,
    first_event: jax.Array,
) -> State:
    """Add a block of strips to the state. Strips of one event are neighbours, and form a run.

    Say that event 4 is open, and the block has strips of the events ``4 4 5 6 6``, where event 6
    goes on. The open event is put in front as one more strip, and an empty strip behind::

        entry   open  strip  strip  strip  strip  strip  empty
        event    4     4    4    5    6    6    6
        count    0     0   n4   n5    0    0    0

    Every entry then gets the sums of its whole run. Those with a count end their event, whose
    terms join the totals. The last run is the new open event: if the block's last strip ends an
    event, the empty entry has a run to itself, and the new open event is empty.

    The device's first event is an exception. It may have begun on another device, so its sums
    are set aside until the devices have exchanged theirs.

    Derivatives go to one of three groups. A finished event's are weighed by its
    ``gradient_factors`` and added to CLOSED. The other two cannot be weighed yet, so theirs are
    only brought to their run's shift, and kept in FIRST and OPEN.

    Args:
        event: Each strip's event.
        count: On an event's last strip its number of samples, and zero on the others.
        first_event: The device's first event.
    """
    parts = state.open, block.sums, Sums.empty(count.dtype, plan.is_weighted)
    entries = jax.tree.map(lambda a, strips, b: jnp.concatenate([a[None], strips, b[None]]), *parts)
    event = jnp.concatenate([event[:1], event, event[-1:] + (count[-1:] > 0).astype(event.dtype)])
    count, run = jnp.pad(count, 1), event - event[0]
    ends = count > 0
    shift = over_run("max", entries.shift, run, plan.scatter)
    scale = jnp.exp(entries.shift - shift)
    sums = entries.totalled(shift, lambda part: over_run("sum", part, run, plan.scatter))

    ends_first = ends & (event == first_event)
    has_first = ends_first.any()
    terms = sums.terms(jnp.where(ends_first, 0, count))
    new = state._replace(
        totals=state.totals + terms[:2].sum(axis=1),
        first=jax.tree.map(lambda x, old: jnp.where(has_first, x[0], old), sums, state.first),
        first_count=state.first_count + jnp.where(ends_first, count, 0).sum(),
        open=jax.tree.map(lambda x: x[-1], sums),
    )
    if plan.events:
        place = jnp.where(ends, event - first_event, plan.events)
        columns = jnp.stack([*jax.tree.leaves(sums), count])
        new = new._replace(per_event=state.per_event.at[:, place].set(columns, mode="drop"))
    if not plan.moments:
        return new

    group = jnp.where(run == run[-1], OPEN, jnp.where(has_first & (run == 0), FIRST, CLOSED))
    in_group = group[None] == jnp.array(GROUPS)[:, None]
    unchanged = jnp.array([1, 1, 0], count.dtype)[:, None]
    factors = jnp.where(in_group[None, CLOSED], sums.gradient_factors(), unchanged)
    factors = scaled(factors, jnp.where(entries.first == 0, 0, scale))
    earlier = combine(factors[:, 0], state.gradients[OPEN])
    kept = jnp.where((jnp.array(GROUPS) == OPEN)[:, None, None], 0, state.gradients)
    added = block.pull_back(factors[:, 1:-1], in_group[:, 1:-1])
    return new._replace(gradients=kept + added + jnp.where(in_group[:, :1, None], earlier[None], 0))
