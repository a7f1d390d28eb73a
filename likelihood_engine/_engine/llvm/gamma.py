"""The gamma function's relatives, the inverse error function and the scaled Bessel functions."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from ..trace.polynomials import clenshaw, economised, fitted, polynomial
from .angles import tan
from .ir import Value, intrinsic, seldom, select
from .logarithms import quick_log
from .special import sin

_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]
"""``B_2``, ``B_4`` and so on, which give the series for large arguments."""
_SHIFT = 9
"""From here on those series are good to rounding."""
_CENTRAL, _FARTHEST = 6.25, 37.0
"""Values of ``-log(1 - x^2)``. No float below 1 gives more than the second."""
_BESSEL_CENTRE = 6.0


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


def _series(function: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> list[float]:
    return np.polynomial.chebyshev.chebtrim(fitted(function, 60), np.finfo(dtype).eps / 2).tolist()


@functools.cache
def _erf_inv_series(dtype: np.dtype, is_central: bool) -> list[float]:
    """``erf_inv(x) / x``, which is smooth in ``w = -log(1 - x^2)``, and far out in its root."""
    from scipy.special import erfcinv, erfinv

    def ratio(t: np.ndarray) -> np.ndarray:
        low, high = math.sqrt(_CENTRAL), math.sqrt(_FARTHEST)
        w = _CENTRAL * (t + 1) / 2 if is_central else (low + (high - low) * (t + 1) / 2) ** 2
        x = np.sqrt(-np.expm1(-w))
        return np.where(x < 0.5, erfinv(x), erfcinv(np.exp(-w) / (1 + x))) / x

    return _series(ratio, dtype)


def erf_inv(x: Value) -> Value:
    w = -quick_log((1 - x) * (1 + x))

    def far_out() -> Value:
        low, high = math.sqrt(_CENTRAL), math.sqrt(_FARTHEST)
        t = (intrinsic("sqrt", w) - low) * (2 / (high - low)) - 1
        return select(w.eq(math.inf), w, clenshaw(t, _erf_inv_series(x.dtype, False)))

    central = clenshaw(w * (2 / _CENTRAL) - 1, _erf_inv_series(x.dtype, True))
    return x * seldom(w > _CENTRAL, central, far_out)


@functools.cache
def _bessel_series(dtype: np.dtype, order: int) -> list[float]:
    """With its behaviour at zero and at infinity divided out, in ``t = (x - c) / (x + c)``."""
    from scipy.special import i0e, i1e

    def flat(t: np.ndarray) -> np.ndarray:
        x = _BESSEL_CENTRE * (1 + t) / (1 - t)
        return np.sqrt(1 + x) * (i1e(x) * (1 + x) / x if order else i0e(x))

    return _series(flat, dtype)


def _bessel(x: Value, order: int) -> Value:
    t = 1 - 2 * _BESSEL_CENTRE / (abs(x) + _BESSEL_CENTRE)
    return clenshaw(t, _bessel_series(x.dtype, order)) / intrinsic("sqrt", 1 + abs(x))


def bessel_i0e(x: Value) -> Value:
    return select(x.eq(0), 1, _bessel(x, 0))


def bessel_i1e(x: Value) -> Value:
    return _bessel(x, 1) * select(
        abs(x).eq(math.inf), intrinsic("copysign", x.out.constant(1, x.dtype), x), x / (1 + abs(x))
    )
