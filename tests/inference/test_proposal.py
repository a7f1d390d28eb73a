"""The parts of the particle sampler's proposal, against finite differences and closed forms."""

import numpy as np
import pytest
from oracle import assert_close
from scipy import stats
from scipy.special import softmax

from likelihood_engine._inference.proposals import maps
from likelihood_engine._inference.proposals.fitting import fit, one_component
from likelihood_engine._inference.proposals.flow import Flow
from likelihood_engine._inference.proposals.flow_fit import Examples, trained
from likelihood_engine._inference.proposals.proposal import Proposal
from likelihood_engine._inference.proposals.refinement import refined
from likelihood_engine._inference.proposals.triangular import CENTRE, features_before
from likelihood_engine._inference.proposals.triangular_fit import fit_triangular_map
from likelihood_engine._inference.smc.importance import (
    Round,
    _inclusion_probabilities,
    ratio_to_dilute,
)
from likelihood_engine._inference.weights import resample


def funnel(x):
    """The last coordinate sets the others' widths."""
    widths = np.exp(x[:, 3:] / 2)
    return stats.norm.logpdf(x[:, 3], 0, 2) + stats.norm.logpdf(x[:, :3], 1, widths).sum(axis=1)


def draws(random, count, least=-np.inf):
    v = stats.truncnorm.rvs(least / 2, np.inf, 0, 2, (count, 1), random_state=random)
    return np.hstack([random.normal(1, np.exp(v / 2), (count, 3)), v])


@pytest.fixture(scope="module")
def proposal():
    random = np.random.default_rng(0)
    x, weights = draws(random, 3000), np.ones(3000)
    flow = Flow.untrained(one_component(x, weights, 3000), random)
    flow = trained(flow, Examples(x, funnel(x), funnel(x) - 5), weights, 1, random)
    flow = flow._replace(breadth=0.3)
    return Proposal(
        np.array([0.2, 0.3, 0.5]), fit(x, weights, 3000), fit_triangular_map(x, weights), flow
    )


@pytest.mark.parametrize("part", ["triangular", "flow"])
def test_a_map_is_undone_by_its_inverse_and_knows_its_jacobian(proposal, part):
    own, x = getattr(proposal, part), draws(np.random.default_rng(1), 20)
    if part == "triangular":
        own = own._replace(coefficients=own.coefficients + 0.2 * own.coefficients[:, [1, 1, 1]])
    z, log_jacobian = own.forward(x)
    assert_close(own.inverse(z), (x, log_jacobian))
    slopes = [(own.forward(x + h)[0] - own.forward(x - h)[0]).T / 2e-6 for h in 1e-6 * np.eye(4)]
    assert_close(np.linalg.slogdet(np.stack(slopes, axis=2))[1], log_jacobian, 1e-6)


def test_the_density_is_that_of_the_draws(proposal):
    x, log_density = proposal.draw(100_000, np.random.default_rng(1))
    weights = np.exp(funnel(x) - log_density)
    assert abs(weights.mean() - 1) < 4 * stats.sem(weights) < 0.01


def test_draws_that_a_map_throws_far_out_count_but_have_no_weight(proposal):
    coefficients = proposal.triangular.coefficients.copy()
    for coordinate in (1, 2, 3):  # Each is then a huge multiple of the one before.
        coefficients[coordinate, CENTRE, features_before(coordinate - 1)] = 1e20
    broken = proposal._replace(triangular=proposal.triangular._replace(coefficients=coefficients))
    x, log_density = broken.draw(100_000, np.random.default_rng(1))
    assert np.isfinite(x).all()
    assert_close(np.mean(log_density == np.inf), proposal.shares[1], 0.01)
    weights = np.exp(funnel(x) - log_density)
    assert abs(weights.mean() - 1) < 4 * stats.sem(weights) < 0.02


def test_the_flow_learns_from_values(proposal):
    x = draws(np.random.default_rng(1), 3000)
    assert np.mean(funnel(x) - maps.log_density(proposal.flow, x)) < 0.4


