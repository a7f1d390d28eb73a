import numpy as np
import pytest
from scipy import stats

from likelihood_engine._inference.proposals.em import refine
from likelihood_engine._inference.proposals.fitting import fit, one_component
from likelihood_engine._inference.proposals.mixture import Mixture
from likelihood_engine._inference.weights import resample

FACTORS = np.array([[[1.0, 0.0], [0.5, 0.3]], [[0.2, 0.0], [0.0, 2.0]]])
TWO = Mixture(np.array([0.7, 0.3]), np.array([[0.0, 0.0], [2.0, 1.0]]), FACTORS, np.array([10, 3]))


def test_the_density_is_scipys():
    x = np.random.default_rng(0).normal(0, 3, (5000, 2))
    parts = [w * stats.multivariate_t(m, f @ f.T, df=n).pdf(x) for w, m, f, n in zip(*TWO)]
    np.testing.assert_allclose(TWO.log_density(x), np.log(sum(parts)), rtol=1e-11)


def test_draws_follow_the_mixture_and_steps_keep_to_it():
    def cdf(value):
        return sum(w * stats.t(n, m[0], f[0, 0]).cdf(value) for w, m, f, n in zip(*TWO))

    random = np.random.default_rng(1)
    x = TWO.draw(50_000, random)
    for _ in range(8):
        assert stats.kstest(x[:, 0], cdf).pvalue > 1e-4
        x = TWO.crank_nicolson_step(x, 0.6, random)


def test_a_fit_finds_narrow_modes_among_many_wide_coordinates():
    random = np.random.default_rng(2)
    x = random.normal(size=(4000, 20))
    x[:, 7] = 0.01 * x[:, 7] + (random.uniform(size=4000) < 0.1)
    found = fit(x, np.ones(4000), 4000)
    np.testing.assert_allclose(found.weights[found.means[:, 7] > 0.5].sum(), 0.1, atol=0.02)
    assert np.linalg.norm(found.factors[:, 7], axis=1).max() < 0.02


@pytest.mark.parametrize(("degrees", "fitted"), [(2, 2), (3, 3), (1000, 10)])
def test_a_fit_has_tails_as_heavy_as_its_points(degrees, fitted):
    x = stats.multivariate_t(np.zeros(12), df=degrees).rvs(4000, np.random.default_rng(3))
    mixture = refine(one_component(x, np.ones(4000), 4000), x, np.ones(4000), 4000)
    # The variance of the log distances, which gives the degrees, has a noise of about 5%.
    np.testing.assert_allclose(mixture.degrees, fitted, rtol=0.15)


def test_resampling_keeps_repeats_adjacent_and_drops_what_has_no_weight():
    chosen = resample(np.array([0.0, 3.0, 0.0, 1.0, 0.0]), 8, np.random.default_rng(3))
    assert chosen.tolist() == [1] * 6 + [3] * 2
