"""The samplers' mechanisms: how to switch each off, and some problems where it acts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from likelihood_engine._inference.mcmc.sampler import ChainSampler
from likelihood_engine._inference.proposals.mixture import most_degrees
from likelihood_engine._inference.smc.sampler import ParticleSampler
from likelihood_engine._posterior import centring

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


def retuned(stage: str, **changes: Any) -> contextlib.AbstractContextManager[Any]:
    """``stage`` is ``"warm_up"``, or one of the particle sampler's."""
    if stage == "warm_up":
        changed = dataclasses.replace(ChainSampler.tuning, **changes)
        return mock.patch.object(ChainSampler, "tuning", changed)
    tuning = ParticleSampler.tuning
    settings = dataclasses.replace(getattr(tuning, stage), **changes)
    changed = dataclasses.replace(tuning, **{stage: settings})
    return mock.patch.object(ParticleSampler, "tuning", changed)


def _retuned(stage: str, **changes: Any) -> Switch:
    return functools.partial(retuned, stage, **changes)


def _replaced(name: str, replacement: Any) -> Switch:
    return functools.partial(mock.patch, f"likelihood_engine.{name}", replacement)


def _first(argument: Any, *_: Any) -> Any:
    return argument


def _lightest_tails(members: np.ndarray, distances: np.ndarray, size: int) -> np.ndarray:
    return np.full(members.shape[1], most_degrees(size))


def _named(family: str, names: str) -> list[str]:
    return [f"{family}/{name}" for name in names.split()]


_CURVED = [*_named("hard", "ridges funnel schools"), "generated/hierarchy-0.1"]
_FOR_THE_FLOW = ["generated/hierarchy-0.1", "large/gwtc3"]
_WITH_SUBSETS = [*_named("populations", "unresolved cut small_second_mode"), "large/gwtc3"]
_MIXTURES = _named("generated", "mixture-0.0 mixture-0.1 mixture-0.2 mixture-0.3")
_MODES = [*_named("hard", "modes egg_box"), *_MIXTURES, "generated/regimes-0.0"]
_TAILS = _named("generated", "heavy_tails-0.0 heavy_tails-0.1")
_ORDINARY = [*_named("posteriordb", "eight_schools kidiq mesquite seeds"), "generated/bounds-0.0"]
_LONG_PATHS = [*_named("posteriordb", "gp_pois_regr seeds"), "generated/heavy_tails-0.2"]
_HIERARCHIES = [*_named("generated", "hierarchy-0.0 hierarchy-0.2"), "posteriordb/seeds"]
_FIELDS = _named("large", "groups walk field")
_LARGE = ["large/ridges", *_FIELDS]

_SHORT_SEARCH = "a short search", _retuned("search", most_starts=4, most_screened=0)
"""As where calls are costly. It also spares the time of a search that other mechanisms ignore."""
_NO_LONGER_STEPS = _replaced("_inference.mcmc.geometry.with_longer_steps", _first)
_NO_SHORTER_STEPS = _retuned("warm_up", heeds_divergences=False)
_NO_JUMPS = _replaced("_inference.mcmc.crank_nicolson._SHORT_TRAJECTORY", float("inf"))


@contextlib.contextmanager
def _without_waves() -> Iterator[None]:
    """They are part of compiled programs, so those are made anew on the way in and out."""
    jax.clear_caches()
    with mock.patch.multiple(centring, _to_waves=_first, _from_waves=_first):
        yield
    jax.clear_caches()


def _of_particles(name: str, problems: list[str], off: Switch) -> Mechanism:
    return Mechanism(name, "smc", problems, off, *_SHORT_SEARCH)


def _of_chains(name: str, problems: list[str], off: Switch) -> Mechanism:
    return Mechanism(name, "nuts", problems, off)


