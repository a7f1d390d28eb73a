"""The noise of the samples, against its definition, a bootstrap and fresh samples."""

import warnings

import forms
import jax
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import Uniform
from oracle import assert_close, mesh
from problems import result_at
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import likelihood_engine as le
from likelihood_engine import analysis
from likelihood_engine._inference import noise
from likelihood_engine._inference.diagnostics import ConvergenceWarning
from likelihood_engine.analysis._noise import noises_of

BITS = 2 * np.log(2)


def by_definition(mus, weighted=False, with_data=False, exact=False, with_term=False, form=None):
    """The covariance of the log likelihood between all the draws, and each draw's bias."""
    rows, biases = [], []
    for p in (forms.POINT | {"mu": mu} for mu in mus):
        data = [{n: x[i] for n, x in forms.DATA.items()} if with_data else {} for i in range(8)]
        own = [softmax(u) if weighted else np.full(len(u), 1 / len(u)) for u in forms.LOG_U]
        each = zip(forms.X, data, forms.PRIORS, own)
        weights = [u * np.exp(forms.model(p, {"x": x} | d) - r) for x, d, r, u in each]
        found = np.exp(forms.model(p, forms.FOUND if with_data else {"x": forms.FOUND["x"]}))
        found, xi = np.pad(found, (0, forms.TOTAL - len(found))), found.sum() / forms.TOTAL
        log_z = np.log([w.sum() for w in weights]) - np.log(xi) * (form == "marginalised")
        odds = np.log(p["share"] / (1 - p["share"]) / forms.DATA["noise"]) + log_z
        slopes = expit(odds) if with_term else np.ones(8)
        count = {None: 0, "marginalised": slopes.sum(), "poisson": forms.TIME * xi}[form]
        of_events = [c * (w / w.sum() - u) * (not exact) for c, w, u in zip(slopes, weights, own)]
        of_found = found / found.sum() - 1 / forms.TOTAL
        rows.append(np.concatenate([*of_events, -count * of_found]))
        more = np.sum(slopes * (2 - slopes)) * (form == "marginalised")
        biases.append((count**2 + more) * np.sum(of_found**2) / 2)
    return np.array(rows) @ np.array(rows).T, np.array(biases)


@pytest.mark.parametrize(
    ("options", "devices"),
    [
        ({"form": "marginalised"}, (2, 2)),
        ({"form": "poisson", "exact": True}, (1,)),
        ({"form": "marginalised", **forms.ALL}, (3,)),
        pytest.param({"form": "poisson", **forms.ALL}, (1,), marks=pytest.mark.slow),
    ],
)
def test_every_form_against_the_definition(options, devices):
    mus, built = (
        np.random.default_rng(0).normal(0.3, 0.4, 70),
        forms.build(**options, mesh=mesh(*devices)),
    )
    result = result_at(le.Posterior(built, forms.POINT | {"mu": Uniform(-3.0, 3.0)}), {"mu": mus})
    found, (matrix, biases) = (
        analysis.monte_carlo_error(built, result),
        by_definition(mus, **options),
    )
    assert_close(found.log_evidence**2, matrix.mean(), 1e-9)
    assert_close(found.precision, (np.diag(matrix).mean() - matrix.mean()) / BITS, 1e-9)
    assert_close(found.accuracy, np.var(biases - matrix.mean(axis=1)) / BITS, 1e-9)
    assert found.variance < 0.1 or noise.stored_error(result.attrs).total == pytest.approx(
        found.total
    )
    assert_close(sum(found.total_parts), found.total)


GRID = np.reshape(np.meshgrid(np.linspace(-1.5, 1.5, 31), np.linspace(0.4, 2.4, 31)), (2, -1))
MEASURED = np.random.default_rng(1).normal(0.2, 1.2, 25)


def mock(random):
    """Samples of the same events, and the injections that are found of 4,000."""
    found = random.normal(0, 2.5, 4000)
    return random.normal(MEASURED[:, None], 0.6, (25, 200)), found[
        random.logistic(size=4000) < found + 1
    ]


def on_the_grid(samples, found):
    def density(x):
        return np.exp(-0.5 * ((x[..., None] - GRID[0]) / GRID[1]) ** 2) / GRID[1]

    xi = (1 / stats.norm.pdf(found, 0, 2.5)) @ density(found) / 4000
    return np.log(density(samples).mean(axis=1)).sum(axis=0) - 25 * np.log(xi)


def model(p, x):
    return norm.logpdf(x, p["mu"], p["sigma"])


