"""``sample``: from a posterior to chains, with restarts."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._arguments import whole_number
from .._data.catalogue import is_about_the_data
from .._messages import choices
from .._posterior import Density, Posterior, density_of, given_starts, key_numbers
from . import identity
from .chains import ChainMethod
from .checkpoint import Checkpoint
from .convergence import ConvergenceWarning, concerns, summarise
from .folder import Folder
from .metropolis import edge_coordinates
from .nuts import NutsSampler
from .result import build_result, require_storable_names
from .sampler import Arrays
from .saving import Saver
from .settings import NUTS, SMC, FlowMC

SAMPLERS = {"nuts": NUTS, "flowmc": FlowMC, "smc": SMC}


class Method(Protocol):
    """A way from a density to draws, which can stop and go on from its ``Checkpoint``."""

    density: Density

    def start(self, chains: int) -> tuple[np.ndarray, Arrays, int]:
        """Points at which to probe the model, the first state, and the calls that this took."""

    def visited(self, run: Checkpoint) -> tuple[np.ndarray, np.ndarray]:
        """Points that a stored run has reached, and the log density that it found at each."""

    def finish(
        self, run: Checkpoint, chains: int, draws: int, saver: Saver, progress: bool
    ) -> tuple[Arrays, dict[str, Any]]:
        """The ``(draws, chains, ...)`` positions and statistics, and attributes for the result."""


def sample(
    posterior: Posterior,
    *,
    sampler: str | NUTS | FlowMC | SMC = "nuts",
    key: jax.Array,
    chains: int = 4,
    draws: int = 1000,
    hard_edges: Sequence[str] = (),
    initial: Any = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    attrs: Mapping[str, str] | None = None,
) -> xr.DataTree:
    """Draw from a posterior, and return the chains in ArviZ's layout.

    Args:
        sampler: ``"nuts"``, ``"flowmc"``, ``"smc"``, or the settings of one of them.
        key: A JAX random key. The same key on the same mesh gives the same draws.
        chains: The number of chains.
        draws: Draws kept from each chain, after the warm-up. The particle sampler goes on until
            they are nearly independent, so ``chains * draws`` is the effective size asked of it.
        hard_edges: Parameters that move an edge of the model's support. A gradient cannot see
            samples cross it, so they get Metropolis steps. The particle sampler needs no such list.
        initial: Where the chains start: parameters, a batch of them, or an earlier result.
        output: A folder for ``checkpoint.npz`` and ``posterior.nc``. The same call then resumes,
            and more ``draws`` extend the run. Without it nothing is written.
        overwrite: Start again, and replace what ``output`` holds.
        checkpoint_seconds: The time between checkpoints.
        progress: Whether to show a progress bar.
        attrs: Text to store with the result.
    """
    with _distributed.failing_together():
        density, chosen = density_of(posterior), _settings_of(sampler)
        require_storable_names(density)
        edges = edge_coordinates(density.prior, hard_edges)
        chains, draws = whole_number(chains, "chains", 1), whole_number(draws, "draws", 1)
        if not checkpoint_seconds >= 0:
            raise ValueError(f"checkpoint_seconds is {checkpoint_seconds}. Give zero or more.")
        settings = {"sampler": type(chosen).__name__, **dataclasses.asdict(chosen)}
        settings |= {"the seed": key_numbers(key), "chains": chains}
        places, needs_edges = density.prior.places, not isinstance(chosen, SMC)
        settings["hard_edges"] = [n for n in places if places[n].start in edges and needs_edges]
        settings["the sampled parameters"] = list(places)
        settings["whether initial is given"] = initial is not None
        *keys, for_rate = jax.random.split(key, 4)
        method, starts = _method(density.with_probits(), chosen, edges, initial, chains, keys)
    asked = {"draws": draws, "the prior": density.fingerprint, "overwrite": overwrite}
    _distributed.require_agreement(settings | asked | {"whether there is an output": bool(output)})

    folder = Folder(output, overwrite) if output else None
    with folder.locked() if folder else contextlib.nullcontext():
        facts = settings | density.likelihood.facts() if folder else {}
        facts.pop("max_calls", None)  # A higher cap extends a run.
        run, traces = (folder.load(), identity.traces(density)) if folder else (None, {})
        if run is None:
            points, state, calls = method.start(chains)
            probes = identity.probes(method.density, points, starts) if folder else {}
            run = Checkpoint(facts, probes, state, {}, calls_to_start=calls)
        elif folder:
            if run.format_version < 3:
                is_first, old = run.format_version == 1, density.as_declared()
                old = old if is_first else old.with_probits()
                method, starts = _method(old, chosen, edges, initial, chains, keys, is_first)
            _require_the_same_run(folder, run, facts, traces, method, starts)
        run.traces = traces
        stored_draws, stored_calls = folder.finished() if folder else (0, None)
        if folder and stored_draws > draws:
            raise ValueError(
                f"{folder.path} holds a finished result of {stored_draws} draws, more than the "
                f"{draws} asked for. Ask for at least that many, or choose another folder."
            )
        saver, show = Saver(folder, checkpoint_seconds), progress and _distributed.is_leader()
        kept, found = method.finish(run, chains, draws, saver, show)
        method.density.require_enough_digits(kept["position"][-1, 0])

        settings |= density.likelihood.settings()
        notes = {**(attrs or {}), "settings": json.dumps(settings), "sampling_time": run.seconds}
        if folder:
            notes["data"] = json.dumps({n: x for n, x in facts.items() if is_about_the_data(n)})
        result = build_result(method.density, kept, key_numbers(for_rate), notes | found)
        if folder and (
            draws > stored_draws or stored_calls not in (None, found["likelihood_calls"])
        ):
            folder.finish(result)
    for concern in concerns(result, summarise(result)) if _distributed.is_leader() else ():
        warnings.warn(concern, ConvergenceWarning, stacklevel=2)
    return result


def _settings_of(sampler: Any) -> NUTS | FlowMC | SMC:
    settings = SAMPLERS[sampler]() if isinstance(sampler, str) and sampler in SAMPLERS else sampler
    if not isinstance(settings, NUTS | FlowMC | SMC):
        raise ValueError(f"There is no sampler {sampler!r}. {choices(sampler, SAMPLERS)}")
    return settings


def _require_flowmc() -> None:
    """Its kernels, which that sampler calls, change between its versions."""
    try:
        found = importlib.metadata.version("flowMC")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if not (0, 6, 4) <= tuple(map(int, re.findall(r"\d+", found)[:3])) < (0, 7):
        raise ImportError(
            f'sampler="flowmc" needs flowMC from 0.6.4 to below 0.7, and this has {found}. Install '
            "that, choose another sampler, or give posterior.logpdf to flowMC's own Sampler."
        )


def _method(
    density: Density,
    settings: NUTS | FlowMC | SMC,
    edges: tuple[int, ...],
    initial: Any,
    chains: int,
    keys: list[jax.Array],
    draws_alone: bool = False,
) -> tuple[Method, np.ndarray | None]:
    """The method, and the starting points if they were given."""
    if isinstance(settings, SMC):
        from .smc.method import ParticleMethod

        if initial is not None:
            raise ValueError(
                'The particle sampler starts from the prior. Leave out initial, or use "nuts".'
            )
        return ParticleMethod(density, settings, keys[-1]), None
    kind: Any = NutsSampler
    if isinstance(settings, FlowMC):
        _require_flowmc()
        from .flowmc import FlowSampler

        kind = FlowSampler
    starts = None if initial is None else given_starts(density, initial, chains)
    return ChainMethod(kind(density.led(), settings, edges, draws_alone), keys, starts), starts


def _require_the_same_run(
    folder: Folder,
    run: Checkpoint,
    facts: dict[str, Any],
    traces: dict[str, Any],
    method: Method,
    initial: np.ndarray | None,
) -> None:
    change = (
        identity.changed_fact(run, facts)
        or identity.changed_trace(run, traces)
        or identity.changed_probe(run, method.density, initial)
        or identity.changed_draw(method.density, *method.visited(run))
    )
    if change:
        raise ValueError(
            f"{folder.path} holds another run: {change}. Undo that, choose another folder, or "
            "ask for overwrite."
        )
