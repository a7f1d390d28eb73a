"""The names of events and rows, which are not written out until somebody asks."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from .._messages import listing


def event_names(names: Sequence[Any] | None, count: int) -> tuple[str, ...]:
    if count == 0:
        raise ValueError("There are no events. Give at least one table of samples.")
    labels = tuple(map(str, range(count) if names is None else names))
    if len(labels) != count or isinstance(names, str):
        raise ValueError(f"There are {count} events, but names is {listing(labels)}. Name each.")
    if names is not None and len(set(labels)) < count:
        repeated = [name for name, times in collections.Counter(labels).items() if times > 1]
        raise ValueError(f"Duplicate event names: {listing(repeated)}. Make each name unique.")
    return labels


@dataclasses.dataclass(frozen=True)
class Numbered(Sequence[str]):
    """``"0"``, ``"1"`` and so on."""

    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        numbers = range(self.length)[index]
        return tuple(map(str, numbers)) if isinstance(numbers, range) else str(numbers)


@dataclasses.dataclass(frozen=True)
class Owners(Sequence[str]):
    """What an error calls each event."""

    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return f"Event {self.names[index]!r}"
