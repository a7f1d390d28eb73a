"""The start from the curvature, the end of the warm-up, and chains in lockstep."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax.scipy.stats import norm
from numpyro import distributions as dist
from oracle import mesh
from problems import MEAN, SD, assert_follows, normal_mean, of_function, with_selection
from scipy import stats
from test_verdicts import result_of

import likelihood_engine as le
from likelihood_engine._cli.printing import summary_lines
from likelihood_engine._inference.diagnostics import concerns, summarise
from likelihood_engine._inference.mcmc import lanczos
from likelihood_engine._inference.mcmc.context import Run
from likelihood_engine._inference.mcmc.sampler import ChainSampler, NutsSampler
from likelihood_engine._inference.mcmc.schedule import Schedule, WarmUpTuning
from likelihood_engine._inference.mcmc.stages import StartStage, WarmUpStage
from likelihood_engine._inference.mcmc.state import ChainsState
from likelihood_engine._inference.protocol import Request
from likelihood_engine._posterior import density_of

pytestmark = pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
OPTIONS = {"key": jax.random.key(0), "progress": False}


def correlated(size, ridges):
    """Under a standard normal prior. Also the posterior's mean and covariance."""
    random = np.random.default_rng(0)
    directions = np.linalg.qr(random.normal(size=(size, ridges)))[0].T
    design = np.geomspace(0.3, 100, ridges)[:, None] * directions
    y, covariance = random.normal(size=ridges), np.linalg.inv(np.eye(size) + design.T @ design)
    likelihood = le.Likelihood(
        lambda p, row: -0.5 * (row["y"] - row["x"] @ p) ** 2,
        le.Rows({"x": design, "y": y}),
        np.zeros(size),
        mesh=mesh(1),
    )
    return le.Posterior(likelihood, dist.Normal(0.0, 1.0)), covariance @ design.T @ y, covariance


def first_of_the_warm_up(posterior):
    """The warm-up's first mass matrix and points, the gradients so far, and the starts."""
    starts = np.random.default_rng(0).normal(size=(4, posterior.dim))
    key = OPTIONS["key"]
    request = Request(4, 1, starts, key, key, key)
    sampler = NutsSampler(density_of(posterior), le.NUTS())
    state = ChainsState(Run(starts), StartStage(starts))
    while not isinstance(state.stage, WarmUpStage):
        state = sampler.step(state, request)
    stage = state.stage
    return stage.shared.mass_matrix, stage.chains.position, state.run.calls.gradients, starts


@pytest.mark.parametrize(("size", "ridges", "most_dense"), [(150, 150, 2560), (900, 30, 100)])
def test_the_curvature_whitens_a_normal(size, ridges, most_dense, monkeypatch):
    monkeypatch.setattr(lanczos, "MOST_NUMBERS", most_dense**2)
    posterior, mean, covariance = correlated(size, ridges)
    mass_matrix, drawn, calls, _ = first_of_the_warm_up(posterior)
    factor = mass_matrix.displacement(np.eye(size), np).T
    assert np.linalg.cond(factor.T @ np.linalg.solve(covariance, factor)) < 8
    distances = np.sum((drawn - mean).T * np.linalg.solve(covariance, (drawn - mean).T), axis=0)
    assert (0.5 * size < distances).all() and (distances < 2 * size).all()
    assert calls < 900 and mass_matrix.directions.shape[1] <= 256


