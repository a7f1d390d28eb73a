"""The community's format for population results, with the names and units of the LVK's files."""

import os
import pathlib
import tomllib
import urllib.parse
import warnings
from typing import Any

import numpy as np

from .._files import replacing
from .._likelihood import Likelihood
from ._redshift import RATE_UNIT

FORMAT_VERSION = 2
_GRID_POINTS, _CATALOGUES = 1000, 500
LVK_COLUMNS = {"mass_1_source": "mass_1"}
RATES = {"R(z)": "redshift", "dR/dm1": "mass_1", "dR/dq": "mass_ratio"}
SHOWN = "column_units", "scale", "shown", "quoted_at"
"""The attributes of a stored curve that its grid keeps as they are."""
_OF_BOTH_SPINS = {"a": ("a_1", "a_2"), "cos_tilt": ("cos_tilt_1", "cos_tilt_2")}


class OmissionWarning(UserWarning):
    """The file lacks something that the LVK's have."""


def write_popsummary(
    result: Any,
    path: str | os.PathLike[str],
    *,
    likelihood: Likelihood | None = None,
    model_name: str | None = None,
) -> None:
    """Write a result and its stored curves through popsummary. It warns of whatever is left out.

    Args:
        likelihood: The one that was sampled. The reweighted events and injections need it, unless
            the command line has stored them.
        model_name: The default is the function that the run's config names.
    """
    try:
        from popsummary.popresult import PopulationResult
    except ImportError as error:
        raise ImportError("This needs popsummary. Install it, or the 'gw' extra.") from error
    from ..analysis._noise import by_data_set
    from ..analysis._subpopulations import with_any_subpopulations

    if likelihood is not None:
        result = with_any_subpopulations(result, dict(by_data_set(likelihood, result)))
    columns, grids = _hyperparameters(result), _grids(result)
    table = np.stack(list(columns.values()), axis=1)
    rows, catalogues = _rows_and_catalogues(result, grids, likelihood, len(table))
    with replacing(pathlib.Path(path)) as draft:
        _begin(draft, table)
        file = PopulationResult(str(draft), verbose=False)
        file.set_metadata("hyperparameters", list(columns))
        for name, value in _metadata(result, list(columns), model_name).items():
            file.set_metadata(name, value)
        file.set_hyperparameter_samples(table[rows])
        for key, grid in grids.items():
            kept = np.isin(grid["draws"], rows)
            arrays = grid["x"], grid["values"][kept], np.searchsorted(rows, grid["draws"][kept])
            attrs = {name: grid[name] for name in ("quantity", "name", "component") if name in grid}
            attrs |= {name: x for name, x in grid["attrs"].items() if name in SHOWN}
            file.set_rates_on_grids(key, grid["column"], *arrays, [*attrs], [*attrs.values()])
        if catalogues is not None:
            _add_catalogues(file, catalogues.isel(sample=np.isin(catalogues["sample"], rows)), rows)
        _add_subpopulations(draft, result)
    for omission in _omissions(grids, catalogues):
        warnings.warn(f"{path} has no {omission}", OmissionWarning, stacklevel=2)


def _rows_and_catalogues(
    result: Any, grids: dict[str, Any], likelihood: Likelihood | None, total: int
) -> tuple[np.ndarray, Any]:
    """The numbers of the draws that the file has, and any reweighted catalogues.

    The LVK's scripts take the rows of the grids and of the catalogues to be those of the
    hyperparameters. Curves with different draws cannot all be so, and only have their maps.
    """
    from ..analysis._catalogues import reweighted_catalogues, stored_catalogues

    of_curves = {tuple(grid["draws"]) for grid in grids.values()}
    rows = np.array(next(iter(of_curves))) if len(of_curves) == 1 else np.arange(total)
    catalogues = stored_catalogues(result)
    if likelihood is not None and not (catalogues and np.isin(rows, catalogues["sample"]).all()):
        count = len(rows) if len(of_curves) == 1 else _CATALOGUES
        catalogues = reweighted_catalogues(likelihood, result, np.random.default_rng(0), count)
    if catalogues is not None and len(of_curves) <= 1:
        rows = np.intersect1d(rows, catalogues["sample"])
    return rows, catalogues


