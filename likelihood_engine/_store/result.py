"""``posterior.nc``: ArviZ's layout, and where in it each likelihood is. The manual lists it all."""

import json
import os
import pathlib
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from .._arguments import whole_number
from .._files import replacing, require_known_format
from .._posterior import ALONE
from . import migrations

NAME, FORMAT_VERSION = "posterior.nc", 3


def open_result(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read it into memory, in the present format."""
    try:
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            result = tree.load()
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is missing or is not a result. Finish a run first.") from error
    require_known_format(result.attrs.get("format_version"), FORMAT_VERSION, path)
    return migrations.result(result, pathlib.Path(path))


def write_result(result: xr.DataTree, path: pathlib.Path) -> None:
    with replacing(path) as draft:
        # Built in memory, as HDF5 cannot recover from a write that fails.
        draft.write_bytes(result.to_netcdf(engine="h5netcdf"))


class DataSet(NamedTuple):
    """One likelihood of a result. Its name is also its variable in the ``log_likelihood`` group."""

    name: str
    settings: dict[str, Any]
    is_joint: bool
    """Whether the analysis is, so that its other variables need the name to tell them apart."""

    def variable(self, kind: str) -> str:
        """Such as its ``"rate"`` or its ``"log_selection"``."""
        return f"{kind}_{self.name}" if self.is_joint else kind

    @property
    def dimension(self) -> str:
        return f"{self.name}_event" if self.is_joint else "event"

    def curve(self, name: str) -> str:
        """What one of its curves is stored as."""
        return f"{self.name}: {name}" if self.is_joint else name

    def about(self, sentence: str) -> str:
        return f"In {self.name!r}: {sentence}" if self.is_joint else sentence


def data_sets_in(settings: dict[str, Any]) -> list[DataSet]:
    if "likelihoods" not in settings:
        return [DataSet(ALONE, settings, False)]
    return [DataSet(name, own, True) for name, own in settings["likelihoods"].items()]


def data_sets_of(result: xr.DataTree) -> list[DataSet]:
    return data_sets_in(json.loads(result.attrs["settings"]))


def draw_numbers(result: xr.DataTree, draws: int) -> np.ndarray:
    """At most that many, spread evenly over all chains laid end to end.

    Those of a count are among those of its multiples.
    """
    total = result["posterior"].sizes["chain"] * result["posterior"].sizes["draw"]
    count = min(whole_number(draws, "draws", 1), total)
    return np.arange(count) * total // count
