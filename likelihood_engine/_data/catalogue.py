"""Events and injections as one list of tables."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from .. import _distributed
from .events import Events, Injections, source_of
from .params import default_dtype
from .sources import HeldSource, Source
from .tables import describe, require_alike

Name = str | None
Shapes = dict[str, jax.ShapeDtypeStruct]

LOG_REF_PRIOR = None
"""The key of the reference prior among the columns, which no user's column can have."""
_HASHED_TOGETHER = 2**18


def describe_column(name: Name) -> str:
    return "log_ref_prior" if name is LOG_REF_PRIOR else describe(name)


def is_about_the_data(fact: str) -> bool:
    """Whether a run's fact of that name is one of ``Catalogue.facts``."""
    return fact.startswith(
        ("the number of events", "the events'", "the injections", "the checksum")
    )


class Groups(NamedTuple):
    """Tables whose weights are each summed, and then divided by that table's normaliser."""

    source: Source
    normalisers: np.ndarray

    def read(self, table: int, start: int, stop: int) -> dict[Name, np.ndarray]:
        columns, log_ref_prior = self.source.read(table, start, stop)
        return {LOG_REF_PRIOR: log_ref_prior, **columns}  # type: ignore[dict-item]


class Catalogue:
    """``groups`` are the events, and then the injections as one group of their own."""

    def __init__(self, events: Events, injections: Injections | None) -> None:
        self.events, self.injections = events, injections
        self.groups = [Groups(source_of(events), events.counts)]
        if injections is not None:
            self.groups.append(Groups(source_of(injections), np.array([injections.total])))
        self._sources = [groups.source for groups in self.groups]
        self.counts = np.concatenate([source.counts for source in self._sources])

    def _locate(self, table: int) -> tuple[Groups, int]:
        return (self.groups[0], table) if table < len(self.events) else (self.groups[1], 0)

    def owner(self, table: int) -> str:
        groups, index = self._locate(table)
        return groups.source.owners[index]

    def read(self, table: int, start: int, stop: int) -> dict[Name, np.ndarray]:
        groups, index = self._locate(table)
        return groups.read(index, start, stop)

    def shapes(self) -> Shapes:
        """The shape and device type of one sample of each of the events' columns."""
        events, others = self._sources[0].example(), self._sources[-1].example()
        return {
            name: jax.ShapeDtypeStruct(
                rows.shape[1:], default_dtype(np.result_type(rows, others.get(name, rows)))
            )
            for name, rows in events.items()
        }

    def require_in_injections(self, names: Iterable[Name]) -> None:
        example = self._sources[0].example()
        used = {name: example[name] for name in names if name is not LOG_REF_PRIOR}
        owner = self._sources[-1].owners[0]
        require_alike(self._sources[-1].example(), owner, used, "the events")

    def facts(self, names: Iterable[Name], read_all: bool) -> dict[str, object]:
        """Sizes and checksums that identify the data, whatever the mesh.

        With ``read_all`` the processes share out the reading. Without it each process checks
        what it holds, which for lazy tables is their first sample.
        """
        names = list(names)
        facts: dict[str, object] = {
            "the number of events": len(self.events),
            "the events' names": zlib.crc32("\0".join(self.events.names).encode()),
            "the events' sample counts": zlib.crc32(self.events.counts.astype("<i8").tobytes()),
            "the injections": repr(self.injections),
        }
        if self.injections is not None:
            facts["the injections' total and time"] = [self.injections.total, self.injections.time]
        for source, label in zip(self._sources, ("events", "injections")):
            with _distributed.failing_together():
                sums = _checksums(source, names, read_all)
            if read_all:
                sums = np.sum(_distributed.gather(sums), axis=0).tolist()
            for name, checksum in zip(names, sums):
                facts[f"the checksum of {describe_column(name)} of the {label}"] = checksum
        return facts


def _checksums(source: Source, names: list[Name], share_out: bool) -> list[int]:
    ranges = [
        (index, start, min(start + _HASHED_TOGETHER, count))
        for index, count in enumerate(source.counts.tolist())
        for start in range(0, count, _HASHED_TOGETHER)
    ]
    numbered = list(
        enumerate(ranges if share_out or isinstance(source, HeldSource) else [(0, 0, 1)])
    )
    if share_out:
        numbered = numbered[jax.process_index() :: jax.process_count()]
    sums = [0] * len(names)
    for number, rows in numbered:
        columns, log_ref_prior = source.read(*rows)
        for place, name in enumerate(names):
            values = log_ref_prior if name is LOG_REF_PRIOR else columns[name]
            sums[place] += zlib.crc32(np.ascontiguousarray(values, "<f8").data, number)
    return sums