def _hyperparameters(result: Any) -> dict[str, np.ndarray]:
    from .._inference.diagnostics import scalar_draws

    columns, stats = {n: x.ravel() for n, x in scalar_draws(result).items()}, result["sample_stats"]
    for name, fixed in (
        result["constant_data"].data_vars.items() if "constant_data" in result else ()
    ):
        for index, value in np.ndenumerate(fixed.values):
            columns[f"{name}{list(index) or ''}"] = np.full(stats["lp"].size, float(value))
    own = {"log_likelihood": "total_log_likelihood", "variance": "likelihood_variance"}
    for name, statistic in own.items():  # A parameter may have the LVK's name for one of these.
        columns[statistic if name in columns else name] = np.ravel(stats[statistic])
    return columns


def _metadata(result: Any, names: list[str], model_name: str | None) -> dict[str, Any]:
    from .._inference.noise import error_parts, stored_error

    attrs, described = result.attrs, {n: x.attrs for n, x in result["posterior"].data_vars.items()}
    config = tomllib.loads(attrs["config"]) if "paths" in attrs else {}
    tables = [config, *config.get("datasets", {}).values()]
    functions = [x["model"]["function"] for x in tables if "function" in x.get("model", {})]
    coords = result["log_likelihood"].coords if "log_likelihood" in result else {}
    events = [str(x) for name, own in coords.items() if name.endswith("event") for x in own.values]
    found: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "events": events or None,
        "model_names": [model_name] if model_name else functions or None,
        "hyperparameter_units": [described.get(x, {}).get("units", "") for x in names],
        "hyperparameter_descriptions": [described.get(x, {}).get("description", "") for x in names],
    }
    if error := stored_error(attrs):
        found["monte_carlo_error_in_bits"] = error.total
    if "log_evidence" in attrs:
        found["log_evidence"] = attrs["log_evidence"]
        found["log_evidence_sampler_error"] = sampler = attrs["log_evidence_error"]
        found["log_evidence_error"] = error and error_parts(sampler, error.log_evidence_parts)[0]
    return found


def _begin(path: pathlib.Path, table: np.ndarray) -> None:
    """popsummary keeps names in attributes, which in a file of its own making hold only 64 kB."""
    import h5py

    with h5py.File(path, "w", track_order=True) as file:
        for group in ("posterior", "prior"):
            file.create_group(group)
        file["all_draws/hyperparameter_samples"] = table


def _grids(result: Any) -> dict[str, dict[str, Any]]:
    """Each stored curve by its key. In a joint analysis that begins with its likelihood's name."""
    from .._store.result import data_sets_of
    from ..analysis._stored_curves import components_with_curves, stored_variables

    grids, stored = dict[str, Any](), stored_variables(result)
    for data_set in data_sets_of(result):
        prefix, own = data_set.curve(""), dict[str, Any]()
        for name in [name for name in stored if name.startswith(prefix)]:
            curve, key = stored.pop(name), name.removeprefix(prefix)
            own[key] = _grid(key, curve) | {"name": name}
        sampled = result["posterior"].get(data_set.variable("rate"))
        is_local = sampled is not None and sampled.attrs.get("units") == RATE_UNIT
        own = _as_the_lvks(own, np.ravel(sampled) if is_local else None)
        grids |= {prefix.replace(": ", "_") + key: grid for key, grid in own.items()}
    grids |= {name: _grid(name, curve) | {"name": name} for name, curve in stored.items()}
    wholes = dict(grids)
    for component in components_with_curves(result):
        parts = stored_variables(result, component)
        for key, whole in wholes.items():
            if (part := parts.get(whole.get("name"))) is not None:
                grid = _grid(key, part) | {
                    name: whole[name] for name in ("name", "column", "quantity")
                }
                # A rate's part is scaled as its whole was, if it is of the same draws.
                if "factor" not in whole or np.array_equal(grid["draws"], whole["draws"]):
                    grid |= {
                        "values": grid["values"] * whole.get("factor", 1),
                        "component": component,
                    }
                    grids[f"{key}[{urllib.parse.quote(component, safe=' ')}]"] = grid
    return {key.replace("/", "_") or "sample": _evened(grid) for key, grid in grids.items()}


