"""The evidence from finished chains, by bridge sampling (Meng and Wong, 1996)."""

import dataclasses
import warnings

import jax
import numpy as np
import xarray as xr
from scipy.optimize import brentq
from scipy.special import expit

from .. import _distributed
from .._arguments import whole_number
from .._posterior import (
    Density,
    Posterior,
    density_of,
    from_result,
    key_numbers,
    require_proper,
)
from .._progress import in_progress
from .._store.identity import foreign_part
from .diagnostics import MOST_R_HAT, ConvergenceWarning, mixing, superchains_of
from .particles import Particles, joined
from .proposals.fitting import fit
from .smc.sampler import prior_share

_LEAST_DRAWS = 100
_SHORTEST_CHAIN = 16
_MOST_ERROR = 0.3
"""An error in the log that is larger than this is itself too rough to be trusted."""
_PART = 1024
"""The points between two updates of the progress bar."""


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The integral over the prior of the likelihood, which is zero beyond a variance limit."""

    log_evidence: float
    error: float
    """The sampler's own error. ``analysis.monte_carlo_error`` gives that of the samples."""
    prior_share_kept: float
    """What the variance limit leaves of the prior, where the likelihood is not zero anyway."""
    prior_share_error: float
    likelihood_calls: int


def evidence(
    posterior: Posterior, result: xr.DataTree, *, key: jax.Array, draws: int = 4000
) -> Evidence:
    """The evidence from any finished chains.

    It is only as right as they are: a mode that they missed is missing from it too.

    Args:
        posterior: The one that was sampled.
        result: What ``sample`` returned.
        key: A JAX random key.
        draws: At most this many of the result's are used, and twice as many fresh ones.
    """
    density = density_of(posterior).in_large_batches()
    count = whole_number(draws, "draws", _LEAST_DRAWS)
    require_proper(density.prior, "Without a proper prior there is no evidence.")
    points = from_result(density.prior, result).astype(np.float64)
    chains, length, size = points.shape
    if chains * length < _LEAST_DRAWS or length < _SHORTEST_CHAIN:
        raise ValueError(
            f"The result has {chains} chains of {length} draws. The evidence needs at least "
            f"{_SHORTEST_CHAIN} in each, and {_LEAST_DRAWS} in all."
        )
    if part := foreign_part(density, result):
        raise ValueError(f"The result came from another {part}. Give the one that was sampled.")
    stride = min(-(-chains * length // count), length // _SHORTEST_CHAIN)
    kept = np.arange(length)[::stride]
    kept = kept[len(kept) % 2 :]
    drawn = _evaluate(density, points[:, kept].reshape(-1, size)).shaped(chains, -1)

    random = np.random.default_rng(key_numbers(key))
    halves = drawn.at(np.s_[:, : len(kept) // 2]), drawn.at(np.s_[:, len(kept) // 2 :])
    values, variances = np.transpose(
        [_bridge(density, *x, count, random) for x in (halves, halves[::-1])]
    )
    # Each half's mixture was fitted to the other, so their errors are taken to be half correlated.
    error = np.maximum(np.sqrt(0.75 * variances.mean()), abs(values[0] - values[1]) / 2.5)
    share, calls = prior_share(density, key) if density.likelihood.has_a_limit else ((1.0, 0.0), 0)
    value, error = _distributed.gather([float(values.mean()), float(error)])[0]
    # NumPy's maximum keeps the NaN of a coordinate that never moved, where Python's may skip it.
    r_hat = np.max([mixing(x, superchains_of(result))[2] for x in np.moveaxis(drawn.x, -1, 0)])
    if _distributed.is_leader() and not (error < _MOST_ERROR and r_hat < MOST_R_HAT):
        warnings.warn(
            f"The evidence may be off by more than its error of {error:.2g}: the draws are too "
            f"few for this posterior, or have not mixed (R-hat is {r_hat:.2f}). Use more draws.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Evidence(value, error, *share, likelihood_calls=drawn.distance.size + 2 * count + calls)


def _evaluate(density: Density, x: np.ndarray) -> Particles:
    x = _distributed.from_leader(x)
    parts = in_progress("the evidence", np.array_split(x, -(-len(x) // max(density.batch, _PART))))
    dtype = density.likelihood.dtype
    return joined([Particles.of(density, y, density.evaluate(y.astype(dtype))) for y in parts])


def _bridge(
    density: Density, training: Particles, held: Particles, count: int, random: np.random.Generator
) -> tuple[float, float]:
    """The log evidence and its variance, from a mixture fitted to one half and the other half."""
    size = density.prior.size
    independent = np.median([_effective(x) for x in np.moveaxis(training.x, -1, 0)])
    x = training.x.reshape(-1, size)
    mixture = fit(x, np.ones(len(x)), float(independent))
    fresh = _evaluate(density, mixture.draw(count, random))
    of_fresh = fresh.log_density - mixture.log_density(fresh.x)
    of_held = held.log_density - mixture.log_density(held.x.reshape(-1, size)).reshape(
        len(held.x), -1
    )
    if not np.isfinite(of_fresh).any():
        raise ValueError("The draws are too few to fit a proposal to. Run longer chains.")
    log_odds = np.log(_effective(of_held) / count)

    def terms(log_evidence: float) -> tuple[np.ndarray, np.ndarray]:
        """The chance that each point would be taken for one of the other sample."""
        shift = log_odds - log_evidence
        return expit(of_fresh + shift), expit(-of_held - shift)

    def imbalance(log_evidence: float) -> float:
        on_fresh, on_held = terms(log_evidence)
        return float(on_fresh.mean() - np.exp(log_odds) * on_held.mean())

    finite = np.concatenate([x[np.isfinite(x)] for x in (of_fresh, of_held)])
    value = brentq(imbalance, np.median(of_held) - 700, finite.max() + 50, xtol=1e-9)
    # The relative error of that ratio of two means (Frühwirth-Schnatter, 2004).
    on_fresh, on_held = terms(value)
    variance = on_fresh.var() / on_fresh.mean() ** 2 / count
    return value, variance + on_held.var() / on_held.mean() ** 2 / _effective(on_held)


def _effective(chains: np.ndarray) -> float:
    return float(np.clip(np.nan_to_num(mixing(chains)[0]), 1, chains.size))
