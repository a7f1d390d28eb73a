"""Opening a stored result, and where it keeps each likelihood."""

import json
import os
from typing import Any, NamedTuple

import xarray as xr

from ._files import require_known_format

FORMAT_VERSION = 1


def open_result(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read a ``posterior.nc`` into memory."""
    try:
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            result = tree.load()
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is missing or is not a result. Finish a run first.") from error
    require_known_format(result.attrs.get("format_version"), FORMAT_VERSION, path)
    return result


class Part(NamedTuple):
    """One likelihood of a result. The only one of an analysis that is not joint has no name."""

    name: str
    settings: dict[str, Any]

    def variable(self, kind: str) -> str:
        """Such as its ``"rate"`` or its ``"log_selection"``."""
        return f"{kind}_{self.name}" if self.name else kind

    @property
    def pointwise(self) -> str:
        """Its variable in the ``log_likelihood`` group."""
        return self.name or "events"

    @property
    def dimension(self) -> str:
        return f"{self.name}_event" if self.name else "event"

    def curve(self, name: str) -> str:
        """What one of its curves is stored as."""
        return f"{self.name}: {name}" if self.name else name

    def says(self, sentence: str) -> str:
        return f"In {self.name!r}: {sentence}" if self.name else sentence


def parts_in(settings: dict[str, Any]) -> list[Part]:
    return [Part(name, own) for name, own in settings.get("likelihoods", {"": settings}).items()]


def parts_of(result: xr.DataTree) -> list[Part]:
    return parts_in(json.loads(result.attrs["settings"]))
