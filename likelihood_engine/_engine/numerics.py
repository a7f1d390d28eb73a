"""Forms of slow functions that XLA can vectorise on a CPU, good to a few units of rounding."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ONE_BITS = int(np.float64(1).view(np.int64))
_TWO_TO_52_BITS = int(np.float64(2**52).view(np.int64))


@jax.custom_jvp
def log(x: jax.Array) -> jax.Array:
    """``log x``. XLA calls the C library for each float64 element; this is plain arithmetic.

    With ``x = 2^e m`` and ``m`` near 1, ``log m = 2 atanh((m - 1) / (m + 1))``.
    """
    if x.dtype != jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int64) + (_ONE_BITS - _SQRT_HALF_BITS)
    mantissa = lax.bitcast_convert_type((bits & (2**52 - 1)) + _SQRT_HALF_BITS, x.dtype)
    # AVX2 cannot convert 64-bit integers, so the exponent is read as a float's low bits.
    biased = lax.shift_right_logical(bits, jnp.int64(52)) | _TWO_TO_52_BITS
    exponent = lax.bitcast_convert_type(biased, x.dtype) - (2.0**52 + 1023)
    result = exponent * math.log(2) + _twice_atanh((mantissa - 1) / (mantissa + 1), terms=10)
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), result, special)


def _twice_atanh(s: jax.Array, terms: int) -> jax.Array:
    square, series = s * s, jnp.zeros_like(s)
    for term in reversed(range(terms)):
        series = series * square + 2 / (2 * term + 1)
    return s * series


@jax.custom_jvp
def log1p(x: jax.Array) -> jax.Array:
    """``log(1 + x)``, with the rounding of the sum put back."""
    # The barrier keeps XLA from simplifying (1 + x) - 1 to x.
    total = lax.optimization_barrier(1 + x)
    return log(total) + jnp.where(jnp.abs(x) < 0.5, (x - (total - 1)) / total, 0)


log.defjvps(lambda tangent, _, x: tangent / x)
log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


@jax.custom_jvp
def logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """``log(e^a + e^b)``, with one exponential for the value and both derivatives."""
    return _logaddexp_with_ratio(a, b)[0]


def _logaddexp_with_ratio(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Equal infinities would give NaN as their difference.
    gap = jnp.where(jnp.isinf(a) & (a == b), 0, a - b)
    ratio = jnp.exp(jnp.where(a > b, -gap, gap))
    return jnp.maximum(a, b) + _twice_atanh(ratio / (2 + ratio), terms=16), ratio


@logaddexp.defjvp
def _logaddexp_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    a, b = primals
    result, ratio = _logaddexp_with_ratio(a, b)
    larger = 1 / (1 + ratio)
    smaller = ratio * larger
    share_a, share_b = jnp.where(a > b, larger, smaller), jnp.where(a > b, smaller, larger)
    return result, share_a * tangents[0] + share_b * tangents[1]
