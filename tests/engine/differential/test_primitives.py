"""Every primitive that the loop takes, against eager JAX, at zeros, ties, infinities and bounds.

A new primitive needs an entry in ``CASES``: a function of two scalars that uses it.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy import special
from oracle import likelihood, mesh

from likelihood_engine._engine.llvm.lowering.rules import RULES
from likelihood_engine._engine.llvm.lowering.steps import OWN_STEPS
from likelihood_engine._engine.llvm.lowering.translate import flatten
from likelihood_engine._engine.trace.function import like
from likelihood_engine._engine.trace.graph import Depends

SIZES = np.array([0.0, 1e-12, 0.3, 1.0, 2.0, 3.0, 11.5, 300.0, 1e12, np.inf])
EDGES = np.concatenate([SIZES, -SIZES, [np.nan]])
TABLE = np.cos(np.arange(300.0))
GRID = TABLE.reshape(3, 100)


def four(x, y):
    return jnp.stack([x, y, x - 1, 2 * y])


def mixed(v):
    """A number that depends on every element and on its place."""
    return jnp.sum(v.ravel() * jnp.arange(1, v.size + 1, dtype=v.dtype))


def whole(x, dtype=jnp.int32):
    return x.astype(dtype)


def bits(function):
    return lambda x, y: function(whole(x), whole(y)).astype(float)


def branching(compare):
    return lambda x, y: lax.select(compare(x, y), x + 1, y)


def tame(x):
    """Long sums of huge numbers differ by their order, which no primitive promises."""
    return jnp.clip(jnp.nan_to_num(x, nan=0.7), -3, 3)


def many(x, y):
    """More numbers than the loop writes out one by one."""
    return tame(x) * TABLE[:40] + tame(y)


def matrix(x, y):
    return jnp.outer(four(tame(x), tame(y))[:3], TABLE[:3]) / 9 + 2 * jnp.eye(3)


def solved(x, y):
    cases = itertools.product([False, True], repeat=3)
    solutions = [
        lax.linalg.triangular_solve(
            matrix(x, y),
            matrix(y, x),
            left_side=a,
            lower=b,
            transpose_a=c,
            unit_diagonal=a and b and c,
        )
        for a, b, c in cases
    ]
    return jnp.vdot(jnp.stack(solutions), TABLE[:72])


def scanned(x, y):
    def step(carry, entry):
        return (carry[1], jnp.sin(carry[0]) * tame(y) / 4 + entry), carry[0] * TABLE[:2]

    (last, _), stacked = lax.scan(step, (tame(x), tame(y)), TABLE[:20], reverse=True)
    return last + jnp.vdot(stacked, TABLE[:40])


def halvings(x, y):
    size = lax.stop_gradient(jnp.abs(jnp.clip(x, -400, 400)))
    count = lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (size, 0.0))[1]
    return count * y


UNARY = """abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh erf
    erf_inv erfc exp exp2 expm1 floor log log1p logistic neg round rsqrt sign sin sinh sqrt square
    tan tanh"""
CASES = {
    **{name: lambda x, _, name=name: getattr(lax, name)(x) for name in UNARY.split()},
    **{name: getattr(lax, name) for name in ["add", "sub", "mul", "div", "max", "min", "pow"]},
    **{name: getattr(lax, name) for name in ["atan2", "rem"]},
    **{
        name: lambda x, y, name=name: getattr(lax, name)(x) + getattr(lax, name)(y / 4)
        for name in ["sinpi", "cospi"]
        if hasattr(lax, name)
    },
    "lgamma": lambda x, _: lax.lgamma(x),
    # Further below zero, JAX's own derivative is wrong.
    "digamma": lambda x, _: lax.digamma(jnp.maximum(x, -1.5)),
    "round to even": lambda x, y: jnp.round(x) + y,
    "nextafter": branching(lambda x, y: lax.nextafter(*lax.stop_gradient((x + 5, y))) > x + 5),
    "integer division": bits(lambda i, j: (lax.div(i, j) & 255) + (lax.rem(i, j) & 1023)),
    "shift_right_arithmetic": bits(lambda i, j: lax.shift_right_arithmetic(i, j) & 1023),
    "dot": lambda x, y: matrix(x, y)[0] @ matrix(y, x) @ TABLE[:3],
    "einsum": lambda x, y: (
        jnp.einsum(
            "bij,bjk,k->", many(x, y).reshape(2, 4, 5), many(y, x).reshape(2, 5, 4), TABLE[:4]
        )
        / 99
    ),
    "cholesky": lambda x, y: mixed(jnp.linalg.cholesky(matrix(x, y) - 1.5 * jnp.eye(3) * (x > 2))),
    "triangular_solve": solved,
    "cumsum and cumprod": lambda x, y: mixed(
        jnp.cumsum(v := four(tame(x), tame(y))) + lax.cumprod(v, reverse=True)
    ),
    "cummax and cummin": lambda x, y: mixed(
        lax.cummax(v := four(tame(x), tame(y))) + lax.cummin(v, reverse=True)
    ),
    "cumlogsumexp": lambda x, y: mixed(lax.cumlogsumexp(four(tame(x), tame(y)))),
    "polyval": lambda x, y: jnp.polyval(four(tame(x), tame(y)), tame(y)),
    "searchsorted in the sample's own array": lambda x, y: sum(
        jnp.searchsorted(jnp.sort(four(x, y)), y, side, method="compare_all") * (1.0 + order)
        for order, side in enumerate(["left", "right"])
    ),
    "sort": lambda x, y: (
        jnp.sort(four(x, y))[1] + mixed(jnp.lexsort((four(y, x), jnp.sign(four(x, y)))))
    ),
    "argmax and argmin": lambda x, y: y + four(x, y).argmax() + 4 * four(x, y).argmin(),
    "cond": lambda x, y: lax.cond(x > 0, lambda: jnp.sqrt(x) * y, lambda: y),
    "switch": lambda x, y: lax.switch(whole(x), [jnp.negative, jnp.square, jnp.floor], y),
    "scan": scanned,
    "fori_loop": lambda x, y: lax.fori_loop(
        0, 5, lambda i, z: jnp.cos(z) * tame(y) / 4 + i, tame(x)
    ),
    "while_loop": halvings,
    "a large array": lambda x, y: special.logsumexp(
        jnp.concatenate([many(x, y)[::-2], four(1.0, tame(x))]).reshape(4, 6).T, 1
    ).sum(),
    "scatter": lambda x, y: mixed(
        four(tame(x), tame(y))
        .at[whole(x)]
        .set(tame(y))
        .at[whole(four(y, x))]
        .add(tame(x), mode="clip")
    ),
    "dynamic_update_slice": lambda x, y: lax.dynamic_update_slice(
        many(x, y), four(tame(y), 1.0), [whole(x)]
    )[3],
    "a moving grid": lambda x, y: jnp.interp(
        tame(y), tame(x) + jnp.arange(20.0) / 4, many(x, y)[:20]
    ),
    "searches for several": lambda x, y: (
        y
        + sum(
            mixed(jnp.searchsorted(np.sort(EDGES), four(x, y), side)) for side in ("left", "right")
        )
    ),
    "name": lambda x, y: checkpoint_name(x * y, "a product"),
    "tile": lambda x, y: jnp.tile(four(x, y), 2)[5],
    **{name: branching(getattr(lax, name)) for name in ["eq", "ne", "lt", "le", "gt", "ge"]},
    "log2": lambda x, _: jnp.log2(x),
    "log_ndtr": lambda x, _: special.log_ndtr(jnp.clip(x, -30, 3)),
    "logaddexp": jnp.logaddexp,
    "integer_pow": lambda x, y: x**5 + y**-2 + x**0,
    "pow of an integer": lambda x, y: lax.pow(x, whole(y, jnp.int8)),
    "clamp": lambda x, y: lax.clamp(y, x, jnp.full_like(x, 2)),
    "is_finite": lambda x, y: lax.select(lax.is_finite(x), x, y),
    "logic": branching(lambda x, y: ((x > 0) & ~(y > 1)) | ((x < -1) ^ (y < 0))),
    "any and all": branching(lambda x, y: (four(x, y) > 0).any() ^ (four(x, y) < 3).all()),
    "bits": bits(lambda i, j: ((i & j) ^ ~(i | 5)) & 1023),
    "shift_left": bits(lambda i, j: lax.shift_left(i, j) & 1023),
    "shift_right_logical": bits(lax.shift_right_logical),
    "integers": bits(lambda i, j: jnp.minimum(abs(i), -j) * jnp.sign(j) + jnp.maximum(i, j) ** 3),
    "narrow integers": lambda x, y: whole(whole(x, jnp.int8) + 100, jnp.uint16).astype(float) + y,
    "unsigned": branching(lambda x, y: whole(x, jnp.uint8) < whole(whole(y), jnp.uint8)),
    "truth": lambda x, y: x.astype(bool).astype(float) + y.astype(jnp.float32).astype(float),
    "bitcast": lambda x, _: (lax.bitcast_convert_type(x, f"i{x.itemsize}") & 255).astype(float),
    "select_n": lambda x, y: lax.select_n(jnp.clip(whole(x), 0, 2), x, y, x * y),
    "reduce_max": lambda x, y: four(x, y).max(),
    "reduce_min": lambda x, y: four(x, y).reshape(2, 2).min(axis=0)[1],
    "reduce_prod": lambda x, y: four(x, y)[:2].prod(),
    "reshaping": lambda x, y: mixed(lax.reshape(four(x, y).reshape(2, 2).T[::-1], (4,), (1, 0))),
    "pad": lambda x, y: mixed(lax.pad(four(x, y), y, [(-1, 2, 1)])),
    "slices": lambda x, y: mixed(jnp.concatenate(jnp.split(four(x, y), [1])[::-1])[::2]),
    "unstack": lambda x, y: jnp.unstack(jnp.broadcast_to(four(x, y), (2, 4)), axis=1)[2].sum(),
    "identities": lambda x, y: jnp.copy(x) + lax.optimization_barrier(y) + lax.stop_gradient(x),
    "dynamic_slice": lambda x, y: mixed(y * lax.dynamic_slice(GRID, (whole(y), whole(x)), (2, 2))),
    "a narrow index": lambda x, y: y * jnp.asarray(TABLE)[whole(x, jnp.uint8)],
    "gather": lambda x, y: mixed(jnp.asarray(GRID)[:, whole(four(x, y))]),
    "gather that fills": lambda x, y: y * jnp.take(TABLE, whole(x), fill_value=0.5),
    "batched gather": lambda x, y: mixed(
        jnp.take_along_axis(GRID, whole(four(x, y)[:3, None]), axis=1, mode="clip")
    ),
    "searchsorted": lambda x, y: y + jnp.searchsorted(np.sort(EDGES), x).astype(float),
}
OF_DATA = {
    "div": lax.div,
    "pow": lax.pow,
    "xlogy": special.xlogy,
    "xlog1py": special.xlog1py,
    "logaddexp": jnp.logaddexp,
}
GROUPS = [list(CASES)[start::14] for start in range(14)]


@pytest.fixture(autouse=True)
def promotion_as_users_have_it(no_implicit_promotion):
    with jax.numpy_dtype_promotion("standard"):  # JAX's own rule for an integer power needs it.
        yield


@pytest.fixture(
    params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["float64", "float32"]
)
def precision(request):
    with jax.enable_x64(request.param):
        yield jnp.result_type(float)


def finite(value):
    """A likelihood cannot tell +inf from NaN, so each of those gets a number."""
    code = jnp.where(value == jnp.inf, 71.0, jnp.where(value == -jnp.inf, 72.0, 73.0))
    return jnp.where(jnp.isfinite(value), value, code)


def assert_agree(name, ours, plain, arguments):
    """A gradient is compared where the value and JAX's own gradient are finite."""
    (value, gradients), (expected, plain_gradients) = ours, jax.device_get(plain)
    info = np.finfo(expected.dtype)
    usable = np.isfinite(expected) & np.isfinite(plain_gradients).all(axis=0)
    if "logaddexp" in name:  # JAX's rule subtracts the result, and so loses digits as that grows.
        usable &= np.abs(expected) < 100
    pairs = [(value, np.asarray(finite(expected)), True)]
    pairs += [(a, b, usable) for a, b in zip(gradients, plain_gradients)]
    for actual, wanted, where in pairs:
        wrong = where & ~np.isclose(actual, wanted, 300 * info.eps, 30 * info.eps)
        table = np.transpose([x[wrong] for x in (*arguments, actual, wanted)])
        assert not table.size, f"{name}: the arguments, our result and JAX's\n{table[:9]}"


