"""The samplers' own, unmodified interfaces."""

import blackjax
import flowMC.resource_strategy_bundle.RQSpline_HMC as hmc
import flowMC.resource_strategy_bundle.RQSpline_MALA as mala
import flowMC.resource_strategy_bundle.RQSpline_MALA_PT as tempering
import jax
import jax.numpy as jnp
import numpyro
import pytest
from flowMC.Sampler import Sampler
from numpyro.infer import MCMC, NUTS
from oracle import mesh
from problems import assert_normal_mean, normal_mean

KEY = jax.random.key(0)
START = jnp.linspace(0.0, 2.0, 8)[:, None]


@pytest.fixture(scope="module")
def posterior():
    return normal_mean(mesh=mesh(2))


@pytest.mark.parametrize(
    ("bundle", "options"),
    [
        (mala.RQSpline_MALA_Bundle, {"mala_step_size": 0.4}),
        (hmc.RQSpline_HMC_Bundle, {"hmc_step_size": 0.15, "hmc_n_leapfrog": 3}),
        (tempering.RQSpline_MALA_PT_Bundle, {"mala_step_size": 0.4, "n_temperatures": 2}),
    ],
)
@pytest.mark.slow
def test_flowmc_bundles(posterior, bundle, options, tmp_path):
    loops = {
        "n_local_steps": 40,
        "n_global_steps": 5,
        "n_training_loops": 1,
        "n_production_loops": 3,
    }
    flow = {"n_epochs": 1, "rq_spline_hidden_units": [4], "rq_spline_n_layers": 1, "batch_size": 64}
    resources = bundle(KEY, 8, 1, posterior.logpdf, n_max_examples=128, **loops, **flow, **options)
    sampler = Sampler(
        n_dim=1,
        n_chains=8,
        rng_key=KEY,
        resource_strategy_bundles=resources,
        outdir=str(tmp_path),
        checkpoint_interval=0,
    )
    sampler.sample(START, posterior.data)
    assert_normal_mean(sampler.resources["positions_production"].data)


def run(kernel, **options):
    chains = MCMC(
        kernel,
        num_warmup=100,
        num_samples=300,
        num_chains=4,
        chain_method="vectorized",
        progress_bar=False,
    )
    chains.run(KEY, **options)
    return chains.get_samples()


def test_numpyro_potential_fn(posterior):
    assert_normal_mean(run(NUTS(potential_fn=posterior.potential_fn), init_params=START[:4]))


@pytest.mark.slow
def test_numpyro_factor(posterior):
    def model():
        mu = numpyro.sample("mu", numpyro.distributions.Normal(0.0, 2.0))
        numpyro.factor("events", posterior.likelihood({"mu": mu}))

    assert_normal_mean(run(NUTS(model))["mu"])


def test_blackjax(posterior):
    kernel = blackjax.nuts(lambda x: -posterior.potential_fn(x), 0.2, jnp.ones(1))

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, state.position

    chain = jax.jit(lambda x: jax.lax.scan(step, kernel.init(x), jax.random.split(KEY, 1000))[1])
    assert_normal_mean(chain(START[3]))
