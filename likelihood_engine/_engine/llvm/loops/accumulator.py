"""The few numbers that a worker keeps about its events, and how the end of one changes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...reduce.sums import Sums


class Accumulator(NamedTuple):
    """The scalars of ``State``. In memory its gradients follow them."""

    log_z: Any
    excess: Any
    """What rounding has added to ``log_z``, which float32 would feel over many events."""
    variance: Any
    first: Any
    first_count: Any
    open: Any
    """Like ``first``, a ``Sums``: of numbers, or of the loop's values or variables."""

    @classmethod
    def blank(cls, dtype: Any, weighted: bool) -> "Accumulator":
        zero, empty = np.zeros((), dtype), Sums.empty(dtype, weighted)
        return cls(zero, zero, zero, empty, zero, empty)

    @classmethod
    def of(cls, numbers: Any) -> "Accumulator":
        blank = cls.blank(np.float32, len(numbers) > cls.size(False))
        return jax.tree.unflatten(jax.tree.structure(blank), numbers)

    @classmethod
    def size(cls, weighted: bool) -> int:
        return len(jax.tree.leaves(cls.blank(np.float32, weighted)))


def compensated(total: jax.Array, excess: jax.Array, term: jax.Array) -> tuple[Any, Any]:
    """Kahan's sum: the new total, and what rounding has added to it."""
    term -= excess
    return total + term, jnp.where(jnp.isfinite(total + term), (total + term - total) - term, 0)


def continued(open: Sums, part: Sums) -> tuple[Sums, list[jax.Array]]:
    """The open event with a later part of it, and the factors that bring each to the new shift."""
    shift = jnp.maximum(open.shift, part.shift)
    scales = [jnp.where(x.first == 0, 0, jnp.exp(x.shift - shift)) for x in (open, part)]
    both = jax.tree.map(lambda *x: jnp.stack(x), open, part)
    return both.totalled(shift, jnp.sum), scales


class Closing(NamedTuple):
    accumulator: Accumulator
    is_first: Any
    factors: list[Any]
    """``Sums.gradient_factors``, or those that change nothing for the worker's first event."""


def close(accumulator: Accumulator, count: jax.Array) -> Closing:
    """End the open event. A worker's first may have begun elsewhere, so it is only set aside."""
    is_first = accumulator.first_count == 0
    terms = list(accumulator.open.terms(jnp.where(is_first, 0, count)))
    after = Accumulator(
        *compensated(accumulator.log_z, accumulator.excess, terms[0]),
        accumulator.variance + terms[1],
        jax.tree.map(lambda *x: jnp.where(is_first, *x), accumulator.open, accumulator.first),
        jnp.where(is_first, count, accumulator.first_count),
        Sums.empty(count.dtype, accumulator.open.cross is not None),
    )
    factors = [
        jnp.where(is_first, x, y) for x, y in zip((1, 1, 0), accumulator.open.gradient_factors())
    ]
    return Closing(after, is_first, factors)