@pytest.mark.parametrize("names", GROUPS, ids=range(len(GROUPS)))
def test_of_values_that_depend_on_parameters_and_data(kernel, precision, names):
    def model(p, one):
        total = 0.0
        for index, (name, exact) in enumerate(itertools.product(names, (False, True))):
            chosen = p["which"] == index
            value = CASES[name](*(jnp.where(chosen, p[z] * one, 1.0) for z in "xy"))
            # What feeds a maximum must be exact, and so is not given a cheaper form.
            total += jnp.where(chosen, finite(jnp.maximum(value, -jnp.inf) if exact else value), 0)
        return total

    x, y = (z.ravel().astype(precision) for z in np.meshgrid(EDGES, EDGES))
    example = {"which": 0, "x": 1.0, "y": 1.0}
    built = likelihood([np.ones(8)], model, example, kernel=kernel, mesh=mesh(1))
    at = jax.value_and_grad(lambda x, y, which: built({"which": which, "x": x, "y": y}), (0, 1))
    ours = jax.jit(jax.vmap(at, (0, 0, None)))
    for index, name in enumerate(names):
        # JAX 0.10's own largest and smallest of an array drop a NaN once the array is large.
        is_defined = kernel != "portable" or name not in ("reduce_max", "reduce_min")
        pair = (x, y) if is_defined else tuple(np.where(np.isnan(z), 0, z) for z in (x, y))
        plain = jax.vmap(jax.value_and_grad(CASES[name], (0, 1)))(*pair)
        for which in (2 * index, 2 * index + 1):
            assert_agree(name, jax.device_get(ours(*pair, which)), plain, pair)


