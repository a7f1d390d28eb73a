"""The loop's own special functions, compiled, against longer floats and exact fractions."""

import ctypes
import decimal
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import special as scipy

from likelihood_engine._engine.llvm import ir
from likelihood_engine._engine.llvm.math import (
    angles,
    bessel,
    division,
    gamma,
    inverse_erf,
    logarithms,
    special,
)
from likelihood_engine._engine.llvm.targets import ffi

DTYPES = pytest.mark.parametrize("dtype", [ir.F32, ir.F64], ids=str)


def compiled(function, *arrays):
    arrays = [np.ascontiguousarray(x) for x in np.broadcast_arrays(*arrays)]
    out, result = ir.Builder(), np.empty_like(arrays[0])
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
def test_a_weight_is_as_good_as_its_logarithm_allows(dtype):
    x = np.append(
        np.random.default_rng(0).uniform(np.log(np.finfo(dtype).tiny), 17, 4000), 0
    ).astype(dtype)
    errors = compiled(special.weight_of, x) / np.exp(x.astype(np.longdouble)) - 1
    assert (np.abs(errors) <= np.finfo(dtype).eps * (2 + np.abs(x) / 2)).all()
    edges = compiled(special.weight_of, np.array([0, -800, -np.inf, np.nan], dtype))
    np.testing.assert_array_equal(edges, [1, 0, 0, np.nan])


@DTYPES
@pytest.mark.parametrize("name", ["log", "log2", "log1p"])
def test_logarithms_are_within_one_rounding(name, dtype):
    x = arguments(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble))
    assert_within(1, compiled(getattr(logarithms, name), x), expected)


@DTYPES
@pytest.mark.parametrize(
    "name", ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "cbrt"]
)
def test_angles_and_their_hyperbolic_relatives(name, dtype):
    x = arguments(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble))
    assert_within(5, compiled({**vars(angles), **vars(logarithms)}[name], x), expected)


@DTYPES
def test_remainders_are_exact_and_angles_close(dtype):
    x = arguments(dtype)
    y = np.random.default_rng(1).permutation(x[~(abs(x) < np.finfo(dtype).tiny)])
    x = x[: len(y)]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compiled(division.remainder, x, y), np.fmod(x, y))
        assert_within(4, compiled(angles.atan2, x, y), np.arctan2(x.astype(np.longdouble), y))


@DTYPES
@pytest.mark.parametrize(
    ("name", "exact", "zero_crossings"),
    [
        ("lgamma", scipy.gammaln, 1),
        ("digamma", scipy.digamma, 1),
        ("trigamma", lambda x: scipy.polygamma(1, x), 0),
        ("erf_inv", scipy.erfinv, 0),
        ("bessel_i0e", scipy.i0e, 0),
        ("bessel_i1e", scipy.i1e, 0),
    ],
)
def test_against_scipy(name, exact, zero_crossings, dtype):
    info, x = np.finfo(dtype), arguments(dtype)
    x = np.concatenate([x, 1 - np.geomspace(info.epsneg, 1, 500), np.arange(1, 20, 0.5)]).astype(
        dtype
    )
    x = x[(x >= info.tiny) & (x < 1e30)]
    with np.errstate(all="ignore"):
        expected = exact(x.astype(float)).astype(dtype)
    found = compiled({**vars(gamma), **vars(bessel), **vars(inverse_erf)}[name], x)
    np.testing.assert_allclose(
        found, expected, 16 * info.eps, 8 * info.eps * zero_crossings + info.tiny
    )


def test_the_gamma_functions_relatives_below_zero_and_at_its_zeros():
    assert not compiled(gamma.lgamma, np.array([1.0, 2.0])).any()
    x = -np.random.default_rng(0).uniform(0, 40, 1000)
    trigamma = (np.pi / np.sin(np.pi * (x % 1))) ** 2 - scipy.polygamma(1, 1 - x)
    for name, exact in [
        ("lgamma", scipy.gammaln(x)),
        ("digamma", scipy.psi(x)),
        ("trigamma", trigamma),
    ]:
        np.testing.assert_allclose(compiled(getattr(gamma, name), x), exact, 1e-11, 1e-13)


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
