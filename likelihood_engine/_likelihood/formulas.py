"""The likelihood and its variance, from the engine's sums."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._data.params import Flat
from .._engine import FrozenFunction, TracedModel

_TAPER_STIFFNESS = 100.0


class Terms(NamedTuple):
    log_likelihood: jax.Array
    variance: jax.Array
    log_selection: jax.Array
    selection_variance: jax.Array
    """The part of ``variance`` that comes from the injections."""
    unlimited: jax.Array
    """The log likelihood as it would be with no variance limit."""


@dataclasses.dataclass(frozen=True)
class Formula:
    """It is also the engine's ``Finisher``, whose extras are the ``selection``.

    That is one chain's ``log xi``, the variance of that, and the log of the observing time.
    """

    events: int
    has_injections: bool = False
    selection_function: FrozenFunction | None = None
    poisson: bool = False
    max_variance: float | None = None
    taper: bool = False
    event_term: TracedModel | None = None
    is_exact: bool = False
    """Whether the events' sums have no Monte Carlo error."""

    @property
    def has_selection(self) -> bool:
        return self.has_injections or self.selection_function is not None

    @property
    def settings(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("poisson", "max_variance", "taper")}

    @property
    def cut_off(self) -> float:
        """The variance at which the limit has taken a factor of e or more from the likelihood."""
        limit = math.inf if self.max_variance is None else self.max_variance
        return limit + self.taper * _TAPER_STIFFNESS**-0.5

    def selection(self, injections: Any, params: Flat, log_time: jax.Array | None) -> jax.Array:
        """From the injections' ``Reduced.totals``, if there are any."""
        zero = jnp.zeros((), params.reals.dtype)
        function = self.selection_function
        pair = (
            injections if self.has_injections else function(*params) if function else (zero, zero)
        )
        return jnp.stack([*pair, zero if log_time is None else log_time])

    def group(
        self, params: Flat, selection: jax.Array, log_z: jax.Array, variance: jax.Array, data: Any
    ) -> jax.Array:
        """An event's term and its variance, and with an ``event_term`` its derivative too."""
        if (traced := self.event_term) is None:
            return jnp.stack([log_z, variance])
        zero = jnp.zeros_like(log_z)
        # A column that the function does not use has not been placed.
        unused = [jnp.zeros(x.shape, x.dtype) for x in traced.function.inputs[3:]]
        columns = [data.get(name, blank) for name, blank in zip(traced.columns, unused)]

        def term(log_z: jax.Array) -> jax.Array:
            return traced.function(*params, log_z, *columns)

        is_empty, log_xi = log_z == -jnp.inf, jnp.where(selection[0] == -jnp.inf, 0, selection[0])
        # Derivatives at -inf would be 0 times infinity, so they are taken a long way towards it.
        given = jnp.where(is_empty, -(float(jnp.finfo(log_z.dtype).max) ** 0.4), log_z)
        given -= zero if self.poisson else log_xi
        value, slope = jax.value_and_grad(term)(given)
        at_the_limit = lax.stop_gradient(term(zero - jnp.inf))
        value = jnp.where(is_empty & ~jnp.isfinite(at_the_limit), at_the_limit, value)
        value = jnp.where(jnp.isnan(log_z) | (value == jnp.inf), jnp.nan, value)
        slope = jnp.where(is_empty, 0, slope)
        variance = slope**2 * jnp.where(is_empty, 0, variance)
        return jnp.stack([value, jnp.where(value == -jnp.inf, jnp.inf, variance), slope])

    def objective(self, params: Flat, selection: jax.Array, totals: jax.Array) -> jax.Array:
        return self(totals, selection).log_likelihood

    def __call__(self, totals: jax.Array, selection: jax.Array) -> Terms:
        """Combine one chain's ``selection`` with the sum of ``group`` over the events."""
        log_events, (log_xi, selection_variance, log_time) = totals[0], selection
        if self.poisson:
            expected = jnp.exp(log_xi + log_time)
            value = log_events - expected
        elif self.event_term is None:
            expected = jnp.asarray(self.events, log_xi.dtype)
            value = log_events - expected * log_xi
        else:  # Each term has had the selection taken out already.
            expected, value = totals[2], log_events
        # An exact selection stays exact, even where the expected number overflows.
        selection_variance *= jnp.where(selection_variance == 0, 1, expected) ** 2
        selection_variance = jnp.where(log_xi == -jnp.inf, jnp.inf, selection_variance)
        variance = selection_variance if self.is_exact else totals[1] + selection_variance

        failed = (log_events == -jnp.inf) | (log_xi == -jnp.inf)
        faulty = jnp.isnan(log_events) | jnp.isnan(log_xi) | (log_xi == jnp.inf)
        if self.selection_function is not None:
            faulty |= ~(selection[1] >= 0) & (log_xi > -jnp.inf)
        unlimited = jnp.where(failed | faulty, -jnp.inf, value)
        if self.max_variance is not None and self.taper:
            value -= _TAPER_STIFFNESS * jnp.maximum(variance - self.max_variance, 0) ** 2
        elif self.max_variance is not None:
            failed |= variance > self.max_variance
        value = jnp.where(faulty, jnp.nan, jnp.where(failed, -jnp.inf, value))
        return Terms(value, variance, log_xi, selection_variance, unlimited)
