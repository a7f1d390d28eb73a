import dataclasses
import json
import os
import re
import signal

import arviz_stats.base
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax.scipy.stats import norm
from numpyro import distributions as dist
from oracle import likelihood, mesh
from problems import assert_normal_mean, of_function, with_hard_edge, with_selection
from scipy import integrate, stats
from scipy.special import gammaln

import likelihood_engine as le
from benchmarks.suite import catalogue, judging, runs
from likelihood_engine._inference.diagnostics import ConvergenceWarning
from likelihood_engine._inference.evaluator import Evaluator, Ledger
from likelihood_engine._inference.particles import Particles
from likelihood_engine._inference.proposals.mixture import Mixture
from likelihood_engine._inference.proposals.proposal import Proposal
from likelihood_engine._inference.protocol import Request
from likelihood_engine._inference.smc import newton, search
from likelihood_engine._inference.smc.importance import Round
from likelihood_engine._inference.smc.sampler import ParticleSampler, ParticleState, prior_share
from likelihood_engine._inference.smc.screening import stray_points
from likelihood_engine._inference.smc.tempering import Tempering
from likelihood_engine._inference.smc.tuning import (
    AdaptationTuning,
    Context,
    SearchTuning,
    Tuning,
)
from likelihood_engine._posterior import density_of
from likelihood_engine.analysis._summary import search_lines

pytestmark = pytest.mark.filterwarnings(
    "error::likelihood_engine.ConvergenceWarning", "error::RuntimeWarning"
)


def run(posterior, seed=0, **options):
    options = {"sampler": "smc", "draws": 500, "progress": False} | options
    return le.sample(posterior, key=jax.random.key(seed), **options)


def assert_evidence(result, expected):
    assert result.attrs["log_evidence_error"] < 0.03
    assert abs(result.attrs["log_evidence"] - expected) < 4 * result.attrs["log_evidence_error"]


def twisted():
    """Each even coordinate lies on a parabola of the one before, which no mixture fits well."""

    def log_likelihood(x):
        return norm.logpdf(x[1::2], x[::2] ** 2 - 1, 0.2).sum()

    def pair(x):
        return stats.norm.pdf(x) * stats.norm.pdf(x**2 - 1, 0, np.hypot(1, 0.2))

    posterior = of_function(log_likelihood, dist.Normal(0.0, 1.0), np.zeros(4))
    return posterior, 2 * np.log(integrate.quad(pair, -8, 8)[0])


@pytest.mark.parametrize("poisson", [False, True])
def test_the_evidence_with_selection(poisson):
    posterior, expected = with_selection(poisson)
    result = run(posterior)
    assert_evidence(result, expected)
    assert ("rate" in result["posterior"]) != poisson
    assert result["log_likelihood"]["events"].shape == (4, 500, 12)


def test_a_hard_edge_needs_no_listing_on_a_mesh_with_a_chains_axis(capsys):
    drawn = run(with_hard_edge(mesh=mesh(2, 2)), progress=True, draws=10_000)["posterior"]
    assert_normal_mean(drawn["mu"].values)
    assert (
        stats.kstest(drawn["top"].values.ravel(), stats.pareto(14, scale=0.9).cdf).statistic < 0.009
    )
    assert "of 40000 effective draws" in capsys.readouterr().err


def test_separate_modes_of_unequal_weight_and_width():
    weights, centres, widths = np.array([[0.1, 0.6, 0.3], [-5, 0.5, 6], [0.2, 0.3, 0.1]])

    def log_likelihood(x):
        return jax.nn.logsumexp(np.log(weights) + norm.logpdf(x[:, None], centres, widths).sum(0))

    result = run(of_function(log_likelihood, dist.Uniform(-10.0, 10.0), np.zeros(3)))
    nearest = np.abs(result["posterior"]["params"].values[..., :1] - centres).argmin(axis=-1)
    np.testing.assert_allclose(np.bincount(nearest.ravel()) / nearest.size, weights, atol=0.04)
    assert_evidence(result, -3 * np.log(20))


