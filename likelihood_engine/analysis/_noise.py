"""What a posterior loses to the noise of its samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._arguments import whole_number
from .._inference.noise import DRAWS, MonteCarloError
from .._likelihood import Likelihood, Noise, core_of, has_samples, noise_of
from .._store.result import data_sets_of
from ._draws import NotApplicable, data_sets_of_likelihood, parameter_draws

Likelihoods = Likelihood | Mapping[str, Likelihood]


def monte_carlo_error(
    likelihood: Likelihoods, result: xr.DataTree, *, draws: int = DRAWS
) -> MonteCarloError:
    """The information that the posterior loses to finite samples, and the noise of its evidence.

    ``likelihood`` is ``posterior.likelihood``, which in a joint analysis is a dict of them.
    """
    noises = noises_of(likelihood, result, whole_number(draws, "draws", 2))
    return MonteCarloError.of(noises or {"": Noise.none(draws)})


def by_data_set(likelihood: Likelihoods | None, result: xr.DataTree) -> Mapping[str, Any]:
    """``posterior.likelihood`` or a part of it, under the names that the result has for them."""
    named: dict[str, Likelihood] = {}
    given = likelihood.values() if isinstance(likelihood, Mapping) else [likelihood]
    for one in (x for x in given if x is not None):
        # Two parts of a joint analysis may be the very same likelihood.
        free = [x.name for x in data_sets_of_likelihood(one, result) if x.name not in named]
        named |= dict.fromkeys(free[:1], one)
    return named


def noises_of(likelihood: Likelihoods, result: xr.DataTree, draws: int = DRAWS) -> dict[str, Noise]:
    named = by_data_set(likelihood, result)
    if set(named) != (names := {data_set.name for data_set in data_sets_of(result)}):
        raise ValueError(
            f"The result has the likelihoods {sorted(names)}. Give posterior.likelihood."
        )
    return {x.name: _noise(named[x.name], result, draws) for x in data_sets_of(result)}


def _noise(likelihood: Likelihood, result: xr.DataTree, draws: int) -> Noise:
    core = core_of(likelihood)
    # by_data_set has already checked that the result is of this likelihood.
    sets = parameter_draws(likelihood, result, draws, other_likelihood=True)
    if (count := len(sets.reals)) < 2:
        raise NotApplicable("The Monte Carlo error needs two draws or more.")
    if core.has_rows and core.formula.selection_function is None:
        return Noise.none(count)
    d = core.diagnostics(sets)
    if core.formula.selection_function is not None and np.any(d.selection_variance):
        raise NotApplicable(
            "There is no Monte Carlo error, as a selection function gives only its variance at "
            "each draw, and not how much of that the draws share. Give Injections."
        )
    return noise_of(core, sets, d) if has_samples(core) else Noise.none(count)