MECHANISMS = [
    _of_particles(
        "the climbs to maxima",
        _named("hard", "core_in_a_halo narrow_half"),
        _retuned("search", most_starts=0),
    ),
    Mechanism("the screening", "smc", ["hard/modes"], _retuned("search", most_screened=0)),
    _of_particles(
        "tempering from a maximum",
        ["generated/linear-0.3"],
        _retuned("search", most_information=float("inf")),
    ),
    _of_particles("the flow", _CURVED, _retuned("adaptation", uses_flow=False)),
    _of_particles(
        "its wider base",
        _FOR_THE_FLOW,
        _replaced("_inference.smc.adaptation._breadth", lambda *_: 0.0),
    ),
    _of_particles(
        "its extra training on underrated points",
        _FOR_THE_FLOW,
        _replaced("_inference.smc.adaptation._priorities", np.ones_like),
    ),
    _of_particles("the triangular map", _CURVED, _retuned("adaptation", uses_triangular_map=False)),
    _of_particles("its refinement", _CURVED, _retuned("adaptation", refines_the_map=False)),
    _of_particles(
        "its attention to a neck",
        _CURVED[1:],
        _replaced("_inference.proposals.refinement._IN_THE_NECK", 1.0),
    ),
    _of_particles(
        "the defensive mixture",
        [*_CURVED[:3], "hard/egg_box", "generated/mixture-0.0"],
        _replaced("_inference.smc.adaptation.DEFENSIVE_SHARE", 1e-12),
    ),
    _of_particles("the probe chains", _CURVED, _retuned("adaptation", uses_probes=False)),
    _of_particles(
        "more particles for small components",
        _MODES,
        _replaced("_inference.smc.tempering.Tempering._evened", lambda _, mixture: mixture),
    ),
    _of_particles(
        "components for missed modes",
        _MODES,
        _replaced("_inference.smc.tempering.with_missed_modes", _first),
    ),
    _of_particles(
        "fitted degrees of freedom",
        _TAILS,
        _replaced("_inference.proposals.em._degrees_of_freedom", _lightest_tails),
    ),
    Mechanism(
        "the raking",
        "smc",
        ["large/gwtc3"],
        _replaced("_likelihood.coreset._tilt", lambda _: 1.0),
    ),
    _of_particles(
        "the correction of a subset's bias",
        _WITH_SUBSETS,
        _replaced("_likelihood.coreset.log_bias", lambda *_: np.array(np.inf)),
    ),
    _of_chains("the early end of the warm-up", _ORDINARY, _retuned("warm_up", ends_early=False)),
    _of_chains("short early trajectories", _ORDINARY, _retuned("warm_up", cuts_trajectories=False)),
    _of_chains("shorter steps after divergences", ["posteriordb/gp_pois_regr"], _NO_SHORTER_STEPS),
    _of_chains("Crank-Nicolson steps", [*_LONG_PATHS, "large/walls"], _NO_JUMPS),
    # Under a variance limit, divergences never bring on shorter steps.
    Mechanism(
        "the same at a variance limit's walls",
        "nuts",
        ["large/walls"],
        _NO_JUMPS,
        "no shorter steps",
        _NO_SHORTER_STEPS,
    ),
    _of_chains(
        "Metropolis steps at hard edges",
        ["large/edge"],
        _replaced("_posterior.edges._MOST_EDGES", 0),
    ),
    _of_chains("the start from the curvature", _LARGE, _retuned("warm_up", uses_curvature=False)),
    _of_chains(
        "the rules for a normal posterior",
        _LARGE[:3],
        _retuned("warm_up", has_rules_for_a_normal=False),
    ),
    _of_chains(
        "corrections of a fair mass matrix",
        _LARGE,
        _replaced("_inference.mcmc.mass_matrix_fit._FAIR_FIT", 0),
    ),
    _of_chains("longer steps in a prior's width", _FIELDS, _NO_LONGER_STEPS),
    Mechanism("the same under HMC", "hmc", ["large/vague_groups"], _NO_LONGER_STEPS),
    _of_chains(
        "the fit of the centring",
        [*_HIERARCHIES, "large/groups"],
        _replaced("_posterior.centring.Centring.refitted", _first),
    ),
    _of_chains(
        "its least precision",
        [*_HIERARCHIES, "large/field"],
        _replaced("_posterior.centring._LEAST_PRECISION", 1e-9),
    ),
    _of_chains(
        "its fallback to the non-centred form",
        _FIELDS,
        _replaced("_inference.mcmc.geometry._CLEARLY_LESS", 0),
    ),
    _of_chains("a random walk's waves", ["large/walk"], _without_waves),
]
