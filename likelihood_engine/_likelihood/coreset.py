"""Coresets: weighted subsets of the samples that suit some parameter sets.

A sample's chance of being kept follows the root mean square of its share of its group's sum, by
priority sampling (Duffield, Lund and Thorup, 2007). The multiplicities are then raked (Deville and
Särndal, 1992), until every group's sums are right at those parameter sets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _distributed
from .._data.params import Flat, default_dtype
from .._engine import Packing, compile_ahead
from .diagnostics import Diagnostics
from .host import Host
from .program import Inputs
from .subset import PASSES, Kept, Subset, SubsetProgram, log_bias

_DEFENSIVE_SHARE = 0.15
"""About this share is spread evenly, for samples that matter only at other parameters."""
_RIDGE, _NEWTON_STEPS, _LARGEST_TILT = 2e-2, 3, 1.5


class _Raked(NamedTuple):
    """Of one set of groups. See ``Kept``."""

    multiplicities: np.ndarray
    bias: np.ndarray

    @classmethod
    def not_yet(cls, multiplicities: np.ndarray) -> "_Raked":
        return cls(np.stack([multiplicities, multiplicities]), np.zeros(len(multiplicities)))


class Coresets:
    """All processes use it together. None reads any but its own samples, and the chosen ones.

    Args:
        params: A batch, as ``SubsetProgram`` takes it.
        exact: The whole likelihood's diagnostics at the first of those.
    """

    def __init__(
        self, program: SubsetProgram, host: Host, inputs: Inputs, params: Flat, exact: Diagnostics
    ) -> None:
        self._program, self._host, self._inputs, self._params = program, host, inputs, params
        self._prepared, groups = program.prepare(params), host.catalogue.groups
        means = exact.event_log_likelihood, exact.log_selection[:, None]
        self._log_sums = [np.log(x.normalisers) + mean for x, mean in zip(groups, means)]
        self._n_eff = np.asarray(exact.event_n_eff), np.asarray(exact.selection_n_eff)[:, None]
        # The first few parameter sets decide the chances. Each costs a pass over all samples.
        first = jax.tree.map(
            lambda x: np.resize(x, (PASSES, *x.shape[1:])),
            (
                jax.tree.map(lambda x: _distributed.to_host(x)[: len(means[0])], self._prepared),
                self._log_sums,
                [np.full(x.shape, 1 / PASSES) for x in self._log_sums],
            ),
        )
        blank = program.blank(inputs.placed)
        found = program.shares(self._everywhere(first), 2.0, blank, blank, inputs.placed)
        self._squares = [squares for squares, _ in found]

    def _everywhere(self, arrays: Any) -> Any:
        arrays = jax.tree.map(lambda x: x.astype(default_dtype(x.dtype)), arrays)
        return self._host.plan.beside_the_samples(arrays)

    def subset(self, sizes: Sequence[int]) -> Subset:
        """With that many samples of each event, and then of the injections."""
        stored = []
        multiplicities = []
        for index, (packing, size) in enumerate(zip(self._host.placement.packings, sizes)):
            slots, own = _chosen(self._squares[index], packing, size)
            columns = self._inputs.placed[index].stored
            stored.append(self._everywhere([_copies(x, packing, slots) for x in columns]))
            multiplicities.append(own)
        unraked = self._assembled(stored, [_Raked.not_yet(x) for x in multiplicities])
        # The raking changes no shape, so the subset's own program can compile meanwhile.
        batch = self._params, self._prepared
        compiling = compile_ahead(SubsetProgram.summaries, self._program, *batch, unraked)
        raked = []
        for index, log_weights in enumerate(self._program.log_weights(*batch, stored)):
            own, log_sums = multiplicities[index], self._log_sums[index]
            logs = _distributed.to_host(log_weights)[: len(log_sums), : own.size]
            both = zip(own, np.split(logs, len(own), axis=1), log_sums.T, self._n_eff[index].T)
            pairs, biases = zip(*(_both_raked(*group) for group in both))
            raked.append(_Raked(np.stack(pairs, axis=1), np.array(biases)))
        compiling.result()
        return self._assembled(stored, raked)

    def _assembled(self, stored: list[Any], raked: list[_Raked]) -> Subset:
        groups, term = self._host.catalogue.groups, self._program.program.formula.event_term
        sets = [
            Kept(columns, *self._everywhere((multiplicities, own.normalisers * 1.0, bias)))
            for columns, (multiplicities, bias), own in zip(stored, raked, groups)
        ]
        event_data = {name: groups[0].data[name] for name in (term.used_columns if term else ())}
        return Subset(sets, self._everywhere(event_data), self._inputs.log_time)


def _copies(stored: jax.Array, packing: Packing, slots: np.ndarray) -> np.ndarray:
    """New strips of those slots. What belongs to an event is repeated for each of its samples."""
    slots = np.resize(slots, (-(-slots.size // packing.width), packing.width))
    shards, strips, columns = np.unravel_index(
        slots, (packing.shards, packing.strips, packing.width)
    )
    copies = np.zeros((*slots.shape, *stored.shape[1:-1]), stored.dtype)
    for shard, piece in packing.own_shards(stored):
        own = shards == shard
        copies[own] = piece[strips[own], ..., np.minimum(columns[own], piece.shape[-1] - 1)]
    return np.moveaxis(np.sum(_distributed.gather_array(copies), axis=0, dtype=stored.dtype), 1, -1)


def _chosen(squares: jax.Array, packing: Packing, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's slots, counted over all shards, and how many samples each stands for.

    Those of highest priority in all the shards are among the highest of their own shard.
    """
    best = np.zeros((3, len(packing.counts), size + 1))
    for shard, piece in packing.own_shards(squares):
        scores = np.sqrt(piece.ravel())
        for group, start, stop in packing.stretches(shard):
            own = scores[start:stop] + _DEFENSIVE_SHARE / packing.counts[group]
            # A sample's random number follows from its place in its group, and not from the mesh.
            before = shard * packing.slots + start - packing.first_strips[group] * packing.width
            random = np.random.Generator(np.random.PCG64([size, group]).advance(int(before)))
            priorities = own / (1 - random.random(len(own)))
            top = np.argpartition(-priorities, min(size, len(own) - 1))[: size + 1]
            found = [priorities[top], own[top], shard * packing.slots + start + top]
            best[:, group] = _highest(np.hstack([best[:, group], found]), size + 1)
    best = _highest(np.concatenate(_distributed.gather_array(best), axis=-1), size + 1)
    (_, own, slots), threshold = best[..., :size], best[0, :, size:]
    # A group with too few samples is kept whole, and filled up with copies that count for nothing.
    multiplicities = np.where(own > 0, np.maximum(threshold / np.where(own > 0, own, 1), 1), 0)
    return np.where(own > 0, slots, slots[:, :1]).astype(np.int64), multiplicities


