"""A normal population with unit width, normal noise, and a selection on the measured value."""

import re

import arviz
import jax
import numpy as np
import pytest
import xarray as xr
from numpyro.distributions import Normal
from oracle import mesh
from scipy import stats

import likelihood_engine as le
from likelihood_engine import analysis

KEY, NOISE = jax.random.key(0), 0.5
SPREAD = np.hypot(1, NOISE)
MEASURED = np.array([0.2, 0.4, 0.7, 0.9, 1.1, 1.4, 1.6, 2.0, 2.3, 3.0])
NAMES = ["<b>x</b>", *(f"event {i}" for i in range(1, 10))]
GRID = np.linspace(-4, 5, 2001)


def pointwise(mu):
    """log p(d | detected, mu), where detected means d > 0."""
    return (
        stats.norm.logpdf(MEASURED, mu[:, None], SPREAD) - stats.norm.logcdf(mu / SPREAD)[:, None]
    )


def exact_posterior(events=slice(None)):
    density = np.exp(pointwise(GRID)[:, events].sum(axis=1)) * stats.norm.pdf(GRID, 1, 1)
    return density / density.sum()


@pytest.fixture(scope="module")
def fit():
    def table(x):
        return {"x": x, "y": np.random.default_rng(len(x)).uniform(size=len(x))}

    tables = [
        table(stats.norm.ppf((np.arange(n) + 0.5) / n, d, NOISE))
        for d, n in zip(MEASURED, [40] + [400] * 9)
    ]
    x = np.linspace(-5, 7, 6000)
    found = x[
        np.random.default_rng(0).permutation(np.linspace(0, 1, 30))[np.arange(6000) % 30]
        < stats.norm.cdf(x / NOISE)
    ]
    likelihood = le.Likelihood(
        lambda p, s: (
            jax.scipy.stats.norm.logpdf(s["x"], p["mu"], p["sigma"]) + 0.01 * (s["y"] - 0.5)
        ),
        le.Events(tables, log_ref_prior=0.0, names=NAMES),
        {"mu": 0.0, "sigma": 1.0},
        selection=le.Injections(table(found), log_ref_prior=-np.log(12), total=6000, time=2.0),
        mesh=mesh(2),
    )
    posterior = le.Posterior(likelihood, {"mu": Normal(1.0, 1.0), "sigma": 1.0})
    return likelihood, le.sample(
        posterior, sampler=le.NUTS(warmup=150), key=KEY, draws=2000, progress=False
    )


def test_leave_one_out_matches_exact_refits(fit, tmp_path):
    fit[1].to_netcdf(tmp_path / "posterior.nc", engine="h5netcdf")
    loo = arviz.loo(arviz.from_netcdf(tmp_path / "posterior.nc"), pointwise=True)
    refits = [
        exact_posterior(np.arange(10) != i) @ np.exp(pointwise(GRID)[:, i]) for i in range(10)
    ]
    scores = loo.loo_i if hasattr(loo, "loo_i") else loo.elpd_i
    np.testing.assert_allclose(scores, np.log(refits), atol=0.07)


def test_rate(fit):
    draws = fit[1]["posterior"]
    counts = draws["rate"].values * 2.0 * np.exp(fit[1]["sample_stats"]["log_selection"].values)
    assert stats.kstest(counts.ravel(), stats.gamma(10).cdf).pvalue > 0.01


def test_reweighted_samples_shrink_towards_the_population(fit):
    samples, weights = analysis.reweighted_samples(*fit)["event 9"]
    expected = (3.0 + NOISE**2 * (exact_posterior() @ GRID)) / SPREAD**2
    assert weights.sum() == pytest.approx(1)
    assert weights @ samples["x"] == pytest.approx(expected, abs=0.03)


def test_curves_integrate_out_the_other_columns(fit):
    curve = analysis.population_curves(*fit, draws=1, ranges={"x": (-4.0, 5.0)})
    mu = fit[1]["posterior"]["mu"].values[0, 0]
    np.testing.assert_allclose(curve["x"].density[0], stats.norm.pdf(curve["x"].x, mu), rtol=0.01)
    np.testing.assert_allclose(curve["y"].density[0], 1, rtol=0.02)


def test_predicted_catalogues_include_the_selection(fit):
    observed, predicted = analysis.predictive_check(*fit, key=KEY, draws=200)["x"]
    detected = GRID + stats.norm.pdf(GRID / SPREAD) / stats.norm.cdf(GRID / SPREAD) / SPREAD
    assert observed.shape == predicted.shape == (200, 10)
    assert predicted.mean() == pytest.approx(exact_posterior() @ detected, abs=0.08)
    assert observed.mean() == pytest.approx(
        (MEASURED.mean() + NOISE**2 * (exact_posterior() @ GRID)) / SPREAD**2, abs=0.04
    )


def test_advice_points_at_the_event_with_few_samples(fit):
    advice = analysis.variance_advice(*fit)
    assert advice["cut_per_sample"].idxmax() == NAMES[0]
    assert advice["cut_by_doubling"].sum() == pytest.approx(0.5)


def test_report_is_self_contained_and_keeps_text_as_text(fit, tmp_path):
    analysis.write_report(fit[1], tmp_path / "report.html", likelihood=fit[0])
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 4
    assert page.index("passed its checks") < page.index("<table>")


def test_curves_stay_normalised_where_samples_and_population_differ():
    rates, random = dict(zip("abcde", [8.0, -8.0, 6.0, -6.0, 10.0])), np.random.default_rng(0)

    def model(scale, s):
        return scale * sum(k * s[name] + np.log(k / np.expm1(k)) for name, k in rates.items())

    events = le.Events([{name: random.beta(2, 2, 500) for name in rates}], log_ref_prior=0.0)
    result = xr.DataTree.from_dict(
        {"posterior": xr.Dataset({"params": (("chain", "draw"), [[1.0]])})}
    )
    likelihood = le.Likelihood(model, events, 1.0, mesh=mesh(1))
    curves = analysis.population_curves(likelihood, result, ranges=dict.fromkeys(rates, (0.0, 1.0)))
    for k, (x, density) in zip(rates.values(), curves.values()):
        np.testing.assert_allclose(density[0], k * np.exp(k * x) / np.expm1(k), rtol=0.03)