def test_dependent_and_array_priors():
    counts = np.array([30.0, 5.0, 1.0])
    prior = {
        "shares": dist.Dirichlet(np.ones(3)),
        "top": dist.Uniform(1.0, 3.0),
        "x": lambda p: dist.Uniform(0.0, p["top"]),
    }
    example = {"shares": np.ones(3) / 3, "top": 1.0, "x": 0.5}
    result = run(
        of_function(lambda p: counts @ jnp.log(p["shares"]) + jnp.log(p["x"]), prior, example)
    )
    drawn = result["posterior"].mean(["chain", "draw"])
    np.testing.assert_allclose(drawn["shares"], (counts + 1) / 39, atol=0.006)
    np.testing.assert_allclose([drawn["top"], drawn["x"]], [13 / 6, 13 / 9], atol=0.06)
    at = np.ones(3) / 3
    assert_evidence(
        result, np.log(2) + counts @ np.log(at) - stats.dirichlet(counts + 1).logpdf(at)
    )


def test_a_funnel_is_followed_to_its_neck():
    def funnel(x):
        return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    def marginal(v):
        prior = stats.norm.pdf(v, 0, 10) * stats.norm.pdf(0, 0, np.sqrt(100 + np.exp(v))) ** 9
        return stats.norm.pdf(v, 0, 3) * prior * np.exp(32)

    whole, neck = (integrate.quad(marginal, -20, top)[0] for top in (20, -4))
    result = run(of_function(funnel, dist.Normal(0.0, 10.0), np.zeros(10)), draws=1000)
    assert_evidence(result, np.log(whole) - 32)
    assert abs(np.mean(result["posterior"]["params"].values[..., 0] < -4) - neck / whole) < 0.02


def test_the_eight_schools_as_people_write_them():
    y, errors = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    mu, tau = np.meshgrid(np.linspace(-25, 30, 221), np.exp(np.linspace(-12, 5, 681)))
    grid = stats.norm.pdf(y, mu[..., None], np.hypot(errors, tau[..., None])).prod(axis=2)
    grid *= stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, 0, 5) * tau * 0.25 * 0.025
    prior = {"mu": dist.Normal(0.0, 5.0), "tau": dist.HalfCauchy(5.0)}
    prior["theta"] = lambda p: dist.Normal(p["mu"], p["tau"])
    example = {"mu": 0.0, "tau": 1.0, "theta": y}
    result = run(
        of_function(lambda p: norm.logpdf(y, p["theta"], errors).sum(), prior, example), draws=1000
    )
    assert_evidence(result, np.log(grid.sum()))
    assert (
        abs(np.mean(result["posterior"]["tau"].values < 0.5) - grid[tau < 0.5].sum() / grid.sum())
        < 0.02
    )


def test_a_narrow_mode_whose_slopes_are_a_twenty_thousandth_of_the_prior(whole_search):
    centres, widths = np.array([[-4.0] * 4, [4] * 4, [4, -4] * 2]), np.array([[1], [0.3], [0.1]])

    def modes(x):
        return jax.nn.logsumexp(norm.logpdf(x, centres, widths).sum(axis=1))

    result = run(of_function(modes, dist.Uniform(-10.0, 10.0), np.zeros(4)))
    offsets = result["posterior"]["params"].values.reshape(-1, 1, 4) - centres
    np.testing.assert_allclose(
        np.bincount((offsets**2).sum(axis=2).argmin(axis=1)) / 2000, [1 / 3] * 3, atol=0.04
    )
    assert_evidence(result, np.log(3 / 20**4))
    assert "followed 512 draws of the prior" in search_lines(result)[0]


