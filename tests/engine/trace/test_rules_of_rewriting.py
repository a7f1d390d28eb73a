"""Small models with known answers, each of a kind that a careless compiler gets wrong."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy import special, stats
from oracle import assert_close, likelihood, mesh

import likelihood_engine as le
from likelihood_engine import gw
from likelihood_engine._engine.trace.graph import schedule


@pytest.fixture(autouse=True)
def promotion_as_users_have_it(no_implicit_promotion):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def both(kernel, model, x, a, devices=1):
    """One event's value and gradient. The compiled loop takes what it can."""
    kernel = "auto" if kernel == "compiled" else kernel
    built = likelihood([np.asarray(x)], model, a, mesh=mesh(devices), kernel=kernel)
    value, gradient = jax.value_and_grad(built)(a)
    assert_close(built(a), value, 1e-6)
    return value, gradient


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(
    "floored", [jnp.nan_to_num, lambda x: jnp.maximum(x, jnp.finfo(float).min)], ids=["nan", "max"]
)
def test_a_floor_of_the_least_float(kernel, floored, devices):
    def model(a, x):
        return floored(stats.uniform.logpdf(x, 0, a))

    found = both(kernel, model, np.linspace(2, 0.01, 1000), 1.0, devices)
    assert_close(found, (-0.699165, -1.0), 1e-6)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_sample_that_proves_negligible_takes_its_nan_gradient_with_it(kernel, devices):
    def model(a, x):
        return jnp.nan_to_num(jnp.log(jnp.maximum(x, 0) * a))

    x = np.concatenate([np.zeros(3000), np.ones(1000)])
    assert_close(both(kernel, model, x, 2.0, devices), (math.log(0.5), 0.5))


def test_a_gradient_passes_through_complex_numbers(kernel):
    def before_the_loop(a, x):
        return x * jnp.fft.irfft(jnp.fft.rfft(a * jnp.ones(4)))[0]

    assert_close(both(kernel, before_the_loop, [1.0, 2.0], 0.5), (0.780930, 1.622459), 1e-6)
    found = both(kernel, lambda a, x: jnp.real(jnp.exp(1j * a) * x), [2.0], 0.5)
    assert_close(found, (2 * math.cos(0.5), -2 * math.sin(0.5)))


def test_a_mapped_function_is_not_taken_for_the_plain_one(kernel):
    def summed(a, x):
        return jax.vmap(jnp.logaddexp)(x * jnp.array([[0, 1], [2, 3]]), a * jnp.array([0, 5])).sum()

    def interpolated(a, x):
        grid = jnp.arange(3.0)
        return jax.vmap(lambda w: jnp.interp(x, w * grid, grid))(a * jnp.array([1, 2])).sum()

    assert_close(both(kernel, summed, [1.0, 2.0], 1.0), (13.852268, 5.392064), 1e-6)
    assert_close(both(kernel, interpolated, [0.5], 1.0), (0.75, -0.75))


@pytest.mark.parametrize("function", [jnp.log, jnp.logaddexp, special.xlogy])
def test_the_users_rule_is_kept_on_one_of_jaxs_functions(kernel, function):
    own = jax.custom_jvp(function)
    own.defjvp(lambda x, tangents: (own(*x), 7 * tangents[0]))
    arguments = 1 if function is jnp.log else 2
    model = lambda a, x: own(*[a * x] * arguments) + own(*[a, x][:arguments])  # noqa: E731
    assert_close(both(kernel, model, [2.0], 3.0), (model(3.0, 2.0), 21.0))


def test_a_custom_vjp_is_kept(kernel):
    own = jax.custom_vjp(lambda x: x * x)
    own.defvjp(lambda x: (x * x, x), lambda x, g: (5 * x * g,))
    assert_close(both(kernel, lambda a, x: own(a * x) + own(a), [2.0], 3.0), (45.0, 75.0))


def test_another_primitive_with_one_of_jaxs_names(kernel):
    double = Primitive("exp")
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    batching.defvectorized(double)
    ad.defjvp(double, lambda tangent, _: 2 * tangent)
    assert_close(both(kernel, lambda a, x: double.bind(a * x), [2.0], 3.0), (12.0, 4.0))


def test_a_sum_that_cancels_is_not_regrouped(kernel):
    found = both(kernel, lambda a, x: jnp.log(a - jnp.minimum(x, a) + 1e-30), [2.0], 1.0)
    assert_close(found[0], -69.077553, 1e-7)
    starts, times = 1.2e9 + np.array([0.0, 1e4]), 1.2e9 + np.array([1e-3, 1e4 + 2e-3])

    def delayed(p, t):
        start = jnp.asarray(starts)[(t > 1.2e9 + 5e3 * p["scale"]).astype(int)]
        return -(((t - start - p["delay"]) / 1e-5) ** 2)

    point = {"scale": 1.0, "delay": 1.00001e-3}
    expected = np.log(np.mean(np.exp(-(((times - starts - point["delay"]) / 1e-5) ** 2))))
    assert_close(both(kernel, delayed, times, point)[0], expected, 1e-12)