def test_the_maximum_in_a_funnels_neck_is_not_used():
    def funnel(x):
        return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    mass_matrix, drawn, _, starts = first_of_the_warm_up(
        of_function(funnel, dist.Normal(0, 10.0), np.zeros(80))
    )
    assert (drawn == starts).all() and (mass_matrix.factor == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(("sampler", "count"), [("nuts", 4), ("hmc", 16)])
def test_a_correlated_normal_of_a_thousand_dimensions(sampler, count, long_chains):
    posterior, mean, covariance = correlated(1000, 40)
    result = le.sample(posterior, sampler=sampler, chains=count, draws=2400 // count, **OPTIONS)
    offsets = result["posterior"]["params"].values.reshape(-1, 1000) - mean
    variances, axes = np.linalg.eigh(covariance)
    for standard in (offsets / np.sqrt(np.diag(covariance)), offsets @ axes / np.sqrt(variances)):
        assert np.abs(standard.mean(axis=0)).max() < 0.2
        assert np.abs(standard.std(axis=0) - 1).max() < 0.15
        assert abs(standard.std() - 1) < 0.01
    assert result.attrs["warmup"] < 250
    assert result.attrs["gradient_calls"] < 60 * min(x.effective for x in summarise(result, True))


def test_the_windows_of_any_warm_up_about_double_and_leave_a_fifth_for_the_step_size():
    assert Schedule(500, WarmUpTuning()).window_ends == [10, 20, 40, 80, 160, 400]
    assert Schedule(12, WarmUpTuning()).window_ends == []
    for longest in range(13, 3000):
        ends = np.array(Schedule(longest, WarmUpTuning()).window_ends)
        assert ends[0] >= 10 and ends[-1] == int(0.8 * longest)
        assert (np.abs(np.log2(ends[1:] / ends[:-1]) - 1) <= 0.5).all()


def test_a_warm_up_ends_only_once_the_chains_mix_and_the_metric_has_settled():
    mixed = np.random.default_rng(0).normal(size=(40, 4, 3))
    drifting, apart = mixed + np.linspace(0, 4, 40)[:, None, None], mixed + np.c_[[0, 0, 0, 3]]
    usual, longer = Schedule(500, WarmUpTuning()), Schedule(2000, WarmUpTuning())
    assert usual.early_end(80, mixed, 1.05, False) == 120
    for is_normal in (False, True):
        for values, gain in [(mixed, 2), (drifting, 1), (apart, 1)]:
            assert usual.early_end(80, values, gain, is_normal) is None
        # Asking for more warm-up gives more.
        assert longer.early_end(80, mixed, 1, is_normal) is None
        assert usual.early_end(40, mixed[:20], 1, is_normal) == (80 if is_normal else None)


@pytest.mark.parametrize("sampler", ["nuts", "hmc"])
@pytest.mark.slow
def test_a_large_hierarchy_restarts_exactly(sampler, tmp_path):
    prior = {"tau": dist.HalfNormal(1.0), "a": lambda p: dist.Normal(0.0, p["tau"])}
    y, step = np.random.default_rng(0).normal(0, 1.3, 70), ChainSampler.step
    posterior = of_function(lambda p: norm.logpdf(y, p["a"]).sum(), prior, {"tau": 1.0, "a": y})
    options = {"sampler": sampler, "chains": 8, "draws": 300, **OPTIONS}

    def watched(self, state, request):
        state.run.chunk = 7
        if state.run.warmup in (10, 27, 47):
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, state, request)

    for _ in range(3):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(ChainSampler, "step", watched)
            le.sample(posterior, output=tmp_path, **options)
    resumed, whole = (
        le.sample(posterior, output=tmp_path, **options),
        le.sample(posterior, **options),
    )
    assert resumed["posterior"].equals(whole["posterior"]) and whole.attrs["warmup"] < 500
    assert resumed.attrs["gradient_calls"] == whole.attrs["gradient_calls"]


def test_many_short_chains_on_a_chains_axis_are_judged_by_the_nested_r_hat():
    posterior = normal_mean(mesh=mesh(2, 2))
    result = le.sample(posterior, sampler="hmc", chains=256, draws=8, **OPTIONS)
    steps, drawn = result["sample_stats"]["n_steps"].values, result["posterior"]["mu"].values
    assert (steps == steps[0]).all() and result.attrs["superchains"] == 8
    assert stats.kstest(drawn[:, -1], stats.norm(MEAN, SD).cdf).pvalue > 1e-3
    assert "R-hat is nested, over 8 superchains" in " ".join(summary_lines(result, {}))


def test_the_nested_r_hat_forgives_short_chains_but_not_a_superchain_apart():
    random = np.random.default_rng(0)
    draws = random.normal(size=(512, 1)) + 0.5 * random.normal(size=(512, 8))
    for shift, superchains, is_fine in [
        (0, {}, False),
        (0, {"superchains": 4}, True),
        (2, {"superchains": 4}, False),
    ]:
        result = result_of(draws + shift * np.c_[np.arange(512) < 128])
        result.attrs |= superchains
        assert is_fine != any("R-hat" in x for x in concerns(result, summarise(result)))


def test_the_evidence_of_chains_in_lockstep():
    posterior, expected = with_selection(poisson=True)
    result = le.sample(posterior, sampler="hmc", chains=16, draws=250, **OPTIONS)
    assert_follows(result["posterior"]["count"], stats.gamma(15, scale=1 / 3))
    found = le.evidence(posterior, result, key=jax.random.key(0))
    assert abs(found.log_evidence - expected) < 4 * found.error < 0.1


@pytest.mark.parametrize("fault", [[1, 1, 1, 0.3], [1, 1, 1, 0]])
def test_one_bad_parameter_among_thousands_passes_the_screen(fault):
    draws = np.random.default_rng(0).normal(size=(4, 200, 2000))
    draws[..., 1234] *= np.c_[fault]
    result = result_of(draws[..., 0])
    result["posterior"]["b"] = xr.DataArray(draws, dims=["chain", "draw", "entry"])
    estimates = summarise(result, screened=True)
    assert len(estimates) == 120 and "b[1234]" in concerns(result, estimates)[0]
