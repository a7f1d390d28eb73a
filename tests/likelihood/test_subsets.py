"""Weighted subsets against NumPy's value and variance on all the samples."""

import forms
import jax
import numpy as np
import pytest
from oracle import assert_close, gaussian_numpy, mesh, reference
from problems import FOUND, SOURCES, many_samples
from scipy import stats

import likelihood_engine as le
from likelihood_engine._likelihood import Summary, core_of


def on_a_subset(built, points, sizes, trained):
    """The subset is made from the first so many of the points."""
    core, batch = core_of(built), le.stack(points)
    flat, program = jax.vmap(core.structure.flatten)(batch), core.subset_program
    exact = jax.tree.map(lambda x: np.asarray(x)[:trained], jax.vmap(built.diagnostics)(batch))
    subset = core.coresets(flat, exact).subset(sizes)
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
