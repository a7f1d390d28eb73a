"""The logarithm of the gamma function, and its first two derivatives."""

import functools
import math

import jax
import numpy as np

from ...trace.polynomials import economised, polynomial
from ..ir import Value, intrinsic, seldom, select
from .angles import tan
from .logarithms import quick_log
from .special import sin

_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
"""``B_2``, ``B_4`` and so on, which give the series for large arguments."""
_SHIFT = 9
"""From here on those series are good to rounding."""


def _half_turns(x: Value) -> Value:
    """``pi x`` less whole half turns, with no rounding before the product."""
    return math.pi * (x - intrinsic("rint", x))


@functools.cache
def _lgamma_series(dtype: np.dtype) -> list[float]:
    """``lgamma(2 + t) = t P(t)``."""
    from scipy.special import zetac

    terms = [(-1) ** k * zetac(k) / k for k in range(2, 36)]
    return economised([1 - np.euler_gamma, *terms], -0.5, 0.5, dtype)


def lgamma(x: Value) -> Value:
    """Whole steps bring a small argument near 2, so that the zeros at 1 and 2 are exact."""
    size = select(x < 0, 1 - x, x)
    t = size - intrinsic("rint", size)
    near_two = t * polynomial(t, _lgamma_series(x.dtype))
    whole, steps = size - t, select(size - t < 1, size * (1 + size), size)
    steps = select(whole < 2, steps, 1)
    for k in range(1, _SHIFT - 1):
        steps = steps * select(whole >= k + 2, size - k, 1)
    is_large, inverse = whole > _SHIFT, 1 / size
    logarithm = quick_log(select(is_large, size, steps))
    tail = [b / ((2 * n + 2) * (2 * n + 1)) for n, b in enumerate(_BERNOULLI)]
    stirling = (size - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2
    stirling = stirling + inverse * polynomial(inverse * inverse, tail)
    value = select(is_large, stirling, near_two + select(whole < 2, -logarithm, logarithm))
    value = seldom(x < 0, value, lambda: quick_log(math.pi / abs(sin(_half_turns(x)))) - value)
    return select(abs(x).eq(math.inf), math.inf, value)


def _shifted(x: Value) -> tuple[Value, Value, Value]:
    """The reflected argument if it is negative, whether it is small, and it beyond ``_SHIFT``."""
    size = select(x < 0, 1 - x, x)
    return size, size < _SHIFT, select(size < _SHIFT, size + _SHIFT, size)


def digamma(x: Value) -> Value:
    size, is_small, large = _shifted(x)
    # The steps' reciprocals, over one denominator.
    top, bottom = x.out.constant(1, x.dtype), size
    for k in range(1, _SHIFT):
        top, bottom = top * (size + k) + bottom, bottom * (size + k)
    inverse = 1 / large
    tail = polynomial(inverse * inverse, [b / (2 * n + 2) for n, b in enumerate(_BERNOULLI)])
    value = quick_log(large) - inverse * (0.5 + inverse * tail) - select(is_small, top / bottom, 0)

    def reflected() -> Value:
        angle = _half_turns(x)
        result = select(angle.eq(0), math.nan, value - math.pi / tan(angle))
        # From 0.12 JAX gives a zero the infinity of its own side, and no longer NaN.
        return select(x.eq(0), -1 / x, result) if jax.__version_info__ >= (0, 12) else result

    return seldom(x <= 0, value, reflected)


def trigamma(x: Value) -> Value:
    size, is_small, large = _shifted(x)
    inverse = 1 / large
    value = inverse * (1 + inverse * (0.5 + inverse * polynomial(inverse * inverse, _BERNOULLI)))
    steps = [1 / ((size + k) * (size + k)) for k in range(_SHIFT)]
    value = value + select(is_small, sum(steps[-2::-1], steps[-1]), 0)

    def reflected() -> Value:
        root = math.pi / sin(_half_turns(x))
        return root * root - value

    return seldom(x < 0, value, reflected)