@pytest.mark.parametrize(
    "name",
    [
        "hard/core_in_a_halo",
        "hard/narrow_half",
        *(
            pytest.param(f"generated/{name}", marks=pytest.mark.slow)
            for name in ("linear-0.3", "heavy_tails-0.0", "bounds-0.3", "linear-0.0")
        ),
    ],
)
def test_a_part_of_the_suite(name):
    problem = catalogue.problems(None, seed=0)[name]()
    outcome = judging.judged(problem, problem.answer(), runs.run(problem, problem.sampler, seed=0))
    assert not outcome["misses"] and not outcome["warnings"]


def test_the_judge_of_the_suite_sees_a_missing_mode_a_width_and_an_evidence():
    problem, random = (
        catalogue.problems(None, seed=0)["hard/narrow_half"](),
        np.random.default_rng(0),
    )
    signs = np.where(random.random((4, 1000)) < 0.544, 1, -1)
    facts = {"log_evidence": problem.answer().log_evidence, "log_evidence_error": 0.01}

    def misses(s, **changed):
        run = runs.Run({"s": s}, 1.0, [], facts | changed)
        return " ".join(judging.judged(problem, problem.answer(), run)["misses"])

    assert not misses(signs)
    assert "share of narrow" in misses(-np.abs(signs))
    assert misses(1.3 * signs).startswith("width of s")
    assert misses(signs, log_evidence=facts["log_evidence"] - 0.06).startswith("log evidence")


def test_a_mode_that_is_weighed_first_hides_neither_a_distant_one_nor_its_core():
    x, heights = np.array([[0.0, 0], [0.1, 0], [50, 0], [0, 0]]), np.array([0, -0.1, -1, 9])
    maxima = newton.Maxima(x, heights, np.tile(np.eye(2), (4, 1, 1)), np.ones(4, bool))
    assert list(search._are_of_one_mode(maxima, 0)) == [True, True, False, False]


def test_newtons_method_finds_a_narrow_ridge_from_afar_and_weighs_it():
    random = np.random.default_rng(0)
    root = np.linalg.qr(random.normal(size=(6, 6)))[0] * np.geomspace(1e-4, 1e2, 6)

    def log_density(x):
        return -0.5 * np.sum(np.linalg.solve(root, (x - 3).T) ** 2, axis=0)

    maxima = newton.maximise(log_density, random.normal(0, 1000, (5, 6)), np.eye(6), 1e-16)
    assert maxima.has_converged.all() and (maxima.log_density > -0.05).all()
    exact = np.linalg.slogdet(root)[1] + 3 * np.log(2 * np.pi)
    np.testing.assert_allclose(maxima.log_masses, exact, atol=0.1)


def test_a_large_weight_in_the_last_round_stays_in_it():
    """To begin again without it would leave the evidence too low."""
    sampler, key = ParticleSampler(density_of(twisted()[0]), le.SMC()), jax.random.key(0)
    state, request = ParticleState(), Request(4, 1000, None, key, key, key)
    while state.stage.name != "sampling" or len(state.stage.draws.x) < state.stage.review_at:
        sampler.step(state, request)
    before, proposal = state.stage.draws, state.stage.before.adaptation.proposal
    before.log_weights[0] = before.log_weights.max() + 6
    for _ in range(2):
        sampler.step(state, request)
    assert state.stage.before.adaptation.proposal is not proposal
    assert state.stage.draws.log_weights[0] == before.log_weights[0]
    assert "one large weight" in sampler.progress(state, request).label


def test_a_posterior_that_is_a_tiny_part_of_its_prior_is_no_cause_for_a_warning():
    counts = np.arange(200)
    offsets = np.random.default_rng(0).normal(0.3, 0.002, 200)
    rows = le.Rows({"n": counts, "t": 2459000 + 3.52474 * counts + offsets})

    def model(p, row):
        return norm.logpdf(row["t"], 2459000 + p["offset"] + 3.52474 * row["n"], p["scatter"])

    prior = {"offset": dist.Uniform(0.0, 1.0), "scatter": dist.Uniform(1e-4, 0.5)}
    posterior = le.Posterior(le.Likelihood(model, rows, dict.fromkeys(prior, 0.1)), prior)
    squares = 200 * offsets.var()
    expected = (
        gammaln(99)
        - 99 * np.log(squares / 2)
        - 99.5 * np.log(2 * np.pi)
        - np.log(0.9998 * 200**0.5)
    )
    for seed in range(4):
        assert_evidence(run(posterior, seed), expected)


