"""Weighted subsets against NumPy's value and variance on all the samples."""

import forms
import jax
import numpy as np
import pytest
from oracle import PARAMS, assert_close, gaussian, gaussian_numpy, mesh, reference
from problems import FOUND, SOURCES, many_samples
from scipy import stats

import likelihood_engine as le
from likelihood_engine._likelihood import Summary, core_of


def on_a_subset(built, points, sizes, trained, changed=lambda subset: subset):
    """The subset is made from the first so many of the points."""
    core, batch = core_of(built), le.stack(points)
    flat, program = jax.vmap(core.structure.flatten)(batch), core.subset_program
    exact = jax.tree.map(lambda x: np.asarray(x)[:trained], jax.vmap(built.diagnostics)(batch))
    subset = core.coresets(flat, exact).subset(sizes)
    subset = changed(subset)
    return Summary(*np.asarray(program.summaries(flat, program.prepare(flat), subset)).T)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ({**forms.ALL, "form": "marginalised", "limit": 0.01}, (3, 1)),
        ({"with_data": True, "form": "poisson"}, (2, 2)),
        ({"weighted": True, "exact": True}, (1, 1)),
    ],
)
def test_a_subset_that_drops_nothing_is_the_likelihood(case, shape, kernel):
    built = forms.build(**case, mesh=mesh(*shape), kernel=kernel)
    points = [forms.POINT | {"mu": mu} for mu in np.linspace(-0.5, 0.8, 96)]
    found = on_a_subset(built, points, (700, 300), trained=32)
    expected = np.array([forms.expected(p, **case)[:2] for p in points]).T
    assert_close([found.log_likelihood, found.variance], list(expected), 1e-8)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_fiftieth_gives_the_value_and_the_variance_of_the_whole(devices):
    random = np.random.default_rng(0)
    points = [{"mu": mu, "sigma": sd} for mu, sd in random.uniform([0, 0.5], [1.5, 1.5], (128, 2))]
    found = on_a_subset(many_samples(mesh=mesh(devices)).likelihood, points, (48, 192), trained=64)

    def exact(p):
        injections = gaussian_numpy(p, FOUND) - stats.norm.logpdf(FOUND, 0, 2)
        return reference([gaussian_numpy(p, x) for x in SOURCES], injections, 9000)

    values, variances = np.array(list(map(exact, points))).T
    # Samples thinned evenly would have fifty times the variance, and an error of its root.
    assert np.std((found.log_likelihood - values)[64:]) < 0.1 * np.sqrt(50 * variances.mean())
    assert np.median(np.abs(found.variance / variances - 1)[64:]) < 0.05


def test_a_population_narrower_than_any_trained_on_is_not_put_far_too_low():
    """Each of many events then rests on a few kept samples, and their logs' biases add up."""
    random = np.random.default_rng(0)
    samples = random.normal(random.normal(0, 0.3, (200, 1)), 1, (200, 2000))
    built = le.Likelihood(gaussian, le.Events(samples, log_ref_prior=0.0), PARAMS, mesh=mesh(1))
    widths = np.append(random.uniform(0.8, 1.5, 64), np.full(64, 0.1))
    points = [{"mu": random.uniform(-1, 1), "sigma": width} for width in widths]
    exact = np.array([reference(list(gaussian_numpy(p, samples)))[0] for p in points])

    def uncorrected(subset):
        return subset._replace(sets=[x._replace(raked_bias=x.raked_bias + 9) for x in subset.sets])

    errors = on_a_subset(built, points, (48,), 64).log_likelihood - exact
    without = on_a_subset(built, points, (48,), 64, uncorrected).log_likelihood - exact
    assert without[64:].mean() < -10
    assert abs(errors[64:].mean()) < abs(without[64:].mean()) / 3
    assert errors[:64].std() < 0.3


def test_the_same_samples_are_chosen_on_any_mesh():
    random = np.random.default_rng(0)
    points = [
        {"mu": random.normal(0.3, 0.1), "sigma": random.uniform(0.8, 1.2)} for _ in range(128)
    ]
    one, four = (
        on_a_subset(many_samples(mesh=mesh(devices)).likelihood, points, (48, 192), trained=64)
        for devices in (1, 4)
    )
    assert_close(one, four, 1e-8)
