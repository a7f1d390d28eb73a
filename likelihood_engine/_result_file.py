"""Opening a stored result."""

import os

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
