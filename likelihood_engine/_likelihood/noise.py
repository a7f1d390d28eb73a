"""How the noise of the samples moves a likelihood across a posterior.

Let ``u`` be a sample's share of its group's sum at one draw, ``p`` its own normalised weight, and
``c`` the derivative of the log likelihood by the group's log sum. Other samples would change the
log likelihood by a sum of independent terms, each of the size ``c (u - p)``, which is that sample's
influence. So the covariance between two draws is the dot product of their influences.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _distributed
from .._data.catalogue import Groups
from .._data.params import Flat
from .._data.sources import LARGEST_READ
from .._data.weights import totals_of
from .._engine import Packing, quick_jit
from .core import Core
from .diagnostics import Diagnostics
from .passes import Passes

BUCKETS = 4096


class Noise(NamedTuple):
    """The first axis of each array has the events, and then the injections."""

    variance: np.ndarray
    """That of the log likelihood, averaged over the draws."""
    covariance: np.ndarray
    """The same between two draws. It is the variance of the log evidence."""
    concentration: np.ndarray
    """The same sum as ``variance``, with each group's part over its effective samples."""
    bias: np.ndarray
    """For each draw, that of the log posterior (Heinzel and Vitale, 2025), up to a constant."""
    sketch: np.ndarray
    """For each half of the draws, the mean influences in ``BUCKETS`` sums with random signs.

    Such a count sketch (Charikar, Chen and Farach-Colton, 2002) keeps dot products to about 2%."""

    @classmethod
    def none(cls, draws: int) -> "Noise":
        return cls._make(map(np.zeros, [2, 2, 2, (2, draws), (2, 2, BUCKETS)]))


def has_samples(core: Core) -> bool:
    """Whether any of its sums has Monte Carlo noise."""
    return core.formula.has_injections or not core.formula.is_exact


class _Sums(NamedTuple):
    """Over the samples of one set of groups. ``m`` is a sample's mean of ``c u`` over the draws."""

    m_times_p: np.ndarray
    p_squared: np.ndarray
    """These two are for each group."""
    influence_squared: np.ndarray
    sketch: np.ndarray


def noise_of(core: Core, params: Flat, d: Diagnostics) -> Noise:
    """For a batch of two or more draws on the host. All processes call it together."""
    draws = len(d.variance)
    noise = Noise.none(draws)
    slopes, curvature = _derivatives(core, d)
    slopes = slopes[: len(core.catalogue.groups)]
    passes = Passes(core, params)
    blank = passes.blank()
    halves = [
        passes.mean_shares(d, slopes, rows, blank)[0]
        for rows in np.array_split(np.arange(draws), 2)
    ]
    # Each draw's dot product of c u with its mean over all the draws.
    products = passes.mean_shares(d, slopes, np.arange(draws), _means(*halves))[1]

    variances = d.event_variance, d.selection_variance[:, None]
    n_effs = d.event_n_eff, d.selection_n_eff[:, None]
    noise.variance[:] = [variance.sum() / draws for variance in variances]
    for index, (groups, c) in enumerate(zip(core.catalogue.groups, slopes)):
        c_of_halves = np.stack([half.mean(axis=0) for half in np.array_split(c, 2)])
        mean_c = c_of_halves.mean(axis=0)
        packing = core.host.placement.packings[index]
        sums = _summed(groups, packing, [half[index] for half in halves], c_of_halves)
        with np.errstate(all="ignore"):  # The variance of a weighted sum gives c times sum u p.
            twice = c / n_effs[index] - variances[index] / c + c * sums.p_squared
        crossed = np.nan_to_num(twice, posinf=0) / 2
        centred = sums.m_times_p - mean_c * sums.p_squared
        noise.covariance[index] = sums.influence_squared
        noise.bias[index] = crossed @ mean_c + c @ centred - products[index]
        noise.concentration[index] = np.sum(variances[index] / np.maximum(n_effs[index], 1)) / draws
        noise.sketch[index] = sums.sketch
    noise.bias[1] += curvature * d.selection_variance / 2
    return noise


@quick_jit
def _means(first: list[jax.Array], second: list[jax.Array]) -> list[jax.Array]:
    return [(x + y) / 2 for x, y in zip(first, second)]


def _summed(groups: Groups, packing: Packing, halves: list[jax.Array], c: np.ndarray) -> _Sums:
    """From each slot's mean of ``c u``, and each group's of ``c``, over either half of the draws.

    A process takes only its own samples, a piece at a time.
    """
    source = groups.source
    count = len(source.counts)
    sums = _Sums(np.zeros(count), np.zeros(count), np.zeros(1), np.zeros((2, BUCKETS)))
    for (first, early), (_, late) in zip(*map(packing.own_samples, halves)):
        for start in range(0, len(early), LARGEST_READ):
            means = np.stack([half[start : start + LARGEST_READ] for half in (early, late)])
            run = first + start, first + start + means.shape[1]
            tables, bounds = source.overlaps(*run)
            owners = np.repeat(tables, np.diff(bounds))
            p = 1 / groups.normalisers[owners]
            if source.is_weighted:
                p = np.exp(source.read_run(*run).log_weights - totals_of(source).log_sum[owners])
            influences = means - c[:, owners] * p
            sums.m_times_p[:] += np.bincount(owners, p * means.mean(axis=0), count)
            sums.p_squared[:] += np.bincount(owners, p**2, count)
            sums.influence_squared[:] += np.sum(influences.mean(axis=0) ** 2)
            sums.sketch[:] += _sketch(influences, run[0])
    sums = _Sums(*(np.sum(_distributed.gather_array(part), axis=0) for part in sums))

    # The injections that were not found have no share, but they too might have been others.
    absent = np.maximum(groups.normalisers - source.counts, 0) / groups.normalisers**2
    influences = -c * np.sqrt(absent)
    return _Sums(
        sums.m_times_p,
        sums.p_squared + absent,
        sums.influence_squared[0] + np.sum(influences.mean(axis=0) ** 2),
        sums.sketch + _sketch(influences, int(source.starts[-1])),
    )


def _derivatives(core: Core, d: Diagnostics) -> tuple[list[np.ndarray], Any]:
    """Each group's ``c`` at each draw. Also the likelihood's relative bias, over half the variance
    that the injections give. An event's term is taken to be the log of a line in its sum."""
    formula = core.formula
    of_events: Any = (
        np.ones(d.event_variance.shape) if d.event_influence is None else d.event_influence
    )
    if formula.poisson:
        time = core.catalogue.injections.time if core.catalogue.injections else 1
        expected, curvature = time * np.exp(d.log_selection), 1.0
    else:
        expected = of_events.sum(axis=1)
        curvature = 1 + np.sum(of_events * (2 - of_events), axis=1) / (expected**2 + 1e-300)
    return [of_events * (not formula.is_exact), -expected[:, None]], curvature


def _sketch(rows: np.ndarray, first: int) -> np.ndarray:
    """A sample's bucket and sign depend on its number alone, which is part of the stored format."""
    # This is the mixing function of SplitMix64 (Steele, Lea and Flood, 2014).
    numbers = np.arange(first + 1, first + rows.shape[1] + 1, dtype=np.uint64)
    bits = numbers * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    buckets, signs = (bits % np.uint64(BUCKETS)).astype(int), np.where(bits >> np.uint64(63), -1, 1)
    return np.stack([np.bincount(buckets, signs * row, BUCKETS) for row in rows])
