import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro.distributions import Normal
from problems import of_function
from scipy.stats import mannwhitneyu

import likelihood_engine as le
from benchmarks.suite.mechanisms import retuned
from likelihood_engine._inference.diagnostics import summarise
from likelihood_engine._inference.mcmc.mass_matrix import MassMatrix
from likelihood_engine._inference.mcmc.mass_matrix_fit import fit_mass_matrix


def ridged(size, random):
    """A covariance with three directions a hundred times narrower than the rest."""
    directions = np.linalg.qr(random.normal(size=(size, 3)))[0]
    return np.eye(size) - (1 - 1e-4) * directions @ directions.T


@pytest.mark.parametrize("size", [10, 100])
def test_a_normal_is_whitened_from_few_draws(size):
    random = np.random.default_rng(0)
    covariance = ridged(size, random)
    draws = random.multivariate_normal(np.zeros(size), covariance, 2 * size)
    gradients = -np.linalg.solve(covariance, draws.T).T
    found = fit_mass_matrix(draws, gradients, MassMatrix.unit(size))
    factor = np.array([found.displacement(z) for z in np.eye(size)]).T
    assert np.linalg.cond(factor.T @ np.linalg.solve(covariance, factor)) < 4.5
    np.testing.assert_allclose(found.unwhitened_gradients(gradients @ factor), gradients, atol=1e-7)


def test_narrow_ridges_among_many_coordinates_take_short_trajectories():
    covariance = ridged(80, np.random.default_rng(1))
    precision = np.linalg.inv(covariance) - np.eye(80)
    posterior = of_function(lambda x: -0.5 * x @ precision @ x, Normal(0.0, 1.0), np.zeros(80))
    result = le.sample(
        posterior, sampler=le.NUTS(warmup=200), key=jax.random.key(0), draws=200, progress=False
    )
    assert result["sample_stats"]["n_steps"].mean() < 20
    spreads = [row.sd for row in summarise(result)]
    np.testing.assert_allclose(spreads, np.sqrt(np.diag(covariance)), rtol=0.2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::likelihood_engine.ConvergenceWarning")
def test_chains_that_go_on_diverging_take_shorter_steps():
    """The width of the others changes fourfold within a standard deviation of the first."""
    posterior = of_function(
        lambda x: norm.logpdf(x[0], 0, 1.4) + norm.logpdf(x[1:], 0, jnp.exp(x[0])).sum(),
        Normal(0.0, 1e4),
        np.zeros(3),
    )

    def means_of_each_run():
        results = [le.sample(posterior, key=jax.random.key(x), progress=False) for x in range(30)]
        return {
            name: [float(result["sample_stats"][name].mean()) for result in results]
            for name in ("step_size", "diverging")
        }

    with retuned("warm_up", wary_accept=0.0):
        without = means_of_each_run()
    # One chain that sticks in the neck can diverge more than many whole runs, so ranks are judged.
    for name, means in means_of_each_run().items():
        assert mannwhitneyu(means, without[name], alternative="less").pvalue < 0.01
