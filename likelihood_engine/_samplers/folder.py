"""A run's output folder. Only the leading process touches it, and all share its fate."""

import contextlib
import os
import pathlib
import warnings
from collections.abc import Iterator

import filelock
import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._cluster import launch_of
from .._files import replacing
from .._result_file import open_result
from .checkpoint import Checkpoint

CHECKPOINT, RESULT, _LOCK = "checkpoint.npz", "posterior.nc", "run.lock"
_MARKER = "run.marker"
"""The lock where the file system has no ``flock``. It outlives a run that is killed."""


def _warn_of_copies(count: int, path: pathlib.Path) -> None:
    warnings.warn(
        f"This is one of {count} processes that have not been joined, so each would make its own "
        f"run in {path}. Call likelihood_engine.initialize_cluster() first, or give each its "
        "own folder.",
        stacklevel=2,
    )


class Folder:
    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        self.path = pathlib.Path(path)
        self._discard = overwrite

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed run leaves none."""
        held = contextlib.ExitStack()

        def acquire() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            if launch := jax.process_count() == 1 and launch_of(os.environ):
                _warn_of_copies(launch.size, self.path)
            try:
                try:
                    lock = filelock.FileLock(self.path / _LOCK, timeout=0, fallback_to_soft=False)
                    held.enter_context(lock)
                except (filelock.Timeout, PermissionError):
                    raise
                except (NotImplementedError, OSError):
                    # Each file system refuses flock with a number of its own: Cray's DVS has 524.
                    held.enter_context(filelock.SoftFileLock(self.path / _MARKER, timeout=0))
            except filelock.Timeout as error:
                raise RuntimeError(
                    f"Another run is using {self.path}. Wait for it, or choose another folder. If "
                    f"none is, as after a node has died, delete {error.lock_file}."
                ) from None

        with held:
            _distributed.as_leader(acquire)
            yield

    def load(self) -> Checkpoint | None:
        def read() -> bytes | None:
            if (self.path / CHECKPOINT).exists():
                return (self.path / CHECKPOINT).read_bytes()
            if (self.path / RESULT).exists():
                raise FileExistsError(
                    f"{self.path / RESULT} is a finished result, with no checkpoint to go on "
                    "from. Choose another folder, or ask for overwrite."
                )
            return None

        content = None if self._discard else _distributed.as_leader(read)
        size = _distributed.gather(None if content is None else len(content))[0]
        if size is None:
            return None
        content = _distributed.from_leader(
            np.frombuffer(content or bytes(size), np.uint8)
        ).tobytes()
        return Checkpoint.from_bytes(content, self.path / CHECKPOINT)

    def finished(self) -> tuple[int, int | None]:
        """The stored result's draws, and the calls that it took if it says so."""

        def count() -> tuple[int, int | None]:
            if self._discard or not (self.path / RESULT).exists():
                return 0, None
            result = open_result(self.path / RESULT)
            calls = result.attrs.get("likelihood_calls")
            return result["posterior"].sizes["draw"], None if calls is None else int(calls)

        return _distributed.ask(count)

    def save(self, checkpoint: Checkpoint) -> None:
        def write() -> None:
            with replacing(self.path / CHECKPOINT) as draft:
                draft.write_bytes(checkpoint.to_bytes())
                if self._discard:  # The old result must never be taken for this checkpoint's.
                    (self.path / RESULT).unlink(missing_ok=True)

        _distributed.as_leader(write)
        self._discard = False

    def lacks(self, attribute: str) -> bool:
        return _distributed.ask(lambda: attribute not in open_result(self.path / RESULT).attrs)

    def amend(self, result: xr.DataTree) -> xr.DataTree:
        """Store what has been added to a result, unless the run has gone on meanwhile.

        Returns it with whatever was added before, in the leading process.
        """

        def merged() -> xr.DataTree:
            stored = open_result(self.path / RESULT)
            ours, theirs = (np.asarray(x["sample_stats"]["lp"]) for x in (result, stored))
            if not np.array_equal(ours, theirs):
                return result
            groups = {name: x for name, x in result.children.items() if name not in stored}
            if groups or result.attrs.keys() - stored.attrs.keys():
                stored.attrs = result.attrs | stored.attrs
                stored.update(groups)
                self._write(stored)
            return stored

        with self.locked():
            return _distributed.as_leader(merged) or result

    def finish(self, result: xr.DataTree) -> None:
        _distributed.as_leader(lambda: self._write(result))

    def _write(self, result: xr.DataTree) -> None:
        with replacing(self.path / RESULT) as draft:
            # Built in memory, as HDF5 cannot recover from a write that fails.
            draft.write_bytes(result.to_netcdf(engine="h5netcdf"))
