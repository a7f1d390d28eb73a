"""What a pass over some strips leaves, and how the sums of an event become its terms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..trace import forms
from ..trace.staging import StagedModel

CLOSED, FIRST, OPEN = GROUPS = range(3)
"""The events that are finished, the device's first, and the one that is still being summed."""
MOST_ABOVE_SHIFT = 17.0
"""No log weight is this far above its event's shift, unless a second sweep rounds it anew."""
MOST_WAITING = 2**16
"""How many entries of tables an event may look up, if its gradient is to wait for its end."""
EXACT = jax.lax.Precision.HIGHEST
"""By default a GPU rounds the operands of a float32 product to ten bits."""


class Sums(NamedTuple):
    """``sum w`` and ``sum w^2`` of an event, in units of ``exp(shift)``."""

    shift: jax.Array
    first: jax.Array
    second: jax.Array
    cross: Any = None
    """With weighted samples, ``sum w * offset``. See ``_data/weights.py``."""

    @classmethod
    def empty(cls, dtype: Any, weighted: bool) -> "Sums":
        numbers: Any = np.array([np.finfo(dtype).min, 0, 0, 0], dtype)
        return cls(*map(np.array, numbers[: 3 + weighted]))  # type: ignore[arg-type]

    def totalled(self, shift: jax.Array, total: Callable[[jax.Array], jax.Array]) -> "Sums":
        """These parts of events, brought to a common ``shift`` and added up by ``total``."""
        scale = jnp.exp(self.shift - shift)
        cross = None if self.cross is None else total(scale * self.cross)
        return Sums(shift, total(scale * self.first), total(scale**2 * self.second), cross)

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
            self.concentration - (share if self.cross is None else self.cross * self.inverse),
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
    """``(groups, moments, n)``: derivatives of ``totals``, then ``G1, G2`` of the two events.

    ``WholeEvents`` leaves only the first group, which then covers every event."""
    per_event: jax.Array
    """Where they are wanted, each closed event's ``Sums`` and then its count, in a column.

    The device's first event has the first column."""


class Pass(NamedTuple):
    """What to compute, and how."""

    model: StagedModel
    moments: int
    """Derivatives of nothing (0), of ``log Z`` (1), or of its variance too (2)."""
    events: int
    """The number of the device's events to keep one by one, or zero."""
    block_strips: int
    width: int
    scatter: bool

    @property
    def is_weighted(self) -> bool:
        return self.model.kind.is_weighted


class Added(NamedTuple):
    """What a pass leaves that has no events to finish."""

    totals: jax.Array
    """Of a plain sum: the sum, and how many of its terms are ``-inf``."""
    gradient: jax.Array
    terms: jax.Array | None = None
    """Those of every slot, if the pass keeps its groups and the kernel has them at hand."""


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
