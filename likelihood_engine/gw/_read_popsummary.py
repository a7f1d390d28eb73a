"""A popsummary file as a result.

h5py reads it directly, since popsummary would make a new file where the path is mistyped.
"""

import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._files import require_known_format
from .._messages import listing, stored_name
from ._coordinates import UNITS
from ._popsummary import FORMAT_VERSION, LVK_COLUMNS, RATES, SHOWN
from ._redshift import RATE_UNIT

_STATISTICS = {
    "log_likelihood": "total_log_likelihood",
    "variance": "likelihood_variance",
    "log_prior": "log_prior",
}
_OUR_COLUMNS = {theirs: ours for ours, theirs in LVK_COLUMNS.items()}
_OUR_RATES = {theirs: ours for ours, theirs in RATES.items()}


def read_popsummary(path: str | os.PathLike[str]) -> Any:
    """A file of the LVK's or of ours, as a result with one chain and its curves.

    It serves the figures, ``analysis.summary``, and whatever takes a table of draws.
    """
    import h5py

    from ..analysis._stored_curves import with_variables

    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise ValueError(f"{path} is missing, or is no whole HDF5 file. Check the path.") from error
    with file:
        if "posterior/hyperparameter_samples" not in file or "hyperparameters" not in file.attrs:
            raise ValueError(
                f"{path} lacks popsummary's hyperparameters or their samples. Read a plain table "
                "of draws with io.read_table."
            )
        require_known_format(file.attrs.get("format_version", 1), FORMAT_VERSION, path)
        result = _draws(file, path)
        curves = list(_curves(file.get("posterior/rates_on_grids", {}), path))
    return with_variables(result, curves) if curves else result


def _texts(values: Any) -> list[str]:
    return [x.decode() if isinstance(x, bytes) else str(x) for x in np.ravel(values)]


def _draws(file: Any, path: object) -> Any:
    import xarray as xr

    names = _texts(file.attrs["hyperparameters"])
    table = file["all_draws" if "all_draws" in file else "posterior"]["hyperparameter_samples"]
    if (
        table.ndim != 2
        or table.shape[1] != len(names)
        or not len(table)
        or len({*names}) < len(names)
    ):
        raise ValueError(
            f"{path} names the hyperparameters {listing(names)}, and its samples have the shape "
            f"{table.shape}. It needs one column for each name."
        )
    units, descriptions = (
        dict(zip(names, _texts(file.attrs.get(f"hyperparameter_{key}", []))))
        for key in ("units", "descriptions")
    )
    groups: dict[str, dict[str, Any]] = {"posterior": {}, "sample_stats": {}, "constant_data": {}}
    for name, values in zip(names, np.asarray(table, float).T):
        attrs = {"units": units.get(name), "description": descriptions.get(name)}
        variable = ("chain", "draw"), values[None], {key: x for key, x in attrs.items() if x}
        # In a file of ours, a statistic has its longer name if a parameter has the shorter.
        if name in _STATISTICS.values() or _STATISTICS.get(name, name) not in names:
            groups["sample_stats"][_STATISTICS.get(name, name)] = variable
        elif len(values) > 1 and (values == values[0]).all():
            groups["constant_data"][stored_name(name)] = values[0]
        else:
            groups["posterior"][stored_name(name) + "_" * (name in ("chain", "draw"))] = variable
    given = {key: file.attrs.get(key) for key in ("log_evidence", "log_evidence_error")}
    evidence = {key: float(x) for key, x in given.items() if isinstance(x, float | np.floating)}
    datasets = {name: xr.Dataset(x) for name, x in groups.items() if x or name == "posterior"}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=evidence), **datasets})


def _curves(grids: Any, path: object) -> Iterator[Any]:
    """Each as a result stores it."""
    from ..analysis._curve import Curve

    left_out = []
    for key, grid in grids.items():
        positions = np.atleast_2d(np.asarray(grid["positions"], float))
        rates = np.asarray(grid["rates"], float)
        if len(positions) > 1 or rates.shape[1:] != positions.shape[1:] or positions.size < 2:
            left_out.append(key)
            continue
        order = np.argsort(positions[0])
        curve = Curve(positions[0, order], rates[:, order])
        rows = grid.attrs.get("hyperparameter_sample_idx_map", "None")
        rows = np.arange(len(rates)) if np.ndim(rows) == 0 else np.asarray(rows)
        column = _texts(grid.attrs.get("parameters", key))[0]
        column = _OUR_COLUMNS.get(column, column)
        if "quantity" in grid.attrs:
            yield _of_our_own(key, column, curve, rows, grid.attrs)
        else:
            yield from _of_the_lvks(key, column, curve, rows)
    if left_out:
        warnings.warn(
            f"{path}: the grids {listing(left_out)} are no curves in one parameter, and are left "
            "out. popsummary itself reads them.",
            stacklevel=3,
        )


def _of_our_own(key: str, column: str, curve: Any, rows: np.ndarray, attrs: Any) -> Any:
    from ..analysis._curve import Meaning
    from ..analysis._stored_curves import as_variable

    (quantity,) = _texts(attrs["quantity"])
    is_a_rate = key in _OUR_RATES and not quantity.startswith("density")
    name = _OUR_RATES[key] if is_a_rate else _OUR_COLUMNS.get(key, key.removeprefix("p_"))
    curve = curve.meant(Meaning(column, quantity))
    variable = as_variable(attrs.get("name", name), curve, rows, attrs.get("component"))
    return variable.assign_attrs({x: attrs[x] for x in SHOWN if x in attrs})


def _of_the_lvks(key: str, column: str, curve: Any, rows: np.ndarray) -> Iterator[Any]:
    """Their files do not say at which redshift a rate is, so it is given as a density too."""
    from ..analysis._curve import Curve, Meaning
    from ..analysis._stored_curves import as_variable

    if key == "redshift":
        meaning = Meaning(column, f"R(z) ({RATE_UNIT})", is_logarithmic=True)
        yield as_variable("R(z)", curve.meant(meaning), rows, None)
        return
    unit = UNITS.get(column, "")
    areas = np.trapezoid(curve.density, curve.x)[:, None]
    quantity = "density"
    if key in _OUR_RATES:
        meaning = Meaning(column, f"{_OUR_RATES[key]}, as published", unit)
        yield as_variable(_OUR_RATES[key], curve.meant(meaning), rows, None)
        curve = Curve(curve.x, curve.density / np.where(areas > 0, areas, 1))
    elif not np.allclose(areas, 1, atol=0.05):
        quantity = f"{key}, as published"
    curve = curve.meant(Meaning(column, quantity, unit))
    yield as_variable(_OUR_COLUMNS.get(key, key), curve, rows, None)
