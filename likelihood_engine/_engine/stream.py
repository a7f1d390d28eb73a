"""One chain's pass over one device's rows, in memory that does not depend on their number.

An event that begins and ends on the device goes straight into the totals. Only two are kept
as running sums: the one that is still open, and the device's first, which may have begun on
another device.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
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
        safe = jnp.maximum(count, 1)
        terms = [
            self.log_sum - numerics.log(safe),
            self.concentration - 1 / safe,
            1 / self.concentration,
        ]
        return jnp.where(count[None] > 0, jnp.stack(terms), 0)

    def slope_factors(self) -> jax.Array:
        """``a, b, c`` with ``d log Z = a G1`` and ``d variance = b G2 + c G1``.

        ``G1`` is ``sum w d(log w)`` and ``G2`` is ``sum w^2 d(log w)``.
        """
        inverse = self.inverse
        return jnp.stack([inverse, 2 * inverse**2, -2 * self.second * inverse**3])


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
    kernel: Kernel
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
    """Apply ``Sums.slope_factors`` to ``G1, G2``, or to ``G1`` alone."""
    a, b, c = factors
    return jnp.concatenate([a * slopes[:1], b * slopes[1:] + c * slopes[: len(slopes) - 1]])


def stream(plan: Pass, prepared: Prepared, rows: Rows) -> State:
    dtype, total_rows = rows.ending.dtype, len(rows.ending)
    zero = jnp.zeros((), dtype)
    empty = Sums(jnp.asarray(jnp.finfo(dtype).min, dtype), zero, zero)
    size = sum(value.size for value in plan.model.smooth)
    slopes = jnp.zeros((len(GROUPS), plan.moments, size), dtype)
    start = State(
        jnp.zeros(2, dtype), empty, zero, empty, slopes, jnp.zeros((3, plan.events), dtype)
    )

    def step(state: State, begin: jax.Array) -> tuple[State, None]:
        # The last block moves back to fit, and skips the rows that it then shares.
        moved = jnp.minimum(begin, total_rows - plan.block_rows)
        fresh = moved + jnp.arange(plan.block_rows, dtype=begin.dtype) >= begin
        event, count = (lax.dynamic_slice_in_dim(x, moved, plan.block_rows) for x in rows[1:])
        block = plan.kernel(plan, prepared, rows.stored, moved)
        # Entries are the open event so far, the rows, and an empty one that is always left open.
        entries = Sums(
            *(
                jnp.concatenate([before[None], jnp.where(fresh, middle, after), after[None]])
                for before, middle, after in zip(state.open, block.sums, empty)
            )
        )
        labels = jnp.pad(event, 1), jnp.pad(jnp.where(fresh, count, 0), 1)
        return _absorb(plan, state, entries, block.pull_back, *labels, rows.event[0]), None

    return lax.scan(step, start, jnp.arange(0, total_rows, plan.block_rows, dtype=jnp.int32))[0]


def _absorb(
    plan: Pass,
    state: State,
    entries: Sums,
    pull_back: Callable[[jax.Array, jax.Array], jax.Array],
    event: jax.Array,
    count: jax.Array,
    first_event: jax.Array,
) -> State:
    ends = count > 0
    run = jnp.cumsum(ends, dtype=jnp.int32) - ends.astype(jnp.int32)
    shift = over_run("max", entries.shift, run, plan.scatter)
    scale = jnp.exp(entries.shift - shift)
    parts = entries.first * scale, entries.second * scale**2
    sums = Sums(shift, *(over_run("sum", part, run, plan.scatter) for part in parts))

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
    added = pull_back(factors[:, 1:-1], in_group[:, 1:-1])
    return new._replace(slopes=kept + added + jnp.where(in_group[:, :1, None], earlier[None], 0))
