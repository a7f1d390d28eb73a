"""The GPU's loop, its launch and its verification, run on an emulated card."""

import ctypes
import itertools

import forms
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulated_gpu import Driver
from oracle import assert_close, flat_gradient, mesh, ragged, reference, terms

import likelihood_engine as le
from likelihood_engine._engine import kernels, plan, verify
from likelihood_engine._engine.llvm import ir, kernel
from likelihood_engine._engine.llvm.targets import cuda, ffi, warp
from likelihood_engine._likelihood import core_of

pytestmark = pytest.mark.cpu_only
POINT = {"mu": 2.0, "sigma": 0.2, "heights": np.linspace(0.3, -0.5, 9)}
SERIALS = itertools.count()


@pytest.fixture
def card(monkeypatch):
    driver, register, width = Driver(), ffi.register, plan.best_width
    # Each test has a card of its own, and so must not be given another's loop.
    machine, write = cuda.Cuda(90, (serial := next(SERIALS),)), cuda.Cuda.write
    monkeypatch.setattr(cuda.Cuda, "write", lambda *x: f"{write(*x)}\n; card {serial}")
    monkeypatch.setattr(kernels, "machine_for", lambda *_: machine)
    monkeypatch.setattr(plan, "best_width", lambda counts, shards, _: width(counts, shards, True))
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(cuda.Cuda, "assembly", lambda _, loop, text: driver.for_the_host(text))
    monkeypatch.setattr(ffi, "stream", lambda out: out.constant(0, ir.ADDRESS))
    monkeypatch.setattr(ffi, "register", lambda name, _, *rest: register(name, "cpu", *rest))
    kernels._warn_once.cache_clear()
    yield driver
    kernel.compile_loop.cache_clear()
    assert not driver.errors


def model(p, x, xp=jnp):
    """Lanes share the table's entries, and far from ``mu`` a floor holds."""
    height = p["heights"][xp.clip(xp.floor(2 * x) + 4, 0, 8).astype(int)]
    normal = -0.5 * ((x - p["mu"]) / p["sigma"]) ** 2 - xp.log(p["sigma"])
    return xp.where(x < -1.5, xp.finfo(x.dtype).min, normal + height * x)


@pytest.mark.parametrize(("x64", "devices", "backwards"), [(True, 2, False), (False, 1, True)])
def test_values_and_gradients_match_numpy(card, x64, devices, backwards):
    card.backwards = backwards
    # Rising weights make each worker raise its shift again and again.
    tables = [np.sort(np.append(x, 1.9)) for x in ragged([3, 150, 1, 38, 70, 17, 33, 22], seed=1)]
    found = np.linspace(-3, 3, 130)
    tolerance = 1e-7 if x64 else 2e-4

    def expected(p):
        weights = [model(p, x, np) for x in tables]
        with np.errstate(over="ignore"):
            return reference(weights, model(p, found, np), 400, taper_from=0.5)[0]

    with jax.enable_x64(x64):
        built = le.Likelihood(
            model,
            le.Events(tables, log_ref_prior=0.0),
            POINT,
            selection=le.Injections(found, log_ref_prior=0.0, total=400),
            max_variance=0.5,
            taper=True,
            mesh=mesh(devices),
            kernel="compiled",
        )
        points = [POINT, POINT | {"mu": 0.5, "sigma": 1.5}]
        values, gradients = jax.vmap(jax.value_and_grad(built))(le.stack(points))
        by_event = built.diagnostics(POINT).event_log_likelihood
    with np.errstate(over="ignore"):
        assert_close(by_event, np.array([terms(model(POINT, x, np))[0] for x in tables]), tolerance)
    assert_close(values, np.array([expected(p) for p in points]), tolerance)
    for index, p in enumerate(points):
        flat, unflatten = jax.flatten_util.ravel_pytree(p)
        at = lambda x, f=unflatten: expected(jax.tree.map(np.asarray, f(x)))  # noqa: E731
        finite = np.array([(at(flat + h) - at(flat - h)) / 2e-6 for h in 1e-6 * np.eye(len(flat))])
        ours = np.concatenate([np.ravel(x[index]) for x in jax.tree.leaves(gradients)])
        np.testing.assert_allclose(ours, finite, atol=10 * tolerance * np.abs(finite).max())
    assert card.launches >= 2 + 4 * devices


@pytest.mark.parametrize(
    ("method", "broken", "what"),
    [
        ("total", lambda self, values: values * 32, "values"),
        ("add_at", lambda self, positions, terms: None, "gradients"),
    ],
)
@pytest.mark.slow
def test_a_loop_that_is_wrong_on_the_card_is_not_used(card, monkeypatch, method, broken, what):
    monkeypatch.setattr(warp.Warp, method, broken)
    monkeypatch.setattr(verify, "_PASSED", set())
    tables = ragged([70, 40], seed=1)
    with pytest.warns(RuntimeWarning, match=f"gives other {what} than plain JAX"):
        built = le.Likelihood(model, le.Events(tables, log_ref_prior=0.0), POINT, mesh=mesh(1))
    assert built.kernel == "portable"
    value, gradient = jax.value_and_grad(built)(POINT)
    assert_close(value, reference([model(POINT, x, np) for x in tables])[0])
    assert gradient["heights"].any()


