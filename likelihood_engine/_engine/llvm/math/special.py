"""Exponentials, error functions and sines as arithmetic, good to a few units of rounding."""

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from ...trace.polynomials import LN2_HIGH, LN2_LOW, economised, fitted, polynomial
from ..ir import F64, I64, Value, intrinsic, select

_ERFC_CENTRE = 3.75
_ERFC_DEGREES = {4: 10, 8: 23}
_ERFC_IS_ZERO = 28.0
_HUGE_ANGLE = 2.0**30


def signed(size: Value, sign: Value) -> Value:
    return intrinsic("copysign", size, sign)


def fma(x: Any, y: Any, z: Any) -> Value:
    """``x * y + z``, rounded once."""
    return intrinsic("fma", x, y, z)


def bits_of(x: Value) -> Value:
    return x.view(f"i{x.dtype.itemsize}")


def clipped(x: Value, low: float, high: float) -> Value:
    """NaN stays NaN. In this form each side is one instruction."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def powers_of_two(x: Value) -> tuple[Value, Value, Value]:
    """The nearest whole ``n`` to ``x / log 2``, and two factors whose product is ``2^n``.

    One factor could not reach the largest and the smallest results.
    """
    info = np.finfo(x.dtype)
    # Adding this rounds to a whole number, and leaves it in the low bits with two exponents' bias.
    magic = 1.5 * 2**info.nmant + 2 * (info.maxexp - 1)
    shifted = x * math.log2(math.e) + magic
    both = bits_of(shifted)
    half = both >> 1
    first, second = ((part << info.nmant).view(x.dtype) for part in (half, both - half))
    return shifted - magic, first, second


def exp_range(dtype: np.dtype) -> tuple[float, float]:
    """Beyond these the exponential is zero and infinite."""
    info = np.finfo(dtype)
    return math.log(info.smallest_subnormal) - 1, math.log(info.max) + 0.1


@functools.cache
def _expm1_series(dtype: np.dtype) -> list[float]:
    series = economised([1 / math.factorial(n + 1) for n in range(16)], -0.35, 0.35, dtype)
    return [1.0, *series[1:]]


def _reduced_exp(x: Value) -> tuple[Value, Value, Value]:
    """``expm1(r)`` and the two factors of ``2^n``, where ``x = n log 2 + r``."""
    whole, first, second = powers_of_two(x)
    rest = x - whole * LN2_HIGH - whole * LN2_LOW
    return rest * polynomial(rest, _expm1_series(x.dtype)), first, second


def exp(x: Value) -> Value:
    rest, first, second = _reduced_exp(clipped(x, *exp_range(x.dtype)))
    return (rest * first + first) * second


def weight_of(x: Value) -> Value:
    """``exp x`` for a log weight less its shift, which cannot overflow.

    A weight below the least normal number is zero. The error is below that which rounding ``x``
    has already brought, so ``log 2`` needs no second part.
    """
    info = np.finfo(x.dtype)
    bias, least = info.maxexp - 1, -(info.maxexp - 1) * math.log(2)
    magic, x = 1.5 * 2**info.nmant + bias, select(x < least, least, x)
    shifted = x * math.log2(math.e) + magic
    rest = fma(shifted - magic, -math.log(2), x)
    power = (bits_of(shifted) << info.nmant).view(x.dtype)
    return polynomial(rest, [1.0, *_expm1_series(x.dtype)]) * power


def expm1(x: Value) -> Value:
    rest, first, second = _reduced_exp(clipped(x, -50, exp_range(x.dtype)[1]))
    half = first * (second * 0.5)
    return select(abs(x) < np.finfo(x.dtype).eps ** 2, x, 2 * (half * rest + (half - 0.5)))


def tanh(x: Value) -> Value:
    small = expm1(-2 * abs(x))
    return intrinsic("copysign", small / (2 + small), x)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@functools.cache
def _erfc_series(dtype: np.dtype) -> list[float]:
    """``(1 + 2x) exp(x^2) erfc(x)``, which is nearly flat in ``t = (x - c) / (x + c)``."""
    from scipy.special import erfcx

    def flat(t: np.ndarray) -> np.ndarray:
        x = _ERFC_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * erfcx(x)

    return np.polynomial.chebyshev.cheb2poly(fitted(flat, _ERFC_DEGREES[dtype.itemsize])).tolist()


@functools.cache
def _erf_series(dtype: np.dtype) -> list[float]:
    terms = [(-1) ** n / math.factorial(n) / (n + 0.5) / math.sqrt(math.pi) for n in range(20)]
    return economised(terms, 0, 0.5, dtype)


def _tail(x: Value) -> Value:
    """``erfc(|x|)``."""
    size = clipped(abs(x), 0, _ERFC_IS_ZERO)
    flat = polynomial((size - _ERFC_CENTRE) / (size + _ERFC_CENTRE), _erfc_series(x.dtype))
    with x.out.unfused():
        square = size * size
    # The exponential would magnify the square's rounding, so that is put back.
    return exp(-square) * ((flat - flat * fma(size, size, -square)) / (1 + 2 * size))


def erfc(x: Value) -> Value:
    tail = _tail(x)
    return select(abs(x) < np.finfo(x.dtype).eps / 4, 1, select(x < 0, 2 - tail, tail))


def erf(x: Value) -> Value:
    tail, near_zero = _tail(x), x * polynomial(x * x, _erf_series(x.dtype))
    return select(x * x < 0.5, near_zero, select(x < 0, tail - 1, 1 - tail))


def in_parts(number: Fraction, count: int) -> list[float]:
    """Floats of falling size, whose exact sum is much closer to the number than one could be."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(number - sum(map(Fraction, parts))))
    return parts


