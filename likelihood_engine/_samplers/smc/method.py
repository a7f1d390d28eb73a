"""A whole run of the particle sampler: when to stop, the draws, and the signs of failure."""

import json
import time
from typing import Any

import jax
import numpy as np
from arviz_stats.base import array_stats
from tqdm.auto import tqdm

from ... import _distributed
from ..._posterior import Density, key_numbers, require_proper
from ..checkpoint import Checkpoint
from ..convergence import MOST_PARETO_K, NEARLY_ALL
from ..mixture import resample
from ..saving import Saver
from ..settings import SMC
from .ensemble import Ensemble
from .importance import FIRST_ROUND, Round
from .particles import evaluate
from .storage import from_arrays, to_arrays

MOST_COORDINATES = 100
_PROBES = 16
_NEGLIGIBLE = 0.05
"""A share of the posterior."""


class ParticleMethod:
    """See ``run.Method``."""

    def __init__(self, density: Density, settings: SMC, key: jax.Array) -> None:
        if density.prior.size > MOST_COORDINATES:
            raise ValueError(
                f"The posterior has {density.prior.size:,} dimensions, and the particle sampler "
                f'takes at most {MOST_COORDINATES}. Use NUTS: sampler="nuts".'
            )
        require_proper(density.prior, 'The particle sampler starts from it. Use sampler="nuts".')
        self.density, self._settings, self._key = density.in_large_batches(), settings, key

    def start(self, chains: int) -> tuple[np.ndarray, dict[str, Any], int]:
        # Most draws of a prior can have no likelihood at all, and would show no change of model.
        points = np.nan_to_num(self.density.prior_draws(self._key))
        distance = evaluate(self.density, points)[0].distance
        state = to_arrays(Ensemble(self._settings.particles), Ensemble)
        return points[np.argsort(distance, kind="stable")[:_PROBES]], state, len(points)

    def visited(self, run: Checkpoint) -> tuple[np.ndarray, np.ndarray]:
        if (seen := from_arrays(run.state, Ensemble).seen) is None:
            return np.zeros((0, self.density.prior.size)), np.zeros(0)
        return seen.x, seen.log_density

    def finish(
        self, run: Checkpoint, chains: int, draws: int, saver: Saver, progress: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        ensemble, wanted = from_arrays(run.state, Ensemble), chains * draws
        last_start = self._settings.max_calls - run.calls_to_start - ensemble.particles

        def checkpoint() -> Checkpoint:
            run.state = to_arrays(ensemble, Ensemble)
            return run

        def is_over() -> bool:
            return ensemble.calls > last_start or _distributed.ask(
                lambda: _is_enough(ensemble, wanted)
            )

        bar = tqdm(initial=ensemble.calls, unit=" calls", desc="compiling", disable=not progress)
        with bar, saver:
            finished = is_over()
            while not finished:
                began = time.monotonic()
                ensemble.step(self.density, self._key)
                finished = is_over()
                run.seconds += time.monotonic() - began
                bar.set_description(_describe(ensemble, wanted), refresh=False)
                bar.update(ensemble.particles)
                saver.pause(checkpoint, finished)
        if _distributed.ask(lambda: _best_round(ensemble, wanted) is None):
            raise RuntimeError(
                f"The {self._settings.max_calls:,} calls of max_calls ran out before the particles "
                "reached the posterior. Raise it, and a stored run goes on. With many dimensions, "
                "use NUTS."
            )
        record = {
            "position": np.zeros((wanted, self.density.prior.size)),
            "lp": np.zeros(wanted),
        }
        if _distributed.is_leader() and (best := _best_round(ensemble, wanted)):
            chosen = resample(best.weights, wanted, np.random.default_rng(key_numbers(self._key)))
            record = {"position": best.x[chosen], "lp": best.log_density[chosen]}
        # The points are in the order of their independent draws, so each chain takes a stretch.
        # Repeats stay adjacent, where ArviZ sees them and lowers the effective size.
        record = {
            name: x.reshape(chains, draws, *x.shape[1:])
            .swapaxes(0, 1)
            .astype(self.density.likelihood.dtype)
            for name, x in _distributed.from_leader(record).items()
        }
        calls = {"likelihood_calls": run.calls_to_start + ensemble.calls}
        return record, _distributed.ask(lambda: _summary(ensemble, wanted)) | calls


def _pareto_k(draws: Round) -> float:
    """The shape of the weights' tail (Vehtari et al., 2024), or 0 where the tail cannot matter.

    Under a Pareto tail, the weights beyond the largest seen add up to about ``1 / (1 - k)`` of it.
    """
    weights = draws.weights
    if 10 * weights.max() < _NEGLIGIBLE:
        return 0.0
    k = float(array_stats.pareto_khat(weights[None], r_eff=1.0, tail="right"))
    return 0.0 if weights.max() < _NEGLIGIBLE * (1 - k) else k


def _is_enough(ensemble: Ensemble, wanted: int) -> bool:
    if ensemble.importance is None or len((draws := ensemble.importance.latest).x) < FIRST_ROUND:
        return False
    if draws.effective_among(wanted) < NEARLY_ALL * wanted:
        return False
    # A heavy tail means that larger weights are still to come, so it is worth going on a while.
    return draws.effective >= 3 * max(wanted, 1000) or _pareto_k(draws) <= MOST_PARETO_K


def _best_round(ensemble: Ensemble, wanted: int) -> Round | None:
    if ensemble.importance is None:
        return None
    latest, earlier = ensemble.importance.latest, ensemble.importance.earlier
    best = (
        latest if _is_enough(ensemble, wanted) or latest.effective > earlier.effective else earlier
    )
    return best if best.effective else None


def _describe(ensemble: Ensemble, wanted: int) -> str:
    if ensemble.importance is not None:
        effective = ensemble.importance.latest.effective_among(wanted)
        return f"{effective:.0f} of {wanted} effective draws"
    if ensemble.tempering is None or ensemble.tempering.power == 0:
        return "exploring the prior"
    return f"tempering, at the power {ensemble.tempering.power:.2g}"


def _summary(ensemble: Ensemble, wanted: int) -> dict[str, Any]:
    best = _best_round(ensemble, wanted)
    assert best is not None and ensemble.tempering is not None
    signs = {
        "effective_draws": best.effective_among(wanted),
        "efficiency": best.efficiency,
        "pareto_k": _pareto_k(best),
        "unreached": best.unreached(),
        "found_by_one_half": float(best.weights @ ensemble.tempering.found_by_one(best.x)),
        "nan_calls": ensemble.faults,
    }
    return {
        "log_evidence": best.log_evidence,
        "log_evidence_error": best.log_evidence_error,
        **ensemble.prior_share(),
        "smc": json.dumps(signs),
    }
