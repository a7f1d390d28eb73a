"""Logarithms and powers that are exact wherever the true result is a float.

``10.0 ** 3`` must be 1000, and ``log(1000.0)`` the float nearest to the truth, because users floor
and compare them. So the work is done on pairs of float64 numbers, a leading part and its error,
and rounded once at the end. Where rounding does no harm, the rewrites have put cheaper forms.
"""

import decimal
import functools
import math
from fractions import Fraction

import numpy as np

from ...trace.polynomials import economised, polynomial
from ..ir import F64, Value, intrinsic, select
from .special import (
    bits_of,
    clipped,
    exp_range,
    fma,
    in_parts,
    powers_of_two,
    signed,
    two_product,
    two_sum,
)

Pair = tuple[Value, Value]

_LN2 = Fraction(decimal.Context(prec=60).ln(2))
_LN2_SHORT = Fraction(round(_LN2 * 2**40), 2**40)
_LN2_HIGH, _LN2_LOW = float(_LN2_SHORT), float(_LN2 - _LN2_SHORT)
"""The first is so short that its product with an exponent is exact."""


@functools.cache
def _atanh_tail() -> list[float]:
    """``2 atanh(s) = 2 s + 2 s^3 / 3 + s^5 P(s^2)``."""
    return economised([2 / (2 * n + 5) for n in range(20)], 0, 0.172**2, F64)


@functools.cache
def _exp_tail() -> list[float]:
    """``exp(r) = 1 + r + r^2 / 2 + r^3 P(r)``."""
    return economised([1 / math.factorial(n + 3) for n in range(16)], -0.35, 0.35, F64)


def _times(x: Pair, high: Value | float, low: Value | float) -> Pair:
    product, error = two_product(x[0], high)
    return product, fma(x[0], low, fma(x[1], high, error))


def _log_pair(x: Value) -> Pair:
    """Of a positive, finite number. With ``x = 2^e m``, ``log m = 2 atanh((m - 1) / (m + 1))``."""
    subnormal = x < np.finfo(F64).tiny
    one, root = (np.float64(number).view(np.int64) for number in (1, math.sqrt(0.5)))
    bits = bits_of(select(subnormal, x * 2.0**64, x)) + (one - root)
    mantissa = ((bits & (2**52 - 1)) + root).view(F64)
    exponent = ((bits >> 52) | (1075 << 52)).view(F64) - (2.0**52 + 1023)
    exponent = select(subnormal, exponent - 64, exponent)

    top = mantissa - 1
    inverse = 1 / (mantissa + 1)
    s = top * inverse
    s_error = fma(-s, top, top - 2 * s) * inverse
    square = two_product(s, s)
    cube = _times((square[0], fma(2 * s, s_error, square[1])), s, s_error)
    third, third_error = _times(cube, *in_parts(Fraction(2, 3), 2))
    tail = cube[0] * square[0] * polynomial(square[0], _atanh_tail())

    total, first_error = two_sum(exponent * _LN2_HIGH, 2 * s)
    total, second_error = two_sum(total, third)
    small = fma(exponent, _LN2_LOW, 2 * s_error + third_error + first_error + second_error)
    return two_sum(total, small + tail)


def _beyond_range(x: Value, logarithm: Value) -> Value:
    below = select(x.eq(0), x.out.constant(-math.inf, x.dtype), math.nan)
    return select(x > 0, select(x < math.inf, logarithm, x), below)


def log(x: Value) -> Value:
    with x.out.unfused():
        return _beyond_range(x, _log_pair(x.astype(F64))[0].astype(x.dtype))


@functools.cache
def _atanh_series(dtype: np.dtype) -> list[float]:
    return economised([2 / (2 * n + 3) for n in range(20)], 0, 0.172**2, dtype)


def quick_log(x: Value) -> Value:
    """To a few roundings, for a step of another function. A subnormal number counts as zero."""
    info, whole = np.finfo(x.dtype), f"i{x.dtype.itemsize}"
    one, root, big = (x.dtype.type(n).view(whole) for n in (1, math.sqrt(0.5), 2**info.nmant))
    bits = bits_of(x) + (one - root)
    mantissa = ((bits & (2**info.nmant - 1)) + root).view(x.dtype)
    exponent = ((bits >> info.nmant) | big).view(x.dtype) - (2.0**info.nmant + info.maxexp - 1)
    s = (mantissa - 1) / (mantissa + 1)
    series = 2 * s + s * (s * s) * polynomial(s * s, _atanh_series(x.dtype))
    return _beyond_range(select(abs(x) < info.tiny, 0, x), exponent * math.log(2) + series)


def log2(x: Value) -> Value:
    with x.out.unfused():
        high, low = _times(_log_pair(x.astype(F64)), *in_parts(1 / _LN2, 2))
        return _beyond_range(x, (high + low).astype(x.dtype))


def log1p(x: Value) -> Value:
    with x.out.unfused():
        total, lost = two_sum(x.astype(F64), 1)
        high, low = _log_pair(total)
        logarithm = _beyond_range(total, high + (low + lost / total)).astype(x.dtype)
        return select(abs(x) < 2.0**-54, x, logarithm)


def _exp_pair(high: Value, low: Value) -> Value:
    within = clipped(high, *exp_range(F64))
    whole, first, second = powers_of_two(within)
    low = select(within.eq(high), low, 0)
    rest, error = two_sum(fma(whole, -_LN2_HIGH, within), fma(whole, -_LN2_LOW, low))
    square, square_error = two_product(rest, rest)
    total, first_error = two_sum(rest, 1)
    total, second_error = two_sum(total, 0.5 * square)
    small = fma(error, total, fma(square_error, 0.5, first_error + second_error))
    return ((total + fma(square * rest, polynomial(rest, _exp_tail()), small)) * first) * second


def power(x: Value, y: Value) -> Value:
    """``x ** y``, with the special cases of the C library."""
    dtype, x, y = x.dtype, x.astype(F64), y.astype(x.dtype).astype(F64)
    with x.out.unfused():
        high, low = _log_pair(abs(x))
        size = _exp_pair(*_times((_beyond_range(abs(x), high), low), y, 0.0))
        size = select(abs(x).eq(1) | y.eq(0), 1, size)
        is_whole = intrinsic("floor", y).eq(y)
        is_odd = is_whole & (2 * intrinsic("floor", y * 0.5)).ne(y)
        signed = select((bits_of(x) < 0) & is_odd, -size, size)
        return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed).astype(dtype)


def cbrt(x: Value) -> Value:
    """A third is no float, so one step of Newton's method follows the power."""
    root = power(abs(x), x.out.constant(1 / 3, x.dtype))
    better = root + (abs(x) / (root * root) - root) * (1 / 3)
    return signed(select((root > 0) & (root < math.inf), better, root), x)
