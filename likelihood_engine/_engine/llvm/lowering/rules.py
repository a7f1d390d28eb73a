"""The one table from JAX's primitives to the loop's instructions.

A rule takes an op and its operands, and gives its results. An array of one sample is unrolled
into a NumPy array of values, one for each element, so that reshaping it costs nothing.
"""

import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...trace.graph import Op
from ...trace.guards import ROUNDED
from ..ir import BOOL, Builder, Unsupported, Value, alike, intrinsic, maximum, minimum, select
from ..math import angles, bessel, division, gamma, inverse_erf, logarithms, special
from . import small_arrays
from .lookups import dynamic_slice, gather

_WITHOUT_EFFECT = ("accuracy", "out_sharding", "sharding", "weak_type")


@dataclasses.dataclass(frozen=True)
class Rule:
    write: Callable[..., Any]
    """``write(out, op, *operands)`` gives an array of values, or a list of such arrays."""
    cost: int = 1
    """Roughly how many instructions it takes for each element."""
    looks_up: bool = False
    """Whether the first operand is ``Memory``, which must not be unrolled."""
    of_elements: Callable[[Op], Callable[..., Value]] | None = None
    """If it treats each element alone, the function that does. A large array then takes a loop."""
    combine: Callable[[Value, Value], Value] | None = None
    """Likewise, of a reduction."""
    only_moves: bool = False


def _with_params(function: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """A parameter that the function does not name is refused, unless JAX has left it unset."""
    given = {k: v for k, v in op.params.items() if v is not None and k not in _WITHOUT_EFFECT}
    if unknown := given and given.keys() - inspect.signature(function).parameters.keys():
        raise Unsupported(f"{op.name} with {', '.join(sorted(unknown))}")
    return functools.partial(function, **given)


def elementwise(function: Callable[..., Value], cost: int = 1) -> Rule:
    """A rule from a function of values, which takes the primitive's parameters by name."""

    def write(_: Builder, op: Op, *operands: np.ndarray) -> list[Value]:
        apply, shape = _with_params(function, op), op.outputs[0].shape
        return [apply(*each) for each in zip(*(np.broadcast_to(x, shape).flat for x in operands))]

    return Rule(lambda *x: [write(*x)], cost, of_elements=functools.partial(_with_params, function))


def rearranging(function: Callable[..., Any]) -> Rule:
    """A rule from a NumPy function that only moves elements."""
    return dataclasses.replace(of_arrays(function, 0), only_moves=True)


def of_arrays(function: Callable[..., Any], cost: int) -> Rule:
    """A rule from a function of arrays of values."""
    return Rule(lambda _, op, *operands: _with_params(function, op)(*operands), cost)


def reducing(combine: Callable[[Value, Value], Value]) -> Rule:
    def write(out: Builder, op: Op, x: np.ndarray) -> list[list[Value]]:
        if x.size:
            return _with_params(reduce, op)(x)
        if combine is not operator.add:
            raise Unsupported("a reduction of an empty array")
        return [[out.constant(0, op.outputs[0].dtype)] * op.outputs[0].size]

    def reduce(x: np.ndarray, axes: tuple[int, ...]) -> list[list[Value]]:
        moved = np.moveaxis(x, axes, range(len(axes)))
        runs = moved.reshape(math.prod(moved.shape[: len(axes)]), -1).T
        return [[functools.reduce(combine, run) for run in runs]]

    return Rule(write, combine=combine)


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    x = x.transpose(np.argsort(broadcast_dimensions).astype(int))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: np.ndarray, new_sizes: Any, dimensions: Any = None) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any = None) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: np.ndarray, filler: np.ndarray, padding_config: Any) -> np.ndarray:
    """Padding goes before, after and between the elements. Negative padding cuts them off."""
    for axis, (low, high, between) in enumerate(padding_config):
        rows, shape = np.moveaxis(x, axis, 0), list(x.shape)
        places = low + np.arange(len(rows)) * (between + 1)
        shape[axis] = low + high + max((len(rows) - 1) * (between + 1) + 1, 0)
        x = np.full(shape, filler)
        kept = (places >= 0) & (places < shape[axis])
        np.moveaxis(x, axis, 0)[places[kept]] = rows[kept]
    return x


def counts_of(iota: Op) -> np.ndarray:
    return np.indices(iota.outputs[0].shape, iota.outputs[0].dtype)[iota.params["dimension"]]


def _iota(out: Builder, op: Op) -> list[list[Value]]:
    return [[out.constant(count, op.outputs[0].dtype) for count in counts_of(op).flat]]


