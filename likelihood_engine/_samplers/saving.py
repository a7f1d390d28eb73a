"""Saving a run at intervals, and before a signal stops it."""

import contextlib
import time
from collections.abc import Callable

from .. import _distributed
from .checkpoint import Checkpoint
from .folder import Folder
from .interrupts import deferred_signals, stop_for


class Saver(contextlib.ExitStack):
    """While it is entered, SIGTERM and Ctrl-C wait for the next ``pause``."""

    def __init__(self, folder: Folder | None, seconds: float) -> None:
        super().__init__()
        self._folder, self._seconds = folder, seconds

    def __enter__(self) -> "Saver":
        self._saved = time.monotonic()
        self._received = self.enter_context(deferred_signals()) if self._folder else []
        return self

    def pause(self, checkpoint: Callable[[], Checkpoint], finished: bool) -> None:
        if self._folder is None:
            return
        # Clocks and signals differ between processes, and their decisions must not.
        is_due = time.monotonic() - self._saved >= self._seconds
        votes = _distributed.gather([is_due, [*self._received]])
        stops = [number for _, received in votes for number in received]
        if votes[0][0] or stops or finished:
            self._folder.save(checkpoint())
            self._saved = time.monotonic()
        if stops:
            stop_for(stops[0])