@pytest.mark.slow
def test_weights_event_data_and_an_event_term(card):
    case = {**forms.ALL, "form": "marginalised", "limit": 0.01}
    built = forms.build(**case, mesh=mesh(1), kernel="compiled")
    value, gradient = jax.value_and_grad(built)(forms.POINT)
    assert_close(value, forms.expected(forms.POINT, **case)[0])
    assert_close(gradient, flat_gradient(lambda p: forms.expected(p, **case)[0], forms.POINT), 1e-6)


def test_rows(card):
    x = np.linspace(-1, 3, 333)
    built = le.Likelihood(model, le.Rows(x), POINT, mesh=mesh(2), kernel="compiled")
    expected = model(POINT, x, np).sum(), flat_gradient(lambda p: model(p, x, np).sum(), POINT)
    assert_close(jax.value_and_grad(built)(POINT), expected, 1e-6)


def test_a_driver_that_refuses_the_loop(card):
    def refuse(library, code, options, values, count, *_):
        given = dict(zip(options[:count], values))
        log = b"ptxas, line 7; error: Unknown symbol\nptxas fatal: Ptx assembly aborted\0"
        assert len(log) < given[6]
        ctypes.memmove(given[5], log, len(log))
        return 218

    card.cuLibraryLoadData = refuse
    message = r"cuLibraryLoadData failed with error 218 \(CUDA_ERROR_INVALID_PTX\).*line 7.*aborted"
    with pytest.warns(RuntimeWarning, match=message):
        built = le.Likelihood(lambda a, x: a * x, le.Events([[2.0]], log_ref_prior=0.0), 1.0)
    assert (built.kernel, built(3.0)) == ("portable", 6)


def test_a_launch_that_fails_gives_the_drivers_name_for_it(card):
    built = le.Likelihood(lambda a, x: a * x, le.Events([[2.0]], log_ref_prior=0.0), 1.0)
    card.loaded.clear()
    with pytest.raises(Exception, match=r"cuLaunchKernel failed.*CUDA_ERROR_INVALID_VALUE"):
        built(3.0).block_until_ready()
    card.errors.clear()


def test_every_card_is_verified(card, monkeypatch):
    """The second card gives wrong results, which only a trial that runs on it can see."""
    launch = kernel.CompiledKernel._launch

    def wrong_on_the_second(*arguments):
        return [x * (1.0 + jax.lax.axis_index("chains").astype(float)) for x in launch(*arguments)]

    monkeypatch.setattr(kernel.CompiledKernel, "_launch", wrong_on_the_second)
    with pytest.warns(RuntimeWarning, match="gives other values than plain JAX"):
        built = le.Likelihood(
            model, le.Events(ragged([70, 40]), log_ref_prior=0.0), POINT, mesh=mesh(2)
        )
    assert built.kernel == "portable"


@pytest.mark.parametrize("width", [40, 64])
def test_every_samples_own_weight(card, monkeypatch, width):
    """At a width of 40, a strip's second tile has lanes with no sample."""
    monkeypatch.setattr(plan, "best_width", lambda *_: width)
    samples = np.linspace(-1, 3, 3 * width)
    core = core_of(
        le.Likelihood(model, le.Events([samples], log_ref_prior=0.0), POINT, mesh=mesh(1))
    )
    points, program = [POINT | {"mu": mu} for mu in range(8)], core.subset_program
    flat, before = (
        jax.vmap(core.structure.flatten)(jax.tree.map(np.float64, le.stack(points))),
        card.launches,
    )
    (found,) = program.log_weights(flat, program.prepare(flat), [core._inputs.placed[0].stored])
    assert_close(found, np.array([model(p, samples, np) for p in points]))
    assert card.launches > before


def test_a_loop_of_weights_that_is_wrong_on_the_card_is_not_used(card, monkeypatch):
    samples, right = np.linspace(-1, 3, 96), kernel.CompiledKernel.log_weights
    events = le.Events([samples], log_ref_prior=0.0)
    core = core_of(le.Likelihood(model, events, POINT, mesh=mesh(1)))
    monkeypatch.setattr(kernel.CompiledKernel, "log_weights", lambda *x: right(*x) + 1e-3)
    with pytest.warns(RuntimeWarning, match="gives other weights than plain JAX"):
        program = core.subset_program
    flat = jax.vmap(core.structure.flatten)(jax.tree.map(np.float64, le.stack([POINT] * 8)))
    (found,) = program.log_weights(flat, program.prepare(flat), [core._inputs.placed[0].stored])
    assert_close(found[0], model(POINT, samples, np))


def test_no_loop_is_launched_that_has_not_been_through_its_verification(card, monkeypatch):
    monkeypatch.setattr(kernels, "_launchable", lambda kernel: kernel)
    with pytest.warns(RuntimeWarning, match="has not been verified"):
        le.Likelihood(model, le.Events([[2.0]], log_ref_prior=0.0), POINT)
    assert card.launches == 0
