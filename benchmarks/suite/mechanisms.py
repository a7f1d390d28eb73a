"""The samplers' mechanisms: how to switch each off, and some problems where it acts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from likelihood_engine._inference.smc.sampler import ParticleSampler

Switch = Callable[[], contextlib.AbstractContextManager[Any]]


class Mechanism(NamedTuple):
    name: str
    sampler: str
    problems: list[str]
    off: Switch
    setting: str = ""
    """The name of the ``conditions``."""
    conditions: Switch = contextlib.nullcontext
    """What holds both with the mechanism and without it."""


def _retuned(stage: str, **changes: Any) -> Switch:
    def switch() -> Any:
        tuning = ParticleSampler.tuning
        changed = {stage: dataclasses.replace(getattr(tuning, stage), **changes)}
        return mock.patch.object(ParticleSampler, "tuning", dataclasses.replace(tuning, **changed))

    return switch


def _replaced(name: str, replacement: Any) -> Switch:
    return functools.partial(mock.patch, f"likelihood_engine.{name}", replacement)


def _first(argument: Any, *_: Any) -> Any:
    return argument


_CURVED = ["hard/ridges", "hard/funnel", "hard/schools", "generated/hierarchy-0.1"]
_MODES = [
    "hard/modes",
    "hard/egg_box",
    "generated/mixture-0.0",
    "generated/mixture-0.1",
    "generated/mixture-0.2",
    "generated/mixture-0.3",
    "generated/regimes-0.0",
]
_SUBSETS = ["populations/tapered", "populations/selected_power_law", "populations/two_peaks"]
_TAILS = ["generated/heavy_tails-0.0", "generated/heavy_tails-0.1"]
_SHORT_SEARCH = "a short search", _retuned("search", most_starts=4, most_screened=0)
"""As where calls are costly. It also spares the time of a search that other mechanisms ignore."""
_SMC = "_inference.smc."
_TEMPERING = _SMC + "tempering."


MECHANISMS = [
    Mechanism("the flow", "smc", _CURVED, _retuned("adaptation", uses_flow=False), *_SHORT_SEARCH),
    Mechanism(
        "the triangular map",
        "smc",
        _CURVED,
        _retuned("adaptation", uses_triangular_map=False),
        *_SHORT_SEARCH,
    ),
    Mechanism(
        "its refinement",
        "smc",
        _CURVED,
        _retuned("adaptation", refines_the_map=False),
        *_SHORT_SEARCH,
    ),
    Mechanism(
        "the probe chains",
        "smc",
        _CURVED,
        _retuned("adaptation", uses_probes=False),
        *_SHORT_SEARCH,
    ),
    Mechanism(
        "the raking", "smc", _SUBSETS, _replaced("_likelihood.coreset._tilt", lambda parts: 1.0)
    ),
    Mechanism(
        "more particles for small components",
        "smc",
        _MODES,
        _replaced(_TEMPERING + "Tempering._evened", lambda _, mixture: mixture),
        *_SHORT_SEARCH,
    ),
    Mechanism(
        "components for missed modes",
        "smc",
        _MODES,
        _replaced(_TEMPERING + "with_missed_modes", _first),
        *_SHORT_SEARCH,
    ),
    Mechanism(
        "fitted degrees of freedom",
        "smc",
        _TAILS,
        _replaced("_inference.proposals.fitting._FEWER_DEGREES", ()),
        *_SHORT_SEARCH,
    ),
]