def test_of_a_parameter_and_a_column(kernel, precision):
    """Here the rewrites move part of the work out of the loop."""
    functions = [(name, order) for name in OF_DATA for order in (1, -1)]

    def model(p, row):
        x, total = jnp.asarray(EDGES, float)[row], 0.0
        for index, (name, order) in enumerate(functions):
            value = OF_DATA[name](*(x, jnp.where(p["which"] == index, p["a"], 1.0))[::order])
            total += jnp.where(p["which"] == index, finite(value), 0)
        return jnp.where(row == p["row"], total, -jnp.inf) + np.log(len(EDGES)).item()

    example = {"which": 0, "row": 0, "a": 1.0}
    built = likelihood([np.arange(len(EDGES))], model, example, kernel=kernel, mesh=mesh(1))
    rows, columns = (z.ravel() for z in np.indices((len(EDGES),) * 2))
    x, a = EDGES[rows].astype(precision), EDGES[columns].astype(precision)
    at = jax.value_and_grad(lambda a, row, which: built({"which": which, "row": row, "a": a}), (0,))
    ours = jax.jit(jax.vmap(at, (0, 0, None)))
    for index, (name, order) in enumerate(functions):
        function = lambda a, x, f=OF_DATA[name], order=order: f(*(x, a)[::order])  # noqa: E731
        plain = jax.vmap(jax.value_and_grad(function, (0,)))(a, x)
        assert_agree((name, order), jax.device_get(ours(a, rows, index)), plain, (a, x))


def test_every_rule_has_a_case():
    scalars = [like(np.zeros(()), Depends.DATA)] * 2
    used = {
        op.name
        for function in CASES.values()
        for form in (function, jax.grad(function, (0, 1)))
        for op in flatten(form, scalars).ops
    }
    # No function of jax.numpy gives these in every version of JAX, and the rewrites give the last.
    elsewhere = {
        "cospi",
        "sinpi",
        "fma",
        "fmuladd",
        "log2",
        "one_minus_square",
        "polynomial",
        "stack",
        "tile",
        "unstack",
        "rounded",
    }
    assert {*RULES, *OWN_STEPS} - used <= elsewhere
