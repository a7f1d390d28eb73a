"""What must hold for every version of flowMC that can be installed beside this package."""

import importlib.metadata
import inspect

import jax
import jax.numpy as jnp
import pytest
from flowMC.resource_strategy_bundle.RQSpline_MALA import RQSpline_MALA_Bundle
from flowMC.Sampler import Sampler
from problems import assert_normal_mean, normal_mean

import likelihood_engine as le


@pytest.mark.slow
def test_its_own_sampler_takes_the_posterior(tmp_path):
    posterior, key = normal_mean(), jax.random.PRNGKey(0)
    loops = {
        "n_local_steps": 100,
        "n_global_steps": 5,
        "n_training_loops": 1,
        "n_production_loops": 2,
    }
    flow = {"n_epochs": 1, "rq_spline_hidden_units": [4], "rq_spline_n_layers": 1, "batch_size": 64}
    bundle = RQSpline_MALA_Bundle(
        key, 8, 1, posterior.logpdf, mala_step_size=0.4, n_max_examples=128, **loops, **flow
    )
    quiet = {"outdir": str(tmp_path), "checkpoint_interval": 0}
    quiet = quiet if "checkpoint_interval" in inspect.signature(Sampler.__init__).parameters else {}
    sampler = Sampler(n_dim=1, n_chains=8, rng_key=key, resource_strategy_bundles=bundle, **quiet)
    sampler.sample(jnp.linspace(0.0, 2.0, 8)[:, None], posterior.data)
    assert_normal_mean(sampler.resources["positions_production"].data)


def test_our_loop_names_the_version_that_it_needs(monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "0.4.5" if name == "flowMC" else version(name)
    )
    with pytest.raises(ImportError, match=r"needs flowMC from 0\.6\.4.*this has 0\.4\.5"):
        le.sample(normal_mean(), sampler="flowmc", key=jax.random.key(0))
