"""Whether a function's NaN comes of a number that floats cannot hold, or of a fault in it.

Going backwards from the result, only zeros, infinities and NaN are followed. The root of a negative
number gives NaN from ordinary numbers, which is a fault. In an overflow, an underflow or a complete
cancellation, ordinary numbers first give a zero or an infinity, and the NaN comes of that.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .function import FrozenFunction, acts_on_no_axis
from .graph import Depends, Op, Var, evaluate

_EXACT = ("ceil", "convert_element_type", "floor", "rem", "round", "sign")
"""Where these give zero, that is the true result."""
Trail = list[tuple[Var, np.ndarray]]
"""Values, each with the entries to follow."""


class Origin(enum.IntEnum):
    FAULT = 0
    HIDDEN = 1
    """It is inside a loop, a branch or a function with a derivative of its own."""
    OVERFLOW = 2


def origin_of_nan(function: FrozenFunction, *arguments: Any) -> Origin:
    """For arguments at which its first result is NaN or +inf."""
    # An equal function may have been kept, whose values are its own objects.
    function, values, program = _with_all_values(function)
    known = dict(zip(values, map(np.asarray, program(*arguments))))

    def read(value: Var) -> np.ndarray:
        return np.asarray(known.get(value, value.constant))

    result = function.outputs[0]
    if (read(result) < np.inf).all():  # Another order of the operations has rounded otherwise.
        return Origin.HIDDEN
    origin, trail, seen = Origin.FAULT, [(result, ~(read(result) < np.inf))], set[Any]()
    while trail:
        value, entries = trail.pop()
        if Depends.PARAMS not in value.depends or (value, entries.tobytes()) in seen:
            continue
        seen.add((value, entries.tobytes()))
        if value.op is None:
            is_lost = value.is_real and not np.isfinite(read(value)[entries]).all()
            found: Origin | Trail = Origin.OVERFLOW if is_lost else Origin.FAULT
        else:
            found = _step_back(value.op, read(value), entries, read)
        if isinstance(found, Origin):
            origin = max(origin, found)
        else:
            trail += found
    return origin


@functools.lru_cache(maxsize=8)
def _with_all_values(function: FrozenFunction) -> tuple[FrozenFunction, list[Var], Any]:
    results = (value for op in function.ops for value in op.outputs)
    values = [x for x in (*function.inputs, *results) if isinstance(x.dtype, np.dtype)]
    return function, values, jax.jit(lambda *x: evaluate(values, dict(zip(function.inputs, x))))


def _step_back(
    op: Op, result: np.ndarray, entries: np.ndarray, read: Callable[[Var], np.ndarray]
) -> Origin | Trail:
    """What made those entries of its result, or else the operands' entries to follow."""
    if op.name == "select_n":
        choice, *branches = op.inputs
        taken = [(x, entries & (read(choice) == index)) for index, x in enumerate(branches)]
        taken = [(value, own) for value, own in taken if own.any()]
        # A library gives a constant NaN for a scale that is not positive, as after an underflow.
        is_constant = any(Depends.PARAMS not in value.depends for value, _ in taken)
        return taken + [(choice, np.ones(choice.shape, bool))] * is_constant

    def among(test: Callable[[np.ndarray], np.ndarray]) -> Trail:
        found = []
        for value in (x for x in op.inputs if x.is_real or x.dtype == bool):
            own = test(read(value)) if value.is_real else np.ones(value.shape, bool)
            if acts_on_no_axis(op) and value.shape == entries.shape:
                own = own & entries
            found += [(value, own)] * bool(own.any())
        return found

    if inherited := [x for x in among(np.isnan) if x[0].is_real]:
        return inherited
    has_an_inside = op.operation.bodies or op.operation.inner_elements
    if has_an_inside and not op.operation.entrywise:
        return Origin.HIDDEN
    if op.name == "cholesky":
        return Origin.OVERFLOW if _is_semidefinite(read(op.inputs[0])) else Origin.FAULT
    if special := among(lambda x: (x == 0) | np.isinf(x)):
        return special
    is_lost = result.dtype.kind == "f" and not np.isnan(result[entries]).any()
    return Origin.OVERFLOW if is_lost and op.name not in _EXACT else Origin.FAULT


def _is_semidefinite(matrix: np.ndarray) -> bool:
    """Then only rounding has kept it from having a Cholesky factor."""
    if not np.isfinite(matrix).all():
        return True
    eigenvalues = np.linalg.eigvalsh(matrix)
    return bool(eigenvalues.min() >= -np.sqrt(np.finfo(matrix.dtype).eps) * eigenvalues.max())
