"""One self-contained page on a finished run."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._inference import diagnostics
from .._inference.noise import stored_error, with_noise
from .._likelihood import Likelihood
from .._messages import listing
from .._progress import progress_bar
from .._store.result import DataSet, data_sets_of
from . import _summary as summary
from ._curve import Curve
from ._curve_figures import plot_curves, plot_predictive
from ._curves import curves_from, population_of
from ._draw_figures import plot_corner, plot_traces
from ._draws import NotApplicable
from ._loo import event_names, leave_one_out, mean_terms
from ._noise import by_data_set, noises_of
from ._pages import MOST_IN_A_CORNER, image, write_page
from ._stored_checks import MOST_PANELS, checks_of, stored_checks, with_checks
from ._stored_curves import components_with_curves, stored_curves, with_curves
from ._subpopulations import stored_subpopulations, with_any_subpopulations
from ._weights import INJECTIONS

_MOST_TRACES = 24
_MOST_EVENTS = 300
_CURVE_DRAWS = 100
_FEWEST_IN_A_CORNER = 8


def write_report(
    result: xr.DataTree,
    path: str | os.PathLike[str],
    *,
    likelihood: Likelihood | Mapping[str, Likelihood] | None = None,
    truth: Mapping[str, float] | None = None,
) -> None:
    """Write the verdict, tables and figures as one HTML file.

    The curves, the predictive check and the events' variances need the ``likelihood`` that was
    sampled, which is ``posterior.likelihood``, unless the command line has stored them. ``truth``
    holds known values to mark.
    """
    named = by_data_set(likelihood, result)
    if likelihood is not None and diagnostics.has_noise(result) and not stored_error(result.attrs):
        with contextlib.suppress(ValueError):  # The page then says that the figure is missing.
            result = with_noise(result, noises_of(likelihood, result))
    for data_set in (x for x in data_sets_of(result) if x.name in named):
        result = _completed(result, data_set, named[data_set.name])
    result = with_any_subpopulations(result, dict(named))
    write_page(path, "report.html", lambda: _contents(result, truth or {}))


def _completed(result: xr.DataTree, data_set: DataSet, likelihood: Likelihood) -> xr.DataTree:
    """With what it lacks of one likelihood, in which all processes join."""
    if stored_checks(result, data_set):
        return result
    notes = []
    try:
        if not _curves_of(result, data_set):
            population = population_of(likelihood, result, _CURVE_DRAWS)
            for component in (None, *population.components):
                curves = curves_from(population.part(component))
                named = {data_set.curve(name): curve for name, curve in curves.items()}
                result = with_curves(result, named, component=component)
    except NotApplicable as error:
        notes.append(str(error))
    return with_checks(result, data_set, checks_of(likelihood, result, notes))


def _curves_of(result: xr.DataTree, data_set: DataSet) -> dict[str, dict[str, Curve]]:
    """Those of the whole, and then of each component."""
    prefix = data_set.curve("")
    sets = {}
    for component in (None, *components_with_curves(result)):
        stored = stored_curves(result, component=component).items()
        curves = [(name.removeprefix(prefix), x) for name, x in stored if name.startswith(prefix)]
        if curves:
            sets[component] = dict(curves[:MOST_PANELS])
    whole = "all components" if len(sets) > 1 else ""
    return {component or whole: curves for component, curves in sets.items()}


def _section(result: xr.DataTree, data_set: DataSet) -> dict[str, Any]:
    """One likelihood's figures and tables."""
    checks = stored_checks(result, data_set)
    curves = _curves_of(result, data_set)
    absent = "This run's samples and model are not at hand, so what needs them is left out."
    section: dict[str, Any] = {
        "data_set": data_set,
        "notes": checks.notes if checks else [absent],
        "curves": curves and image(plot_curves(curves)),
        "predictive": checks and checks.predictions and image(plot_predictive(checks.predictions)),
    }
    if subpopulations := stored_subpopulations(result, data_set):
        table = subpopulations.membership
        section |= {
            "shares": summary.share_lines(result, data_set),
            "components": list(table.columns),
            "membership": list(table.head(_MOST_EVENTS).itertuples()),
            "members": len(table),
        }
    return section | _events(result, data_set, checks.advice if checks else None)


def _contents(result: xr.DataTree, truth: Mapping[str, float]) -> dict[str, Any]:
    rows = diagnostics.summarise(result)
    by_r_hat = sorted(rows, key=lambda row: -np.nan_to_num(row.r_hat, nan=np.inf))
    traced = {row.name for row in by_r_hat[:_MOST_TRACES]}
    varying = [row.name for row in rows if row.sd > 0]
    has_corner = varying and result["posterior"].sizes["draw"] > _FEWEST_IN_A_CORNER
    with progress_bar("the report", 3, "parts") as bar:
        sections = [_section(result, data_set) for data_set in data_sets_of(result)]
        bar.update()
        corner = has_corner and image(plot_corner(result, varying[:MOST_IN_A_CORNER], truth=truth))
        bar.update()
        traces = image(plot_traces(result, [row.name for row in rows if row.name in traced]))
    units = summary.unit_lines, summary.chain_lines, summary.thinning_lines
    return {
        "sections": sections,
        "concerns": diagnostics.concerns(result, rows),
        "rows": rows,
        "units": [line for lines in units for line in lines(result)],
        "truth": truth,
        "corner": corner,
        "left_out": varying[MOST_IN_A_CORNER:] and listing(varying[MOST_IN_A_CORNER:]),
        "traces": traces,
        "traced": len(traced),
        "surprising": [name for section in sections for name in section["surprising"]],
        "sizes": result["posterior"].sizes,
        "stats": {name: float(x.mean()) for name, x in result["sample_stats"].data_vars.items()},
        "attrs": result.attrs,
        "overrides": json.loads(result.attrs.get("overrides", "[]")),
        "remarks": summary.noise_lines(result) + summary.evidence_lines(result),
        "settings": json.loads(result.attrs["settings"]),
    }


def _events(result: xr.DataTree, data_set: DataSet, advice: xr.Dataset | None) -> dict[str, Any]:
    """The table's rows, how many there could be, and the events that sway the result."""
    columns: dict[str, Any] = {"name": []}
    if advice is not None:
        columns = {"name": advice["source"].values} | {str(n): x.values for n, x in advice.items()}
    elif (stored := event_names(result, data_set.name)) is not None:
        columns["name"] = stored
        if data_set.settings.get("rows"):  # Those that the model fits worst come first.
            columns["name"] = stored[np.argsort(mean_terms(result, data_set.name), kind="stable")]
    shown = (np.asarray(values[:_MOST_EVENTS]).tolist() for values in columns.values())
    rows = [dict(zip(columns, values)) for values in zip(*shown)]
    names = [row["name"] for row in rows if row["name"] != INJECTIONS]
    left_out = leave_one_out(result, data_set.name, names)
    scores = {} if left_out is None else dict(zip(names, left_out.T.tolist()))
    return {
        "events": [row | {"score": scores.get(row["name"])} for row in rows],
        "event_count": len(columns["name"]),
        "surprising": [name for name, (_, k) in scores.items() if k > diagnostics.MOST_PARETO_K],
    }
