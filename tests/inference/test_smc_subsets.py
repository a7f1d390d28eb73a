"""The particle sampler gives the posterior of all the samples, whatever its subset does."""

import dataclasses
import json
import os
import signal

import jax
import numpy as np
import pytest
from oracle import PARAMS, assert_close, gaussian, mesh
from problems import PRIOR, SOURCES, many_samples, many_samples_on_a_grid

import likelihood_engine as le
from benchmarks.suite import populations
from likelihood_engine._inference.evaluator import Evaluator, Ledger
from likelihood_engine._inference.proposals.training import TrainingSet
from likelihood_engine._inference.smc.newton import Maxima
from likelihood_engine._inference.smc.sampler import ParticleSampler
from likelihood_engine._inference.smc.search import Optimised, confirmed
from likelihood_engine._inference.smc.subsets import doubtful_points
from likelihood_engine._inference.smc.tuning import Context, Tuning
from likelihood_engine._posterior import Density, Surrogate, density_of, surrogate

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore:.*press on the variance limit"
)


def run(posterior, **options):
    options = {"sampler": le.SMC(particles=256), "draws": 400, "progress": False} | options
    return le.sample(posterior, key=jax.random.key(0), **options)


def assert_exact(result, limit=np.inf):
    log_evidence, means, widths, _ = many_samples_on_a_grid(limit)
    assert (
        abs(result.attrs["log_evidence"] - log_evidence)
        < 4 * result.attrs["log_evidence_error"]
        < 0.12
    )
    drawn = np.array([result["posterior"][name].values.ravel() for name in ("mu", "sigma")])
    np.testing.assert_array_less(np.abs(drawn.mean(axis=1) - means), 0.12 * widths)
    np.testing.assert_allclose(drawn.std(axis=1), widths, rtol=0.08)


def test_few_calls_read_all_the_samples_and_the_result_needs_no_more(any_subset, monkeypatch):
    posterior, evaluated, evaluate = (
        many_samples(max_variance=0.015, mesh=mesh(2, 2)),
        [],
        Density.evaluations,
    )
    monkeypatch.setattr(
        Density, "evaluations", lambda *x: evaluated.append(len(x[1])) or evaluate(*x)
    )
    for search in ("require_no_fault_in_the_prior", "require_no_fault_beside"):
        monkeypatch.setattr(f"likelihood_engine._inference.run.{search}", lambda *_: None)
    result = run(posterior)
    assert_exact(result, limit=0.015)
    attrs, share = result.attrs, many_samples_on_a_grid(0.015)[3]
    assert abs(attrs["prior_share_kept"] - share) < 4 * attrs["prior_share_error"] < 0.3 * share
    assert (
        sum(evaluated) - json.loads(attrs["smc"])["search_calls"] - 2 <= attrs["likelihood_calls"]
    )
    assert attrs["likelihood_calls"] < attrs["subset_calls"] / 4
    assert attrs["device_seconds"] > 0
    last = {name: result["posterior"][name].values[-1, -1] for name in PARAMS}
    exact = posterior.likelihood.diagnostics(last)
    assert_close(result["sample_stats"]["likelihood_variance"].values[-1, -1], exact.variance)
    assert_close(
        result["log_likelihood"]["events"].values[-1, -1],
        exact.event_log_likelihood - exact.log_selection,
    )


def test_a_subset_that_is_wrong_only_costs_time(any_subset, monkeypatch):
    """Unseen by its own checks, it has a tilt and rules out a tenth of the posterior."""
    evaluate, posterior = Surrogate.evaluate, many_samples()

    def misleading(self, x):
        found = evaluate(self, x)
        error = np.where(x[:, 1] > 1.0, -np.inf, 0.7 * x[:, 0])
        return found._replace(log_likelihood=found.log_likelihood + error)

    monkeypatch.setattr(Surrogate, "evaluate", misleading)
    assert_exact(run(posterior))


def test_the_subsets_are_checked_where_they_may_hide_a_part_of_the_posterior(any_subset):
    """They are made for wide populations. The narrow ones have less weight than most."""
    evaluator = Evaluator(density_of(many_samples()).in_large_batches(), Ledger())
    random = np.random.default_rng(0)
    x = random.normal(0, 0.3, (200, 2))
    evaluator.fit_subsets(x[:160], 1.0, 0)
    x[184:, 1] = -3
    values = evaluator.surrogate(x).log_density
    rises = evaluator.at_the_highest(x) - values
    assert rises[184:].min() > 10 * np.median(np.abs(rises[:184]))
    # At their highest, the narrow ones would all weigh a little more than the others.
    weights = np.exp(-rises) * np.append(np.ones(184), np.exp(rises[184:] / 2))
    context = Context(evaluator, Tuning(), 256, random)
    assert (doubtful_points(TrainingSet(x, values, weights), context)[:, 1] == -3).all()


