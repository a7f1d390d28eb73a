"""The likelihood and its variance, from the engine's sums."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._data.params import Flat
from .._engine import Function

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
    has_injections: bool = False
    selection_function: Function | None = None
    poisson: bool = False
    max_variance: float | None = None
    taper: bool = False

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

    def __call__(
        self, totals: Sequence[jax.Array], params: Flat, log_time: jax.Array | None
    ) -> Terms:
        """Combine one chain's ``Reduced.totals`` of the events, and of the injections if any."""
        log_events, event_variance = totals[0]
        log_xi = selection_variance = jnp.zeros_like(log_events)
        if self.has_injections:
            log_xi, selection_variance = totals[1]
        elif self.selection_function is not None:
            log_xi = self.selection_function(*params)

        if self.poisson:
            expected = jnp.exp(log_xi if log_time is None else log_xi + log_time)
            value = log_events - expected
        else:
            expected = jnp.asarray(self.events, log_xi.dtype)
            value = log_events - expected * log_xi
        if self.has_injections:
            selection_variance *= expected**2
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
