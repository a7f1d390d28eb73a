"""The loop's own special functions, compiled, against longer floats and exact fractions."""

import ctypes
import decimal
import math
from fractions import Fraction

import numpy as np
import pytest

from likelihood_engine._engine.llvm import ffi, ir, logarithms, special

DTYPES = pytest.mark.parametrize("dtype", [ir.F32, ir.F64], ids=str)


def compiled(function, *arrays):
    arrays = [np.ascontiguousarray(x) for x in np.broadcast_arrays(*arrays)]
    out, result = ir.Function(), np.empty_like(arrays[0])
    *inputs, output = (
        ir.Pointer(out.constant(x.ctypes.data, ir.ADDRESS), ir.Type(x.dtype))
        for x in (*arrays, result)
    )
    with out.loop(result.size) as index:
        (output + index).store(function(*((x + index).load() for x in inputs)))
    engine = ffi.compile_for_host(out.text("void @f()"))
    ctypes.CFUNCTYPE(None)(engine.get_function_address("f"))()
    return result


def assert_within(roundings, actual, expected):
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            actual, expected.astype(actual.dtype), roundings * info.eps, 2 * info.smallest_subnormal
        )


def arguments(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    logs = random.uniform(np.log(info.smallest_subnormal), np.log(info.max), 4000)
    edges = [0, 1, np.pi, np.pi / 2, 1e8, 1e22, info.max, np.log(info.max) - 0.01, np.inf, np.nan]
    sizes = np.concatenate([np.exp(logs), logs, random.uniform(0, 6, 4000), edges])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@DTYPES
@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "sin", "cos", "erf", "erfc"])
def test_within_a_few_roundings_over_the_whole_range(name, dtype):
    x = arguments(dtype)
    with np.errstate(all="ignore"):
        exact = np.vectorize(getattr(math, name)) if "erf" in name else getattr(np, name)
        expected = exact(x.astype(np.float64 if "erf" in name else np.longdouble))
    assert_within(6 if "erf" in name else 3, compiled(getattr(special, name), x), expected)


@DTYPES
@pytest.mark.parametrize("name", ["log", "log2", "log1p"])
def test_logarithms_are_within_one_rounding(name, dtype):
    x = arguments(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble))
    assert_within(1, compiled(getattr(logarithms, name), x), expected)


def test_logarithms_of_round_numbers_are_the_nearest_floats():
    x = np.concatenate([10.0 ** np.arange(-30, 30), 2.0 ** np.arange(-60, 60), np.arange(1, 1000)])
    nearest = [float(decimal.Context(prec=50).ln(decimal.Decimal(number))) for number in x]
    np.testing.assert_array_equal(compiled(logarithms.log, x), nearest)
    whole = np.arange(-1070.0, 1024)
    np.testing.assert_array_equal(compiled(logarithms.log2, 2**whole), whole)


@DTYPES
def test_powers_that_are_floats_are_exact(dtype):
    pairs = [(x, y) for x in range(-40, 41) for y in range(40) if abs(x) ** y < 2**24]
    x, y = np.array(pairs, dtype).T
    np.testing.assert_array_equal(compiled(logarithms.power, x, y), [a**b for a, b in pairs])
    roots = np.arange(2000, dtype=dtype)
    np.testing.assert_array_equal(compiled(logarithms.power, roots**2, dtype.type(0.5)), roots)
    exponents = np.arange(-22, 23)
    tens = np.array([float(Fraction(10) ** int(k)) for k in exponents], dtype)
    found = compiled(logarithms.power, dtype.type(10), exponents.astype(dtype))
    np.testing.assert_array_equal(found, tens)


@DTYPES
def test_powers_of_any_numbers(dtype):
    random = np.random.default_rng(1)
    edges = np.array([0, 0.5, 1, 2, 3, 1e30, np.inf, np.nan])
    corners = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    x = np.concatenate([corners[0].ravel(), np.exp(random.uniform(-8, 8, 9000))]).astype(dtype)
    y = np.concatenate([corners[1].ravel(), random.uniform(-100, 100, 9000)]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = x.astype(np.longdouble) ** y.astype(np.longdouble)
    assert_within(1, compiled(logarithms.power, x, y), expected)
