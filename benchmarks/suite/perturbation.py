"""Every number of the samplers moved at once, to show whether any of them is finely tuned."""

import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

from likelihood_engine._inference.mcmc.sampler import ChainSampler
from likelihood_engine._inference.smc.sampler import ParticleSampler

_LARGEST_FACTOR = 1.5
_MODULES = r"likelihood_engine\._inference\.(mcmc|smc|proposals|covariance|memory|weights)\b"
_NOT_CHOSEN = {
    "MOST_COORDINATES",
    "_ABOVE_ANY_ENERGY",
    "_ABSURD",
    "_FAR",
    "_HALTON_BITS",
    "_ITS_SLOPE",
    "_MEAN_LOG_SIZE",
}
"""These follow from the mathematics, from a float's range or from the manual."""


def _modules() -> list[ModuleType]:
    return [module for name, module in sorted(sys.modules.items()) if re.match(_MODULES, name)]


def constants() -> list[tuple[ModuleType, str]]:
    """Each module's own named numbers, and not those that it imports or derives."""
    return [
        (module, name)
        for module in _modules()
        for name in re.findall(r"(?m)^([A-Z_]+) = \d[\d.e*_-]*$", inspect.getsource(module))
        if name not in _NOT_CHOSEN
    ]


def _moved(value: Any, random: np.random.Generator) -> Any:
    """By a random factor. A share stays below 1, and a factor just above 1 stays above it."""
    if dataclasses.is_dataclass(value):
        fields = {name: _moved(field, random) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)
    factor = _LARGEST_FACTOR ** random.uniform(-1, 1)
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return round(value * factor)
    if value < 1:
        odds = factor * value / (1 - value)
        return odds / (1 + odds)
    return value**factor if value < 2 else value * factor


@contextlib.contextmanager
def perturbed(random: np.random.Generator) -> Iterator[None]:
    """Enter it before anything is compiled, as a compiled program keeps its numbers."""
    with contextlib.ExitStack() as stack:
        for home, name in constants():
            value = getattr(home, name)
            moved = _moved(value, random)
            users = [home] if name.startswith("_") else _modules()
            for module in users:
                if getattr(module, name, None) is value:
                    stack.enter_context(mock.patch.object(module, name, moved))
        for sampler in (ChainSampler, ParticleSampler):
            moved = _moved(sampler.tuning, random)
            stack.enter_context(mock.patch.object(sampler, "tuning", moved))
        yield
