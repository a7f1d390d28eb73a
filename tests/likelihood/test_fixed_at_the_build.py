"""A likelihood and a posterior are values: nothing changes them, and they go anywhere."""

import concurrent.futures
import copy
import gc
import pickle
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpyro.distributions import Normal
from oracle import PARAMS, assert_close, gaussian, gaussian_reference, likelihood, mesh, ragged

import likelihood_engine as le

KEY, SCALE = jax.random.key(0), [1.0]


def squared(a, x):
    return -((x - a) ** 2)


def reads_a_global(a, x):
    return SCALE[0] * a * x


def test_functions_made_in_a_loop():
    built = [likelihood([[0.0]], squared, 1.0, selection=lambda a: k * a) for k in (1, 2)]  # noqa: B023
    assert [float(each(1.0)) for each in built] == [-2, -3]
    flat = likelihood([[0.0]], lambda p, x: 0.0, {"a": 1.0})
    posteriors = [le.Posterior(flat, {"a": lambda _: Normal(k, 1.0)}) for k in (0.0, 2.0)]  # noqa: B023
    first, second = (each.potential_fn(jnp.zeros(1)) for each in posteriors)
    assert_close(second - first, 2.0)
    first, second = (pickle.loads(pickle.dumps(each)) for each in built)
    assert [first(1.0), second(1.0)] == [-2, -3]


def test_priors_that_differ_only_in_their_draws():
    class Near(Normal):
        def __init__(self, place):
            super().__init__(0.0, 1.0)
            self.place = place

        def expand(self, batch_shape):
            return self

        def sample(self, key, sample_shape=()):
            return self.place + 1e-3 * jax.random.normal(key, sample_shape)

    built = likelihood([[0.0]], squared, 1.0)
    draws = [le.Posterior(built, Near(place)).sample_prior(KEY, 1)[0] for place in (-1.0, 2.0)]
    assert_close(draws, [-1.0, 2.0], 1e-2)


def in_a_rule(w):
    scaled = jax.custom_jvp(lambda y: jnp.sum(w * y))
    scaled.defjvp(lambda y, tangent: (scaled(*y), jnp.sum(w * tangent[0])))
    return lambda a, x: scaled(x) + scaled(a)


@pytest.mark.parametrize("kernel", ["auto", "portable"])
@pytest.mark.parametrize(
    "closing_over",
    [
        lambda w: lambda a, x: jnp.sum(w * x) + jnp.sum(w * a),
        lambda w: lambda a, x: jax.jit(lambda y: jnp.sum(w * y))(x + a),
        lambda w: lambda a, x: lax.cond(x > 0, jax.jit(lambda y: jnp.sum(w * y)), jnp.sin, x + a),
        in_a_rule,
    ],
    ids=["plain", "jit", "cond", "custom_jvp"],
)
def test_an_array_that_changes_later(closing_over, kernel):
    w, x = np.ones(2), np.ones(1)
    built = likelihood([x], closing_over(w), 1.0, kernel=kernel)
    w *= 2
    x *= 5
    for each in (built, pickle.loads(pickle.dumps(built))) if kernel == "auto" else [built]:
        assert_close((jax.value_and_grad(each)(1.0), each(1.0)), ((4.0, 2.0), 4.0))
    assert_close(jax.hessian(built)(1.0), 0.0)


def test_printing_under_another_precision_changes_nothing():
    with jax.enable_x64(False):
        with jax.enable_x64(True):
            built = likelihood([[2.0]], lambda a, x: a * x + 0.125, 1.0)
            posterior = le.Posterior(built, Normal(0.0, 1.0))
        assert "compiled loop" in repr(built)
        assert posterior.to_params(np.array([0.5])) == 0.5
        copied = pickle.loads(pickle.dumps(built))
    for each in (built, copied):
        assert_close(jax.value_and_grad(each)(1.5), (3.125, 2.0))


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_catalogues_of_one_shape_share_a_trace_and_are_freed(jit):
    traces, references = [], []

    @jit
    def function(built, params):
        traces.append(None)
        return jax.value_and_grad(built)(params)[0]

    def one_catalogue(seed):
        tables = dict(zip([f"{seed}a", f"{seed}b"], ragged([30, 50], seed)))
        events = le.Events(tables, log_ref_prior=0.0)
        found = le.Injections(np.full(9, 0.3), log_ref_prior=0.0, total=10 + seed, time=1 + seed)
        model = lambda p, x: gaussian(p, x)  # noqa: E731
        built = le.Likelihood(model, events, PARAMS, selection=found, poisson=True)
        expected = gaussian_reference(tables.values(), PARAMS) - (1 + seed) * 9 / 1.2 / (10 + seed)
        assert_close(function(built, jax.tree.map(jnp.asarray, PARAMS)), expected)
        assert_close(built(PARAMS), expected)
        references.extend(map(weakref.ref, [events, found, *jax.tree.leaves(built)]))

    for seed in range(4):
        one_catalogue(seed)
    gc.collect()
    assert len(traces) == 1
    assert not any(reference() is not None for reference in references)


