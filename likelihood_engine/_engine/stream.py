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

from . import numerics
from .segments import over_run
from .staging import Prepared, StagedModel

CLOSED, FIRST, OPEN = GROUPS = range(3)


class Rows(NamedTuple):
    """The placed samples. See ``Packing.row_labels`` for ``event`` and ``ending``."""

    stored: list[jax.Array]
    event: jax.Array
    ending: jax.Array


class Sums(NamedTuple):
    """``sum w`` and ``sum w^2`` of an event, in units of ``exp(shift)``."""

    shift: jax.Array
    first: jax.Array
    second: jax.Array

    @classmethod
    def empty(cls, dtype: Any) -> "Sums":
        return cls._make(np.array(x, dtype) for x in (np.finfo(dtype).min, 0, 0))

    @property
    def inverse(self) -> jax.Array:
        """``1 / sum w``, or zero where there is no weight."""
        empty = self.first == 0
        return jnp.where(empty, 0, 1 / jnp.where(empty, 1, self.first))

    @property
    def log_sum(self) -> jax.Array:
        return jnp.where(self.first == 0, -jnp.inf, self.shift + numerics.log(self.first))

    @property
    def concentration(self) -> jax.Array:
        """``sum w^2 / (sum w)^2``, the inverse of the effective number of samples."""
        return jnp.where(self.first == 0, jnp.inf, self.second * self.inverse**2)

    def terms(self, count: jax.Array) -> jax.Array:
        """``log Z``, its variance and ``n_eff``, stacked; zero where ``count`` is."""
        share = 1 / jnp.maximum(count, 1)
        terms = [
            self._replace(first=self.first * share).log_sum,
            self.concentration - share,
            1 / self.concentration,
        ]
        return jnp.where(count[None] > 0, jnp.stack(terms), 0)

    def slope_factors(self) -> jax.Array:
        """``a, b, c`` with ``d log Z = a G1`` and ``d variance = b G2 + c G1``.

        ``G1`` is ``sum w d(log w)`` and ``G2`` is ``sum w^2 d(log w)``.
        """
        inverse = self.inverse
        return jnp.stack([inverse, 2 * inverse**2, -2 * (self.second * inverse**2) * inverse])


class State(NamedTuple):
    totals: jax.Array
    """``log Z`` and variance, summed over the closed events."""
    first: Sums
    first_count: jax.Array
    """The first event's count once it has ended on this device, and zero until then."""
    open: Sums
    slopes: jax.Array
    """``(groups, moments, n)``: derivatives of ``totals``, then ``G1, G2`` of the two events."""
    per_event: jax.Array
    """``(3, events)``: ``Sums.terms`` of each closed event, where they are wanted."""


class RowSums(NamedTuple):
    """The sums of each row of a block, and a way to add up their derivatives.

    ``pull_back(factors, in_group)`` takes ``a, b, c`` of ``Sums.slope_factors`` for each row, and
    gives the ``(groups, moments, n)`` sums over the rows of each group.
    """

    sums: Sums
    pull_back: Callable[[jax.Array, jax.Array], jax.Array]


Kernel = Callable[["Pass", Prepared, list[jax.Array], jax.Array], RowSums]
"""Weighs the block of rows that starts at a given one."""


class Pass(NamedTuple):
    """What to compute, and how."""

    model: StagedModel
    moments: int
    """Derivatives of nothing (0), of ``log Z`` (1), or of its variance too (2)."""
    events: int
    """The number of events to keep one by one, or zero."""
    block_rows: int
    scatter: bool


def scaled(factors: jax.Array, scale: jax.Array) -> jax.Array:
    """``Sums.slope_factors`` for a part of an event whose weights are ``scale`` times too small."""
    return factors * jnp.stack([scale, scale**2, scale])


def combine(factors: jax.Array, slopes: jax.Array) -> jax.Array:
    """Apply ``Sums.slope_factors`` to ``(..., moments, n)``: to ``G1, G2``, or to ``G1`` alone."""
    a, b, c = factors
    of_variance = b * slopes[..., 1:, :] + c * slopes[..., :-1, :]
    return jnp.concatenate([a * slopes[..., :1, :], of_variance], axis=-2)


