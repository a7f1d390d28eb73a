"""What a result says of each selection: the rate, and where the injections fall short."""

import json
from typing import Any, NamedTuple

import numpy as np

from .. import _distributed
from .._likelihood import Core, chosen_sets, compile_populations, rate_scale, shortfalls
from .._posterior import Density
from .._store.result import data_sets_in
from .._store.states import Arrays

_DRAWS_FOR_THE_REACH = 64


class Selections(NamedTuple):
    rates: Arrays
    """Draws of each rate that is marginalised, by the name of its variable."""
    meanings: dict[str, dict[str, str]]
    """Those variables' attributes."""
    attrs: dict[str, Any]


def compile_selections(density: Density) -> list[Any]:
    """Begin on the programs that ``selections_of`` needs. All processes call it together."""
    cores = [core for core in density.likelihood.cores if core.formula.has_injections]
    return [compile_populations(x.weigher(-1), x.host.example) for x in cores]


def selections_of(
    density: Density, values: Arrays, stats: Arrays, random: np.random.Generator
) -> Selections:
    """From the parameters and the statistics of all draws. All processes call it together."""
    selections = Selections({}, {}, {})
    concerns = []
    product = density.likelihood
    for data_set, core in zip(data_sets_in(product.settings()), product.cores):
        if not core.formula.has_selection:
            continue
        sets = density.sets_of(core, values)
        log_xi = stats[data_set.variable("log_selection")]
        some = np.unique(np.linspace(0, len(log_xi) - 1, _DRAWS_FOR_THE_REACH).astype(int))
        for each in shortfalls(core, chosen_sets(sets, some), log_xi[some]):
            concerns.append(data_set.about(f"{each} {each.remedy}"))
        # With an event_term, the number of events that are of the population is not known.
        if not (core.formula.poisson or core.formula.event_term):
            is_taken = data_set.variable("rate") in values
            name = data_set.variable("marginalised_rate" if is_taken else "rate")
            scale, meaning = rate_scale(core, sets)
            selections.rates[name] = _distributed.from_leader(
                scale * _factors(core, log_xi, random)
            )
            selections.meanings[name] = _distributed.gather(meaning)[0]
    if any(core.formula.has_injections for core in product.cores):
        selections.attrs["beyond_the_injections"] = _distributed.gather(json.dumps(concerns))[0]
    return selections


def _factors(core: Core, log_xi: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draws of the factor that turns the model into a density of sources, under a 1/R prior."""
    injections = core.catalogue.injections
    exposure = np.exp(log_xi.astype(np.float64)) * (injections.time if injections else 1)
    return random.gamma(core.formula.events, size=len(log_xi)) / exposure
