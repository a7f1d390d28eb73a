"""The first part of each Markov chain, which is not yet drawn from the posterior."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from ._table import Table, labels_of

_SHORTEST_JUDGED, _MOST_UNSETTLED = 100, 0.001
_FINISHED_POSTERIORS = "bilby", "pesummary", "gwtc1", "pycbc"


def without_burn_in(table: Table, share: float | None, event_column: str | None) -> Table:
    """Without that share of each chain. With no share, a chain that plainly has one is refused."""
    if share is None and table.log_density:
        _refuse_unsettled(table.log_density(), table.place)
    if not share:
        return table
    is_a_chain = table.log_density or table.chains
    if not is_a_chain and (table.weights or table.layout in _FINISHED_POSTERIORS):
        raise ValueError(
            f"{table.place} is a finished posterior, whose rows are not in the order of a chain "
            "and may be in that of their likelihood. Leave out burn_in."
        )
    kept, as_text = _after_burn_in(table, share, event_column), table.as_text

    def column(name: str) -> np.ndarray:
        return table.read([name])[name][kept]

    def written(name: str, rows: Any) -> np.ndarray:
        return labels_of(table, name, kept)[rows]

    columns = {name: functools.partial(column, name) for name in table.columns}
    return dataclasses.replace(table, columns=columns, as_text=as_text and written)


def _after_burn_in(table: Table, share: float, event_column: str | None) -> np.ndarray:
    """Whether each row is kept. A table may hold several events, and several chains of each."""
    naming = [table.require(event_column) if event_column else None, table.find("chain", "walker")]
    keys = [labels_of(table, name) for name in naming if name]
    if table.chains:
        keys.append(table.chains())
    if not keys:
        keys = [np.zeros(len(labels_of(table, next(iter(table.columns)))))]
    chains = pd.Series(0, range(len(keys[0]))).groupby(keys)
    return np.asarray(chains.cumcount() >= np.floor(share * chains.transform("size")))


def _refuse_unsettled(logs: np.ndarray, place: str) -> None:
    if len(logs) < _SHORTEST_JUDGED:
        return
    later = logs[len(logs) // 2 :]
    later = later[np.isfinite(later)]  # A walker may be stuck outside the prior.
    if not len(later):
        return
    unsettled = np.flatnonzero(logs < later.min() - max(2 * np.ptp(later), 10))
    if len(unsettled) > _MOST_UNSETTLED * len(logs):
        raise ValueError(
            f"{place} begins with its burn-in: up to row {unsettled[-1] + 1:,} of "
            f"{len(logs):,}, the log density is far below that of the later rows. Give "
            "burn_in, the share of each chain to leave out, such as 0.5."
        )