def test_an_evidence_and_a_bayes_factor_against_a_bootstrap_and_fresh_samples():
    random = np.random.default_rng(0)
    (samples, found), priors = mock(random), np.array([GRID[0] < 9, GRID[0] > 0.35])
    injections = le.Injections(found, log_ref_prior=stats.norm.logpdf(found, 0, 2.5), total=4000)
    events, example = le.Events(list(samples), log_ref_prior=0.0), {"mu": 0.0, "sigma": 1.0}
    built = le.Likelihood(model, events, example, selection=injections)
    posterior, results = le.Posterior(built, dict.fromkeys(example, Uniform(-3.0, 3.0))), []
    for prior in priors:
        chances = softmax(np.where(prior, on_the_grid(samples, found), -np.inf))
        result = result_at(posterior, dict(zip(example, random.choice(GRID.T, 256, p=chances).T)))
        results.append(noise.with_noise(result, noises_of(built, result)))

    def resampled():
        kept = random.choice(found, random.binomial(4000, len(found) / 4000))
        return np.take_along_axis(samples, random.integers(200, size=samples.shape), 1), kept

    claimed = noise.stored_error(results[0].attrs).log_evidence, np.hypot(*noise.between(*results))
    for others in (resampled, lambda: mock(random)):
        logs = np.array(
            [
                logsumexp(np.where(priors, on_the_grid(*others()), -np.inf), axis=1)
                for _ in range(100)
            ]
        )
        np.testing.assert_allclose(claimed, [logs[:, 0].std(), np.diff(logs).std()], rtol=0.25)
    assert noise.between(results[0], results[0]).tolist() == [0, 0]


def test_a_joint_analysis_adds_its_parts_and_a_selection_function_is_refused():
    mus, prior = {"mu": np.linspace(-0.2, 0.8, 20)}, forms.POINT | {"mu": Uniform(-3.0, 3.0)}
    sky, rows = forms.build(), le.Likelihood(lambda p, x: p["mu"] * x, le.Rows([1.0]), {"mu": 0.0})
    alone = analysis.monte_carlo_error(sky, result_at(le.Posterior(sky, prior), mus))
    joint = le.Posterior({"a": sky, "b": sky, "lab": rows}, prior)
    both = analysis.monte_carlo_error(joint.likelihood, result := result_at(joint, mus))
    assert_close(
        [both.precision, both.log_evidence**2], [2 * alone.precision, 2 * alone.log_evidence**2]
    )
    with pytest.raises(ValueError, match=r"Give posterior\.likelihood"):
        analysis.monte_carlo_error(sky, result)
    events = le.Events([[0.0, 1.0]], log_ref_prior=0.0)
    built = le.Likelihood(
        model, events, {"mu": 0.0, "sigma": 1.0}, selection=lambda p: (p["mu"], 0.3)
    )
    result = result_at(le.Posterior(built, {"mu": prior["mu"], "sigma": 1.0}), mus)
    with pytest.raises(ValueError, match="selection function gives only its variance"):
        analysis.monte_carlo_error(built, result)


def verdict(measured, error, samples):
    """Of the width of a population about zero, with the warnings that the run gave."""
    drawn = np.random.default_rng(1).normal(measured[:, None], error, (len(measured), samples, 3))
    built = le.Likelihood(
        lambda s, x: norm.logpdf(x, 0, s).sum(), le.Events(list(drawn), log_ref_prior=0.0), 1.0
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = le.sample(
            le.Posterior(built, Uniform(0.05, 2.0)),
            sampler="smc",
            key=jax.random.key(0),
            draws=200,
            progress=False,
        )
    return result, [str(x.message) for x in caught if x.category is ConvergenceWarning]


def test_a_large_variance_that_the_draws_share_passes():
    result, said = verdict(np.random.default_rng(0).normal(0, 1.1, (1500, 3)), 0.3, 100)
    assert result["sample_stats"]["likelihood_variance"].min() > 2
    assert not said and noise.stored_error(result.attrs).total < 0.05


@pytest.mark.slow
def test_too_few_samples_fail_with_advice_that_works():
    measured = np.random.default_rng(0).normal(0, np.hypot(0.3, 0.5), (100, 3))
    widths = np.linspace(0.05, 2, 2000)
    exact = softmax(
        stats.norm.logpdf(measured.ravel(), 0, np.c_[np.hypot(widths, 0.5)]).sum(axis=1)
    )
    mean = exact @ widths
    result, (said,) = verdict(measured, 0.5, 30)
    factor = int(said.split("Use ")[1].split()[0].replace(",", ""))
    result, said = verdict(measured, 0.5, 30 * factor)
    assert not said
    assert abs(result["posterior"]["params"].mean() - mean) < np.sqrt(exact @ (widths - mean) ** 2)