@pytest.mark.parametrize("power", [0.3, 1.0])
def test_the_particles_keep_to_their_target_under_a_mixture_that_fits_it_badly(power):
    random, mixture = (
        np.random.default_rng(0),
        Mixture.of(np.ones(1), np.ones((1, 1)), 2 * np.ones((1, 1, 1))),
    )

    def at(x):
        return Particles(x, -0.5 * x[:, 0] ** 2, -2 * x[:, 0] ** 2, 0 * x[:, 0])

    target = stats.norm(0, (1 + 4 * power) ** -0.5)
    walk = at(target.rvs((8000, 1), random)).shaped(-1, 1)
    tempering = Tempering(walk, mixture, threshold=0.0, inverse_temperature=power)
    for _ in range(12):
        tempering.accept(at(tempering.propose(random)), random)
    assert np.mean(tempering.chains.x[:, -1] != walk.x[:, 0]) > 0.9
    assert stats.kstest(tempering.chains.x[:, -1].ravel(), target.cdf).pvalue > 1e-3


def limited(of_radius, reach):
    """With two samples the variance is tanh(a)^2 / 2, and the likelihood cosh(a)."""
    model = lambda point, x: of_radius(jnp.hypot(*point)) * x  # noqa: E731
    built = likelihood([[-1.0, 1.0]], model, np.zeros(2), max_variance=0.125)
    return le.Posterior(built, dist.Uniform(-reach, reach))


@pytest.mark.parametrize(("reach", "most_error"), [(5.0, 0.05), (500.0, 0.07)])
def test_the_share_that_a_limit_keeps_is_unbiased(reach, most_error):
    """It keeps a fiftieth of the prior, or two millionths."""
    density = density_of(limited(jnp.log1p, reach)).in_large_batches()
    found = [prior_share(density, jax.random.key(seed))[0] for seed in range(8)]
    kept, errors = np.transpose(found)
    exact = np.pi * (np.expm1(np.arctanh(0.5)) / 2 / reach) ** 2
    error = np.sqrt(np.sum(errors**2)) / len(found)
    assert abs(kept.mean() - exact) < 3.3 * error and error < most_error * exact


def test_a_limit_that_keeps_a_millionth_where_nothing_points_the_way():
    """Beyond a radius of 19 the variance is flat, so about two draws of the prior show the way."""
    with pytest.warns(ConvergenceWarning, match="press on the variance limit"):
        result = run(limited(lambda radius: radius, 500.0))
    integral = integrate.quad(lambda r: 2 * np.pi * r * np.cosh(r), 0, np.arctanh(0.5))[0]
    assert_evidence(result, np.log(integral / 1e6))
    assert result.attrs["prior_share_error"] > 0.3 * result.attrs["prior_share_kept"]


def test_the_effective_size_and_the_evidences_error_are_honest():
    """Over many last rounds from one proposal."""
    posterior, expected = twisted()
    sampler, key = ParticleSampler(density_of(posterior), le.SMC()), jax.random.key(0)
    state, request = ParticleState(), Request(4, 100, None, key, key, key)
    while state.stage.name != "sampling":
        sampler.step(state, request)
    scores, pulls, misses, state.stage.review_at = [], [], [], 10**6
    for seed in range(1, 61):
        state.stage.draws = Round.empty(4, unreached=0.0)
        request = request._replace(key=jax.random.key(seed))
        while not sampler.progress(state, request).is_finished:
            sampler.step(state, request)
        drawn = sampler.finish(state, request)
        pulls.append((drawn.attrs["log_evidence"] - expected) / drawn.attrs["log_evidence_error"])
        # Given x, y is normal. The proposal is wider there, so only the weights make it right.
        x, y = drawn.position[..., 0], drawn.position[..., 1]
        misses.append(np.mean((y - (x**2 - 1) / 1.04) ** 2) / (0.04 / 1.04) - 1)
        signs = np.sign(drawn.position[..., 0].T)
        scores.append(
            signs.mean() * np.sqrt(arviz_stats.base.array_stats.ess(signs, method="mean"))
        )
    assert abs(np.mean(misses)) < 3.3 * stats.sem(misses) < 0.05
    for values in (scores, pulls):
        assert abs(np.mean(values)) < 3.3 / np.sqrt(len(values))
        assert 1e-3 < stats.chi2(len(values)).cdf(np.sum(np.square(values))) < 1 - 1e-3


