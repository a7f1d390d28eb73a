"""The names of events and rows, which are not written out until somebody asks."""

import collections
import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._messages import listing

_NEAREST = 3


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


def are_kept(names: Sequence[str], excluded: str | Iterable[Any]) -> np.ndarray:
    """Whether each event stays. A name that is no event's would leave the wrong ones in."""
    unwanted = [excluded] if isinstance(excluded, str) else list(map(str, excluded))
    known = set(names)
    for name in (name for name in unwanted if name not in known):
        # A catalogue often has an event's full name, where its papers have the first part.
        longer = [other for other in names if other.startswith(name)]
        nearest = dict.fromkeys([*longer, *difflib.get_close_matches(name, names, _NEAREST, 0)])
        raise ValueError(
            f"There is no event {name!r} to leave out. The nearest names are "
            f"{listing(list(nearest)[:_NEAREST])}."
        )
    if known <= set(unwanted):
        raise ValueError("That would leave out every event. Keep at least one.")
    return ~np.isin(names, unwanted)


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