def test_a_funnels_mouth_shows_the_triangular_map_its_neck():
    random = np.random.default_rng(2)
    x, neck = (
        draws(random, 2000, least=1.0),
        np.hstack([random.normal(1, np.exp(-4), (500, 3)), np.full((500, 1), -8)]),
    )
    triangular = refined(fit_triangular_map(x, np.ones(len(x))), x, funnel(x))
    assert triangular.order[0] == 3
    np.testing.assert_allclose(np.sqrt(np.mean(triangular.forward(neck)[0][1:] ** 2)), 1, atol=0.15)


@pytest.mark.parametrize("noise", [0.0, 0.7])
def test_two_stages_leave_the_evidence_unbiased_and_its_error_honest(noise):
    """The weights are log-normal with a mean of 1, and the guesses are off by ``noise``."""
    random, pulls = np.random.default_rng(3), []
    for _ in range(400):
        found = Round.empty(0, unreached=0.0)
        for log_weights in random.normal(-0.32, 0.8, (3, 1200)):
            chances = _inclusion_probabilities(log_weights + random.normal(0, noise, 1200), 300)
            assert_close(chances.sum(), 300)
            kept = resample(chances, 300, random)
            own = log_weights[kept]
            found = found.extended(np.zeros((300, 0)), own, own, chances[kept], 1200)
        pulls.append(found.log_evidence / found.log_evidence_error)
    assert abs(np.mean(pulls)) < 3.3 / 20 and abs(np.std(pulls) - 1) < 3.3 / np.sqrt(800)


def test_a_large_weight_is_diluted_by_more_candidates_and_fewer_exact_calls():
    def extended(draws, ratio, first=0.0):
        """By 128 calls. All the candidates weigh 1, but for the first."""
        logs, chances = np.zeros(128), np.full(128, 1 / ratio)
        if first:
            logs[0], chances[0] = first, 1
        return draws.extended(np.zeros((128, 0)), logs, logs, chances, round(128 * ratio))

    def cost_of_2000_effective_draws(choose):
        draws = extended(Round.empty(0, 0.0), 4, first=np.log(2000))
        while draws.effective < 2000:
            draws = extended(draws, choose(draws))
        return len(draws.x) + 0.01 * draws.candidates

    adaptive = cost_of_2000_effective_draws(lambda draws: ratio_to_dilute(draws, 4, 0.01))
    assert adaptive < cost_of_2000_effective_draws(lambda _: 4) / 3
    even = extended(Round.empty(0, 0.0), 4)
    assert ratio_to_dilute(even, 4, 0.01) == 4
    assert ratio_to_dilute(extended(even, 1, first=9.0), 1, cost=1.0) == 1


def test_no_candidate_is_ruled_out_or_more_than_certain():
    log_weights = np.append([9.0, 8.0, -np.inf, 4.0], np.zeros(96))
    chances = _inclusion_probabilities(log_weights, 10)
    assert list(chances[:2]) == [1, 1] and 0 < chances[2] < chances[3] < 1
    assert_close(
        softmax(np.log(_inclusion_probabilities(np.full(4, -np.inf), 2))), np.full(4, 0.25)
    )


def test_where_few_candidates_seem_worthless_each_keeps_a_fair_chance():
    chances = _inclusion_probabilities(np.append(np.full(250, -np.inf), np.zeros(750)), 300)
    assert_close(chances[:250].sum(), 300 * 0.1 / 1.1)
    assert chances[0] > chances[-1] / 6


def test_the_evidences_error_covers_what_a_heavy_tail_hides():
    """Most rounds lack the rare, large weights, so their own noise is too small an error."""
    random, pulls = np.random.default_rng(4), []
    for logs in 0.8 * random.standard_exponential((200, 2000)) + np.log(0.2):
        found = Round.empty(0, 0.0).extended(np.zeros((2000, 0)), logs, logs, np.ones(2000), 2000)
        pulls.append(found.log_evidence / found.log_evidence_error)
    assert np.mean(np.abs(pulls) > 3) < 0.1  # Without the tail's part it is a fifth.


def test_a_very_heavy_tail_is_reported_though_its_largest_weight_is_small():
    weights = np.ones(20_000)
    weights[:400] += 125 * np.arange(1, 401) ** -1.5
    logs = np.log(weights)
    draws = Round.empty(0, 0.0).extended(np.zeros((len(logs), 0)), logs, logs)
    assert 0.005 < draws.weights.max() < 0.0075 and draws.pareto_k > 0.9
