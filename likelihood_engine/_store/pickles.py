"""Pickles: the user's functions as they were at the build, and the objects of earlier releases."""

import importlib.metadata
import io
import sys
from typing import Any

import cloudpickle

from .._files import require_known_format

FORMAT_VERSION = 2
_LARGEST_SNAPSHOT = 2**24
_ADDED_SINCE: dict[str, dict[str, Any]] = {
    "Events": {"exact": False, "_data": None, "_weights_were_considered": False},
    "Injections": {"_weights_were_considered": False},
    "LazySource": {"_weights": None},
    "Diagnostics": {"event_term": None, "event_influence": None},
}

# A pickle names the module of each class. These are gone, and the package itself has their classes.
_PACKAGE = __name__.partition(".")[0]
for _name in ("_diagnostics", "_samplers", "_samplers.settings"):
    sys.modules[f"{_PACKAGE}.{_name}"] = sys.modules[_PACKAGE]


def restore(instance: Any, state: dict[str, Any]) -> None:
    """The ``__setstate__`` of a class that has gained attributes since a release."""
    vars(instance).update(_ADDED_SINCE.get(type(instance).__name__, {}) | state)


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


def unseal(sealed: dict[str, Any], what: str) -> tuple[bytes, Any]:
    """The snapshot's pickle, which is to be loaded in the precision of the build, and the rest."""
    require_known_format(sealed["format_version"], FORMAT_VERSION, f"The pickled {what}")
    # In format 1, a posterior's only likelihood was in a dict under the empty name.
    rest = (
        sealed["rest"].get("", sealed["rest"]) if sealed["format_version"] == 1 else sealed["rest"]
    )
    return sealed["functions"], rest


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
    libraries = map(importlib.metadata.version, ("jax", "numpyro"))
    return [sys.modules[_PACKAGE].__version__, *libraries]
