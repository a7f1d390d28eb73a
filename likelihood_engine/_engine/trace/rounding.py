"""How closely each value must agree with what plain JAX would compute.

A rewrite may change a result by rounding. That is harmless in a term of the log weight, and
ruinous just before a comparison, a ``floor`` or a subtraction that cancels: ``log(1 - x / a)``
is ``-inf`` at ``x = a``, and NaN if the quotient is one bit too large. So the need for accuracy
is passed backwards from the log weight, and an operation that is not listed here asks for all.
"""

import enum
from collections.abc import Sequence

import numpy as np

from .graph import Depends, Op, Var, schedule


class Need(enum.IntEnum):
    ABSOLUTE = 0
    """Errors as large as the rounding of its terms do no harm. So it is for a logarithm."""
    RELATIVE = 1
    """Errors must be small beside the value itself, so its sign and its zeros are kept."""
    EXACT = 2


_MOVING = {
    *("broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "gather", "neg", "pad"),
    *("reshape", "rev", "select_n", "slice", "split", "squeeze", "stack", "stop_gradient"),
    *("transpose", "unstack"),
}
_SUMS = {"add", "add_any", "sub", "reduce_sum"}
_WELL_CONDITIONED = {
    *("abs", "div", "erf", "erfc", "expm1", "integer_pow", "logistic", "mul", "reduce_prod"),
    *("rsqrt", "sqrt", "square", "tanh", "asinh", "atan", "bessel_i0e", "bessel_i1e", "cbrt"),
    *("cosh", "sinh"),
}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_NEVER_NEGATIVE = {"abs", "erfc", "exp", "logistic", "square"}
_KEEPING_SIGN = {"add", "broadcast_in_dim", "div", "integer_pow", "mul", "reduce_sum", "sqrt"}

_APPROXIMATED = {
    *("cos", "custom_jvp_call", "erf", "erfc", "exp", "expm1", "log", "log1p", "log2"),
    *("logistic", "pow", "rsqrt", "sin", "tanh", "acos", "acosh", "asin", "asinh", "atan"),
    *("atan2", "atanh", "bessel_i0e", "bessel_i1e", "cbrt", "cosh", "digamma", "erf_inv"),
    *("exp2", "lgamma", "sinh", "tan", "sinpi", "cospi"),
}
"""No two libraries agree on the last bit of these."""
_ARITHMETIC = {"abs", "add", "div", "integer_pow", "max", "min", "mul", "neg", "select_n", "sub"}


def needs(output: Var, log_sums: set[Op]) -> dict[Var, Need]:
    """The need of every value on the way to a log weight.

    ``log_sums`` are the ops that are known to be ``logaddexp``.
    """
    ops, found = schedule([output]), {output: Need.ABSOLUTE}
    non_negative = _non_negative(ops)
    for op in reversed(ops):
        need = max(found.get(value, Need.ABSOLUTE) for value in op.outputs)
        if op in log_sums:
            asked = [Need.ABSOLUTE if need == Need.ABSOLUTE else Need.EXACT] * 2
        else:
            asked = _of_inputs(op, need, non_negative)
        for value, own in zip(op.inputs, asked):
            found[value] = max(found.get(value, Need.ABSOLUTE), own)
    return found


def _of_inputs(op: Op, need: Need, non_negative: set[Var]) -> list[Need]:
    name, asked = op.name, Need.EXACT
    one_signed = all(value in non_negative for value in op.inputs)
    if name in _COMPARISONS:
        # Rounding moves no number across zero or infinity, and makes none NaN.
        if op.inputs[0] is op.inputs[1] or _has_constant(op, np.inf):
            asked = Need.ABSOLUTE
        elif _has_constant(op, 0):
            asked = Need.RELATIVE
    elif name == "is_finite":
        asked = Need.ABSOLUTE
    elif need == Need.EXACT or not all(value.is_real for value in op.outputs):
        asked = Need.EXACT
    elif (
        name in _MOVING
        or name == "convert_element_type"
        or (name in _SUMS and (need == Need.ABSOLUTE or (one_signed and name != "sub")))
    ):
        asked = need
    elif name == "exp":
        asked = Need.ABSOLUTE
    elif name == "pow":
        return [Need.RELATIVE, Need.EXACT]  # A negative base needs a whole exponent.
    elif (
        name in _WELL_CONDITIONED
        or (name in ("log", "log2", "dot_general") and need == Need.ABSOLUTE)
        or (name == "log1p" and one_signed)
    ):
        asked = Need.RELATIVE
    return [asked] * len(op.inputs)


def _has_constant(op: Op, size: float) -> bool:
    constants = [value.constant for value in op.inputs if value.constant is not None]
    return any(x.dtype.kind == "f" and (np.abs(x) == size).all() for x in constants)


def _non_negative(ops: Sequence[Op]) -> set[Var]:
    """Values that cannot cancel in a sum, whatever the parameters and the data."""
    constants = {x for op in ops for x in op.inputs if x.constant is not None and x.is_real}
    known = {value for value in constants if (value.constant >= 0).all()}
    for op in ops:
        is_square = (op.name == "mul" and op.inputs[0] is op.inputs[1]) or (
            op.name == "integer_pow" and op.params["y"] % 2 == 0
        )
        keeps_sign = op.name in _KEEPING_SIGN and all(value in known for value in op.inputs)
        if is_square or keeps_sign or op.name in _NEVER_NEGATIVE:
            known.update(value for value in op.outputs if value.is_real)
    return known


def duplicates(output: Var, need: dict[Var, Need]) -> set[Var]:
    """Scalars that must be computed in the loop, though they could be computed before it.

    ``erf(a * high) - erf(a * x)`` must be zero at ``x = high``. XLA would compute the first term
    and the compiled loop the second, each with its own last bit. So where one function is on both
    sides of a sum or a comparison that must be exact, the loop computes both.
    """
    # For each scalar, the approximated functions on the way to it, on its own side of the loop.
    uses: dict[Var, frozenset[str]] = {}
    pulled: set[Var] = set()

    def pull(value: Var, shared: frozenset[str]) -> None:
        if value.op is not None and value not in pulled and uses.get(value, frozenset()) & shared:
            pulled.add(value)
            for operand in value.op.inputs:
                pull(operand, shared)

    for op in schedule([output]):
        in_loop = op.depends == Depends.BOTH
        own = [x for x in op.inputs if (x.depends == Depends.BOTH) == in_loop]
        upstream = frozenset[str]().union(*(uses.get(value, ()) for value in own))
        is_scalar = all(value.shape == () for value in (*op.inputs, *op.outputs))
        if is_scalar and op.name in _APPROXIMATED | _ARITHMETIC:
            added = {op.operation.text} if op.name in _APPROXIMATED else set()
            uses.update(dict.fromkeys(op.outputs, upstream | added))
        is_exact = all(need[value] == Need.EXACT for value in op.inputs)
        if in_loop and is_exact and op.name in {*_COMPARISONS, *_SUMS, "div", "max", "min"}:
            for value in op.inputs:
                if value.depends != Depends.BOTH:
                    pull(value, upstream)
    return pulled
