"""``posterior.nc``: ArviZ's layout, and where in it each likelihood is. The manual lists it all."""

import io
import itertools
import json
import math
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import h5netcdf
import numpy as np
import xarray as xr

from .._arguments import whole_number
from .._files import replacing, require_known_format
from .._posterior import ALONE
from . import migrations

NAME, FORMAT_VERSION = "posterior.nc", 3
LARGE = 2**24
"""A variable of more numbers is written a piece at a time, and read only as far as it is used."""
_IN_A_PIECE = 2**21
PENDING = "is_pending"
"""In the ``encoding`` of a variable that has only its shape so far. Its pieces are to come."""


class Piece(NamedTuple):
    path: str
    """Of the variable, with its group."""
    place: tuple[Any, ...]
    values: np.ndarray


class _OpenFile(io.FileIO):
    """HDF5 cannot recover from a write that fails, so the fault is kept until it has finished."""

    fault: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        try:
            while rest and not self.fault:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.fault = error
        return size

    def __del__(self) -> None:
        self.close()


def open_result(path: str | os.PathLike[str]) -> xr.DataTree:
    """In the present format. Large variables stay in the file, even if another replaces it."""
    try:
        result = xr.open_datatree(_OpenFile(path), engine="h5netcdf")
        variables = [x for node in result.subtree for x in node.variables.values()]
        for variable in (x for x in variables if x.size <= LARGE):
            variable.load()
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is missing or is not a result. Finish a run first.") from error
    if all(variable.size <= LARGE for variable in variables):
        result.close()
    for node in result.subtree:
        node.set_close(None)
    require_known_format(result.attrs.get("format_version"), FORMAT_VERSION, path)
    return migrations.result(result, pathlib.Path(path))


def pieces_of(variable: xr.Variable) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
    """Places along its first two axes, and the values there."""
    if variable.ndim < 2:
        yield (...,), variable.values
        return
    length = max(_IN_A_PIECE // max(math.prod(variable.shape[2:]), 1), 1)
    for first in range(variable.shape[0]):
        for start in range(0, variable.shape[1], length):
            place = first, slice(start, start + length)
            yield place, variable[place].values


def write_result(result: xr.DataTree, path: pathlib.Path, pending: Iterable[Piece] = ()) -> None:
    """``pending`` has all the pieces of the variables that are marked so."""
    skeleton = result.copy()
    later: dict[str, xr.Variable] = {}
    for group, node in result.children.items():
        # Those after a large one wait too, so that the order is kept.
        reals = [str(name) for name, x in node.data_vars.items() if x.dtype.kind == "f"]
        waits = [node[name].size > LARGE or PENDING in node[name].encoding for name in reals]
        for name in itertools.compress(reals, itertools.accumulate(waits, max)):
            later[f"{group}/{name}"] = node.variables[name]
            del skeleton[group][name]
    with replacing(path) as draft:
        draft.write_bytes(skeleton.to_netcdf(engine="h5netcdf"))
        if later:
            _add_in_pieces(draft, later, pending)


def _add_in_pieces(
    path: pathlib.Path, variables: dict[str, xr.Variable], pending: Iterable[Piece]
) -> None:
    with _OpenFile(path, "r+") as content, h5netcdf.File(content, "r+") as file:
        targets = {}
        for name, variable in variables.items():
            group = file[name.partition("/")[0]]
            for dim in (x for x in variable.dims if x not in group.dimensions):
                group.dimensions[dim] = variable.sizes[dim]
            targets[name] = file.create_variable(name, variable.dims, variable.dtype)
            targets[name].attrs.update(variable.attrs)
            for place, values in () if PENDING in variable.encoding else pieces_of(variable):
                targets[name][place] = values
        for name, place, values in pending:
            targets[name][place] = values
    if content.fault:
        raise content.fault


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
