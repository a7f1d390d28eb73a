"""Products, sorts and factorisations of small arrays, with every element written out."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..ir import BOOL, Unsupported, Value, intrinsic, select

_LONGEST_SORT = 32


def as_matrices(left: np.ndarray, right: np.ndarray, numbers: Any) -> tuple[np.ndarray, np.ndarray]:
    """The operands of a ``dot_general`` as ``(batch, m, k)`` and ``(batch, k, n)``."""
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    batch, summed = (math.prod(left.shape[axis] for axis in x) for x in (left_batch, left_summed))
    if not left.size or not right.size:
        raise Unsupported("a product of empty arrays")

    def arranged(x: np.ndarray, leading: Sequence[int]) -> np.ndarray:
        return np.moveaxis(x, leading, range(len(leading))).reshape(batch, summed, -1)

    first = arranged(left, (*left_batch, *left_summed))
    return first.swapaxes(1, 2), arranged(right, (*right_batch, *right_summed))


def dot_general(
    left: np.ndarray,
    right: np.ndarray,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> np.ndarray:
    if BOOL in (left.flat[0].dtype, right.flat[0].dtype):
        raise Unsupported("a product of booleans")
    return np.matmul(*as_matrices(left, right, dimension_numbers))


def cumulative(combine: Callable[[Value, Value], Value]) -> Callable[..., np.ndarray]:
    def accumulate(x: np.ndarray, axis: int, reverse: bool) -> np.ndarray:
        flip: Any = functools.partial(np.flip, axis=axis) if reverse else np.asarray
        return flip(np.frompyfunc(combine, 2, 1).accumulate(flip(x), axis))

    return accumulate


def _is_nan(x: Value) -> Value:
    return x.ne(x)


def position_of_extreme(beats: Callable[[Value, Value], Value]) -> Callable[..., np.ndarray]:
    """The first of equals wins, and a NaN beats any number."""

    def find(x: np.ndarray, axes: tuple[int], index_dtype: Any) -> np.ndarray:
        found = []
        for best, *rest in np.moveaxis(x, axes[0], -1).reshape(-1, x.shape[axes[0]]):
            position = best.out.constant(0, index_dtype)
            for index, value in enumerate(rest, 1):
                wins = beats(value, best) | (_is_nan(value) & ~_is_nan(best))
                best, position = select(wins, value, best), select(wins, index, position)
            found.append(position)
        return np.array(found, object)

    return find


def sort(*arrays: np.ndarray, dimension: int, is_stable: bool, num_keys: int) -> list[np.ndarray]:
    """Neighbours swap in turns, which keeps equal keys in their order. NaN goes last."""
    length, results = arrays[0].shape[dimension], [x.copy() for x in arrays]
    if length > _LONGEST_SORT:
        raise Unsupported(f"a sort of over {_LONGEST_SORT} numbers")
    views = [np.moveaxis(x, dimension, -1) for x in results]

    def before(x: Value, y: Value) -> Value:
        return (x < y) | (_is_nan(y) & ~_is_nan(x))

    for place, turn in itertools.product(np.ndindex(views[0].shape[:-1]), range(length)):
        runs = [view[place] for view in views]
        for low in range(turn % 2, length - 1, 2):
            *keys, (x, y) = (run[low : low + 2] for run in runs[:num_keys])
            swap = before(y, x)
            for x, y in reversed(keys):
                swap = before(y, x) | (~before(x, y) & swap)
            for run in runs:
                x, y = run[low : low + 2]
                run[low : low + 2] = select(swap, y, x), select(swap, x, y)
    return results


def _less_products(first: Value, left: np.ndarray, right: np.ndarray) -> Value:
    return functools.reduce(operator.sub, left * right, first)


def cholesky(x: np.ndarray) -> np.ndarray:
    """A matrix that is not positive definite gives NaN throughout, as in JAX."""
    zero = x.flat[0].out.constant(0, x.flat[0].dtype)
    result = np.full(x.shape, zero, object)
    for place in np.ndindex(x.shape[:-2]):
        matrix, factor, pivots = x[place], result[place], []
        for j in range(len(matrix)):
            pivots.append(_less_products(matrix[j, j], factor[j, :j], factor[j, :j]))
            factor[j, j] = intrinsic("sqrt", pivots[-1])
            for i in range(j + 1, len(matrix)):
                factor[i, j] = (
                    _less_products(matrix[i, j], factor[i, :j], factor[j, :j]) / factor[j, j]
                )
        exists = functools.reduce(operator.and_, (pivot > 0 for pivot in pivots))
        factor.flat[:] = [select(exists, entry, math.nan) for entry in factor.flat]
    return result


def triangular_solve(
    a: np.ndarray,
    b: np.ndarray,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> np.ndarray:
    """Each case is turned into ``a x = b`` with a lower triangle."""
    result = b.copy()
    x = result if left_side else result.swapaxes(-1, -2)
    if transpose_a == left_side:
        a, lower = a.swapaxes(-1, -2), not lower
    if not lower:
        a, x = a[..., ::-1, ::-1], x[..., ::-1, :]
    for place, column in itertools.product(np.ndindex(a.shape[:-2]), range(x.shape[-1])):
        matrix, unknowns = a[place], x[place][:, column]
        for i in range(len(matrix)):
            rest = _less_products(unknowns[i], matrix[i, :i], unknowns[:i])
            unknowns[i] = rest if unit_diagonal else rest / matrix[i, i]
    return result
