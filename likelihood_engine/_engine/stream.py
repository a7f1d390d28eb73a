"""One chain's pass over one device's rows, in memory that does not depend on their number.

An event that begins and ends on the device goes straight into the totals. Only two are kept
as running sums: the one that is still open, and the device's first, which may have begun on
another device.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .pullback import row_sums, weighted_slopes
from .segments import over_run
from .staging import Prepared, StagedModel

CLOSED, FIRST, OPEN = GROUPS = range(3)


class Rows(NamedTuple):
    """The placed samples. See ``Packing.row_labels`` for ``event`` and ``count``."""

    stored: list[jax.Array]
    event: jax.Array
    count: jax.Array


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
        return jnp.where(self.first == 0, -jnp.inf, self.shift + jnp.log(self.first))

    @property
    def concentration(self) -> jax.Array:
        """``sum w^2 / (sum w)^2``, the inverse of the effective number of samples."""
        return jnp.where(self.first == 0, jnp.inf, self.second * self.inverse**2)

    def terms(self, count: jax.Array) -> jax.Array:
        """``log Z``, its variance and ``n_eff``, stacked; zero where ``count`` is."""
        safe = jnp.maximum(count, 1)
        terms = [self.log_sum - jnp.log(safe), self.concentration - 1 / safe, 1 / self.concentration]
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


class Pass(NamedTuple):
    """What to compute, and how."""

    model: StagedModel
    moments: int
    """Derivatives of nothing (0), of ``log Z`` (1), or of its variance too (2)."""
    events: int
    """The number of events to keep one by one, or zero."""
    block_rows: int
    scatter: bool


def rescale(slopes: jax.Array, scale: jax.Array, factors: jax.Array) -> jax.Array:
    """Apply ``Sums.slope_factors`` to ``G1, G2`` whose weights are multiplied by ``scale``."""
    first, (a, b, c) = slopes[:1] * scale, factors
    return jnp.concatenate([a * first, b * scale**2 * slopes[1:] + c * first[: len(slopes) - 1]])


def log_weights(model: StagedModel, prepared: Prepared, stored: list[jax.Array]) -> jax.Array:
    return jax.vmap(model.log_weight, in_axes=(None, 0))(prepared, stored)


def stream(plan: Pass, prepared: Prepared, rows: Rows) -> State:
    dtype, total_rows = rows.count.dtype, len(rows.count)
    zero = jnp.zeros((), dtype)
    empty = Sums(jnp.asarray(jnp.finfo(dtype).min, dtype), zero, zero)
    size = sum(value.size for value in plan.model.smooth)
    slopes = jnp.zeros((len(GROUPS), plan.moments, size), dtype)
    start = State(jnp.zeros(2, dtype), empty, zero, empty, slopes, jnp.zeros((3, plan.events), dtype))

    def step(state: State, begin: jax.Array) -> tuple[State, None]:
        # The last block moves back to fit, and skips the rows that it then shares.
        moved = jnp.minimum(begin, total_rows - plan.block_rows)
        block = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, moved, plan.block_rows), rows)
        fresh = moved + jnp.arange(plan.block_rows, dtype=begin.dtype) >= begin
        return _absorb(plan, prepared, state, block, fresh, rows.event[0]), None

    return lax.scan(step, start, jnp.arange(0, total_rows, plan.block_rows, dtype=jnp.int32))[0]


def _absorb(
    plan: Pass, prepared: Prepared, state: State, block: Rows, fresh: jax.Array, first_event: Any
) -> State:
    stored = [x.reshape(-1, *x.shape[2:]) for x in block.stored]
    if plan.moments:
        evaluate = jax.vmap(plan.model.log_weight_and_slopes, in_axes=(None, 0))
        log_weight, slopes = evaluate(prepared, stored)
    else:
        log_weight = log_weights(plan.model, prepared, stored)
    log_weight = log_weight.reshape(plan.block_rows, -1)
    # The select also drops the tangent of a zero weight, for derivatives of higher order.
    log_weight = jnp.where(fresh[:, None] & (log_weight != -jnp.inf), log_weight, -jnp.inf)

    # Entries are the open event so far, the rows, and an empty one that is always left open.
    count = jnp.pad(jnp.where(fresh, block.count, 0), 1)
    ends = count > 0
    run = jnp.cumsum(ends, dtype=jnp.int32) - ends.astype(jnp.int32)
    sums, weight, carried = _event_sums(state.open, log_weight, run, plan.scatter)
    event = jnp.pad(block.event, 1)
    ends_first = ends & (event == first_event)
    terms = sums.terms(jnp.where(ends_first, 0, count))
    has_first = ends_first.any()
    new = State(
        totals=state.totals + terms[:2].sum(axis=1),
        first=Sums(*(jnp.where(has_first, x[0], old) for x, old in zip(sums, state.first))),
        first_count=state.first_count + jnp.where(ends_first, count, 0).sum(),
        open=Sums(*(x[-1] for x in sums)),
        slopes=state.slopes,
        per_event=state.per_event,
    )
    if plan.events:
        place = jnp.where(ends, event, plan.events)
        new = new._replace(per_event=state.per_event.at[:, place].set(terms, mode="drop"))
    if not plan.moments:
        return new

    group = jnp.where(run == run[-1], OPEN, jnp.where(has_first & (run == 0), FIRST, CLOSED))
    in_group = group[None] == jnp.array(GROUPS)[:, None]
    unscaled = jnp.array([1, 1, 0], count.dtype)[:, None]
    factors = jnp.where(in_group[None, CLOSED], sums.slope_factors(), unscaled)
    a, b, c = factors[:, 1:-1, None]
    weights = jnp.stack([a * weight, (b * weight + c) * weight][: plan.moments])
    added = weighted_slopes(plan.model, slopes, weights, weight > 0, in_group[:, 1:-1], plan.scatter)
    earlier = jnp.where(carried > 0, rescale(state.slopes[OPEN], carried, factors[:, 0]), 0)
    kept = jnp.where((jnp.array(GROUPS) == OPEN)[:, None, None], 0, state.slopes)
    return new._replace(slopes=kept + added + jnp.where(in_group[:, :1, None], earlier[None], 0))


def _event_sums(
    earlier: Sums, log_weight: jax.Array, run: jax.Array, scatter: bool
) -> tuple[Sums, jax.Array, jax.Array]:
    """Each entry's whole event so far; the samples' weights and the earlier sums' scale in it."""

    def entries(before: jax.Array, rows: jax.Array, after: float) -> jax.Array:
        return jnp.concatenate([before[None], rows, jnp.full(1, after, rows.dtype)])

    lowest = jnp.finfo(log_weight.dtype).min
    tops = jnp.maximum(lax.stop_gradient(log_weight).max(axis=1), lowest)
    shift = over_run("max", entries(earlier.shift, tops, lowest), run, scatter)
    weight, carried = jnp.exp(log_weight - shift[1:-1, None]), jnp.exp(earlier.shift - shift[0])
    first = entries(earlier.first * carried, row_sums(weight), 0)
    second = entries(earlier.second * carried**2, row_sums(weight * weight), 0)
    totals = (over_run("sum", values, run, scatter) for values in (first, second))
    return Sums(shift, *totals), weight, carried
