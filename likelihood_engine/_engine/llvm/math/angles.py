"""Tangents, and the inverse and hyperbolic functions."""

import functools
import math

import numpy as np

from ...trace.polynomials import economised, polynomial
from ..ir import Value, alike, intrinsic, select
from .logarithms import log1p
from .special import bits_of, exp, expm1, signed, sin, sine_and_cosine

_EIGHTH = math.sqrt(2) - 1
"""The tangent of an eighth of a half turn."""


def tan(x: Value) -> Value:
    whole, sine, cosine = sine_and_cosine(abs(x))
    is_even = (whole & 1).eq(0)
    value = select(is_even, sine, -cosine) / select(is_even, cosine, sine)
    return select(bits_of(x) < 0, -value, value)


def _within_a_half_turn(x: Value) -> tuple[Value, Value]:
    """``x`` less the nearest whole number, which is exact, and whether that number is even."""
    whole = intrinsic("rint", x)
    return x - whole, (0.5 * whole).eq(intrinsic("rint", 0.5 * whole))


def sinpi(x: Value) -> Value:
    rest, is_even = _within_a_half_turn(x)
    value = sin(math.pi * rest)
    return select(rest.eq(0), signed(rest, x), select(is_even, value, -value))


def cospi(x: Value) -> Value:
    rest, is_even = _within_a_half_turn(x)
    value = sin(math.pi * (0.5 - abs(rest)))
    return select(is_even, value, -value)


@functools.cache
def _atan_tail(dtype: np.dtype) -> list[float]:
    """``atan(t) = t + t^3 P(t^2)``."""
    return economised([(-1) ** (n + 1) / (2 * n + 3) for n in range(30)], 0, _EIGHTH**2, dtype)


def atan2(y: Value, x: Value | float) -> Value:
    """The angle is folded into the first eighth of a turn, and that once more about its middle."""
    y, x = alike(y, x)
    is_steep = abs(y) > abs(x)
    low, high = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    # Two zeros and two infinities have an angle, though they have no quotient.
    ratio = select(low.eq(high), select(low.eq(0), low, 1), low / high)
    is_upper = ratio > _EIGHTH
    t = select(is_upper, (ratio - 1) / (ratio + 1), ratio)
    angle = t + t * (t * t) * polynomial(t * t, _atan_tail(x.dtype))
    angle = select(is_upper, angle + math.pi / 4, angle)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return signed(select(bits_of(x) < 0, math.pi - angle, angle), y)


def _other_side(x: Value) -> Value:
    return intrinsic("sqrt", (1 - x) * (1 + x))


def atan(x: Value) -> Value:
    return atan2(x, 1)


def asin(x: Value) -> Value:
    return atan2(x, _other_side(x))


def acos(x: Value) -> Value:
    return atan2(_other_side(x), x)


def sinh(x: Value) -> Value:
    """From ``exp(|x| / 2)``, which overflows only well after the result."""
    rest = expm1(0.5 * abs(x))
    inverse = 1 / (1 + rest)
    value = (0.5 * rest * (1 + inverse)) * (1 + rest + inverse)
    return select(abs(x) < np.finfo(x.dtype).eps, x, signed(value, x))


def cosh(x: Value) -> Value:
    root = exp(0.5 * abs(x))
    return (0.5 * root) * root + 0.5 / (root * root)


def _log_of_twice(is_large: Value, size: Value, rest: Value) -> Value:
    """``log(2 size)`` where a square would overflow, and elsewhere ``log(1 + rest)``."""
    logarithm = log1p(select(is_large, size - 1, rest))
    return select(is_large, logarithm + math.log(2), logarithm)


def asinh(x: Value) -> Value:
    size = abs(x)
    rest = size + size * size / (1 + intrinsic("sqrt", 1 + size * size))
    return signed(_log_of_twice(size > 2.0**30, size, rest), x)


def acosh(x: Value) -> Value:
    rest = (x - 1) + intrinsic("sqrt", (x - 1) * (x + 1))
    return select(x < 1, math.nan, _log_of_twice(x > 2.0**30, x, rest))


def atanh(x: Value) -> Value:
    return signed(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)