def _evened(grid: dict[str, Any]) -> dict[str, Any]:
    """The LVK's grids are even, and scripts add up their values as if all were."""
    from ..analysis._curve import Curve, evenly_spaced

    curve = Curve(grid["x"], grid["values"])
    if grid["quantity"].startswith("R(z)"):  # It is no density, and is read at its first point.
        x = np.linspace(curve.x[0], curve.x[-1], _GRID_POINTS)
        return grid | {"x": x, "values": curve.at(x)}
    x, values = evenly_spaced(curve, _GRID_POINTS)
    return grid | {"x": x, "values": values}


def _grid(name: str, curve: Any) -> dict[str, Any]:
    (draws, x), column = (
        (curve[axis].values for axis in curve.dims),
        curve.attrs.get("column", name),
    )
    quantity, column = curve.attrs.get("quantity", "density"), LVK_COLUMNS.get(column, column)
    return {
        "x": x,
        "values": curve.values,
        "draws": draws,
        "column": column or "sample",
        "quantity": quantity,
        "attrs": curve.attrs,
    }


def _as_the_lvks(grids: dict[str, Any], local_rates: np.ndarray | None) -> dict[str, Any]:
    """Theirs are rates at redshift 0 for the masses, and densities for the spins."""
    from ..analysis import Curve

    for key, both in _OF_BOTH_SPINS.items():
        if all(name in grids for name in both):
            first, second = (grids[name] for name in both)
            values = first["values"] + Curve(second["x"], second["values"]).at(first["x"])
            grids[key] = first | {"values": values / 2, "column": key, "name": key}
    if "R(z)" not in grids:
        return grids | {"mass_1": grids["mass_1_source"]} if "mass_1_source" in grids else grids
    rates = {key: grids.pop(name) for name, key in RATES.items() if name in grids}
    local = rates["redshift"]["values"][:, 0]
    # A marginalised rate is drawn at random, and the file should hold one such draw for each row.
    local = local if local_rates is None else local_rates[rates["redshift"]["draws"]]
    for key, grid in rates.items():
        values = grid["values"]
        total = values[:, 0] if key == "redshift" else Curve(grid["x"], values).integral()
        with np.errstate(all="ignore"):
            grid["factor"] = np.where(total > 0, local / total, 1)[:, None]
        grid["values"] = values * grid["factor"]
        grid["quantity"] += "" if key == "redshift" else ", scaled to the rate at redshift 0"
    return {f"p_{key}" if key in rates else key: grid for key, grid in grids.items()} | rates


def _add_catalogues(file: Any, catalogues: Any, rows: np.ndarray) -> None:
    names = [LVK_COLUMNS.get(x, x) for x in catalogues["column"].values.tolist()]
    file.set_metadata("event_parameters", names)
    numbers = np.searchsorted(rows, catalogues["sample"].values)
    file.set_reweighted_event_samples(catalogues["events"].values[:, None], numbers)
    if "injections" in catalogues:
        file.set_reweighted_injections(catalogues["injections"].values[:, None], numbers)


def _add_subpopulations(path: pathlib.Path, result: Any) -> None:
    """popsummary has no place for these, so they get groups beside its own."""
    import h5py

    from .._store.result import data_sets_of
    from ..analysis._subpopulations import stored_subpopulations

    for data_set in data_sets_of(result):
        if stored := stored_subpopulations(result, data_set):
            with h5py.File(path, "a") as file:
                group = file.create_group(data_set.variable("subpopulations"))
                group["components"] = list(stored.membership.columns)
                group["events"] = list(stored.membership.index)
                group["membership"] = stored.membership.to_numpy()
                if stored.shares:
                    group["draws"] = stored.shares["sample"].values
                    for kind, shares in stored.shares.data_vars.items():
                        group[f"share_of_{kind}"] = shares.values


def _omissions(grids: dict[str, Any], catalogues: Any) -> list[str]:
    found = [] if grids else ["curves. Store some with analysis.with_curves."]
    if catalogues is None:
        return [*found, "reweighted samples. Give the likelihood, if it has events and is alone."]
    return (
        found
        if "injections" in catalogues
        else [*found, "reweighted injections, as the likelihood has none."]
    )
