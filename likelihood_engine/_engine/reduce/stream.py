"""One chain's pass over one device's rows, in memory that does not depend on their number.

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

from ..layout.placement import PlacedRows
from ..trace.staging import Prepared
from .segments import over_run
from .sums import CLOSED, FIRST, GROUPS, OPEN, Pass, State, Sums, combine, scaled


class RowSums(NamedTuple):
    """The sums of each row of a block, and a way to add up their derivatives.

    ``pull_back(factors, in_group)`` takes ``a, b, c`` of ``Sums.gradient_factors`` for each row,
    and gives the ``(groups, moments, n)`` sums over the rows of each group.
    """

    sums: Sums
    pull_back: Callable[[jax.Array, jax.Array], jax.Array]


WeighBlock = Callable[[Pass, Prepared, list[jax.Array], jax.Array], RowSums]
"""Weighs the block of rows that starts at a given one."""


def stream(weigh: WeighBlock, plan: Pass, prepared: Prepared, rows: PlacedRows) -> State:
    """Scan the rows, a block at a time."""
    total_rows, empty = len(rows.ending), Sums.empty(rows.ending.dtype)

    def step(state: State, begin: jax.Array) -> tuple[State, None]:
        # The last block moves back to fit, and skips the rows that it then shares.
        moved = jnp.minimum(begin, total_rows - plan.block_rows)
        fresh = moved + jnp.arange(plan.block_rows, dtype=begin.dtype) >= begin
        event, count = (lax.dynamic_slice_in_dim(x, moved, plan.block_rows) for x in rows[1:])
        block = weigh(plan, prepared, rows.stored, moved)
        sums = Sums(*(jnp.where(fresh, x, nothing) for x, nothing in zip(block.sums, empty)))
        labels = jnp.maximum(event, rows.event[begin]), jnp.where(fresh, count, 0)
        return _absorb(plan, state, block._replace(sums=sums), *labels, rows.event[0]), None

    begins = jnp.arange(0, total_rows, plan.block_rows, dtype=jnp.int32)
    return lax.scan(step, _blank(plan, rows.ending.dtype), begins)[0]


def merge(plan: Pass, shares: State, rows: PlacedRows) -> State:
    """One state from those of workers that each took an equal share of the rows.

    ``shares`` are stacked in order, but for ``per_event``, which all workers wrote to. A worker
    leaves two events unfinished: its first, which may have begun in the share before, and its
    last, which may go on in the next. Such a part of an event is no different from a row. So the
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

    bounds = np.arange(workers + 1) * len(rows.ending) // workers
    last = bounds[1:] - 1
    event = paired(rows.event[bounds[:-1]], rows.event[last] + (rows.ending[last] > 0).astype("i4"))
    count = paired(shares.first_count, jnp.zeros_like(shares.first_count))
    is_closed = (np.array(GROUPS) == CLOSED)[:, None, None]
    closed = _blank(plan, count.dtype)._replace(
        totals=shares.totals.sum(axis=0),
        gradients=jnp.where(is_closed, shares.gradients[:, CLOSED].sum(axis=0)[None], 0),
        per_event=shares.per_event,
    )
    block = RowSums(Sums(*map(paired, shares.first, shares.open)), pull_back)
    return _absorb(plan, closed, block, event, count, rows.event[0])


def _blank(plan: Pass, dtype: Any) -> State:
    zero, empty = jnp.zeros((), dtype), Sums.empty(dtype)
    gradients = jnp.zeros((len(GROUPS), plan.moments, plan.model.gradient_size), dtype)
    return State(
        jnp.zeros(2, dtype), empty, zero, empty, gradients, jnp.zeros((3, plan.events), dtype)
    )


def _absorb(
    plan: Pass,
    state: State,
    block: RowSums,
    event: jax.Array,
    count: jax.Array,
    first_event: jax.Array,
) -> State:
    """Add a block of rows to the state. Rows of one event are neighbours, and form a run.

    Say that event 4 is open, and the block has rows of the events ``4 4 5 6 6``, where event 6
    goes on. The open event is put in front as one more row, and an empty row behind::

        entry   open  row  row  row  row  row  empty
        event    4     4    4    5    6    6    6
        count    0     0   n4   n5    0    0    0

    Every entry then gets the sums of its whole run. Those with a count end their event, whose
    terms join the totals. The last run is the new open event: if the block's last row ends an
    event, the empty entry has a run to itself, and the new open event is empty.

    The device's first event is an exception. It may have begun on another device, so its sums
    are set aside until the devices have exchanged theirs.

    Derivatives go to one of three groups. A finished event's are weighed by its
    ``gradient_factors`` and added to CLOSED. The other two cannot be weighed yet, so theirs are
    only brought to their run's shift, and kept in FIRST and OPEN.

    Args:
        event: Each row's event.
        count: On an event's last row its number of samples, and zero on the others.
        first_event: The device's first event.
    """
    parts = zip(state.open, block.sums, Sums.empty(count.dtype))
    entries = Sums(*(jnp.concatenate([a[None], rows, b[None]]) for a, rows, b in parts))
    event = jnp.concatenate([event[:1], event, event[-1:] + (count[-1:] > 0).astype(event.dtype)])
    count, run = jnp.pad(count, 1), event - event[0]
    ends = count > 0
    shift = over_run("max", entries.shift, run, plan.scatter)
    scale = jnp.exp(entries.shift - shift)
    weights = entries.first * scale, entries.second * scale**2
    sums = Sums(shift, *(over_run("sum", part, run, plan.scatter) for part in weights))

    ends_first = ends & (event == first_event)
    has_first = ends_first.any()
    terms = sums.terms(jnp.where(ends_first, 0, count))
    new = state._replace(
        totals=state.totals + terms[:2].sum(axis=1),
        first=Sums(*(jnp.where(has_first, x[0], old) for x, old in zip(sums, state.first))),
        first_count=state.first_count + jnp.where(ends_first, count, 0).sum(),
        open=Sums(*(x[-1] for x in sums)),
    )
    if plan.events:
        place = jnp.where(ends, event, plan.events)
        new = new._replace(per_event=state.per_event.at[:, place].set(terms, mode="drop"))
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
