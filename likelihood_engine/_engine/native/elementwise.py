"""JAX's elementwise primitives as vector instructions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import numerics
from . import special
from .ir import Unsupported, Writer

# Instructions for floats, signed integers and unsigned integers or booleans.
_BINARY = {
    "add": ("fadd contract", "add", "add"),
    "add_any": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv", None, None),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{c: (f"fcmp o{c}", f"icmp s{c}", f"icmp u{c}") for c in ("lt", "le", "gt", "ge")},
}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil"}


def _extreme(compare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: lax.select(compare(x, y) | (x != x), x, y)


def _integer_pow(x: Any, y: int) -> Any:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    return functools.reduce(lax.mul, [x] * y) if y else jnp.ones_like(x)


def _tanh(x: Any, **_: Any) -> Any:
    small = numerics.expm1(-2 * jnp.abs(x))
    return jnp.where(x < 0, small, -small) / (2 + small)


def _log(x: Any, **_: Any) -> Any:
    """``numerics.log`` for subnormal numbers too, which a GPU does not flush to zero."""
    subnormal = x < jnp.finfo(x.dtype).tiny
    scaled = numerics.log(jnp.where(subnormal, x * 2.0**64, x))
    return jnp.where(subnormal, scaled - 64 * math.log(2), scaled)


def _pow(x: Any, y: Any) -> Any:
    y = y.astype(x.dtype)
    size = numerics.exp(jnp.where(jnp.abs(x) == 1, 0, y * _log(jnp.abs(x))))
    signed = jnp.where(
        jnp.floor(y) != y, jnp.nan, jnp.where(2 * jnp.floor(y / 2) == y, size, -size)
    )
    return jnp.where(y == 0, 1, jnp.where(x < 0, signed, size))


COMPOSITE: dict[str, Callable[..., Any]] = {
    "exp": lambda x, **_: numerics.exp(x),
    "expm1": lambda x, **_: numerics.expm1(x),
    "log": _log,
    "log2": lambda x, **_: _log(x) / math.log(2),
    "fmuladd": lambda x, y, z: x * y + z,
    "log1p": lambda x, **_: numerics.log1p(x),
    "logistic": lambda x, **_: 1 / (1 + numerics.exp(-x)),
    "tanh": _tanh,
    "erf": special.erf,
    "erfc": special.erfc,
    "sin": lambda x, **_: special.sin(x),
    "cos": lambda x, **_: special.cos(x),
    "pow": _pow,
    "integer_pow": _integer_pow,
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda y, c: y * x + c, terms[::-1]),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "max": _extreme(lax.gt),
    "min": _extreme(lax.lt),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "not": lambda x: x ^ ~np.zeros((), x.dtype),
}
"""Primitives that are written in terms of the others."""


def instruction(out: Writer, name: str, dtypes: list[Any], result: Any, *operands: str) -> str:
    dtype, x = dtypes[0], operands[0]
    kind, is_real = out.vector(dtype), dtype.kind == "f"
    if name in _BINARY and (code := _BINARY[name]["fiu".index(dtype.kind.replace("b", "u"))]):
        if dtypes[1] != dtype or result not in (dtype, np.bool_):
            raise Unsupported(f"{name} of mixed types")
        return out.let(f"{code} {kind} {x}, {operands[1]}")
    if name in _SHIFTS:
        width = out.constant(8 * dtype.itemsize, dtype)
        shifted = out.let(f"{_SHIFTS[name]} {kind} {x}, {operands[1]}")
        in_range = out.let(f"icmp ult {kind} {operands[1]}, {width}")
        return out.select(in_range, shifted, out.constant(0, dtype), dtype)
    if name in _INTRINSICS and is_real:
        return out.intrinsic(_INTRINSICS[name], kind, dtype, f"{kind} {x}")
    if name == "fma":
        return out.intrinsic(name, kind, dtype, *(f"{kind} {x}" for x in operands))
    if name == "neg":
        return out.let(f"fneg {kind} {x}" if is_real else f"sub {kind} zeroinitializer, {x}")
    if name == "select_n" and dtype == np.bool_ and len(operands) == 3:
        return out.select(x, operands[2], operands[1], result)
    if name == "bitcast_convert_type" and dtype.itemsize == result.itemsize:
        return out.let(f"bitcast {kind} {x} to {out.vector(result)}")
    if name == "convert_element_type":
        return convert(out, x, dtype, result)
    raise Unsupported(name)


def convert(out: Writer, x: str, source: np.dtype, target: np.dtype) -> str:
    kind, wanted = out.vector(source), out.vector(target)
    if kind == wanted:
        return x
    if target == np.bool_:
        return out.let(
            f"{'fcmp une' if source.kind == 'f' else 'icmp ne'} {kind} {x}, zeroinitializer"
        )
    grows = source == np.bool_ or target.itemsize > source.itemsize
    if source.kind == "f" and target.kind != "f":
        # Saturating, as in XLA. The plain conversion is undefined for NaN and out of range.
        name = f"fpto{'s' if target.kind == 'i' else 'u'}i.sat.v{out.lanes}i{8 * target.itemsize}"
        return out.intrinsic(name, wanted, source, f"{kind} {x}")
    if source.kind == "f":
        code = "fpext" if grows else "fptrunc"
    elif target.kind == "f":
        code = "sitofp" if source.kind == "i" else "uitofp"
    else:
        code = ("sext" if source.kind == "i" else "zext") if grows else "trunc"
    return out.let(f"{code} {kind} {x} to {wanted}")
