"""One CPU device whose loop is shared among threads, against NumPy."""

import concurrent.futures

import forms
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from oracle import (
    PARAMS,
    assert_close,
    finite_gradient,
    flat_gradient,
    gaussian_numpy,
    gaussian_reference,
    likelihood,
    mesh,
    ragged,
    reference,
)
from scipy.special import logsumexp, softmax

import likelihood_engine as le
from likelihood_engine._engine.layout import mesh as layouts
from likelihood_engine._engine.llvm.targets import cpu
from likelihood_engine._engine.reduce.one_sweep import WholeEvents
from likelihood_engine._engine.reduce.sums import MOST_WAITING

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def seven_threads_for_any_work(monkeypatch):
    monkeypatch.setattr(layouts, "usable_cores", lambda: 7)
    monkeypatch.setattr(cpu, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(cpu, "_COST_OF_AN_ENTRY", 0)


def test_shares_that_begin_and_end_anywhere_in_an_event():
    # Rising weights give each worker's part of an event another shift.
    tables = [np.sort(x) for x in ragged([3, 17, 2000, 1, 1, 40, 700, 9])]
    built = likelihood(tables, max_variance=0.5, taper=True)
    assert "with up to 7 threads" in repr(built)
    points = [{"mu": 3.0, "sigma": 0.1}, PARAMS, {"mu": -2.0, "sigma": 0.3}]

    def expected(p):
        return reference([gaussian_numpy(p, x) for x in tables], taper_from=0.5)[0]

    found = jax.jit(jax.vmap(jax.value_and_grad(built)))(le.stack(points))
    for p, (value, gradient) in zip(points, le.unstack(found)):
        assert_close(value, expected(p))
        assert_close(gradient, finite_gradient(expected, p, 1e-6), 1e-6)
    by_event = [logsumexp(gaussian_numpy(PARAMS, x), b=1 / len(x)) for x in tables]
    assert_close(built.diagnostics(PARAMS).event_log_likelihood, np.array(by_event))


def test_two_sweeps_with_weights_and_injections():
    case = {"weighted": True, "with_data": True, "with_term": True, "form": "poisson", "limit": 0.1}
    value, gradient = jax.value_and_grad(forms.build(**case))(forms.POINT)
    assert_close(value, forms.expected(forms.POINT, **case)[0])
    expected = flat_gradient(lambda p: forms.expected(p, **case)[0], forms.POINT)
    assert_close(gradient, expected, 1e-6)


def test_calls_from_many_threads_repeat_bit_for_bit():
    tables = ragged([3000, 5, 1200])
    built = likelihood(tables)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        (value,) = set(pool.map(lambda _: float(built(PARAMS)), range(600)))
    assert_close(value, gaussian_reference(tables, PARAMS))


@pytest.mark.parametrize(
    ("counts", "waits"),
    [
        ([40, 1, 900, 3, 3, 77, 500], True),
        ([5, 700], True),
        ([MOST_WAITING // 2 + 1] + [1] * 20, False),
    ],
)
def test_a_large_table_that_is_read_between_its_entries(counts, waits):
    def model(p, x):
        left = x.astype(int)
        low, high = jax.lax.dynamic_slice_in_dim(p["heights"], left, 2)
        return low + (x - left.astype(float)) * (high - low) + p["slope"] * x

    random = np.random.default_rng(0)
    # The slope makes the shift rise many times while an event's lookups wait.
    point = {"heights": random.normal(size=70_000), "slope": 0.002}
    tables = [np.sort(random.uniform(0, 69_999, n)) for n in counts]
    built = likelihood(tables, model, point)
    assert isinstance(built._core._program.engine.reductions[0][1], WholeEvents) == waits
    value, gradient = 0.0, {"heights": np.zeros(70_000), "slope": 0.0}
    for x in tables:
        logs = np.interp(x, np.arange(70_000), point["heights"]) + point["slope"] * x
        value += logsumexp(logs, b=1 / len(x))
        gradient["slope"] += softmax(logs) @ x
        np.add.at(gradient["heights"], x.astype(int), softmax(logs) * (1 - x % 1))
        np.add.at(gradient["heights"], x.astype(int) + 1, softmax(logs) * (x % 1))
    assert_close(jax.value_and_grad(built)(point), (value, gradient))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_within_a_mesh_of_the_callers(kind):
    tables = ragged([300, 41])
    built, own = likelihood(tables), Mesh(np.array(jax.devices()), ("c",), axis_types=(kind,))
    points = jax.device_put(le.stack([PARAMS] * 8), NamedSharding(own, PartitionSpec("c")))
    with jax.set_mesh(own):
        values, _ = jax.jit(lambda f, x: jax.vmap(jax.value_and_grad(f))(x))(built, points)
    assert_close(values, np.full(8, gaussian_reference(tables, PARAMS)))


def test_beside_a_likelihood_on_all_devices():
    tables = ragged([300, 41])
    both = likelihood(tables), likelihood(tables, mesh=mesh(8))
    total = jax.jit(lambda both, p: jnp.add(*(f(p) for f in both)))(both, PARAMS)
    assert_close(total, 2 * gaussian_reference(tables, PARAMS))
