"""The lock that keeps a second run out of a folder."""

import contextlib
import os
import pathlib
import warnings
from collections.abc import Iterator

import filelock
import jax

from .. import _distributed
from .._cluster import launch_of

_LOCK, _MARKER = "run.lock", "run.marker"
"""The second is the lock where the file system has no ``flock``. It outlives a killed run."""


@contextlib.contextmanager
def locked(folder: pathlib.Path) -> Iterator[None]:
    """The leading process holds it. The system drops it when that dies, so a kill leaves none."""
    with contextlib.ExitStack() as held:
        _distributed.as_leader(lambda: _acquire(folder, held))
        yield


def _acquire(folder: pathlib.Path, held: contextlib.ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if launch := jax.process_count() == 1 and launch_of(os.environ):
        warnings.warn(
            f"This is one of {launch.size} processes that have not been joined, so each would "
            f"make its own run in {folder}. Call likelihood_engine.initialize_cluster() first, or "
            "give each its own folder.",
            stacklevel=2,
        )
    try:
        try:
            held.enter_context(filelock.FileLock(folder / _LOCK, timeout=0, fallback_to_soft=False))
        except (filelock.Timeout, PermissionError):
            raise
        except (NotImplementedError, OSError):
            # Each file system refuses flock with a number of its own: Cray's DVS has 524.
            held.enter_context(filelock.SoftFileLock(folder / _MARKER, timeout=0))
    except filelock.Timeout as error:
        raise RuntimeError(
            f"Another run is using {folder}. Wait for it, or choose another folder. If none is, "
            f"as after a node has died, delete {error.lock_file}."
        ) from None
