"""Many small tables as one, checked all at once. A million of them then take seconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .sources import HeldSource, JoinedSource, Source, checked_piece
from .tables import BARE, column_names

_MANY, _SMALL = 1000, 1000


def held(
    owners: Sequence[str],
    given: Sequence[Any],
    priors: Sequence[Any],
    weights: Sequence[Any] | None,
) -> Source:
    """The tables in memory. ``priors`` and ``weights`` have an entry for each."""
    if len(given) >= _MANY:
        try:
            if joined := _joined(owners, given, priors, weights):
                return joined
        except (IndexError, KeyError, TypeError, ValueError):
            pass  # Checking the tables one by one finds the fault, and names its event.
    return HeldSource(owners, given, priors, weights)


def _joined(
    owners: Sequence[str],
    given: Sequence[Any],
    priors: Sequence[Any],
    weights: Sequence[Any] | None,
) -> JoinedSource | None:
    names = column_names(given[0])
    if names and {len(x if type(x) is dict else column_names(x) or ()) for x in given} != {
        len(names)
    }:
        return None
    parts = {name: [x[name] for x in given] for name in names} if names else {BARE: given}
    counts, *others = (np.fromiter(map(len, x), np.int64, len(given)) for x in parts.values())
    if counts.mean() > _SMALL or not counts.all() or any((x != counts).any() for x in others):
        return None
    if any(np.ma.MaskedArray in set(map(type, x)) for x in parts.values()):
        return None
    columns = {name: np.concatenate(x) for name, x in parts.items()}

    def per_sample(entries: Sequence[Any]) -> Any:
        if isinstance(entries[0], str) and set(entries) == {entries[0]}:
            return entries[0]
        with np.errstate(divide="ignore", invalid="ignore"):
            # A function sees one event at a time, as it does when there are few.
            values = [
                x(table if names else np.asarray(table)) if callable(x) else x
                for x, table in zip(entries, given)
            ]
        if set(map(type, values)) <= {int, float, np.float64}:
            return np.repeat(values, counts)
        if (np.fromiter(map(len, values), np.int64, len(given)) != counts).any():
            raise ValueError
        return np.concatenate(values)

    own_weights = None if weights is None else per_sample(weights)
    table = columns.get(BARE, columns)
    whole = checked_piece(table, per_sample(priors), own_weights, "", weights is not None)
    return JoinedSource(owners, counts, whole)
