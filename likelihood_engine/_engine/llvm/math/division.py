"""Quotients, remainders and rounding to whole numbers, with XLA's results at the edges."""

import math

import numpy as np
from jax import lax

from ..ir import Value, alike, intrinsic, select
from .special import bits_of, fma, signed


def rounded_to_whole(x: Value, rounding_method: lax.RoundingMethod) -> Value:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return intrinsic("rint", x)
    whole = intrinsic("trunc", x)
    return select(abs(x - whole) >= 0.5, whole + signed(x.out.constant(1, x.dtype), x), whole)


def _is_undefined(x: Value, y: Value) -> Value:
    """Where the processor would trap. XLA defines a result for both cases."""
    overflows = x.eq(np.iinfo(x.dtype).min) & y.eq(-1) if x.dtype.kind == "i" else y.eq(0)
    return y.eq(0) | overflows


def divide(x: Value, y: Value) -> Value:
    if x.dtype.kind == "f":
        return x / y
    return select(y.eq(0), -1, x // select(_is_undefined(x, y), 1, y))


def remainder(x: Value, y: Value) -> Value:
    """Exact, with the sign of ``x``. A huge quotient is taken off a few bits at a time."""
    x, y = alike(x, y)
    if x.dtype.kind != "f":
        return select(y.eq(0), x, x % select(_is_undefined(x, y), 1, y))
    out, size, info = x.out, abs(y), np.finfo(x.dtype)
    exists = (abs(x) < math.inf) & (size >= info.tiny)
    (rest := out.variable(x.type)).store(select(exists, abs(x), math.nan))
    with out.while_(lambda: (rest.load() >= size).any()):
        now = rest.load()
        # The divisor times a power of two, so that the quotient is a whole float.
        spare = (bits_of(now) >> info.nmant) - (bits_of(size) >> info.nmant) - (info.nmant - 2)
        step = (bits_of(size) + (select(spare > 0, spare, 0) << info.nmant)).view(x.dtype)
        left = fma(-intrinsic("floor", now / step), step, now)
        rest.store(select(now >= size, select(left < 0, left + step, left), now))
    return signed(rest.load(), x)