def test_a_maximum_that_only_a_subset_has_is_dropped_and_not_counted(any_subset):
    evaluator = Evaluator(density_of(many_samples()).in_large_batches(), Ledger())
    x = np.array([[0.0, 0.0], [3.0, -3.0], [3.0, -3.0]])
    top, low, _ = evaluator.exact(x).log_density
    assert low < top - 30
    # The subset was right at the first two, and put the last as high as the first.
    maxima = Maxima(x, np.array([top, low, top]), np.stack([np.eye(2)] * 3), np.ones(3, bool))
    context = Context(evaluator, Tuning(), 256, np.random.default_rng(0))
    left = confirmed(Optimised(maxima, 3, np.ones(2)), top, context)
    assert left.searched == 2
    assert_close(left.maxima.log_density, [top, low])


def test_one_point_that_a_subset_puts_far_too_low_shows_in_its_misfit():
    errors = np.random.default_rng(0).normal(0, 0.3, 20_000)
    assert_close(surrogate._spread_of_the_weights(errors, 0 * errors), 0.3, 0.01)
    one_of_32 = np.append(3.0, np.zeros(31))
    assert surrogate._spread_of_the_weights(one_of_32, np.zeros(32)) > 2 * surrogate.MOST_MISFIT
    assert surrogate._spread_of_the_weights(np.zeros(32), one_of_32) < 0.2


def test_a_poor_subset_is_made_larger_or_given_up(any_subset, monkeypatch):
    subsets = Surrogate(density_of(many_samples()))
    points, sizes = np.random.default_rng(0).normal(0, 0.5, (96, 2)), []
    for strictness in (1, 10):
        subsets.fit(points, 1.0, strictness)
        sizes.append(subsets.sizes[0])
    assert sizes[1][0] > sizes[0][0] and sizes[1][1] > sizes[0][1]
    monkeypatch.setattr(surrogate, "MOST_MISFIT", 1e-9)
    subsets.fit(points, 1.0, 0)
    assert not subsets.is_in_use


def test_a_second_mode_that_rests_on_a_few_of_the_samples(any_subset):
    survey = dataclasses.replace(populations.SURVEYS["small_second_mode"], samples=2000)
    result = run(survey.posterior(), draws=1000)
    share, exact = np.mean(result["posterior"]["a"].values > 60), survey.answer().shares
    assert abs(share - exact["second mode"]) < 4 * np.sqrt(share / 3000) < 0.03
    assert result.attrs["subset_calls"] > result.attrs["likelihood_calls"]


def test_the_same_calls_and_draws_however_fast_the_devices(monkeypatch):
    monkeypatch.setattr(surrogate, "_WORTH_A_SUBSET", density_of(many_samples()).work / 4)
    on_a_core = run(many_samples(mesh=mesh(1)))
    monkeypatch.setattr("likelihood_engine._engine.layout.mesh.Layout.cores", 1024)
    on_cards = run(many_samples(mesh=mesh(1)))
    for name in ("likelihood_calls", "subset_calls"):
        assert on_cards.attrs[name] == on_a_core.attrs[name] > 0
    assert_close(on_cards["posterior"]["mu"].values, on_a_core["posterior"]["mu"].values)


def test_cheap_calls_need_no_subset():
    assert not Surrogate(density_of(many_samples())).is_possible


def test_rows_and_small_events_have_nothing_to_drop(any_subset):
    small = le.Events(np.concatenate(SOURCES).reshape(-1, 30), log_ref_prior=0.0)
    for samples in (small, le.Rows(np.concatenate(SOURCES))):
        posterior = le.Posterior(le.Likelihood(gaussian, samples, PARAMS), PRIOR)
        assert not Surrogate(density_of(posterior)).is_possible


@pytest.mark.slow
def test_lazy_samples_in_float32_beside_rows_and_a_factor(any_subset):
    """The rows and the factor cancel."""
    with jax.enable_x64(False):
        lazy = le.Events.lazy(
            [3000] * 6, lambda i, *rows: SOURCES[i][slice(*rows)], log_ref_prior=0.0
        )
        sky = many_samples(lazy)
        rows = le.Likelihood(lambda p, x: p["mu"] * x, le.Rows([1.0, 2.0]), {"mu": 0.0})
        parts = {"sky": sky.likelihood, "lab": rows, "gauge": lambda p: -3 * p["mu"]}
        result = run(le.Posterior(parts, PRIOR))
    assert_exact(result)
    assert result.attrs["subset_calls"] > result.attrs["likelihood_calls"]


@pytest.mark.slow
def test_a_run_that_is_stopped_at_every_second_step_ends_as_an_unbroken_one(any_subset, tmp_path):
    posterior, step = many_samples(max_variance=0.015), ParticleSampler.step
    whole = run(posterior)

    def watched(self, *arguments):
        if (state := step(self, *arguments)).steps % 2 == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParticleSampler, "step", watched)
        for stops in range(100):  # noqa: B007
            try:
                resumed = run(posterior, output=tmp_path)
                break
            except SystemExit:
                continue
    assert stops > 3 and resumed["posterior"].equals(whole["posterior"])
    for name in ("log_evidence", "likelihood_calls", "subset_calls"):
        assert resumed.attrs[name] == whole.attrs[name]