def two_sum(x: Value, y: Any) -> tuple[Value, Value]:
    """The rounded sum, and what its rounding lost."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def two_product(x: Value, y: Any) -> tuple[Value, Value]:
    """The rounded product, and what its rounding lost."""
    product = x * y
    return product, fma(x, y, -product)


@functools.cache
def _quarter_turn() -> Fraction:
    """``pi / 2`` to 1,300 bits, by Machin's formula."""
    unit = 2**1300

    def arccot(n: int) -> int:
        return sum((-1) ** k * (unit // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(300))

    return Fraction(8 * arccot(5) - 2 * arccot(239), unit)


@functools.cache
def _turns_by_exponent() -> np.ndarray:
    """For each exponent from 0 up, the quarter turns in a float64's last bit, less whole turns."""
    rows = []
    for exponent in range(1025):
        turns = Fraction(2) ** (exponent - 52) / _quarter_turn() % 4
        leading = Fraction(round(turns * 2**50), 2**50)
        rows += [float(leading), *in_parts(turns - leading, 2)]
    return np.array(rows)


def _huge_quarter_turns(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: ``x`` is a whole number of last bits, each a known angle."""
    bits = bits_of(x)
    count = ((bits & (2**52 - 1)) | (1075 << 52)).view(F64)
    exponent = (bits >> 52) - 1023
    row = 3 * select(exponent < 0, 0, exponent)
    table = x.out.table("turns_by_exponent", _turns_by_exponent())
    high, middle, low = ((table + part).gather(row) for part in range(3))
    (first, first_error), (second, second_error) = (two_product(count, y) for y in (high, middle))
    first = first - 4 * intrinsic("floor", first * 0.25)
    turns, error = two_sum(first + first_error, second)
    whole = intrinsic("floor", turns + 0.5)
    return whole, ((turns - whole) + (error + second_error + count * low)) * (math.pi / 2)


def _quarter_turns(size: Value) -> tuple[Value, Value]:
    """A whole ``n`` and ``|r| <= pi / 4`` with ``size = n pi / 2 + r``, but for whole turns."""
    out, x = size.out, size.astype(F64)
    with out.unfused():
        whole, rest = intrinsic("floor", x * (2 / math.pi) + 0.5), x
        for part in in_parts(_quarter_turn(), 3):
            rest = fma(whole, -part, rest)
        results = [out.variable(x.type) for _ in range(2)]
        for variable, value in zip(results, (whole, rest)):
            variable.store(value)
        is_huge = (x > _HUGE_ANGLE) & (x < math.inf)
        with out.when(is_huge.any(), rare=True):
            for variable, value in zip(results, _huge_quarter_turns(abs(x))):
                variable.store(select(is_huge, value, variable.load()))
        whole, rest = (variable.load() for variable in results)
        return (whole + 1.5 * 2**52).view(I64), rest.astype(size.dtype)


@functools.cache
def _sine_series(dtype: np.dtype, first_power: int) -> list[float]:
    """In ``r^2``, after the leading term: of the sine for 3, and of the cosine for 2."""
    terms = [(-1) ** (n + 1) / math.factorial(2 * n + first_power) for n in range(12)]
    return economised(terms, 0, 0.63, dtype)


def sine_and_cosine(size: Value) -> tuple[Value, Value, Value]:
    """The nearest number of quarter turns, and both functions of what those leave."""
    whole, rest = _quarter_turns(size)
    square = rest * rest
    sine = rest + rest * square * polynomial(square, _sine_series(size.dtype, 3))
    return whole, sine, 1 + square * polynomial(square, _sine_series(size.dtype, 2))


def _sine(size: Value, quarter_turns: int) -> Value:
    whole, sine, cosine = sine_and_cosine(size)
    whole = whole + quarter_turns
    value = select((whole & 1).eq(0), sine, cosine)
    return select((whole & 2).eq(0), value, -value)


def sin(x: Value) -> Value:
    value = _sine(abs(x), 0)
    return select(bits_of(x) < 0, -value, value)


def cos(x: Value) -> Value:
    return _sine(abs(x), 1)
