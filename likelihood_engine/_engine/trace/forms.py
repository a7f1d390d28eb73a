"""Cheaper forms of JAX's functions, for the rewrites to put in their place.

Each gives what the original gives at zeros, infinities and NaN, and elsewhere differs from it by
a few units of rounding. Where one has a derivative rule, the rule shares work with the value.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from . import guards
from .polynomials import LN2_HIGH, LN2_LOW, economised, polynomial


def _bits(value: float, dtype: Any) -> Any:
    return np.array(value, dtype).view(f"i{dtype.itemsize}")[()]


@functools.cache
def _atanh_series(largest: float, dtype: Any) -> list[float]:
    return economised([2 / (2 * n + 1) for n in range(20)], 0, largest**2, dtype)


def _twice_atanh(top: jax.Array, bottom: jax.Array, largest: float) -> jax.Array:
    s = top * (1 / bottom)  # A GPU takes a slow path to divide zero.
    return s * polynomial(s * s, _atanh_series(largest, s.dtype))


def _bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, _bits(0, x.dtype).dtype)


def _split(x: jax.Array, least: float) -> tuple[jax.Array, jax.Array]:
    """The whole ``e``, and ``m`` from ``least`` to twice that, of a positive number ``2^e m``."""
    info, start = jnp.finfo(x.dtype), _bits(least, x.dtype)
    bits = _bits_of(x) + (_bits(1, x.dtype) - start)
    mantissa = lax.bitcast_convert_type((bits & (2**info.nmant - 1)) + start, x.dtype)
    return lax.shift_right_logical(bits, start.dtype.type(info.nmant)) - (info.maxexp - 1), mantissa


def _scaled_log(x: jax.Array, twos: Any = 0) -> jax.Array:
    """``log(2^twos x)``. For ``m`` near 1, ``log m = 2 atanh((m - 1) / (m + 1))``."""
    whole, mantissa = _split(x, math.sqrt(0.5))
    # AVX2 cannot convert 64-bit integers, so the exponent is read as a float's low bits.
    large = 1.5 * 2 ** jnp.finfo(x.dtype).nmant
    exponent = lax.bitcast_convert_type(whole + twos + _bits(large, x.dtype), x.dtype) - large
    return exponent * math.log(2) + _twice_atanh(mantissa - 1, mantissa + 1, 0.172)


def _with_edges(x: jax.Array, usual: Any) -> jax.Array:
    """``usual`` where ``x`` is positive and finite, and elsewhere its logarithm."""
    # LLVM would turn the two tests, if they were joined, into ten instructions on integers.
    below = jnp.where(x == 0, -jnp.inf, jnp.nan).astype(x.dtype)
    return jnp.where(x > 0, jnp.where(x < jnp.inf, usual, x), below)


def _normal_log(x: jax.Array) -> jax.Array:
    return _with_edges(x, _scaled_log(x))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log(on_cpu: bool, x: jax.Array) -> jax.Array:
    """``log x`` in plain arithmetic. On a CPU, XLA calls the C library for each float64."""
    if on_cpu:  # There XLA has the processor read subnormal numbers as zero.
        return _normal_log(x)
    subnormal = x < jnp.finfo(x.dtype).tiny
    scaled = _normal_log(jnp.where(subnormal, x * 2.0**64, x))
    return jnp.where(subnormal, scaled - 64 * math.log(2), scaled)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log1p(on_cpu: bool, x: jax.Array) -> jax.Array:
    """``log(1 + x)``, with the rounding of the sum put back."""
    # The barrier keeps XLA from simplifying (1 + x) - 1 to x.
    total = lax.optimization_barrier(1 + x)
    return log(on_cpu, total) + jnp.where(jnp.abs(x) < 0.5, (x - (total - 1)) * (1 / total), 0)


@jax.custom_jvp
def log1p_up_to_one(x: jax.Array) -> jax.Array:
    """``log(1 + x)`` for ``x`` from 0 to 1, as it comes in a softplus that is written out."""
    return _twice_atanh(x, 2 + x, 0.334)


log.defjvp(lambda on_cpu, x, tangent: (log(on_cpu, *x), tangent[0] * (1 / x[0])))
log1p.defjvp(lambda on_cpu, x, tangent: (log1p(on_cpu, *x), tangent[0] * (1 / (1 + x[0]))))
log1p_up_to_one.defjvp(lambda x, tangent: (log1p_up_to_one(*x), tangent[0] * (1 / (1 + x[0]))))


@jax.custom_jvp
def exp(x: jax.Array) -> jax.Array:
    """``exp x`` in plain arithmetic, which XLA turns into vector code for a CPU."""
    info = jnp.finfo(x.dtype)
    within = jnp.clip(x, math.log(info.tiny) - 2, math.log(info.max) + 1)
    whole = jnp.floor(within * math.log2(math.e) + 0.5)
    # The guard keeps XLA from joining the two parts of log 2, the first of which is exact.
    rest = rounded(within - whole * LN2_HIGH) - whole * LN2_LOW
    series = economised([1 / math.factorial(n + 1) for n in range(16)], -0.35, 0.35, x.dtype)
    count = whole.astype(jnp.int32)
    # One power of two could not reach the largest and the smallest results.
    halves = lax.shift_right_arithmetic(count, jnp.int32(1))
    first, second = (
        lax.bitcast_convert_type(
            (n + (info.maxexp - 1)).astype(_bits(0, x.dtype).dtype) << info.nmant, x.dtype
        )
        for n in (halves, count - halves)
    )
    return (1 + rest * polynomial(rest, [1.0, *series[1:]])) * first * second


@exp.defjvp
def _exp_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = exp(*primals)
    return result, tangents[0] * result


@jax.custom_jvp
def logistic(x: jax.Array) -> jax.Array:
    return 1 / (1 + exp(-x))


@logistic.defjvp
def _logistic_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = logistic(*primals)
    return result, tangents[0] * (result * (1 - result))


def _given(*terms: tuple[Any, Callable[[Any], jax.Array]]) -> jax.Array:
    """The sum of each function of its tangent, but for absent ones, where ``0 * inf`` is NaN."""
    present = [apply(tangent) for tangent, apply in terms if not isinstance(tangent, SymbolicZero)]
    return sum(present[1:], present[0])


@jax.custom_jvp
def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """An exact ``x / y``, with one more division for both derivatives, where JAX takes two."""
    return guards.quotient(x, y)


@functools.partial(divide.defjvp, symbolic_zeros=True)
def _divide_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = divide(*primals)
    change = _given((tangents[0], lambda t: t), (tangents[1], lambda t: -result * t))
    return result, jnp.broadcast_to(change * (1 / primals[1]), result.shape)


@jax.custom_jvp
def rounded(product: jax.Array) -> jax.Array:
    return guards.rounded(product)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))


def times_reciprocal(x: jax.Array, y: jax.Array) -> jax.Array:
    """``x / y`` where all samples share ``y``, so that one division serves them all."""
    # The reciprocal of a number near the largest is subnormal, and would be read as zero.
    scale = jnp.where(jnp.abs(y) > 1 / jnp.finfo(y.dtype).tiny, 0.25, jnp.ones_like(y))
    return (x * scale) * (1 / (y * scale))


def _is_odd(y: jax.Array) -> jax.Array:
    return (jnp.floor(y) == y) & (2 * jnp.floor(y / 2) != y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def power(on_cpu: bool, x: jax.Array, y: jax.Array) -> jax.Array:
    """``x ** y`` as an exponential."""
    size = jnp.exp(jnp.where((jnp.abs(x) == 1) | (y == 0), 0, y * log(on_cpu, jnp.abs(x))))
    is_complex = (x < 0) & (x > -jnp.inf) & (jnp.floor(y) != y)
    return jnp.where(is_complex, jnp.nan, jnp.where(_has_sign(x) & _is_odd(y), -size, size))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def exact_power(on_cpu: bool, x: jax.Array, y: jax.Array) -> jax.Array:
    """An exact ``x ** y``, whose derivatives take the cheaper forms."""
    return lax.pow(x, y)


def _power_jvp(form: Any, on_cpu: bool, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    x, y = primals
    result = form(on_cpu, x, y)

    def log_base() -> jax.Array:
        return jnp.where(x == 0, 0, jnp.where(x < 0, jnp.nan, log(on_cpu, jnp.abs(x))))

    return result, _given(
        (tangents[0], lambda t: t * (y * power(on_cpu, x, y - 1))),
        (tangents[1], lambda t: t * (log_base() * result)),
    )


power.defjvp(functools.partial(_power_jvp, power), symbolic_zeros=True)
exact_power.defjvp(functools.partial(_power_jvp, exact_power), symbolic_zeros=True)


def _has_sign(x: jax.Array) -> jax.Array:
    """True for negative numbers and for -0."""
    return _bits_of(x) < 0


def power_of_data(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """``base ** exponent`` as an exponential, so that each sample's logarithm is taken once."""
    is_plain = (base != 0) & (jnp.abs(base) != 1)
    # An infinite logarithm would make NaN of an exponent of zero.
    log_base = jnp.log(jnp.where(is_plain, jnp.abs(base), 1))
    log_base = jnp.where(log_base == jnp.inf, jnp.finfo(base.dtype).max, log_base)
    size = jnp.exp(jnp.where(is_plain, exponent * log_base, 0))
    # The powers of zero, and the signs, come from numbers that all samples share.
    of_zero, of_minus_zero, sign = (
        lax.pow(np.array(x, base.dtype), lax.stop_gradient(exponent)) for x in (0.0, -0.0, -1.0)
    )
    of_zero = jnp.where(_has_sign(base), of_minus_zero, of_zero)
    sign = jnp.where((base == -jnp.inf) & (sign != sign), 1, sign)
    factor = jnp.where(base == 0, of_zero, jnp.where(base < 0, sign, 1))
    return jnp.where((base != base) & (exponent == 0), 1, size * factor)