def _highest(candidates: np.ndarray, count: int) -> np.ndarray:
    """Along the last axis, by the first row."""
    order = np.argsort(-candidates[:1], axis=-1, kind="stable")[..., :count]
    return np.take_along_axis(candidates, order, axis=-1)


def _both_raked(
    multiplicities: np.ndarray, log_weights: np.ndarray, log_sums: np.ndarray, n_eff: np.ndarray
) -> tuple[np.ndarray, float]:
    """One group's multiplicities, for the sum of weights and for that of their squares.

    Also the mean ``log_bias`` over these parameter sets.
    """
    is_known = np.isfinite(log_sums)
    shares = np.asarray(log_weights[is_known], np.float64)  # It is large, so it changes in place.
    shares -= log_sums[is_known, None]
    np.exp(np.fmin(shares, 0, out=shares), out=shares)
    of_weights = multiplicities * _tilt(shares * multiplicities)
    bias = log_bias(shares, of_weights, np).mean() if is_known.any() else 0.0

    # Exact events do not say how concentrated their weights are, and have no variance anyway.
    n_eff = n_eff[is_known]
    has_a_variance = np.isfinite(n_eff)
    squares = shares[has_a_variance] ** 2 * n_eff[has_a_variance, None]
    of_squares = multiplicities * _tilt(squares * multiplicities)
    return np.stack([of_weights, of_squares]), float(bias)


def _tilt(parts: np.ndarray) -> np.ndarray:
    """Positive factors near 1, one for each column, with which every row adds up to nearly 1."""
    rows, columns = parts.shape
    logs, multipliers = np.zeros(columns), np.zeros(rows)
    for _ in range(_NEWTON_STEPS if rows else 0):
        factors = np.exp(logs)
        curvature = columns * ((parts * factors) @ parts.T) + _RIDGE * np.eye(rows)
        multipliers += np.linalg.solve(curvature, 1 - parts @ factors - _RIDGE * multipliers)
        # The bound limits the harm at parameters that are unlike any of these.
        logs = np.clip(columns * multipliers @ parts, -_LARGEST_TILT, _LARGEST_TILT)
    # The bound and the last step leave an error that is common to all the rows.
    return np.exp(logs) / ((parts @ np.exp(logs)).mean() if parts.any() else 1)