def _polygamma(order: Value, x: Value) -> Value:
    """That of order 1 is the derivative of ``digamma``."""
    if order.name != order.out.constant(1, order.dtype).name:
        raise Unsupported("polygamma")
    return gamma.trigamma(x)


def _logaddexp(x: Value, y: Value) -> Value:
    gap = x - y
    return select(gap.ne(gap), x + y, maximum(x, y) + logarithms.log1p(special.exp(-abs(gap))))


def _next_after(x: Value, y: Value) -> Value:
    x, y = alike(x, y)
    bits, least = special.bits_of(x), x.out.constant(np.finfo(x.dtype).smallest_subnormal, x.dtype)
    moved = select((x < y) ^ (x < 0), bits + 1, bits - 1).view(x.dtype)
    moved = select(x.eq(0), intrinsic("copysign", least, y), moved)
    return select(x.eq(y), y, select(x.ne(x) | y.ne(y), math.nan, moved))


def _in_total_order(x: Value) -> Value:
    """An integer that sorts as a search's comparisons do, with -0 before 0 and NaN at the ends."""
    if x.dtype.kind != "f":
        return x
    bits = special.bits_of(x)
    return select(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _shift_with_sign(x: Value, count: Value) -> Value:
    last = 8 * x.dtype.itemsize - 1
    return x.shifted_with_sign(select((count >= 0) & (count < last), count, last))


def _integer_pow(x: Value, y: int) -> Value:
    """By repeated squaring, in JAX's order, so that it rounds alike."""
    result, exponent = x.out.constant(1, x.dtype), abs(y)
    while exponent:
        result = result * x if exponent & 1 else result
        x, exponent = x * x, exponent >> 1
    return 1 / result if y < 0 else result


def _horner(x: Value, *coefficients: Value, unroll: Any = None) -> Value:
    return functools.reduce(lambda total, term: total * x + term, coefficients[::-1])


def _shift(shift: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """XLA gives zero for a count that is negative or too large, where LLVM promises nothing."""
    return lambda x, n: select((n >= 0) & (n < 8 * x.dtype.itemsize), shift(x, n), 0)


def _select_n(which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = select(which >= index, case, chosen)
    return chosen


def _bitcast(x: Value, new_dtype: Any) -> Value:
    if new_dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("a bitcast between sizes")
    return x.view(new_dtype)


RULES: dict[str, Rule] = {
    # Arithmetic.
    "abs": elementwise(abs),
    "add": elementwise(operator.add),
    "add_any": elementwise(operator.add),
    "ceil": elementwise(lambda x: intrinsic("ceil", x)),
    "clamp": elementwise(lambda low, x, high: minimum(maximum(x, low), high), 2),
    "div": elementwise(division.divide, 6),
    "floor": elementwise(lambda x: intrinsic("floor", x)),
    "fma": elementwise(special.fma),
    "fmuladd": elementwise(lambda x, y, z: x * y + z),
    "integer_pow": elementwise(_integer_pow),
    "max": elementwise(maximum),
    "min": elementwise(minimum),
    "mul": elementwise(operator.mul),
    "neg": elementwise(operator.neg),
    "nextafter": elementwise(_next_after, 8),
    "one_minus_square": elementwise(lambda x: (1 + x) * (1 - x)),
    "polynomial": elementwise(_horner, 8),
    "rem": elementwise(division.remainder, 25),
    "round": elementwise(division.rounded_to_whole),
    "rsqrt": elementwise(lambda x: 1 / intrinsic("sqrt", x), 12),
    "sign": elementwise(lambda x: select(x > 0, 1, select(x < 0, -1, x))),
    "sqrt": elementwise(lambda x: intrinsic("sqrt", x), 6),
    "square": elementwise(lambda x: x * x),
    "sub": elementwise(operator.sub),
    ROUNDED: elementwise(lambda x: intrinsic("arithmetic.fence", x), 0),
    # Special functions.
    "acos": elementwise(angles.acos, 55),
    "acosh": elementwise(angles.acosh, 95),
    "asin": elementwise(angles.asin, 55),
    "asinh": elementwise(angles.asinh, 100),
    "atan": elementwise(angles.atan, 45),
    "atan2": elementwise(angles.atan2, 45),
    "atanh": elementwise(angles.atanh, 90),
    "bessel_i0e": elementwise(bessel.bessel_i0e, 100),
    "bessel_i1e": elementwise(bessel.bessel_i1e, 100),
    "cbrt": elementwise(logarithms.cbrt, 150),
    "cosh": elementwise(angles.cosh, 35),
    "cos": elementwise(special.cos, 35),
    "digamma": elementwise(gamma.digamma, 80),
    "erf": elementwise(special.erf, 80),
    "erf_inv": elementwise(inverse_erf.erf_inv, 80),
    "erfc": elementwise(special.erfc, 70),
    "exp": elementwise(special.exp, 25),
    "exp2": elementwise(lambda x: logarithms.power(x.out.constant(2, x.dtype), x), 60),
    "expm1": elementwise(special.expm1, 25),
    "lgamma": elementwise(gamma.lgamma, 100),
    "log": elementwise(logarithms.log, 70),
    "log1p": elementwise(logarithms.log1p, 80),
    "log2": elementwise(logarithms.log2, 70),
    "logistic": elementwise(special.logistic, 30),
    "polygamma": elementwise(_polygamma, 90),
    "pow": elementwise(logarithms.power, 130),
    "sin": elementwise(special.sin, 35),
    "sinpi": elementwise(angles.sinpi, 45),
    "cospi": elementwise(angles.cospi, 45),
    "sinh": elementwise(angles.sinh, 40),
    "tan": elementwise(angles.tan, 45),
    "tanh": elementwise(special.tanh, 30),
    # Comparisons, logic and types.
    "and": elementwise(operator.and_),
    "bitcast_convert_type": elementwise(_bitcast),
    "convert_element_type": elementwise(lambda x, new_dtype: x.astype(new_dtype)),
    "eq": elementwise(Value.eq),
    "ge": elementwise(operator.ge),
    "gt": elementwise(operator.gt),
    "is_finite": elementwise(lambda x: abs(x) < math.inf),
    "le": elementwise(operator.le),
    "lt_to": elementwise(lambda x, y: _in_total_order(x) < _in_total_order(y), 6),
    "le_to": elementwise(lambda x, y: _in_total_order(x) <= _in_total_order(y), 6),
    "lt": elementwise(operator.lt),
    "ne": elementwise(Value.ne),
    "not": elementwise(operator.invert),
    "or": elementwise(operator.or_),
    "select_n": elementwise(_select_n),
    "shift_left": elementwise(_shift(operator.lshift)),
    "shift_right_arithmetic": elementwise(_shift_with_sign),
    "shift_right_logical": elementwise(_shift(operator.rshift)),
    "xor": elementwise(operator.xor),
    # Small arrays.
    "broadcast_in_dim": rearranging(_broadcast),
    "concatenate": rearranging(lambda *xs, dimension: np.concatenate(xs, dimension)),
    "copy": rearranging(lambda x: x),
    "iota": Rule(_iota, 0),
    "name": rearranging(lambda x, name: x),
    "optimization_barrier": rearranging(lambda *xs: list(xs)),
    "pad": rearranging(_pad),
    "reduce_and": reducing(operator.and_),
    "reduce_max": reducing(maximum),
    "reduce_min": reducing(minimum),
    "reduce_or": reducing(operator.or_),
    "reduce_prod": reducing(operator.mul),
    "reduce_sum": reducing(operator.add),
    "reshape": rearranging(_reshape),
    "rev": rearranging(lambda x, dimensions: np.flip(x, dimensions)),
    "slice": rearranging(_slice),
    "split": rearranging(lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis)),
    "squeeze": rearranging(lambda x, dimensions: x.squeeze(dimensions)),
    "stack": rearranging(lambda *xs, axis: np.stack(xs, axis)),
    "stop_gradient": rearranging(lambda x: x),
    "tile": rearranging(lambda x, reps: np.tile(x, reps)),
    "transpose": rearranging(lambda x, permutation: x.transpose(permutation)),
    "unstack": rearranging(lambda x, axis: list(np.moveaxis(x, axis, 0))),
    # Products, sorts and factorisations.
    "argmax": of_arrays(small_arrays.position_of_extreme(operator.gt), 20),
    "argmin": of_arrays(small_arrays.position_of_extreme(operator.lt), 20),
    "cholesky": of_arrays(small_arrays.cholesky, 6),
    "cumlogsumexp": of_arrays(small_arrays.cumulative(_logaddexp), 110),
    "cummax": of_arrays(small_arrays.cumulative(maximum), 1),
    "cummin": of_arrays(small_arrays.cumulative(minimum), 1),
    "cumprod": of_arrays(small_arrays.cumulative(operator.mul), 1),
    "cumsum": of_arrays(small_arrays.cumulative(operator.add), 1),
    "dot_general": of_arrays(small_arrays.dot_general, 4),
    "sort": of_arrays(small_arrays.sort, 20),
    "triangular_solve": of_arrays(small_arrays.triangular_solve, 8),
    # Lookups. See ``steps`` for scatters and loops.
    "dynamic_slice": Rule(dynamic_slice, 6, looks_up=True),
    "gather": Rule(gather, 6, looks_up=True),
}
