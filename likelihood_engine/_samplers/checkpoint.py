"""A run's progress, and its form on disk: a NumPy archive with one JSON header and no pickles."""

import dataclasses
import io
import json
import zipfile
from typing import Any

import numpy as np

from .._files import require_known_format
from .sampler import Arrays

FORMAT_VERSION = 2
"""In format 1 a bounded parameter's coordinate is a logit, and since then a probit."""
_HEADER = ("format_version", "facts", "seconds", "calls_to_start")
_GROUPS = ("state", "record", "probes")


@dataclasses.dataclass
class Checkpoint:
    facts: dict[str, Any]
    """The data, settings and seed, which a resumed run must share."""
    probes: Arrays
    """Some points, with the prior and the likelihood there. They identify both on any mesh."""
    state: Arrays
    record: Arrays
    """Positions and statistics of every iteration so far, warm-up included."""
    seconds: float = 0.0
    calls_to_start: int = 0
    """The likelihood calls that found the starting points."""
    format_version: int = FORMAT_VERSION
    """A run stays in the format that it was begun in."""

    @property
    def iterations(self) -> int:
        return len(self.record.get("position", ()))

    def to_bytes(self) -> bytes:
        header = {name: getattr(self, name) for name in _HEADER}
        arrays = {f"{g}.{name}": x for g in _GROUPS for name, x in getattr(self, g).items()}
        buffer = io.BytesIO()
        np.savez(buffer, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, source: object) -> "Checkpoint":
        try:
            arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            version = header["format_version"]
        except (EOFError, KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{source} is damaged, or is not a checkpoint. Restore it, or start again with "
                "overwrite."
            ) from error
        require_known_format(version, FORMAT_VERSION, source)
        groups: dict[str, Any] = {group: {} for group in _GROUPS}
        for key, array in arrays.items():
            group, name = key.split(".", 1)
            groups[group][name] = array
        return cls(**{name: header[name] for name in _HEADER if name in header}, **groups)

    def difference(self, facts: dict[str, Any]) -> str | None:
        """What fact differs between the run that was saved and the one that is asked for."""
        now = json.loads(json.dumps(facts))
        for name, before in self.facts.items():
            if now.get(name) != before:
                return f"{name} was {before!r} and is now {now.get(name)!r}"
        return None

    def drift(self, probes: Arrays) -> str | None:
        """What gives another value at the saved points, beyond rounding."""
        tolerance = 1e-9 if self.probes["points"].dtype == np.float64 else 1e-4
        for name, before in self.probes.items():
            after = probes.get(name)
            if after is None or not np.allclose(
                after, before, tolerance, tolerance, equal_nan=True
            ):
                return f"{name} has changed"
        return None
