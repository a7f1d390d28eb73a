"""Power series, shortened and evaluated. They serve JAX's arrays and the compiled loop's values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058277e-4
"""``log 2`` in two parts, the first so short that its product with an exponent is exact."""


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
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
    short = short.trim(np.finfo(dtype).eps / 2)
    return short.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def fitted(function: Callable[[np.ndarray], np.ndarray], degree: int) -> np.ndarray:
    """The Chebyshev series of a function on ``[-1, 1]``."""
    chebyshev = np.polynomial.chebyshev
    points = chebyshev.chebpts1(1000)  # Many, so that their rounding averages out.
    series = chebyshev.chebfit(points, function(points), degree)
    # A second fit, to what the first left, removes the solver's own rounding.
    return series + chebyshev.chebfit(
        points, function(points) - chebyshev.chebval(points, series), degree
    )


def clenshaw(x: Any, series: Sequence[float]) -> Any:
    """A Chebyshev series that is too long to be turned into powers without cancellation."""
    twice, current, previous = 2 * x, series[-1], 0.0
    for coefficient in series[-2:0:-1]:
        current, previous = twice * current + (coefficient - previous), current
    return x * current + (series[0] - previous)


def chebyshev_series(function: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> list[float]:
    """For ``clenshaw``, with as many terms as that precision needs."""
    return np.polynomial.chebyshev.chebtrim(fitted(function, 60), np.finfo(dtype).eps / 2).tolist()