def test_the_evidences_error_is_its_spread_over_many_seeds():
    posterior, expected = with_selection(poisson=False)
    found = [
        run(posterior, seed, sampler=le.SMC(particles=256), draws=200).attrs for seed in range(30)
    ]
    pulls = np.array([(x["log_evidence"] - expected) / x["log_evidence_error"] for x in found])
    assert abs(pulls.mean()) < 3.3 / np.sqrt(30)
    assert 1e-3 < stats.chi2(30).cdf(np.sum(pulls**2)) < 1 - 1e-3


@pytest.mark.slow
def test_a_broken_capped_and_extended_run_ends_as_an_unbroken_one(tmp_path):
    posterior, step = twisted()[0], ParticleSampler.step
    whole, made = run(posterior, draws=2000), []
    for is_due in (
        lambda state: state.steps == 4,
        lambda state: state.stage.name == "adaptation",
        lambda state: state.stage.name == "sampling",
    ):

        def watched(self, *arguments, is_due=is_due):
            if is_due(state := step(self, *arguments)):
                made.append(state.ledger.exact)
                os.kill(os.getpid(), signal.SIGTERM)
            return state

        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(ParticleSampler, "step", watched)
            run(posterior, output=tmp_path, draws=2000)
    cap = made[-1] + 2500
    with pytest.warns(ConvergenceWarning, match="calls ran out.*max_calls, or use NUTS"):
        capped = run(posterior, output=tmp_path, draws=2000, sampler=le.SMC(max_calls=cap))
    assert capped.attrs["likelihood_calls"] <= cap
    run(posterior, output=tmp_path, draws=2000)
    stored = le.io.read_result(tmp_path / "posterior.nc")
    assert stored["posterior"].equals(whole["posterior"])
    assert stored.attrs["log_evidence"] == whole.attrs["log_evidence"]


@pytest.fixture
def warnings_of(monkeypatch):
    """What a run says if it stops after its first round, as when its calls run out."""
    hasty = dataclasses.replace(ParticleSampler.tuning, adaptation=AdaptationTuning(most_rounds=0))
    monkeypatch.setattr(ParticleSampler, "tuning", hasty)
    monkeypatch.setattr("likelihood_engine._inference.smc.stages.MOST_KEPT", 0)
    monkeypatch.setattr(Round, "is_enough", lambda self, _: len(self.x) >= 1024)

    def said(posterior, seed):
        with pytest.warns(ConvergenceWarning) as caught:
            run(posterior, seed, sampler=le.SMC(particles=256), draws=100)
        return " ".join(str(warning.message) for warning in caught)

    return said


def test_tails_that_no_mixture_has_are_reported(warnings_of):
    # Pareto's k is rough from so few draws. With twelve dimensions it names the tail in two runs of
    # three, and the others are warned of for their few effective draws.
    cauchy = of_function(lambda x: -jnp.log1p(x**2).sum(), dist.Normal(0.0, 300.0), np.zeros(20))
    for seed in range(3):
        assert re.search("heavy-tailed.*NUTS", warnings_of(cauchy, seed))


