"""The few numbers that a worker keeps about its events, and how the end of one changes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..reduce.sums import Sums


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
    def blank(cls, dtype: Any) -> "Accumulator":
        zero = np.zeros((), dtype)
        return cls(zero, zero, zero, Sums.empty(dtype), zero, Sums.empty(dtype))

    @classmethod
    def of(cls, numbers: Any) -> "Accumulator":
        return jax.tree.unflatten(_TREE, numbers)


_LEAVES, _TREE = jax.tree.flatten(Accumulator.blank(np.float32))
ACCUMULATOR_SIZE = len(_LEAVES)


class Closing(NamedTuple):
    accumulator: Accumulator
    is_first: Any
    factors: list[Any]
    """``Sums.gradient_factors``, or those that change nothing for the worker's first event."""
    terms: list[Any]


def close(accumulator: Accumulator, count: jax.Array) -> Closing:
    """End the open event. A worker's first may have begun elsewhere, so it is only set aside."""
    is_first = accumulator.first_count == 0
    terms = list(accumulator.open.terms(jnp.where(is_first, 0, count)))
    term = terms[0] - accumulator.excess
    log_z = accumulator.log_z + term
    after = Accumulator(
        log_z,
        jnp.where(jnp.isfinite(log_z), (log_z - accumulator.log_z) - term, 0),
        accumulator.variance + terms[1],
        Sums(
            *(
                jnp.where(is_first, new, old)
                for new, old in zip(accumulator.open, accumulator.first)
            )
        ),
        jnp.where(is_first, count, accumulator.first_count),
        Sums.empty(count.dtype),
    )
    factors = [
        jnp.where(is_first, x, y) for x, y in zip((1, 1, 0), accumulator.open.gradient_factors())
    ]
    return Closing(after, is_first, factors, terms)
