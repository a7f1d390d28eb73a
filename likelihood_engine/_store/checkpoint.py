"""``checkpoint.npz``: a NumPy archive with one JSON header and no pickles."""

import contextlib
import dataclasses
import io
import json
import pathlib
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._files import require_known_format
from .states import Arrays, below

NAME, FORMAT_VERSION = "checkpoint.npz", 5
_OF_ANY_LIKELIHOOD = "(likelihoods/[^/]+/)?"
"""A fact's key may begin with the name of its likelihood."""


@dataclasses.dataclass
class Checkpoint:
    facts: dict[str, Any]
    """The data, settings and seed, which a resumed run must share. ``fact_name`` lists the keys."""
    probes: Arrays
    """Some points, with the prior and the likelihood there. They identify both on any mesh."""
    traces: dict[str, Any] | None
    """The ``hashes`` of the user's functions, and the versions that those were ``made_by``."""
    state: Arrays = dataclasses.field(default_factory=dict)
    """The sampler's, as ``states`` lays it out."""
    seconds: float = 0.0

    def write(self, path: pathlib.Path) -> None:
        header = {"facts": self.facts, "traces": self.traces, "seconds": self.seconds}
        text = json.dumps({"format_version": FORMAT_VERSION, **header})
        arrays: Any = {f"state/{name}": x for name, x in self.state.items()}
        arrays |= {f"probes/{name}": x for name, x in self.probes.items()}
        with path.open("wb") as file:
            np.savez(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)

    @classmethod
    def of(cls, header: dict[str, Any], arrays: Arrays) -> "Checkpoint":
        probes, state = below("probes", arrays), below("state", arrays)
        return cls(header["facts"], probes, header["traces"], state, header["seconds"])


def unpack(content: bytes, source: object) -> tuple[dict[str, Any], Arrays]:
    """The header and the arrays of a checkpoint, in this format or an earlier one."""
    with naming_damage(source):
        arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
        header = json.loads(arrays.pop("header").tobytes())
        version = header["format_version"]
    require_known_format(version, FORMAT_VERSION, source)
    return header, arrays


@contextlib.contextmanager
def naming_damage(source: object) -> Iterator[None]:
    try:
        yield
    except (EOFError, KeyError, OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{source} is damaged, or is not a checkpoint. Restore it, or start again with "
            "overwrite."
        ) from error


def facts_of_the_data(facts: dict[str, Any]) -> dict[str, Any]:
    """Those that two runs must share to be compared."""
    pattern = re.compile(f"{_OF_ANY_LIKELIHOOD}(data|checksum)/")
    return {key: fact for key, fact in facts.items() if pattern.match(key)}


def is_a_checksum(key: str) -> bool:
    return bool(re.match(f"{_OF_ANY_LIKELIHOOD}checksum/", key))
