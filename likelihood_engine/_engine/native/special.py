"""Error functions, sines and cosines as arithmetic, each as accurate as its argument allows."""

import functools
import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics import economised, exp, polynomial

_ERFC_CENTRE = 3.75
_ERFC_DEGREES = {4: 10, 8: 23}
_ERFC_IS_ZERO = 28.0


@functools.cache
def _erfc_series(dtype: Any) -> list[float]:
    """``(1 + 2x) exp(x^2) erfc(x)``, which is nearly flat in ``t = (x - c) / (x + c)``."""
    from scipy.special import erfcx

    def flat(t: np.ndarray) -> np.ndarray:
        x = _ERFC_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * erfcx(x)

    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(1000)  # Many, so that their rounding averages out.
    series = chebyshev.chebfit(points, flat(points), _ERFC_DEGREES[dtype.itemsize])
    # A second fit, to what the first left, removes the solver's own rounding.
    series += chebyshev.chebfit(
        points, flat(points) - chebyshev.chebval(points, series), len(series) - 1
    )
    return chebyshev.cheb2poly(series).tolist()


@functools.cache
def _erf_series(dtype: Any) -> list[float]:
    terms = [(-1) ** n / math.factorial(n) / (n + 0.5) / math.sqrt(math.pi) for n in range(20)]
    return economised(terms, 0, 0.5, dtype)


def _tail(x: jax.Array) -> jax.Array:
    size = jnp.minimum(jnp.abs(x), _ERFC_IS_ZERO)
    flat = polynomial((size - _ERFC_CENTRE) / (size + _ERFC_CENTRE), _erfc_series(x.dtype))
    return exp(-size * size) * flat / (1 + 2 * size)


def erfc(x: jax.Array) -> jax.Array:
    tail = _tail(x)
    return jnp.where(x < 0, 2 - tail, tail)


def erf(x: jax.Array) -> jax.Array:
    tail, near_zero = _tail(x), x * polynomial(x * x, _erf_series(x.dtype))
    return jnp.where(x * x < 0.5, near_zero, jnp.where(x < 0, tail - 1, 1 - tail))


@functools.cache
def _pi_in_parts(dtype: Any) -> list[float]:
    """All but the last so short that a product with a moderate number of turns is exact."""
    rest, parts = Fraction(math.pi) + Fraction(math.sin(math.pi)), []
    for count in range(1, 4):
        unit = Fraction(4, 2 ** (count * (jnp.finfo(dtype).nmant // 2)))
        parts.append(float(rest // unit * unit))
        rest %= unit
    return [*parts, float(rest)]


@functools.cache
def _sine_series(dtype: Any) -> list[float]:
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(16)]
    return economised(terms, 0, 2.5, dtype)


def _sine(x: jax.Array, phase: float) -> jax.Array:
    """``sin(x + phase * pi)``."""
    turns, rest = jnp.floor(x * (1 / math.pi) + (phase + 0.5)), x
    for part in _pi_in_parts(x.dtype):
        rest -= (turns - phase) * part
    rest = jnp.clip(rest, -1.58, 1.58)  # Only rounding in a huge argument leaves this range.
    value = rest * polynomial(rest * rest, _sine_series(x.dtype))
    return jnp.where(2 * jnp.floor(turns / 2) == turns, value, -value)


def sin(x: jax.Array) -> jax.Array:
    return _sine(x, 0.0)


def cos(x: jax.Array) -> jax.Array:
    return _sine(x, 0.5)
