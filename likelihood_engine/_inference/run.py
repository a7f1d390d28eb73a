"""``sample``, and the one loop that runs every sampler."""

import concurrent.futures
import dataclasses
import json
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from .. import _distributed
from .._arguments import whole_number
from .._data.params import Params
from .._messages import listing
from .._posterior import (
    Density,
    Hint,
    Posterior,
    density_of,
    earlier_draws,
    given_starts,
    key_numbers,
    require_agreement_at,
    require_no_fault_beside,
    require_no_fault_in_the_prior,
    shared_names,
    usable_draws,
)
from .._progress import showing_progress
from .._store.checkpoint import facts_of_the_data
from .._store.run import StoredRun, stored_run
from . import keys
from .axes import axes_of
from .diagnostics import ConvergenceWarning, concerns, summarise
from .interrupts import deferred_signals, stop_for
from .protocol import Request, Sampler, State
from .result import build_result, require_storable_names
from .samplers import Settings, sampler_for
from .selection import compile_selections


def sample(
    posterior: Posterior,
    *,
    sampler: str | Settings = "nuts",
    key: jax.Array,
    chains: int = 4,
    draws: int = 1000,
    hard_edges: Sequence[str] | None = None,
    initial: Params | xr.DataTree | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    attrs: Mapping[str, str] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> xr.DataTree:
    """Draw from a posterior, and return the chains in ArviZ's layout.

    Args:
        sampler: ``"nuts"``, ``"hmc"``, ``"flowmc"``, ``"smc"``, or the settings of one of them.
        key: A JAX random key. The same key on the same mesh of CPUs gives the same draws.
        chains: The number of chains.
        draws: Draws kept from each chain, after the warm-up. The particle sampler goes on until
            they are nearly independent, so ``chains * draws`` is the effective size asked of it.
        hard_edges: Parameters that move an edge of the model's support. A gradient cannot see
            samples cross it, so they get Metropolis steps. Without this list they are searched for.
        initial: An earlier result, of a posterior that shares some or all of its parameters. The
            samplers of chains also take parameters, or a batch of them, to start from.
        output: A folder for ``checkpoint.npz`` and ``posterior.nc``. The same call then resumes,
            and more ``draws`` extend the run. Without it nothing is written.
        overwrite: Start again, and replace what ``output`` holds.
        checkpoint_seconds: The time between checkpoints.
        progress: Whether to show a progress bar.
        attrs: Text to store with the result.
        coords: The labels along each named axis, as in ArviZ. Columns of labels supply their own.
        dims: The names of each parameter's axes. Plates and columns of labels supply their own.
    """
    with _distributed.failing_together():
        density = density_of(posterior)
        kind, settings = sampler_for(sampler)
        require_storable_names(density)
        axes = axes_of(posterior, coords, dims)
        edges = density.prior.coordinates_of_edges(() if hard_edges is None else hard_edges)
        chosen = kind(density, settings, edges if kind.uses_hard_edges else ())
        chains = whole_number(chains, "chains", 1)
        draws = whole_number(draws, "draws", 1)
        if not checkpoint_seconds >= 0:
            raise ValueError(f"checkpoint_seconds is {checkpoint_seconds}. Give zero or more.")
        earlier = _result_in(initial, density)
        is_a_result = earlier is not None
        # Given starts are part of what a stored run is, so that it cannot go on under others.
        identifies = initial is not None and kind.has_starts and not isinstance(initial, Hint)
        asked = _asked(chosen, key, chains, identifies)
        if kind.uses_hard_edges:
            asked["seeks_edges"] = hard_edges is None
        start_key, tuning_key, step_key, for_rate = keys.split(key, 4)
        starts = None if initial is None or is_a_result else given_starts(density, initial, chains)
        request = Request(
            chains, draws, starts, start_key, tuning_key, step_key, hard_edges is None
        )
    others = {"draws": draws, "prior": density.fingerprint, "overwrite": overwrite}
    others["has a result as initial"] = is_a_result
    _distributed.require_agreement(asked | others | {"has_output": bool(output)})
    facts = {name: x for name, x in asked.items() if name not in kind.limits}
    if earlier is not None:
        request = _from_a_result(chosen, request, earlier)
    starts = request.initial if identifies else None
    with (
        showing_progress(progress),
        stored_run(output, overwrite, chosen.density, facts, starts, draws) as stored,
    ):
        show = progress and _distributed.is_leader()
        state, seconds = _run(chosen, request, stored, checkpoint_seconds, show)
        drawn = chosen.finish(state, request)
        points = drawn.position.reshape(chains * draws, -1)
        lp = drawn.stats["lp"].ravel()
        require_agreement_at(posterior, points[-1:])
        require_no_fault_beside(chosen.density, points, lp, _for_faults(request))
        density.require_enough_digits(drawn.position[-1, 0])
        described = json.dumps(asked | density.likelihood.settings())
        notes = {**(attrs or {}), "settings": described, "sampling_time": seconds}
        notes["data"] = json.dumps(
            facts_of_the_data(stored.facts if stored else density.likelihood.facts())
        )
        store = stored.finish if stored else None
        result = build_result(chosen.density, drawn, key_numbers(for_rate), notes, axes, store)
    for concern in (
        concerns(result, summarise(result, screened=True)) if _distributed.is_leader() else ()
    ):
        warnings.warn(concern, ConvergenceWarning, stacklevel=2)
    return result


def _result_in(initial: Params | xr.DataTree | Hint | None, density: Density) -> xr.DataTree | None:
    if isinstance(initial, Hint):
        return initial.result
    if not isinstance(initial, xr.DataTree):
        return None
    if not shared_names(density.prior, initial):
        raise ValueError(
            f"initial has no draws of {listing(density.prior.places)}. Give a result that shares "
            "a parameter with this posterior, or leave it out."
        )
    return initial


def _from_a_result(sampler: Sampler[Any], request: Request, result: xr.DataTree) -> Request:
    random = np.random.default_rng([*key_numbers(request.start_key), 2])
    earlier = earlier_draws(sampler.density, result, random)
    if not len(earlier.x):
        return request
    if not sampler.has_starts:
        return request._replace(earlier=earlier)
    starts = usable_draws(sampler.density, earlier, request.chains)
    return request._replace(initial=starts, earlier=earlier) if len(starts) else request


def _for_faults(request: Request) -> np.random.Generator:
    return np.random.default_rng([*key_numbers(request.start_key), 1])


def _asked(sampler: Sampler[Any], key: jax.Array, chains: int, has_initial: bool) -> dict[str, Any]:
    prior = sampler.density.prior
    return {
        "sampler": type(sampler.settings).__name__,
        **dataclasses.asdict(sampler.settings),
        "seed": key_numbers(key),
        "chains": chains,
        "hard_edges": prior.names_at(sampler.hard_edges),
        "sampled": list(prior.places),
        "has_initial": has_initial,
    }


def _run(
    sampler: Sampler[State], request: Request, stored: StoredRun | None, interval: float, show: bool
) -> tuple[State, float]:
    """The finished state, and the seconds of all its steps. It is saved at that ``interval``."""
    with tqdm(desc="compiling", disable=not show, unit=sampler.unit, miniters=0) as bar:
        state: Any = stored and stored.resume(sampler.schema, sampler.state_type, sampler.visited)
        if state is None:
            state, points = sampler.init(request)
            if stored:
                stored.begin(points)
        require_no_fault_in_the_prior(sampler.density, _for_faults(request))
        compiling = compile_selections(sampler.density)  # The result needs them.
        state, seconds = _steps(sampler, request, state, stored, interval, bar)
    concurrent.futures.wait(compiling)
    return state, seconds


def _steps(
    sampler: Sampler[State],
    request: Request,
    state: State,
    stored: StoredRun | None,
    interval: float,
    bar: tqdm,
) -> tuple[State, float]:
    progress = sampler.progress(state, request)
    seconds = stored.seconds if stored else 0.0
    if stored and stored.notice and not progress.is_finished and _distributed.is_leader():
        warnings.warn(stored.notice, stacklevel=4)
    bar.reset(progress.total)
    bar.n = bar.initial = bar.last_print_n = progress.done
    with deferred_signals(stored is not None) as signals:
        saved = time.monotonic()
        while not progress.is_finished:
            began = time.monotonic()
            state = sampler.step(state, request)
            progress = sampler.progress(state, request)
            seconds += time.monotonic() - began
            bar.set_description(progress.label, refresh=False)
            bar.total = progress.total
            bar.update(progress.done - bar.n)
            if stored:
                # Clocks and signals differ between processes, and their decisions must not.
                votes = _distributed.gather([time.monotonic() - saved >= interval, [*signals]])
                stops = [number for _, received in votes for number in received]
                if votes[0][0] or stops or progress.is_finished:
                    stored.save(sampler.schema, state, seconds)
                    saved = time.monotonic()
                if stops:
                    stop_for(stops[0])
    return state, seconds
