"""Events and injections as one list of tables."""

import zlib
from collections.abc import Iterable

import jax
import numpy as np

from .._data import Events, HeldSource, Injections, Source
from .._params import default_dtype
from .._tables import describe, require_alike
from . import processes
from .staging import LOG_REF_PRIOR
from .tracing import Shapes

Name = str | None
_HASHED_TOGETHER = 2**18


def describe_column(name: Name) -> str:
    return "log_ref_prior" if name is LOG_REF_PRIOR else describe(name)


class Catalogue:
    def __init__(self, events: Events, injections: Injections | None) -> None:
        self.events, self.injections = events, injections
        self._sources: list[Source] = [x._source for x in (events, injections) if x is not None]
        self.counts = np.concatenate([source.counts for source in self._sources])

    def _locate(self, table: int) -> tuple[Source, int]:
        return (self._sources[0], table) if table < len(self.events) else (self._sources[1], 0)

    def owner(self, table: int) -> str:
        source, index = self._locate(table)
        return source.owners[index]

    def read(self, table: int, start: int, stop: int) -> dict[Name, np.ndarray]:
        source, index = self._locate(table)
        columns, log_ref_prior = source.read(index, start, stop)
        return {LOG_REF_PRIOR: log_ref_prior, **columns}  # type: ignore[dict-item]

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
            with processes.failing_together():
                sums = _checksums(source, names, read_all)
            if read_all:
                sums = np.sum(processes.gather(sums), axis=0).tolist()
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
