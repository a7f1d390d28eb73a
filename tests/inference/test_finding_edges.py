import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpyro import distributions as dist
from problems import assert_follows, of_function, with_hard_edge
from scipy import stats

import likelihood_engine as le
from likelihood_engine._posterior import EdgeSearch, density_of

OPTIONS = {"key": jax.random.key(0), "progress": False}


def edges_of(result):
    return json.loads(result.attrs["hard_edges"])


@pytest.mark.filterwarnings("error::likelihood_engine.ConvergenceWarning")
@pytest.mark.parametrize("sampler", ["nuts", pytest.param("hmc", marks=pytest.mark.slow)])
def test_a_wall_beside_the_posterior_is_found_and_the_run_goes_on_with_it(sampler, tmp_path):
    options = {"sampler": sampler, "output": tmp_path, **OPTIONS}
    first, result = (le.sample(with_hard_edge(), draws=x, **options) for x in (1000, 3000))
    assert edges_of(result) == ["top"] and not result["sample_stats"]["diverging"].any()
    assert (
        first["posterior"]
        .to_dataset()
        .equals(result["posterior"].to_dataset().isel(draw=slice(1000)))
    )
    assert_follows(result["posterior"]["top"], stats.pareto(14, scale=0.9))


@pytest.mark.filterwarnings("ignore::likelihood_engine.ConvergenceWarning")
def test_a_list_that_is_given_is_kept_even_if_it_is_empty():
    assert edges_of(le.sample(with_hard_edge(), hard_edges=[], draws=10, **OPTIONS)) == []


@pytest.mark.parametrize("x64", [True, False])
def test_many_small_steps_are_an_edge_but_a_narrow_bump_a_kink_and_a_soft_wall_are_not(x64):
    def density(p):
        steps = jnp.log(jnp.sum(np.linspace(-3, 3, 5000) < p["steps"]) + 1.0)
        bump = 3 * jnp.exp(-0.5 * ((p["bump"] - 0.37) / 0.02) ** 2)
        soft = jnp.where(p["soft"] < 0.9, 6 * jnp.log(jnp.abs(0.9 - p["soft"])), -jnp.inf)
        return 5 * steps + bump - jnp.abs(p["kink"] - 0.3) + soft + norm.logpdf(p["plain"])

    names = ["steps", "bump", "kink", "soft", "plain"]
    with jax.enable_x64(x64):
        posterior = of_function(
            density, dict.fromkeys(names, dist.Normal()), dict.fromkeys(names, 0.0)
        )
        points = np.zeros((2, 5), jnp.result_type(float))
        search = EdgeSearch(density_of(posterior), points, np.ones(5), not x64, True)
        assert list(filter(search.has_an_edge, names)) == ["steps"]
