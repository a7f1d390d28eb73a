"""``sample``: from a posterior to chains, with restarts."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._arguments import whole_number
from .._messages import choices
from .._posterior import Density, Posterior, density_of, find_starts, key_numbers
from .chains import run_chains
from .checkpoint import Checkpoint
from .convergence import concerns, summarise
from .edges import edge_coordinates
from .folder import Folder
from .gradient_sampler import GradientSampler
from .nuts import NutsSampler
from .result import build_result, require_storable_names
from .sampler import Arrays
from .settings import NUTS, FlowMC

SAMPLERS = {"nuts": NUTS, "flowmc": FlowMC}


class ConvergenceWarning(UserWarning):
    pass


def sample(
    posterior: Posterior,
    *,
    sampler: str | NUTS | FlowMC = "nuts",
    key: jax.Array,
    chains: int = 4,
    draws: int = 1000,
    hard_edges: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    attrs: Mapping[str, str] | None = None,
) -> xr.DataTree:
    """Draw from a posterior, and return the chains in ArviZ's layout.

    Args:
        sampler: ``"nuts"``, ``"flowmc"``, or the settings of either.
        key: A JAX random key. The same key on the same mesh gives the same draws.
        chains: The number of chains.
        draws: Draws kept from each chain, after the warm-up.
        hard_edges: Parameters that move an edge of the model's support. A gradient cannot see
            samples cross it, so they get Metropolis steps.
        output: A folder for ``checkpoint.npz`` and ``posterior.nc``. The same call then resumes,
            and more ``draws`` extend the run. Without it nothing is written.
        overwrite: Start again, and replace what ``output`` holds.
        checkpoint_seconds: The time between checkpoints.
        progress: Whether to show a progress bar.
        attrs: Text to store with the result.
    """
    with _distributed.failing_together():
        density = density_of(posterior)
        chosen = _sampler(density, sampler, hard_edges)
        chains, draws = whole_number(chains, "chains", 1), whole_number(draws, "draws", 1)
        if not checkpoint_seconds >= 0:
            raise ValueError(f"checkpoint_seconds is {checkpoint_seconds}. Give zero or more.")
        settings = {
            "sampler": type(chosen.settings).__name__,
            **dataclasses.asdict(chosen.settings),
        }
        settings |= {"the seed": key_numbers(key), "chains": chains}
        places = density.prior.places
        settings["hard_edges"] = [name for name in places if places[name].start in chosen.edges]
        settings["the sampled parameters"] = list(places)
    asked = {"draws": draws, "the prior": density.prior.fingerprint, "overwrite": overwrite}
    _distributed.require_agreement(settings | asked | {"whether there is an output": bool(output)})
    for_start, for_flow, for_chains, for_rate = jax.random.split(key, 4)

    folder = Folder(output, overwrite) if output else None
    with folder.locked() if folder else contextlib.nullcontext():
        facts = settings | density.likelihood.facts() if folder else {}
        run, finished = _resume(folder, facts, density, draws) if folder else (None, 0)
        if run is None:
            points = find_starts(density, for_start, chains)
            run = Checkpoint(facts, _probes(density, points), chosen.init(points, for_flow), {})
        warmup, show = chosen.settings.warmup, progress and _distributed.is_leader()
        run_chains(chosen, run, for_chains, warmup + draws, folder, checkpoint_seconds, show)

        settings |= density.likelihood.formula.settings
        notes = {**(attrs or {}), "settings": json.dumps(settings), "sampling_time": run.seconds}
        kept = {name: x[warmup : warmup + draws] for name, x in run.record.items()}
        result = build_result(density, kept, key_numbers(for_rate), notes)
        if folder and draws > finished:
            folder.finish(result)
    for concern in concerns(result, summarise(result)) if _distributed.is_leader() else ():
        warnings.warn(concern, ConvergenceWarning, stacklevel=2)
    return result


def _sampler(density: Density, sampler: Any, hard_edges: Sequence[str]) -> GradientSampler:
    settings = SAMPLERS[sampler]() if isinstance(sampler, str) and sampler in SAMPLERS else sampler
    require_storable_names(density)
    edges = edge_coordinates(density.prior, hard_edges)
    if isinstance(settings, NUTS):
        return NutsSampler(density, settings, edges)
    if isinstance(settings, FlowMC):
        from .flowmc import FlowSampler  # NUTS runs where flowMC is not installed.

        return FlowSampler(density, settings, edges)
    raise ValueError(f"There is no sampler {sampler!r}. {choices(sampler, SAMPLERS)}")


def _probes(density: Density, points: np.ndarray) -> Arrays:
    survey = density.survey(points)
    return {
        "points": points,
        **{f"the prior of {name!r}": value for name, value in survey.values.items()},
        "the prior": survey.log_prior,
        "the model": survey.diagnostics.event_log_likelihood[:4],
        "the model or the selection": survey.diagnostics.log_selection,
    }


def _resume(
    folder: Folder, facts: dict[str, Any], density: Density, draws: int
) -> tuple[Checkpoint | None, int]:
    """The saved run if there is one, and the number of draws in its finished result."""
    run = folder.load()
    if run is None:
        return None, 0
    change = run.difference(facts) or run.drift(_probes(density, run.probes["points"]))
    if change:
        raise ValueError(
            f"{folder.path} holds another run: {change}. Undo that, choose another folder, or "
            "ask for overwrite."
        )
    if (finished := folder.finished_draws()) > draws:
        raise ValueError(
            f"{folder.path} holds a finished result of {finished} draws, more than the {draws} "
            "asked for. Ask for at least that many, or choose another folder."
        )
    return run, finished
