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

from ..trace.graph import Op
from ..trace.guards import ROUNDED
from . import logarithms, special
from .ir import BOOL, Function, Unsupported, Value, intrinsic, maximum, minimum, select
from .lookups import dynamic_slice, gather

_WITHOUT_EFFECT = ("accuracy", "out_sharding", "sharding", "weak_type")


@dataclasses.dataclass(frozen=True)
class Rule:
    write: Callable[..., Any]
    """``write(out, op, *operands)`` gives an array of values, or a list of such arrays."""
    cost: int = 1
    """Roughly how many instructions it takes for each element."""
    looks_up: bool = False
    """Whether the first operand is a table in memory, which must not be unrolled."""


def _with_params(function: Callable[..., Any], op: Op) -> Callable[..., Any]:
    """A parameter that the function does not name is refused, unless JAX has left it unset."""
    given = {k: v for k, v in op.params.items() if v is not None and k not in _WITHOUT_EFFECT}
    if unknown := given and given.keys() - inspect.signature(function).parameters.keys():
        raise Unsupported(f"{op.name} with {', '.join(sorted(unknown))}")
    return functools.partial(function, **given)


def elementwise(function: Callable[..., Value], cost: int = 1) -> Rule:
    """A rule from a function of values, which takes the primitive's parameters by name."""

    def write(_: Function, op: Op, *operands: np.ndarray) -> list[Value]:
        apply, shape = _with_params(function, op), op.outputs[0].shape
        return [apply(*each) for each in zip(*(np.broadcast_to(x, shape).flat for x in operands))]

    return Rule(lambda *arguments: [write(*arguments)], cost)


def rearranging(function: Callable[..., Any]) -> Rule:
    """A rule from a NumPy function that only moves elements."""
    return Rule(lambda _, op, *operands: _with_params(function, op)(*operands), cost=0)


def reducing(combine: Callable[[Value, Value], Value]) -> Rule:
    def reduce(x: np.ndarray, axes: tuple[int, ...]) -> list[list[Value]]:
        if not x.size:
            raise Unsupported("a reduction of an empty array")
        moved = np.moveaxis(x, axes, range(len(axes)))
        runs = moved.reshape(math.prod(moved.shape[: len(axes)]), -1).T
        return [[functools.reduce(combine, run) for run in runs]]

    return Rule(lambda _, op, x: _with_params(reduce, op)(x))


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


def _iota(out: Function, op: Op) -> list[list[Value]]:
    (result,) = op.outputs
    counts = np.indices(result.shape)[op.params["dimension"]]
    return [[out.constant(count, result.dtype) for count in counts.flat]]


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
    "div": elementwise(operator.truediv, 6),
    "floor": elementwise(lambda x: intrinsic("floor", x)),
    "fma": elementwise(special.fma),
    "fmuladd": elementwise(lambda x, y, z: x * y + z),
    "integer_pow": elementwise(_integer_pow),
    "max": elementwise(maximum),
    "min": elementwise(minimum),
    "mul": elementwise(operator.mul),
    "neg": elementwise(operator.neg),
    "one_minus_square": elementwise(lambda x: (1 + x) * (1 - x)),
    "polynomial": elementwise(_horner, 8),
    "rsqrt": elementwise(lambda x: 1 / intrinsic("sqrt", x), 12),
    "sign": elementwise(lambda x: select(x > 0, 1, select(x < 0, -1, x))),
    "sqrt": elementwise(lambda x: intrinsic("sqrt", x), 6),
    "square": elementwise(lambda x: x * x),
    "sub": elementwise(operator.sub),
    ROUNDED: elementwise(lambda x: intrinsic("arithmetic.fence", x), 0),
    # Special functions.
    "cos": elementwise(special.cos, 35),
    "erf": elementwise(special.erf, 80),
    "erfc": elementwise(special.erfc, 70),
    "exp": elementwise(special.exp, 25),
    "expm1": elementwise(special.expm1, 25),
    "log": elementwise(logarithms.log, 70),
    "log1p": elementwise(logarithms.log1p, 80),
    "log2": elementwise(logarithms.log2, 70),
    "logistic": elementwise(special.logistic, 30),
    "pow": elementwise(logarithms.power, 130),
    "sin": elementwise(special.sin, 35),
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
    "lt": elementwise(operator.lt),
    "ne": elementwise(Value.ne),
    "not": elementwise(operator.invert),
    "or": elementwise(operator.or_),
    "select_n": elementwise(_select_n),
    "shift_left": elementwise(_shift(operator.lshift)),
    "shift_right_logical": elementwise(_shift(operator.rshift)),
    "xor": elementwise(operator.xor),
    # Small arrays.
    "broadcast_in_dim": rearranging(_broadcast),
    "concatenate": rearranging(lambda *xs, dimension: np.concatenate(xs, dimension)),
    "copy": rearranging(lambda x: x),
    "iota": Rule(_iota, 0),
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
    "transpose": rearranging(lambda x, permutation: x.transpose(permutation)),
    "unstack": rearranging(lambda x, axis: list(np.moveaxis(x, axis, 0))),
    # Tables that all samples share.
    "dynamic_slice": Rule(dynamic_slice, 6, looks_up=True),
    "gather": Rule(gather, 6, looks_up=True),
}