def test_a_part_that_only_the_probe_chains_reach_is_reported(warnings_of, monkeypatch):
    """The proposal is made to lack all that lies above 1, which is 16% of the posterior."""
    draw, log_density = Proposal.draw, Proposal.log_density

    def below_one(self, count, random):
        x, logs = draw(self, 2 * count, random)
        return x[x[:, 0] < 1][:count], logs[x[:, 0] < 1][:count]

    monkeypatch.setattr(Proposal, "draw", below_one)
    monkeypatch.setattr(Proposal, "log_density", lambda *x: log_density(*x) - 6 * (x[1][:, 0] > 1))
    normal = of_function(lambda x: -0.5 * jnp.sum(x**2), dist.Normal(0, 10.0), np.zeros(2))
    assert "The proposal is poor" in warnings_of(normal, 0)


@pytest.mark.slow
def test_more_modes_than_the_particles_can_hold_are_reported(whole_search, warnings_of):
    centres = np.random.default_rng(0).uniform(-9, 9, (60, 3))

    def log_likelihood(x):
        return jax.nn.logsumexp(-0.5 * jnp.sum((x - centres) ** 2, axis=1) / 0.01**2)

    needles = of_function(log_likelihood, dist.Uniform(-10.0, 10.0), np.zeros(3))
    said = [warnings_of(needles, seed) for seed in range(4)]
    assert all("more modes than the proposal has room for" in x for x in said)


@pytest.mark.parametrize(
    ("prior", "example", "options", "message"),
    [
        (dist.Normal(), np.zeros(101), {}, "101 dimensions.*NUTS"),
        (dist.ImproperUniform(dist.constraints.real, (), ()), 0.0, {}, "cannot be drawn.*nuts"),
        (dist.Normal(), 0.0, {"initial": 0.0}, "starts from the prior"),
        (dist.Normal(), 0.0, {"sampler": le.SMC(max_calls=2100)}, "calls of max_calls ran out"),
        (dist.Uniform(9.0, 10.0), 0.0, {}, "No part of the prior is usable.*no sample has weight"),
    ],
)
def test_refusals(prior, example, options, message):
    posterior = of_function(lambda x: jnp.where(x.sum() < 8, 0.0, -jnp.inf), prior, example)
    with pytest.raises((RuntimeError, ValueError), match=message):
        run(posterior, **options)


def test_the_screening_keeps_the_points_of_an_unknown_mode_and_drops_those_of_a_known_one():
    """The narrow mode stands higher than the wide one in about a thousandth of the prior."""
    centres, widths = np.array([[-3.0] * 10, [4.0] * 10]), np.array([[0.3], [0.12]])

    def modes(x):
        return jax.nn.logsumexp(norm.logpdf(x, centres, widths).sum(axis=1))

    density = density_of(of_function(modes, dist.Uniform(-10.0, 10.0), np.zeros(10)))
    evaluator = Evaluator(density.in_large_batches(), Ledger())
    context = Context(
        evaluator, Tuning(SearchTuning(most_screened=2**14)), 512, np.random.default_rng(0)
    )
    top = stats.norm.ppf((centres[:1] + 10) / 20)
    known = Mixture.of(np.ones(1), top, np.eye(10)[None] * 0.3 / 20 / stats.norm.pdf(top[0, 0]))
    points, values = stray_points(known, context)
    assert 0 < len(points) < 500
    assert np.abs(20 * stats.norm.cdf(points[values.argmax()]) - 10 - centres[1]).max() < 1


@pytest.mark.parametrize(("starts", "share"), [(1, "95%"), (3, "63%"), (512, "0.58%")])
def test_what_a_search_may_have_missed_is_a_plain_share_of_the_prior(starts, share):
    result = xr.DataTree()
    result.attrs = {"format_version": 3, "smc": json.dumps({"searched": starts})}
    assert f"under {share} of the prior" in search_lines(result)[0]


def test_a_search_that_reached_no_maximum_says_so():
    result = xr.DataTree()
    result.attrs = {"format_version": 3, "smc": json.dumps({"searched": 0})}
    assert "rules out no other mode" in search_lines(result)[0]
