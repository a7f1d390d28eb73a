"""The likelihood and its variance, from the engine's sums."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ._engine.tracing import call_traced

_TAPER_STIFFNESS = 100.0


class Terms(NamedTuple):
    log_likelihood: jax.Array
    variance: jax.Array
    log_selection: jax.Array
    selection_variance: jax.Array
    """The part of ``variance`` that comes from the injections."""


@dataclasses.dataclass(frozen=True)
class Formula:
    events: int
    generated: float | None
    """The number of injections generated, if the selection comes from injections."""
    time: float
    selection_function: Callable[[Any], Any] | None
    poisson: bool
    max_variance: float | None
    taper: bool

    @property
    def has_selection(self) -> bool:
        return self.generated is not None or self.selection_function is not None

    def __call__(self, totals: jax.Array, params: Any) -> Terms:
        """Combine ``Reduced.totals`` of one chain."""
        (log_events, event_variance), (log_found, concentration) = totals
        log_xi = selection_variance = jnp.zeros_like(log_events)
        if self.generated is not None:
            log_xi = log_found - math.log(self.generated)
        elif self.selection_function is not None:
            log_xi = call_traced("The selection function", self.selection_function, params)

        expected = jnp.exp(log_xi + math.log(self.time)) if self.poisson else float(self.events)
        value = log_events - (expected if self.poisson else expected * log_xi)
        if self.generated is not None:
            selection_variance = expected**2 * (concentration - 1 / self.generated)
        selection_variance = jnp.where(log_xi == -jnp.inf, jnp.inf, selection_variance)
        variance = event_variance + selection_variance

        failed = (log_events == -jnp.inf) | (log_xi == -jnp.inf)
        if self.max_variance is not None and self.taper:
            value -= _TAPER_STIFFNESS * jnp.maximum(variance - self.max_variance, 0) ** 2
        elif self.max_variance is not None:
            failed |= variance > self.max_variance
        faulty = jnp.isnan(log_events) | jnp.isnan(log_xi) | (log_xi == jnp.inf)
        value = jnp.where(faulty, jnp.nan, jnp.where(failed, -jnp.inf, value))
        return Terms(value, variance, log_xi, selection_variance)
