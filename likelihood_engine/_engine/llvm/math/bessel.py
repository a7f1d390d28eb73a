"""The scaled Bessel functions of orders 0 and 1."""

import functools
import math

import numpy as np

from ...trace.polynomials import chebyshev_series, clenshaw
from ..ir import Value, intrinsic, select

_BESSEL_CENTRE = 6.0


@functools.cache
def _bessel_series(dtype: np.dtype, order: int) -> list[float]:
    """With its behaviour at zero and at infinity divided out, in ``t = (x - c) / (x + c)``."""
    from scipy.special import i0e, i1e

    def flat(t: np.ndarray) -> np.ndarray:
        x = _BESSEL_CENTRE * (1 + t) / (1 - t)
        return np.sqrt(1 + x) * (i1e(x) * (1 + x) / x if order else i0e(x))

    return chebyshev_series(flat, dtype)


def _bessel(x: Value, order: int) -> Value:
    t = 1 - 2 * _BESSEL_CENTRE / (abs(x) + _BESSEL_CENTRE)
    return clenshaw(t, _bessel_series(x.dtype, order)) / intrinsic("sqrt", 1 + abs(x))


def bessel_i0e(x: Value) -> Value:
    return select(x.eq(0), 1, _bessel(x, 0))


def bessel_i1e(x: Value) -> Value:
    return _bessel(x, 1) * select(
        abs(x).eq(math.inf), intrinsic("copysign", x.out.constant(1, x.dtype), x), x / (1 + abs(x))
    )
