"""Elementary functions as arithmetic that a CPU can vectorise, good to a few units of rounding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058277e-4
"""``log 2`` in two parts, the first so short that its product with an exponent is exact."""


def _bits(value: float, dtype: Any) -> Any:
    return np.array(value, dtype).view(f"i{dtype.itemsize}")[()]


@jax.custom_jvp
def log(x: jax.Array) -> jax.Array:
    """``log x``. XLA calls the C library for each float64 element; this is plain arithmetic.

    With ``x = 2^e m`` and ``m`` near 1, ``log m = 2 atanh((m - 1) / (m + 1))``.
    """
    info, root = jnp.finfo(x.dtype), _bits(math.sqrt(0.5), x.dtype)
    bits = lax.bitcast_convert_type(x, root.dtype) + (_bits(1, x.dtype) - root)
    mantissa = lax.bitcast_convert_type((bits & (2**info.nmant - 1)) + root, x.dtype)
    # AVX2 cannot convert 64-bit integers, so the exponent is read as a float's low bits.
    biased = lax.shift_right_logical(bits, root.dtype.type(info.nmant)) | _bits(
        2**info.nmant, x.dtype
    )
    exponent = lax.bitcast_convert_type(biased, x.dtype) - float(2**info.nmant + info.maxexp - 1)
    result = exponent * math.log(2) + _twice_atanh(mantissa - 1, mantissa + 1, 0.172)
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x < 0, jnp.nan, x))
    return jnp.where((x > 0) & (x < jnp.inf), result, special)


def polynomial(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """Estrin's scheme, whose chain of dependent operations is much shorter than Horner's."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        pairs = [low + x * high for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def economised(series: Sequence[float], low: float, high: float, dtype: Any) -> list[float]:
    """The shortest polynomial that equals a power series on a range, to rounding."""
    power = np.polynomial.Polynomial(series)
    short = power.convert(domain=[low, high], kind=np.polynomial.Chebyshev)
    short = short.trim(jnp.finfo(dtype).eps / 2)
    return short.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


@functools.cache
def _atanh_series(largest: float, dtype: Any) -> list[float]:
    return economised([2 / (2 * n + 1) for n in range(20)], 0, largest**2, dtype)


@functools.cache
def _expm1_series(dtype: Any) -> list[float]:
    return economised([1 / math.factorial(n + 1) for n in range(16)], -0.35, 0.35, dtype)


def _twice_atanh(top: jax.Array, bottom: jax.Array, largest: float) -> jax.Array:
    s = top * (1 / bottom)  # A GPU takes a slow path to divide zero.
    return s * polynomial(s * s, _atanh_series(largest, s.dtype))


def _split_exp(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """``2^(n - 1)`` and ``expm1(r)``, where ``x = n log 2 + r``. Half keeps ``n`` in range."""
    info = jnp.finfo(x.dtype)
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    magic = 1.5 * 2**info.nmant + info.maxexp - 2
    shifted = lax.optimization_barrier(x * math.log2(math.e) + magic)
    whole = shifted - magic
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    bits = lax.bitcast_convert_type(shifted, _bits(0, x.dtype).dtype) << info.nmant
    return lax.bitcast_convert_type(bits, x.dtype), rest * polynomial(rest, _expm1_series(x.dtype))


def _saturated(x: jax.Array, result: jax.Array, least: float) -> jax.Array:
    info = jnp.finfo(x.dtype)
    result = jnp.where(x > math.log(info.max), jnp.inf, result)
    return jnp.where(x < math.log(info.tiny) + 1, least, result)


def exp(x: jax.Array) -> jax.Array:
    half_scale, rest = _split_exp(x)
    return _saturated(x, half_scale * (2 + 2 * rest), 0)


def expm1(x: jax.Array) -> jax.Array:
    half_scale, rest = _split_exp(x)
    return _saturated(x, 2 * (half_scale * rest + (half_scale - 0.5)), -1)


@jax.custom_jvp
def log1p(x: jax.Array) -> jax.Array:
    """``log(1 + x)``, with the rounding of the sum put back."""
    # The barrier keeps XLA from simplifying (1 + x) - 1 to x.
    total = lax.optimization_barrier(1 + x)
    return log(total) + jnp.where(jnp.abs(x) < 0.5, (x - (total - 1)) / total, 0)


log.defjvps(lambda tangent, _, x: tangent * (1 / x))
log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


@jax.custom_jvp
def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """``x / y``, with one more division for both derivatives, where JAX's rule takes two."""
    return x / y


@divide.defjvp
def _divide_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = divide(*primals)
    return result, (tangents[0] - result * tangents[1]) * (1 / primals[1])


@jax.custom_jvp
def logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """``log(e^a + e^b)``, with one exponential for the value and both derivatives."""
    return _logaddexp_with_ratio(a, b)[0]


def _logaddexp_with_ratio(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Equal infinities would give NaN as their difference.
    gap = jnp.where(jnp.isinf(a) & (a == b), 0, a - b)
    ratio = jnp.exp(jnp.where(a > b, -gap, gap))
    return jnp.maximum(a, b) + _twice_atanh(ratio, 2 + ratio, 0.334), ratio


@logaddexp.defjvp
def _logaddexp_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    a, b = primals
    result, ratio = _logaddexp_with_ratio(a, b)
    larger = 1 / (1 + ratio)
    smaller = ratio * larger
    share_a, share_b = jnp.where(a > b, larger, smaller), jnp.where(a > b, smaller, larger)
    return result, share_a * tangents[0] + share_b * tangents[1]
