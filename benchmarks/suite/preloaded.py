"""The imports that every run's process inherits. None of them starts JAX's devices."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import likelihood_engine._inference.run
import likelihood_engine.analysis  # noqa: F401

from . import jobs  # noqa: F401
