"""Progress bars for the stages around the sampling."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm.auto import tqdm

from . import _distributed

Part = TypeVar("Part")
_PATIENCE = 1.0
"""In seconds. A stage that is done sooner shows nothing."""
_IS_WANTED = contextvars.ContextVar("is_wanted", default=True)


@contextlib.contextmanager
def showing_progress(is_wanted: bool) -> Iterator[None]:
    token = _IS_WANTED.set(is_wanted)
    try:
        yield
    finally:
        _IS_WANTED.reset(token)


def progress_bar(label: str, total: int, unit: str) -> tqdm:
    is_hidden = not (_IS_WANTED.get() and _distributed.is_leader())
    return tqdm(None, label, total, False, unit=f" {unit}", delay=_PATIENCE, disable=is_hidden)


def in_progress(label: str, parts: Sequence[Part]) -> Iterator[Part]:
    with progress_bar(label, len(parts), "parts") as bar:
        for part in parts:
            yield part
            bar.update()