def times_log(original: Callable[..., Any], log: Callable[..., Any], x: Any, y: Any) -> jax.Array:
    """``xlogy`` or ``xlog1py`` of data ``y``, so that each sample's logarithm is taken once."""
    # The value is zero where x is, unless y is NaN, and the derivative is still the logarithm.
    return _zero_where((x == 0) & (original(jnp.zeros_like(y), y) == 0), x * log(y))


@jax.custom_jvp
def _zero_where(condition: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.where(condition, 0, value)


_zero_where.defjvp(lambda primals, tangents: (_zero_where(*primals), tangents[1]))


@jax.custom_jvp
def logaddexp(a: jax.Array, b: jax.Array) -> jax.Array:
    """``log(e^a + e^b)``, with one exponential for the value and both derivatives."""
    return _logaddexp_with_ratio(a, b)[0]


def _logaddexp_with_ratio(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Equal infinities would give NaN as their difference.
    gap = jnp.where((a == b) & jnp.isinf(a), 0, a - b)
    ratio = jnp.exp(jnp.where(a > b, -gap, gap))
    return jnp.where(a > b, a, b) + _twice_atanh(ratio, 2 + ratio, 0.334), ratio


def _shares(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The two derivatives of ``logaddexp``."""
    ratio = _logaddexp_with_ratio(a, b)[1]
    larger = 1 / (1 + ratio)
    smaller = ratio * larger
    return jnp.where(a > b, larger, smaller), jnp.where(a > b, smaller, larger)


@functools.partial(logaddexp.defjvp, symbolic_zeros=True)
def _logaddexp_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    share_a, share_b = _shares(*primals)
    return logaddexp(*primals), _given(
        (tangents[0], lambda t: share_a * t), (tangents[1], lambda t: share_b * t)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_of_logarithms(kinds: Sequence[tuple[bool, int]], *operands: jax.Array) -> jax.Array:
    """Several logarithms for the price of one, that of their product. It is for a CPU.

    Each term has a kind: whether it is subtracted, and whether it is the ``log`` of one operand or
    the ``logaddexp`` of two. Powers of two are counted apart, so the product cannot overflow.
    """
    products: list[Any] = [1, 1]
    rest: Any = 0
    twos: Any = 0
    whole: Any
    for minus, (a, *others) in _terms(kinds, operands):
        if others:
            ratio = _logaddexp_with_ratio(a, *others)[1]
            # The product with zero hands on a NaN, which the work on bits would lose.
            whole, factor, added = 0, 1 + ratio, jnp.where(a > others[0], a, *others) + 0 * ratio
        else:
            (whole, factor), added = _split(a, 1), _with_edges(a, 0)
        products[minus] *= factor
        twos, rest = (twos - whole, rest - added) if minus else (twos + whole, rest + added)
    return _scaled_log(products[0] / products[1], twos) + rest


def _terms(kinds: Sequence[tuple[bool, int]], operands: Sequence[Any]) -> list[tuple[bool, Any]]:
    remaining = iter(operands)
    return [(minus, [next(remaining) for _ in range(count)]) for minus, count in kinds]


@functools.partial(sum_of_logarithms.defjvp, symbolic_zeros=True)
def _sum_of_logarithms_jvp(kinds: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    slopes = [
        -slope if minus else slope
        for minus, own in _terms(kinds, primals)
        for slope in (_shares(*own) if len(own) > 1 else [1 / own[0]])
    ]
    terms = [(t, functools.partial(jnp.multiply, slope)) for t, slope in zip(tangents, slopes)]
    return sum_of_logarithms(kinds, *primals), _given(*terms)


def bisect(from_the_right: bool, table: jax.Array, key: jax.Array) -> jax.Array:
    """``searchsorted``, on which ``interp`` and ``digitize`` rest, as lookups with no loop."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(table, key)
    shape = key.shape
    table = lax.stop_gradient(table).astype(dtype)
    key = key.astype(dtype).reshape(())
    low, high = jnp.int32(0), jnp.int32(len(table))
    for _ in range(len(table).bit_length()):
        middle = lax.shift_right_logical(low + high, jnp.int32(1))
        entry = lax.dynamic_index_in_dim(
            table, middle, keepdims=False, allow_negative_indices=False
        )
        # NaN sorts last.
        if from_the_right:
            before = (key < entry) | ((entry != entry) & (key == key))
        else:
            before = (key <= entry) | (entry != entry)
        low, high = jnp.where(before, low, middle), jnp.where(before, middle, high)
    return high.reshape(shape)


def entry(table: jax.Array, position: jax.Array) -> jax.Array:
    """One lookup by a flat position, in place of one by several indices."""
    return lax.dynamic_index_in_dim(
        table.ravel(), position, keepdims=False, allow_negative_indices=False
    )
