"""What a pass over some rows leaves, and how the sums of an event become its terms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..trace import forms
from ..trace.staging import StagedModel

CLOSED, FIRST, OPEN = GROUPS = range(3)
"""The events that are finished, the device's first, and the one that is still being summed."""
EXACT = jax.lax.Precision.HIGHEST
"""By default a GPU rounds the operands of a float32 product to ten bits."""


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
        return jnp.where(self.first == 0, -jnp.inf, self.shift + forms.log(True, self.first))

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

    def gradient_factors(self) -> jax.Array:
        """``a, b, c`` with ``d log Z = a G1`` and ``d variance = b G2 + c G1``.

        ``G1`` is ``sum w d(log w)`` and ``G2`` is ``sum w^2 d(log w)``.
        """
        inverse = self.inverse
        return jnp.stack([inverse, 2 * inverse**2, -2 * (self.second * inverse**2) * inverse])


class State(NamedTuple):
    """Its size does not depend on the number of samples."""

    totals: jax.Array
    """``log Z`` and variance, summed over the closed events."""
    first: Sums
    first_count: jax.Array
    """The first event's count once it has ended on this device, and zero until then."""
    open: Sums
    gradients: jax.Array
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


def scaled(factors: jax.Array, scale: jax.Array) -> jax.Array:
    """The gradient factors of a part of an event, whose weights are ``scale`` times too small."""
    return factors * jnp.stack([scale, scale**2, scale])


def combine(factors: jax.Array, gradients: jax.Array) -> jax.Array:
    """Apply gradient factors to ``(..., moments, n)``: to ``G1, G2``, or to ``G1`` alone."""
    a, b, c = factors
    first, second = gradients[..., :1, :], gradients[..., 1:, :]
    of_variance = _times(b, second) + _times(c, gradients[..., :-1, :])
    return jnp.concatenate([_times(a, first), of_variance], axis=-2)


def _times(factor: jax.Array, gradients: jax.Array) -> jax.Array:
    """A part of an event may prove to have no weight, and then its gradient may be anything."""
    return jnp.where(factor == 0, 0, factor * gradients)