def test_dropping_a_likelihood_frees_the_devices_though_its_events_live():
    events = le.Events(ragged([30, 50]), log_ref_prior=0.0)
    built = le.Likelihood(gaussian, events, PARAMS)
    le.Posterior(built, {"mu": Normal(0.0, 1.0), "sigma": 1.0}).initial(KEY, 2)
    references = list(map(weakref.ref, jax.tree.leaves(built)))
    del built
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_each_catalogue_keeps_its_own_names_and_tables():
    first, second = (likelihood({name: [x]}, squared, 1.0) for name, x in [("a", 1.0), ("b", 3.0)])
    unchanged = jax.jit(lambda built: built)
    returned = [unchanged(first), unchanged(second)]
    del second
    assert [each.diagnostics(1.0).names for each in returned] == [("a",), ("b",)]
    assert pickle.loads(pickle.dumps(returned[1]))(1.0) == -4
    diagnostics = jax.jit(lambda built: built.diagnostics(1.0))
    assert [diagnostics(each).names for each in (first, returned[1])] == [("a",), ("b",)]


def test_first_calls_from_several_threads():
    tables = ragged([40, 7, 90])
    shared = likelihood(tables, lambda p, x: gaussian(p, x) + 0.25, mesh=mesh(2))
    events = le.Events(tables, log_ref_prior=0.0)

    def work(index):
        own = le.Likelihood(lambda p, x: gaussian(p, x) + index % 2, events, PARAMS, mesh=mesh(2))
        values = [jax.value_and_grad(shared)(PARAMS)[0] - 0.75, shared(PARAMS) - 0.75]
        return [*values, *(own(PARAMS) - 3 * (index % 2) for _ in range(20))]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = np.array(list(pool.map(work, range(4))))
    assert_close(found, np.full(found.shape, gaussian_reference(tables, PARAMS)))


@pytest.mark.slow
def test_copies_and_a_pickle_in_another_process(tmp_path):
    tables = ragged([40, 7, 90])
    events = le.Events.lazy([40, 7, 90], lambda i, a, b: tables[i][a:b], log_ref_prior=0.0)
    found = le.Injections(tables[0], log_ref_prior=0.0, total=99)
    model = lambda p, x: -0.5 * ((x - p["mu"]) / p["sigma"]) ** 2  # noqa: E731
    built = le.Likelihood(model, events, PARAMS, selection=found, max_variance=9.0, mesh=mesh(8))
    posterior = le.Posterior(built, {"mu": Normal(0.0, 1.0), "sigma": lambda p: 1 + p["mu"] ** 2})
    x = np.array([0.4])
    expected = posterior.potential_fn(x)
    for duplicate in (copy.copy, copy.deepcopy, lambda y: pickle.loads(pickle.dumps(y))):
        assert duplicate(posterior).potential_fn(x) == expected
        assert repr(duplicate(built)) == repr(built)
    (tmp_path / "posterior").write_bytes(pickle.dumps(posterior))
    script = "import jax, pickle, sys; jax.config.update('jax_enable_x64', True); "
    script += "print(pickle.load(open(sys.argv[1], 'rb')).potential_fn([0.4]))"
    command = [sys.executable, "-c", script, tmp_path / "posterior"]
    assert_close(float(subprocess.check_output(command)), expected)


def test_a_pickle_of_a_function_that_has_since_changed_is_refused(monkeypatch):
    stored = pickle.dumps(likelihood([[2.0]], reads_a_global, 1.0))
    assert pickle.loads(stored)(1.0) == 2
    monkeypatch.setattr(sys.modules[__name__], "SCALE", [3.0])
    with pytest.raises(ValueError, match="now computes something else"):
        pickle.loads(stored)
