"""The user's functions as they were at the build, for a pickle that is made later."""

import importlib.metadata
import io
import pickle
from typing import Any

import cloudpickle

from ._files import require_known_format

FORMAT_VERSION = 1
_LARGEST_SNAPSHOT = 2**24


class _Bounded(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _LARGEST_SNAPSHOT:
            raise MemoryError
        return super().write(content)


class Snapshot:
    """Pickled at once, before the loop variables and arrays of a closure can change.

    Most objects are never pickled, so nothing here may fail or take long. What is too large, or
    cannot be pickled, is tried again when somebody asks, who then sees the error.
    """

    def __init__(self, content: Any) -> None:
        self._content, self._early = content, None
        try:
            cloudpickle.dump(content, buffer := _Bounded())
            self._early = buffer.getvalue()
        except Exception:
            pass

    def sealed(self, fingerprint: str, rest: Any) -> dict[str, Any]:
        """What a pickle holds. ``fingerprint`` is that of the trace that was made at the build."""
        return {
            "format_version": FORMAT_VERSION,
            "functions": self._early or cloudpickle.dumps(self._content),
            "rest": rest,
            "fingerprint": fingerprint,
            "versions": _versions(),
        }


def unseal(sealed: dict[str, Any], what: str) -> tuple[Any, Any]:
    require_known_format(sealed["format_version"], FORMAT_VERSION, f"The pickled {what}")
    return pickle.loads(sealed["functions"]), sealed["rest"]


def require_unchanged(sealed: dict[str, Any], fingerprint: str, what: str) -> None:
    """A function of an importable module is pickled by name, and may since have changed.

    Other versions of the libraries trace the same function differently, and then nothing is known.
    """
    if sealed["versions"] == _versions() and sealed["fingerprint"] != fingerprint:
        raise ValueError(
            f"The pickled {what} has a function that now computes something else: its module, or "
            f"a global that it reads, has changed. Undo that, or build the {what} anew."
        )


def _versions() -> list[str]:
    from . import __version__

    return [__version__, *map(importlib.metadata.version, ("jax", "numpyro"))]
