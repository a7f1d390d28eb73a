"""Power series, shortened and evaluated. They serve JAX's arrays and the compiled loop's values."""

from collections.abc import Sequence
from typing import Any

import numpy as np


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
