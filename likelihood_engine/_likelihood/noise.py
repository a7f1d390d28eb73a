"""How the noise of the samples moves a likelihood across a posterior.

Let ``u`` be a sample's share of its group's sum at one draw, ``p`` its own normalised weight, and
``c`` the derivative of the log likelihood by the group's log sum. Other samples would change the
log likelihood by a sum of independent terms, each of the size ``c (u - p)``, which is that sample's
influence. So the covariance between two draws is the dot product of their influences.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from .. import _distributed
from .._data.catalogue import Groups
from .._data.params import Flat, default_dtype
from .core import Core
from .diagnostics import Diagnostics
from .subset import PASSES, TOGETHER

BUCKETS, _PREPARED_TOGETHER = 4096, 128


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


def noise_of(core: Core, params: Flat, d: Diagnostics) -> Noise:
    """For a batch of two or more draws on the host. All processes call it together."""
    all_groups, noise = core.catalogue.groups, Noise.none(draws := len(d.variance))
    slopes, curvature = _derivatives(core, d)
    with jax.set_mesh(None):
        halves, products = _Passes(core, params, d, slopes[: len(all_groups)]).means()
    ends = np.cumsum([groups.source.starts[-1] for groups in all_groups])
    means = np.split(halves, ends[:-1], axis=1)
    variances, n_effs = (
        (d.event_variance, d.selection_variance[:, None]),
        (d.event_n_eff, d.selection_n_eff[:, None]),
    )
    noise.variance[:] = [own.sum() / draws for own in variances]
    for index, (groups, mean, c) in enumerate(zip(all_groups, means, slopes)):
        counts, p = groups.source.counts, _own_weights(groups)
        usual = np.stack([half.mean(axis=0) for half in np.array_split(c, 2)])
        # The injections that were not found have no share, but they too might have been others.
        absent = np.maximum(groups.normalisers - counts, 0) / groups.normalisers**2
        starts = groups.source.starts[:-1]
        with_p = np.add.reduceat(p * mean.mean(axis=0), starts)
        influences = np.hstack([mean, -usual * np.sqrt(absent)])
        for row, own in zip(influences, usual):  # The rows are long, so they change in place.
            row[: len(p)] -= np.repeat(own, counts) * p
        noise.covariance[index] = np.sum(influences.mean(axis=0) ** 2)
        mean_c, of_p = usual.mean(axis=0), np.add.reduceat(p**2, starts) + absent
        with np.errstate(all="ignore"):  # The variance of a weighted sum gives c times sum u p.
            crossed = (
                np.nan_to_num(c / n_effs[index] - variances[index] / c + c * of_p, posinf=0) / 2
            )
        noise.bias[index] = crossed @ mean_c + c @ (with_p - mean_c * of_p) - products[index]
        noise.concentration[index] = np.sum(variances[index] / np.maximum(n_effs[index], 1)) / draws
        noise.sketch[index] = _sketch(influences)
    noise.bias[1] += curvature * d.selection_variance / 2
    return noise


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


def _own_weights(groups: Groups) -> np.ndarray:
    source = groups.source
    if not source.is_weighted:
        return np.repeat(1 / groups.normalisers, source.counts)
    tables = (source.read(index, 0, count) for index, count in enumerate(source.counts))
    return np.concatenate([softmax(np.asarray(table.log_weights, float)) for table in tables])


def _sketch(rows: np.ndarray) -> np.ndarray:
    """A sample's bucket and sign depend on its number alone, which is part of the stored format."""
    # This is the mixing function of SplitMix64 (Steele, Lea and Flood, 2014).
    bits = np.arange(1, rows.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    buckets, signs = (bits % np.uint64(BUCKETS)).astype(int), np.where(bits >> np.uint64(63), -1, 1)
    return np.stack([np.bincount(buckets, signs * row, BUCKETS) for row in rows])


class _Passes:
    """Over all the samples, on the devices. They keep one number for each sample, and no more."""

    def __init__(self, core: Core, params: Flat, d: Diagnostics, slopes: list[np.ndarray]) -> None:
        self._core, self._program, self._slopes = core, core.subset_program, slopes
        unit, draws = TOGETHER * core.mesh.size, len(d.variance)
        batch, parts = -(-_PREPARED_TOGETHER // unit) * unit, []
        for start in range(0, draws, batch):
            prepared = self._program.prepare(self._everywhere(params, start + np.arange(batch)))
            parts.append(jax.tree.map(_distributed.to_host, prepared))
        self._prepared = jax.tree.map(lambda *x: np.concatenate(x)[:draws], *parts)
        logs = d.event_log_likelihood, d.log_selection[:, None]
        self._log_sums = [
            np.log(x.normalisers) + own for x, own in zip(core.catalogue.groups, logs)
        ]

    def _everywhere(self, arrays: Any, rows: Any) -> Any:
        def taken(x: np.ndarray) -> np.ndarray:
            return np.take(x, rows, axis=0, mode="wrap").astype(default_dtype(x.dtype))

        return self._core.host.plan.beside_the_samples(jax.tree.map(taken, arrays))

    def means(self) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's mean of ``c u`` over either half of the draws. Also, for each set, every
        draw's dot product of ``c u`` with the mean of those two."""
        blank, draws = self._core.blank(self._program), np.arange(len(self._slopes[0]))
        early, late = np.array_split(draws, 2)
        first = self._sums(early, blank, blank)[0]
        both = self._sums(late, first, blank)[0]
        products = self._sums(draws, blank, both)[1] / 2
        halves = np.stack([self._core.host.placement.in_order(x) for x in (first, both)])
        halves[1] -= halves[0]
        return halves, products

    def _sums(self, chosen: np.ndarray, total: Any, against: Any) -> tuple[Any, np.ndarray]:
        """For each set, ``total`` plus each slot's mean of ``c u`` over some draws, and each of
        those draws' dot product of ``c u`` with ``against``."""
        products = []
        for start in range(0, len(chosen), PASSES):
            rows = np.resize(own := chosen[start : start + PASSES], PASSES)
            share = (np.arange(PASSES) < len(own))[:, None] / len(chosen)
            factors = self._everywhere([c[rows] * share for c in self._slopes], np.arange(PASSES))
            batch = self._everywhere((self._prepared, self._log_sums), rows)
            found = self._core.shares(self._program, (*batch, factors), 1.0, total, against)
            total, dots = map(list, zip(*found))
            products.append([_distributed.to_host(x).sum(axis=0)[: len(own)] for x in dots])
        return total, len(chosen) * np.hstack(products)
