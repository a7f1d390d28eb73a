"""Tables of samples from text, HDF5, JSON, NumPy and NetCDF files, and finished results."""

import os
from typing import Any

from ._events import read_events
from ._formats import read_table

__all__ = ["read_events", "read_result", "read_table"]


def read_result(path: str | os.PathLike[str]) -> Any:
    """A ``posterior.nc`` of this or an earlier release, as an ``xarray.DataTree``."""
    from .._store.result import open_result

    return open_result(path)