@pytest.mark.parametrize(("a", "gradient"), [(20.0, 0.025), (14.0, 0.035714), (49.0, 1 / 98)])
def test_a_quotient_of_equal_numbers_is_one(kernel, a, gradient):
    for log_of_rest in (lambda y: jnp.log(1 - y), lambda y: jnp.log1p(-y)):
        found = both(kernel, lambda a, x, f=log_of_rest: 0.5 * f(x / a), [a / 2, a], a)
        assert_close(found, (-1.039721, gradient), 1e-6)


def test_a_product_is_rounded_before_it_cancels(kernel):
    assert 0.1 * 10 == 1
    found = both(kernel, lambda a, x: jnp.log(1 - a * x), [5.0, 10.0], 0.1)
    assert_close(found, (math.log(0.25), -10.0))


@pytest.mark.parametrize("function", [special.erf, jnp.exp, jnp.tanh, lambda y: 0.3 * y + y**1.7])
def test_one_function_on_both_sides_of_a_difference_cancels(function):
    x = np.random.default_rng(0).uniform(0.1, 2, 40)

    def model(a, x):
        return jnp.where(function(a) - function(jnp.minimum(x, a)) == 0, 0.0, -1.0)

    built = likelihood([[3.0]], model, 1.0, kernel="compiled")
    np.testing.assert_array_equal(jax.vmap(built)(x), 0)


WRAPPERS = {
    "bare": lambda f: f,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda y: lax.cond(y > 0, f, jnp.zeros_like, y),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_steps_fall_where_they_are_written(kernel, wrapper):
    wrap = WRAPPERS[wrapper]

    def steps(model, x, a):
        built = likelihood(x[:, None], model, a, kernel="auto" if kernel == "compiled" else kernel)
        return built.diagnostics(a).event_log_likelihood

    reached = wrap(lambda y: jnp.where(y >= 1000, 0.0, -5.0))
    assert steps(lambda a, x: reached(a**x), np.array([3.0]), 10.0) == 0
    whole = np.arange(1.0, 50)
    assert_close(steps(lambda a, x: wrap(jnp.floor)(x / a), 49 * whole, 49.0), whole)
    assert_close(steps(lambda a, x: wrap(lambda y: jnp.floor(y / a))(x), 49 * whole, 49.0), whole)


def test_the_floor_of_a_logarithm_at_powers_of_ten():
    x = 7 * 10.0 ** np.arange(0, 15)
    built = likelihood(x[:, None], lambda a, x: jnp.floor(jnp.log10(x / a)), 7.0, kernel="compiled")
    # JAX multiplies the natural logarithm by a constant, and that product may fall short.
    expected = np.floor(np.array([math.log(y / 7) for y in x]) * 0.4342944819032518)
    assert_close(built.diagnostics(7.0).event_log_likelihood, expected)


@pytest.mark.parametrize(
    ("table", "gradient"),
    [
        (jnp.log, [1 / 3, 0, 1 / 3]),
        (lambda h: jnp.log(h / h.sum()) + jnp.log(h.sum()), [1 / 3, 0, 1 / 3]),
        (lambda h: special.xlogy(jnp.ones(3), h), [1 / 3, 0, 1 / 3]),
        (lambda h: 2 * jnp.log(jnp.sqrt(h)), [1 / 3, 0, 1 / 3]),
    ],
)
def test_an_empty_bin_has_no_gradient(kernel, table, gradient):
    found = both(kernel, lambda h, x: table(h)[x], [0, 1, 2], np.array([1.0, 0.0, 2.0]))
    assert_close(found, (0.0, np.array(gradient)))


def test_a_mixture_with_a_weight_of_zero(kernel):
    found = both(kernel, lambda a, x: gw.mixture([-x, -2 * x], [1 - a, a]), [0.5], 0.0)
    assert_close(found, (-0.5, -0.393469), 1e-6)


def test_power_law_peak_without_its_peak():
    point = {"alpha": 3.4, "beta": 1.1, "mmin": 5.1, "mmax": 87.0, "lam": 0.0, "mpp": 34.0}
    point |= {"sigpp": 3.6, "delta_m": 4.8}
    sample = {"mass_1_source": 30.0, "mass_ratio": 0.8}
    built = likelihood([{name: [x] for name, x in sample.items()}], gw.power_law_peak, point)
    assert_close(jax.grad(built)(point), jax.jit(jax.grad(gw.power_law_peak))(point, sample))


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.int16, jnp.uint32])
def test_an_index_too_narrow_to_count_its_table(kernel, dtype):
    x, heights = np.array([0, 50, 100, 127]), np.linspace(0, 1, 300)

    def model(h, x):
        return lax.dynamic_index_in_dim(h, x.astype(dtype), 0, False, allow_negative_indices=False)

    shares = np.bincount(x, special.softmax(heights[x]), 300)
    assert_close(both(kernel, model, x, heights), (np.log(np.exp(heights[x]).mean()), shares))


