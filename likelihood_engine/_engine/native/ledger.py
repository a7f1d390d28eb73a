"""The few numbers that a walker keeps about its events, and how the end of one changes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..stream import Sums


class Ledger(NamedTuple):
    """The scalars of ``State``. In memory its slopes follow them."""

    log_z: Any
    excess: Any
    """What rounding has added to ``log_z``, which float32 would feel over many events."""
    variance: Any
    first: Any
    first_count: Any
    open: Any
    """Like ``first``, a ``Sums``: of numbers, or of the names that the loop's text gives them."""

    @classmethod
    def blank(cls, dtype: Any) -> "Ledger":
        zero = np.zeros((), dtype)
        return cls(zero, zero, zero, Sums.empty(dtype), zero, Sums.empty(dtype))

    @classmethod
    def of(cls, numbers: Any) -> "Ledger":
        return jax.tree.unflatten(_TREE, numbers)


_LEAVES, _TREE = jax.tree.flatten(Ledger.blank(np.float32))
LEDGER_SIZE = len(_LEAVES)


class Closing(NamedTuple):
    ledger: Ledger
    is_first: Any
    factors: list[Any]
    """``Sums.slope_factors``, or those that change nothing for the walker's first event."""
    terms: list[Any]


def close(ledger: Ledger, count: jax.Array) -> Closing:
    """End the open event. A walker's first may have begun elsewhere, so it is only set aside."""
    is_first = ledger.first_count == 0
    terms = list(ledger.open.terms(jnp.where(is_first, 0, count)))
    term = terms[0] - ledger.excess
    log_z = ledger.log_z + term
    after = Ledger(
        log_z,
        jnp.where(jnp.isfinite(log_z), (log_z - ledger.log_z) - term, 0),
        ledger.variance + terms[1],
        Sums(*(jnp.where(is_first, new, old) for new, old in zip(ledger.open, ledger.first))),
        jnp.where(is_first, count, ledger.first_count),
        Sums.empty(count.dtype),
    )
    factors = [jnp.where(is_first, x, y) for x, y in zip((1, 1, 0), ledger.open.slope_factors())]
    return Closing(after, is_first, factors, terms)
