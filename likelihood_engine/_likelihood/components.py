"""Each component's part in the weights of the samples, for a model that is a sum of some."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from .. import _distributed
from .._data.catalogue import LOG_REF_PRIOR, Groups
from .._data.params import Flat
from .._engine import RUN
from .._progress import in_progress
from .anywhere import Populations, Table
from .core import Core

_WEIGHTS_IN_A_PIECE, _SHORTEST_PIECE = 2**22, 2**13


class _Piece(NamedTuple):
    """Some consecutive samples."""

    owners: np.ndarray
    """The event or the row that each is of."""
    shares: np.ndarray
    """``(components, sets, samples)``, of the sum over all its owner's samples and components."""


def _tables(groups: Groups, length: int, are_shared_out: bool) -> Iterator[tuple[int, int, Table]]:
    """Where each starts and stops. They are read again, so nothing is kept for all the samples."""
    total = int(groups.source.starts[-1])
    starts = range(0, total, length)
    if are_shared_out:
        starts = starts[jax.process_index() :: jax.process_count()]
    for start in in_progress("the components", starts):
        stop = min(start + length, total)
        yield start, stop, groups.read_with_data(start, stop)


def _pieces(core: Core, sets: Flat, are_shared_out: bool = True) -> Iterator[_Piece]:
    """Of the events' samples, or of the rows."""
    groups = core.catalogue.groups[0]
    parts = [Populations(core.weigher(0, name), sets) for name in core.components()]
    if not groups.is_plain_sum:
        log_sums = core.diagnostics(sets).event_log_likelihood + np.log(groups.normalisers)
    length = max(_WEIGHTS_IN_A_PIECE // len(sets.reals), _SHORTEST_PIECE)
    for start, stop, table in _tables(groups, length, are_shared_out):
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


def shares_of_events(core: Core, sets: Flat) -> np.ndarray:
    """``(components, events)``, averaged over the sets. All processes call these together."""
    sums = np.zeros((len(core.components()), core.formula.events))
    for piece in _pieces(core, sets):
        for total, means in zip(sums, piece.shares.mean(axis=1)):
            np.add.at(total, piece.owners, means)
    return np.sum(_distributed.gather_array(sums), axis=0)


def shares_of_injections(core: Core, sets: Flat) -> np.ndarray:
    """``(components, sets)``."""
    parts = [Populations(core.weigher(1, name), sets) for name in core.components(1)]
    log_sums = np.full((len(parts), len(sets.reals)), -np.inf)
    length = RUN * max(_WEIGHTS_IN_A_PIECE // len(sets.reals), 1)
    for _, _, table in _tables(core.catalogue.groups[1], length, are_shared_out=True):
        log_sums = np.logaddexp(log_sums, [_log_sum(part, table) for part in parts])
    return softmax(logsumexp(_distributed.gather_array(log_sums), axis=0), axis=0)


def _log_sum(populations: Populations, table: Table) -> np.ndarray:
    """Of the weights of a table's samples, for each set."""
    count = len(table[LOG_REF_PRIOR])

    def read(runs: np.ndarray) -> Table:
        rows = RUN * runs + np.arange(RUN)[:, None]
        points = {name: values[np.minimum(rows, count - 1)] for name, values in table.items()}
        return points | {LOG_REF_PRIOR: np.where(rows < count, points[LOG_REF_PRIOR], np.inf)}

    return logsumexp(populations.log_sums(read, -(-count // RUN)), axis=1)


def shares_of_samples(core: Core, sets: Flat, component: str) -> np.ndarray:
    """Those of all the events' samples under one component, averaged over the sets."""
    number = core.components().index(component)
    pieces = _pieces(core, sets, are_shared_out=False)
    return np.concatenate([piece.shares[number].mean(axis=0) for piece in pieces])
