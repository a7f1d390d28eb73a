"""The inverse error function."""

import functools
import math

import numpy as np

from ...trace.polynomials import chebyshev_series, clenshaw
from ..ir import Value, intrinsic, seldom, select
from .logarithms import quick_log

_CENTRAL, _FARTHEST = 6.25, 37.0
"""Values of ``-log(1 - x^2)``. No float below 1 gives more than the second."""


@functools.cache
def _erf_inv_series(dtype: np.dtype, is_central: bool) -> list[float]:
    """``erf_inv(x) / x``, which is smooth in ``w = -log(1 - x^2)``, and far out in its root."""
    from scipy.special import erfcinv, erfinv

    def ratio(t: np.ndarray) -> np.ndarray:
        low, high = math.sqrt(_CENTRAL), math.sqrt(_FARTHEST)
        w = _CENTRAL * (t + 1) / 2 if is_central else (low + (high - low) * (t + 1) / 2) ** 2
        x = np.sqrt(-np.expm1(-w))
        return np.where(x < 0.5, erfinv(x), erfcinv(np.exp(-w) / (1 + x))) / x

    return chebyshev_series(ratio, dtype)


def erf_inv(x: Value) -> Value:
    w = -quick_log((1 - x) * (1 + x))

    def far_out() -> Value:
        low, high = math.sqrt(_CENTRAL), math.sqrt(_FARTHEST)
        t = (intrinsic("sqrt", w) - low) * (2 / (high - low)) - 1
        return select(w.eq(math.inf), w, clenshaw(t, _erf_inv_series(x.dtype, False)))

    central = clenshaw(w * (2 / _CENTRAL) - 1, _erf_inv_series(x.dtype, True))
    return x * seldom(w > _CENTRAL, central, far_out)
