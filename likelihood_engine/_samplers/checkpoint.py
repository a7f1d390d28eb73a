"""A run's progress, and its form on disk: a NumPy archive with one JSON header and no pickles."""

import dataclasses
import io
import json
import zipfile
from typing import Any

import numpy as np

from .._files import require_known_format
from .sampler import Arrays

FORMAT_VERSION = 3
"""In format 1 a bounded parameter's coordinate is a logit, and since then a probit. Before format
3 a transformed prior has the coordinates of ``Prior.as_declared``."""
_HEADER = ("format_version", "facts", "seconds", "calls_to_start", "traces")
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
    traces: dict[str, Any] | None = None
    """The hashes of the user's functions. See ``identity``."""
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