def test_the_sine_of_a_huge_angle_in_float32(kernel):
    with jax.enable_x64(False):
        value, _ = both(kernel, lambda a, x: jnp.sin(a * x), [1e8], 1.0)
    assert_close(value, math.sin(1e8), 1e-6)


def test_a_model_that_writes_to_an_array_of_its_own_is_refused():
    def model(a, x):
        total = jax.new_ref(x)
        before = total[...]
        total[...] += lax.stop_gradient(a)
        return before * total[...]

    with pytest.raises(TypeError, match="mutable array"):
        le.Likelihood(model, le.Events([[2.0]], log_ref_prior=0.0), 3.0)


def plainly(model, x, a):
    """The same as ``both``, with each sample taken by itself."""
    values, slopes = np.array([jax.jit(jax.value_and_grad(model))(a, each) for each in x]).T
    return special.logsumexp(values) - math.log(len(x)), jax.nn.softmax(values) @ slopes


def test_a_branch_that_is_not_taken_keeps_its_nan_to_itself():
    def model(a, x):
        def nested():
            return lax.cond(jnp.sqrt(a - x) > 0.5, lambda: jnp.log(jnp.sqrt(a - x)), lambda: a * x)

        # The last is NaN for all samples, and depends on the parameter alone.
        branches = [nested, lambda: jnp.sqrt(x - a), lambda: jnp.sqrt(-a)]
        return lax.switch((x > a + 0.05).astype(int), branches)

    x = np.linspace(0.01, 2, 23)
    assert_close(both("compiled", model, x, 1.0), plainly(model, x, 1.0))


def test_a_short_scan_backwards_with_results_for_each_turn():
    def model(a, x):
        def turn(carry, entry):
            return carry * a + entry[0] * entry[1], carry - entry[0]

        last, each = lax.scan(turn, x, (np.array([0.5, -1, 2]), a * jnp.arange(3.0)), reverse=True)
        return last + each @ np.array([1, 0.1, -0.3]) + jnp.polyval(jnp.array([a, 2, -1]), x)

    x = np.linspace(0.01, 1, 9)
    assert_close(both("compiled", model, x, 0.7), plainly(model, x, 0.7))


def test_logarithms_that_are_joined_keep_their_derivatives():
    def model(a, x):
        return (
            jnp.log(a * x * 1e300)
            + jnp.log(1e200 * (a + x))
            - jnp.logaddexp(a * x, 1.0)
            - jnp.log(x / a)
        )

    x = np.linspace(0.01, 3, 9)
    assert_close(both("compiled", model, x, 0.7), plainly(model, x, 0.7))


def test_a_power_on_a_meshgrid_is_taken_for_one_row():
    across, down = np.meshgrid(np.linspace(1, 2, 90), np.linspace(0.1, 1, 70))

    def model(a, x):
        rows = jnp.where(across > a, across**a, 0.0) * jnp.exp(-a * down) + jnp.sin(
            a * across * down
        )
        return a * x - jnp.log(rows.sum())

    x = np.linspace(0.01, 3, 9)
    built = likelihood([x], model, 1.3)
    assert_close(jax.value_and_grad(built)(1.3), plainly(model, x, 1.3))
    staged = built._core._program.engine.reductions[0][0].model
    ops = schedule(staged.differentiable)
    assert [op.outputs[0].size for op in ops if op.name == "pow"] == [90]


@pytest.mark.parametrize(
    "shifted",
    [
        lambda p: p["table"] - special.logsumexp(p["table"]),
        lambda p: jax.nn.log_softmax(p["table"], axis=(0, 1)),
        lambda p: p["level"] - jnp.abs(p["table"]).clip(max=9.0),
        lambda p: p["table"] + p["level"] + p["table"][:, :1].clip(-9.0),
    ],
    ids=["logsumexp", "log_softmax", "reversed", "and_by_row"],
)
def test_a_large_table_that_is_shifted_as_a_whole(shifted):
    def model(p, x):
        return shifted(p)[x[0].astype(int), x[1].astype(int)]

    random = np.random.default_rng(0)
    x, point = random.uniform(0, 260, (50, 2)), {"table": random.normal(size=(260, 260))}
    point["level"], point["table"][tuple(x[0].astype(int))] = 0.3, -np.inf

    def dense(p):
        return special.logsumexp(jax.vmap(model, (None, 0))(p, x)) - math.log(len(x))

    assert_close(both("compiled", model, x, point), jax.value_and_grad(dense)(point))


def test_a_large_tables_shift_is_taken_in_the_loop_and_still_cancels():
    def model(p, x):
        return (p["table"] - p["level"])[x.astype(int)] + x / 7e4 + p["other"]

    x, small = np.array([3.5, 69_000.5]), np.arange(70_000.0) % 4
    point = {"table": 1e15 + small, "level": 1e15, "other": 0.01}
    built = likelihood([x], model, point)
    assert_close(built(point), np.log(np.mean(np.exp(small[x.astype(int)] + x / 7e4 + 0.01))))
    ops = schedule(built._core._program.engine.reductions[0][0].model.differentiable)
    assert not [op for op in ops if op.name == "sub" and op.outputs[0].size > 1]
