"""Sharded population likelihoods in JAX that survive any outside transformation."""

import importlib
import os
from typing import TYPE_CHECKING, Any

import jax

from ._cluster import initialize_cluster
from ._data import Events, Injections, Rows
from ._data.params import stack, unstack
from ._likelihood import Diagnostics, Likelihood

if TYPE_CHECKING:
    from . import analysis, gw, io
    from ._cli.problem import load
    from ._inference.diagnostics import ConvergenceWarning
    from ._inference.evidence import Evidence, evidence
    from ._inference.mcmc.flowmc import FlowMC
    from ._inference.mcmc.hmc import HMC
    from ._inference.mcmc.nuts import NUTS
    from ._inference.run import sample
    from ._inference.smc.sampler import SMC
    from ._posterior import Maximum, Posterior, maximise

# A caller's own jit and grad round their arguments before a likelihood sees them, so float64 can
# only be had for the whole program. JAX's default, float32, cannot hold a Julian date.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

__version__ = "0.3.0"
__all__ = [
    "HMC",
    "NUTS",
    "SMC",
    "ConvergenceWarning",
    "Diagnostics",
    "Events",
    "Evidence",
    "FlowMC",
    "Injections",
    "Likelihood",
    "Maximum",
    "Posterior",
    "Rows",
    "analysis",
    "evidence",
    "gw",
    "initialize_cluster",
    "io",
    "load",
    "maximise",
    "sample",
    "stack",
    "unstack",
]

# Loaded on first use, so that importing the package loads no sampler or plotting library.
_LAZY_NAMES = {
    "FlowMC": "._inference.mcmc.flowmc",
    "HMC": "._inference.mcmc.hmc",
    "NUTS": "._inference.mcmc.nuts",
    "SMC": "._inference.smc.sampler",
    "ConvergenceWarning": "._inference.diagnostics",
    "Evidence": "._inference.evidence",
    "Maximum": "._posterior",
    "Posterior": "._posterior",
    "evidence": "._inference.evidence",
    "load": "._cli.problem",
    "maximise": "._posterior",
    "sample": "._inference.run",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(_LAZY_NAMES[name], __name__), name)
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
