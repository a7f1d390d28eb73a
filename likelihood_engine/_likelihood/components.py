"""Each component's part in the weights of the samples, for a model that is a sum of some."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from .. import _distributed
from .._data.params import Flat
from .._progress import in_progress
from .anywhere import Populations
from .core import Core

_WEIGHTS_IN_A_PIECE, _SHORTEST_PIECE = 2**22, 2**13


class _Piece(NamedTuple):
    """Some consecutive samples."""

    owners: np.ndarray
    """The event or the row that each is of."""
    shares: np.ndarray
    """``(components, sets, samples)``, of the sum over all its owner's samples and components."""


def _pieces(core: Core, index: int, sets: Flat, are_shared_out: bool = True) -> Iterator[_Piece]:
    """Of one set of groups. They are read again, so no weight is kept beyond its piece."""
    groups = core.catalogue.groups[index]
    parts = [Populations(core.weigher(index, name), sets) for name in core.components(index)]
    if not groups.is_plain_sum:
        d = core.diagnostics(sets)
        log_means = d.log_selection[:, None] if index else d.event_log_likelihood
        log_sums = log_means + np.log(groups.normalisers)
    total = int(groups.source.starts[-1])
    length = max(_WEIGHTS_IN_A_PIECE // len(sets.reals), _SHORTEST_PIECE)
    starts = range(0, total, length)
    if are_shared_out:
        starts = starts[jax.process_index() :: jax.process_count()]
    for start in in_progress("the components", starts):
        stop = min(start + length, total)
        table = groups.read_with_data(start, stop)
        logs = np.array([part.log_densities(table) for part in parts])
        with np.errstate(invalid="ignore"):
            if groups.is_plain_sum:
                owners = np.arange(start, stop)
                shares = softmax(logs, axis=0)
            else:
                tables, bounds = groups.source.overlaps(start, stop)
                owners = np.repeat(tables, np.diff(bounds))
                shares = np.exp(logs - log_sums[:, owners])
        # An event may have no weight at all in some draw, if an event_term allows that.
        yield _Piece(owners, np.nan_to_num(shares, copy=False, posinf=0))


def _over_the_processes(sums: np.ndarray) -> np.ndarray:
    return np.sum(_distributed.gather_array(sums), axis=0)


def shares_of_events(core: Core, sets: Flat) -> np.ndarray:
    """``(components, events)``, averaged over the sets. All processes call these together."""
    sums = np.zeros((len(core.components()), core.formula.events))
    for piece in _pieces(core, 0, sets):
        for total, means in zip(sums, piece.shares.mean(axis=1)):
            np.add.at(total, piece.owners, means)
    return _over_the_processes(sums)


def shares_of_injections(core: Core, sets: Flat) -> np.ndarray:
    """``(components, sets)``."""
    sums = np.zeros((len(core.components(1)), len(sets.reals)))
    for piece in _pieces(core, 1, sets):
        sums += piece.shares.sum(axis=2)
    return _over_the_processes(sums)


def shares_of_samples(core: Core, sets: Flat, component: str) -> np.ndarray:
    """Those of all the events' samples under one component, averaged over the sets."""
    number = core.components().index(component)
    pieces = _pieces(core, 0, sets, are_shared_out=False)
    return np.concatenate([piece.shares[number].mean(axis=0) for piece in pieces])
