"""Events or rows, and injections, as one list of tables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._messages import listing
from .events import Events, Injections, Rows, data_of, labels_of, source_of
from .names import Numbered
from .params import default_dtype
from .sources import Source
from .tables import BARE, Columns, describe, require_alike
from .weights import normalised, totals_of

Name = str | int | None
Shapes = dict[str, jax.ShapeDtypeStruct]

LOG_REF_PRIOR, OFFSET = None, 0
"""Keys among the columns that no user's column can have. See ``weights`` for the offset."""


def describe_column(name: Name) -> str:
    if isinstance(name, str):
        return describe(name)
    return "log_ref_prior" if name is LOG_REF_PRIOR else "log_weights"


def shapes_of(example: Columns) -> Shapes:
    """The shape and device type of one row of each column."""
    return {
        n: jax.ShapeDtypeStruct(x.shape[1:], default_dtype(x.dtype)) for n, x in example.items()
    }


class Kind(NamedTuple):
    """How a set of groups is summed."""

    is_weighted: bool = False
    by_group: frozenset[str] = frozenset()
    """The columns with one value for a whole group."""
    is_plain_sum: bool = False
    """Whether the model's values are added up as they are, and not as exponentials."""


class Groups(NamedTuple):
    """Tables whose weights are each summed, and then divided by that table's normaliser."""

    source: Source
    normalisers: np.ndarray
    data: Columns
    """A row for each table."""
    is_plain_sum: bool = False

    @property
    def shared_with_samples(self) -> Columns:
        """The data that a model sees. A sample that is a plain array has no room for any."""
        return {} if BARE in {*self.data, *self.source.column_names} else self.data

    @property
    def kind(self) -> Kind:
        return Kind(self.source.is_weighted, frozenset(self.shared_with_samples), self.is_plain_sum)

    @property
    def terms(self) -> int:
        """The likelihood has one for each table, or for each row of a plain sum."""
        return int(self.source.counts[0]) if self.is_plain_sum else len(self.normalisers)

    def example(self) -> Columns:
        return self.source.example() | {n: x[:1] for n, x in self.shared_with_samples.items()}

    def read_run(self, start: int, stop: int) -> dict[Name, np.ndarray]:
        """A range of all the samples as the engine takes them, with any weights in the prior."""
        columns, log_ref_prior, logs = self.source.read_run(start, stop)
        run: dict[Name, np.ndarray] = {LOG_REF_PRIOR: log_ref_prior, **columns}  # type: ignore[dict-item]
        if logs is not None:
            tables, bounds = self.source.overlaps(start, stop)
            relative, run[OFFSET] = normalised(
                self.source, logs, np.repeat(tables, np.diff(bounds))
            )
            run[LOG_REF_PRIOR] = log_ref_prior - relative
        return run

    def read_with_data(self, start: int, stop: int) -> dict[Name, np.ndarray]:
        """As ``read_run``, with each sample's row of the data that a model sees."""
        tables, bounds = self.source.overlaps(start, stop)
        own = np.repeat(tables, np.diff(bounds))
        data: dict[Name, np.ndarray] = {n: x[own] for n, x in self.shared_with_samples.items()}
        return self.read_run(start, stop) | data

    def describe_sample(self, number: int) -> str:
        """Where one of all the samples is, for a message."""
        table = int(self.source.overlaps(number, number + 1)[0][0])
        kind = "row" if self.is_plain_sum else "sample"
        return f"{self.source.owners[table]}, {kind} {number - self.source.starts[table]}"


class Catalogue:
    """``groups`` are the events or the rows, and then the injections as one group of their own."""

    def __init__(self, events: Events | Rows, injections: Injections | None) -> None:
        self.events, self.injections, self.has_rows = events, injections, isinstance(events, Rows)
        self.names: Sequence[str] = (
            labels_of(events).names or Numbered(len(events))
            if isinstance(events, Rows)
            else events.names
        )
        source = source_of(events)
        self.groups = [Groups(source, source.counts, data_of(events), self.has_rows)]
        if injections is not None:
            self.groups.append(Groups(source_of(injections), np.array([injections.total]), {}))
        self.counts = np.concatenate([groups.source.counts for groups in self.groups])
        self.is_exact = isinstance(events, Rows) or events.exact
        if source.is_weighted:
            totals_of(source)

    def locate(self, table: int) -> tuple[Groups, int]:
        is_event = table < len(self.groups[0].normalisers)
        return (self.groups[0], table) if is_event else (self.groups[1], 0)

    def owner(self, table: int) -> str:
        groups, index = self.locate(table)
        return groups.source.owners[index]

    def read(self, table: int, start: int, stop: int) -> Columns:
        """Samples as the model sees them, with their event's data."""
        groups, index = self.locate(table)
        own = groups.shared_with_samples.items()
        data = {n: np.broadcast_to(x[index], (stop - start, *x.shape[1:])) for n, x in own}
        return groups.source.read(index, start, stop).columns | data

    def shapes(self, with_injections: bool) -> Shapes:
        """Of the events' columns, in types that may also have to hold the injections'."""
        groups = self.groups[0]
        if both := [x for x in groups.shared_with_samples if x in groups.source.column_names]:
            raise ValueError(
                f"The samples and event_data both have {listing(both)}. Rename one of the two."
            )
        events, others = groups.example(), self.groups[-1].example() if with_injections else {}
        return shapes_of(
            {n: x.astype(np.result_type(x, others.get(n, x))) for n, x in events.items()}
        )

    def require_in_injections(self, names: Iterable[Name]) -> None:
        example, last = self.groups[0].example(), self.groups[-1]
        used = {name: example[name] for name in names if isinstance(name, str)}
        if lacking := [x for x in used if x in self.groups[0].data and x not in last.example()]:
            raise ValueError(
                f"The model uses {listing(lacking)} of event_data, which the injections lack. Give "
                "each injection a value, or weigh them with a selection_model."
            )
        require_alike(last.example(), last.source.owners[0], used, "the events")
