import gc
import importlib.util
import os
import pathlib
import subprocess
import sys

import jax
import pytest

# The tests' time goes into tracing and compiling, not into running.
QUICK_COMPILING = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILING)
# Otherwise the first worker to start would take most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The commands would otherwise fill the user's own cache, and tests would depend on one another.
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
gc.set_threshold(100_000, 50, 50)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_x64", True)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """ArviZ writes a file at its first import of a day, and two workers would race for that."""
    if importlib.util.find_spec("arviz"):
        subprocess.run([sys.executable, "-c", "import arviz"], check=True, capture_output=True)


@pytest.fixture(scope="session", autouse=True)
def quick_particles():
    """The search for modes is short, and the flow's training is optimised."""
    from likelihood_engine._inference.proposals import flow_fit
    from likelihood_engine._inference.smc.sampler import ParticleSampler
    from likelihood_engine._inference.smc.tuning import SearchTuning, Tuning
    from likelihood_engine._posterior import density

    options = {"xla_backend_optimization_level": 1}
    flow_fit._epoch = jax.jit(flow_fit._epoch.__wrapped__, compiler_options=options)
    density._LARGEST_BATCH = 1024  # Unoptimised, the padding of a larger one would take long.
    ParticleSampler.tuning = Tuning(SearchTuning(most_starts=32, most_screened=0))


@pytest.fixture
def whole_search(monkeypatch):
    from likelihood_engine._inference.smc.tuning import Tuning

    monkeypatch.setattr("likelihood_engine._inference.smc.sampler.ParticleSampler.tuning", Tuning())


@pytest.fixture
def long_chains(monkeypatch):
    """For the few tests whose time goes into running chains, their program is optimised."""
    from likelihood_engine._inference.mcmc import evaluator

    options = {"xla_backend_optimization_level": 1}
    optimised = jax.jit(evaluator.advance.__wrapped__, static_argnums=0, compiler_options=options)
    monkeypatch.setattr(evaluator, "advance", optimised)


@pytest.fixture
def any_subset(monkeypatch):
    """A subset is made however cheap the calls are."""
    monkeypatch.setattr("likelihood_engine._posterior.surrogate._WORTH_A_SUBSET", 0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_only") and jax.default_backend() != "cpu":
        pytest.skip("this needs the eight virtual CPU devices: set JAX_PLATFORMS=cpu")


@pytest.fixture(params=["compiled", pytest.param("portable", marks=pytest.mark.slow)])
def kernel(request):
    return request.param


@pytest.fixture(scope="session")
def real_data():
    beside = pathlib.Path(__file__).parents[2] / "shared" / "data"
    folder = pathlib.Path(os.environ.get("LIKELIHOOD_ENGINE_DATA", beside))
    if not folder.is_dir():
        pytest.skip("the public data is absent: point LIKELIHOOD_ENGINE_DATA at it")
    return folder
