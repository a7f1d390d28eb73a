import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Normal
from problems import of_function
from scipy import stats

import likelihood_engine as le
from likelihood_engine._inference.mcmc.chain import Chain
from likelihood_engine._inference.mcmc.crank_nicolson import Jumps
from likelihood_engine._inference.mcmc.evaluator import ChainEvaluator, Chunk
from likelihood_engine._inference.mcmc.kernel import Phase, Shared
from likelihood_engine._inference.mcmc.mass_matrix import MassMatrix
from likelihood_engine._inference.mcmc.nuts import NutsKernel
from likelihood_engine._inference.mcmc.step_size import StepSize
from likelihood_engine._posterior import density_of


@pytest.mark.parametrize("reach", [0.3, 1.0])
def test_a_jump_leaves_its_student_t_invariant(reach):
    factor, center = np.array([[2.0, 0.0], [1.0, 0.5]]), np.array([1.0, -3.0])
    law = stats.multivariate_t(center, factor @ factor.T, df=10, seed=0)
    jumps, x = Jumps(1, center, factor), law.rvs(20_000)
    propose = jax.vmap(lambda x, key: jumps.propose(Chain(x, 0, 0, 0, np.log(reach)), 0, key, 1.0))
    new, needed = propose(x, jax.random.split(jax.random.key(0), len(x)))
    np.testing.assert_allclose(-needed, law.logpdf(x) - law.logpdf(new), atol=1e-9)
    radii = np.sum(np.linalg.solve(factor, (new - center).T) ** 2, axis=0) / 2
    assert stats.kstest(radii, stats.f(2, 10).cdf).pvalue > 0.001


def test_nuts_jumps_where_a_wall_lengthens_its_trajectories_and_stays_right():
    def wall(x):
        return -1e3 * jnp.maximum(x[0] - 0.5, 0) ** 2

    posterior = of_function(wall, Normal(0.0, 1.0), np.zeros(3))
    sampler = le.NUTS(warmup=200, target_accept=0.95)
    result = le.sample(posterior, sampler=sampler, key=jax.random.key(0), draws=600, progress=False)
    assert result.attrs["likelihood_calls"] > result.attrs["gradient_calls"] + 5 * 4 * 600
    grid = np.linspace(-6, 2, 8001)
    weights = stats.norm.pdf(grid) * np.exp(-1e3 * np.maximum(grid - 0.5, 0) ** 2)
    mean = np.average(grid, weights=weights)
    spread = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    draws = result["posterior"]["params"].values.reshape(-1, 3)
    np.testing.assert_allclose(draws.mean(axis=0), [mean, 0, 0], atol=0.08)
    np.testing.assert_allclose(draws.std(axis=0), [spread, 1, 1], rtol=0.07)


def test_the_gradient_that_a_chain_keeps_is_the_one_where_it_is():
    """A Metropolis step that moves a chain must make it forget its gradient."""
    posterior = of_function(lambda x: x[0] * x[1] / 2, Normal(0.0, 1.0), np.zeros(2))
    kernel, zeros = NutsKernel(le.NUTS()), np.zeros(256)
    chains = Chain(np.ones((256, 2)), zeros, StepSize.fresh(256, 1), zeros[:, None], zeros)
    chains, shared = kernel.retuned(chains, None, 1), Shared(MassMatrix.unit(1))
    chunk = Chunk((1,), chains, shared, Phase(is_warm_up=True), [0, 0], first=0, length=2)
    chains, _ = ChainEvaluator(density_of(posterior), kernel).advance(chunk)
    is_kept, (x, y) = np.isfinite(chains.gradient[:, 0]), chains.position.T
    assert 0 < is_kept.sum() < 256
    np.testing.assert_allclose(chains.gradient[is_kept, 0], (y / 2 - x)[is_kept])
