"""The one table from a sampler's name to the sampler."""

from typing import Any

from .._messages import choices
from .mcmc.flowmc import FlowMC
from .mcmc.hmc import HMC
from .mcmc.nuts import NUTS
from .mcmc.sampler import FlowSampler, HmcSampler, NutsSampler
from .protocol import Sampler
from .smc.sampler import SMC, ParticleSampler

Settings = SMC | NUTS | HMC | FlowMC
SAMPLERS: dict[str, type[Sampler[Any]]] = {
    "nuts": NutsSampler,
    "hmc": HmcSampler,
    "flowmc": FlowSampler,
    "smc": ParticleSampler,
}


def sampler_for(given: str | Settings) -> tuple[type[Sampler[Any]], Any]:
    """The sampler and its settings, from its name or from those settings."""
    for name, kind in SAMPLERS.items():
        if isinstance(given, kind.settings_type):
            return kind, given
        if isinstance(given, str) and given == name:
            return kind, kind.settings_type()
    raise ValueError(f"There is no sampler {given!r}. {choices(given, SAMPLERS)}")
