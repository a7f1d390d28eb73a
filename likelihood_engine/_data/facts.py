"""Sizes and checksums that identify the data, whatever the mesh."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _distributed
from .catalogue import LOG_REF_PRIOR, OFFSET, Catalogue, Name
from .sources import LARGEST_READ, Source
from .tables import BARE


def facts_of(
    catalogue: Catalogue, columns: Sequence[Iterable[Name]], read_all: bool
) -> dict[str, Any]:
    """``columns`` are those in use in each set of groups.

    With ``read_all`` the processes share out the reading. Without it each checks what it holds,
    which of lazy tables is the first sample.
    """
    source, found = catalogue.groups[0].source, catalogue.injections
    facts: dict[str, Any] = {
        "data/events": len(catalogue.events),
        "data/names": zlib.crc32("\0".join(getattr(catalogue.events, "names", ())).encode()),
        "data/counts": zlib.crc32(source.counts.astype("<i8").tobytes()),
        "data/weighted": source.is_weighted,
        "data/exact": catalogue.is_exact,
        "data/injections": len(found or ()),
        **({"data/total_and_time": [found.total, found.time]} if found else {}),
    }
    for groups, used, table in zip(catalogue.groups, columns, ("events", "injections")):
        own = [name for name in used if name not in groups.data]
        with _distributed.failing_together():
            sums = _checksums(groups.source, own, read_all)
        if read_all:
            sums = np.sum(_distributed.gather(sums), axis=0).tolist()
        facts |= {f"checksum/{table}/{_key(name)}": x for name, x in zip(own, sums)}
        facts |= {f"checksum/event_data/{_key(n)}": _checksum(x, 0) for n, x in groups.data.items()}
    return facts


def _key(name: Name) -> str:
    others = {BARE: "array", LOG_REF_PRIOR: "log_ref_prior", OFFSET: "log_weights"}
    return others.get(name, f"column/{name}")


def _checksum(values: np.ndarray, start: int) -> int:
    return zlib.crc32(np.ascontiguousarray(values, "<f8").data, start)


def _checksums(source: Source, names: list[Name], share_out: bool) -> list[int]:
    ranges = [
        (index, start, min(start + LARGEST_READ, count))
        for index, count in enumerate(source.counts.tolist())
        for start in range(0, count, LARGEST_READ)
    ]
    numbered = list(enumerate(ranges if share_out or not source.is_lazy else [(0, 0, 1)]))
    if share_out:
        numbered = numbered[jax.process_index() :: jax.process_count()]
    sums = [0] * len(names)
    for number, rows in numbered:
        columns, log_ref_prior, log_weights = source.read(*rows)
        piece: dict[Name, Any] = {LOG_REF_PRIOR: log_ref_prior, OFFSET: log_weights}
        for place, name in enumerate(names):
            sums[place] += _checksum(
                columns[name] if isinstance(name, str) else piece[name], number
            )
    return sums