def stream(kernel: Kernel, plan: Pass, prepared: Prepared, rows: Rows) -> State:
    """Scan the rows, a block at a time."""
    total_rows, empty = len(rows.ending), Sums.empty(rows.ending.dtype)

    def step(state: State, begin: jax.Array) -> tuple[State, None]:
        # The last block moves back to fit, and skips the rows that it then shares.
        moved = jnp.minimum(begin, total_rows - plan.block_rows)
        fresh = moved + jnp.arange(plan.block_rows, dtype=begin.dtype) >= begin
        event, count = (lax.dynamic_slice_in_dim(x, moved, plan.block_rows) for x in rows[1:])
        block = kernel(plan, prepared, rows.stored, moved)
        sums = Sums(*(jnp.where(fresh, x, nothing) for x, nothing in zip(block.sums, empty)))
        labels = jnp.maximum(event, rows.event[begin]), jnp.where(fresh, count, 0)
        return _absorb(plan, state, block._replace(sums=sums), *labels, rows.event[0]), None

    begins = jnp.arange(0, total_rows, plan.block_rows, dtype=jnp.int32)
    return lax.scan(step, _blank(plan, rows.ending.dtype), begins)[0]


def merge(plan: Pass, walks: State, rows: Rows) -> State:
    """One state from those of equal shares of the rows, stacked in order but for ``per_event``."""
    walkers = len(walks.totals)
    if walkers == 1:
        return jax.tree.map(lambda x: x[0], walks)._replace(per_event=walks.per_event)

    def paired(first: jax.Array, open: jax.Array) -> jax.Array:
        return jnp.stack([first, open], axis=1).ravel()

    def pull_back(factors: jax.Array, in_group: jax.Array) -> jax.Array:
        own = jnp.where(in_group[None], factors[:, None], 0).reshape(3, -1, walkers, 2, 1, 1)
        return combine(own, walks.slopes[None, :, FIRST:]).sum(axis=(1, 2))

    # Each share's two unfinished events are absorbed as if they were rows.
    bounds = np.arange(walkers + 1) * len(rows.ending) // walkers
    last = bounds[1:] - 1
    event = paired(rows.event[bounds[:-1]], rows.event[last] + (rows.ending[last] > 0).astype("i4"))
    count = paired(walks.first_count, jnp.zeros_like(walks.first_count))
    is_closed = (np.array(GROUPS) == CLOSED)[:, None, None]
    closed = _blank(plan, count.dtype)._replace(
        totals=walks.totals.sum(axis=0),
        slopes=jnp.where(is_closed, walks.slopes[:, CLOSED].sum(axis=0)[None], 0),
        per_event=walks.per_event,
    )
    block = RowSums(Sums(*map(paired, walks.first, walks.open)), pull_back)
    return _absorb(plan, closed, block, event, count, rows.event[0])


def _blank(plan: Pass, dtype: Any) -> State:
    zero, empty = jnp.zeros((), dtype), Sums.empty(dtype)
    slopes = jnp.zeros((len(GROUPS), plan.moments, plan.model.slope_count), dtype)
    return State(
        jnp.zeros(2, dtype), empty, zero, empty, slopes, jnp.zeros((3, plan.events), dtype)
    )


def _absorb(
    plan: Pass,
    state: State,
    block: RowSums,
    event: jax.Array,
    count: jax.Array,
    first_event: jax.Array,
) -> State:
    # Entries are the open event so far, the rows, and an empty one that is always left open.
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
    factors = jnp.where(in_group[None, CLOSED], sums.slope_factors(), unchanged)
    factors = scaled(factors, jnp.where(entries.first == 0, 0, scale))
    earlier = combine(factors[:, 0], state.slopes[OPEN])
    kept = jnp.where((jnp.array(GROUPS) == OPEN)[:, None, None], 0, state.slopes)
    added = block.pull_back(factors[:, 1:-1], in_group[:, 1:-1])
    return new._replace(slopes=kept + added + jnp.where(in_group[:, :1, None], earlier[None], 0))
