"""One self-contained page on a finished run."""

import base64
import contextlib
import io
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .. import _distributed
from .._files import replacing
from .._inference import diagnostics, summary
from .._inference.noise import stored_error, with_noise
from .._likelihood import Likelihood
from .._store.result import DataSet, data_sets_of
from . import _figures
from ._curves import population_curves, stored_curves, stored_labels
from ._draws import NotApplicable
from ._loo import event_names, leave_one_out, mean_terms
from ._noise import by_data_set, noises_of
from ._stored_checks import MOST_PANELS, Checks, checks_of, stored_checks
from ._weights import INJECTIONS

FORMAT_VERSION = 1
_MOST_IN_CORNER, _MOST_TRACES, _MOST_EVENTS = 8, 24, 300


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
    sections = [
        _section(named.get(data_set.name), data_set, result) for data_set in data_sets_of(result)
    ]
    # The other processes wait here, or they would leave while the leader is still drawing.
    with _distributed.failing_together():
        if _distributed.is_leader():
            with replacing(pathlib.Path(path)) as draft:
                draft.write_text(_render(result, sections, truth or {}), encoding="utf-8")


def _section(
    likelihood: Likelihood | None, data_set: DataSet, result: xr.DataTree
) -> dict[str, Any]:
    """One likelihood's figures. What the result lacks is computed, in which all processes join."""
    prefix = data_set.curve("")
    checks = stored_checks(result, data_set)
    notes = []
    curves = {
        n.removeprefix(prefix): x for n, x in stored_curves(result).items() if n.startswith(prefix)
    }
    labels = {name.removeprefix(prefix): pair for name, pair in stored_labels(result).items()}
    if checks is None and likelihood is not None:
        try:
            curves = curves or population_curves(likelihood, result)
        except NotApplicable as error:
            notes.append(str(error))
        checks = checks_of(likelihood, result, notes)
    absent = "This run's samples and model are not at hand, so what needs them is left out."
    advice, predictions, notes, _ = checks or Checks(None, {}, [absent])
    first = dict(list(curves.items())[:MOST_PANELS])
    return {
        "data_set": data_set,
        "notes": notes,
        "advice": advice,
        "curves": _image(_figures.plot_curves(first, labels=labels)) if curves else None,
        "predictive": _image(_figures.plot_predictive(predictions)) if predictions else None,
    }


def _render(result: xr.DataTree, sections: list[dict[str, Any]], truth: Mapping[str, float]) -> str:
    import jinja2

    rows = diagnostics.summarise(result)
    by_r_hat = sorted(rows, key=lambda row: -np.nan_to_num(row.r_hat, nan=np.inf))
    traced = {row.name for row in by_r_hat[:_MOST_TRACES]}
    joint = [row.name for row in rows if row.sd > 0][:_MOST_IN_CORNER]
    has_corner = joint and result["posterior"].sizes["draw"] > _MOST_IN_CORNER
    sections = [page | _events(result, page["data_set"], page["advice"]) for page in sections]
    loader = jinja2.FileSystemLoader(pathlib.Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    return template.render(
        sections=sections,
        concerns=diagnostics.concerns(result, rows),
        rows=rows,
        units=summary.unit_lines(result)
        + summary.chain_lines(result)
        + summary.thinning_lines(result),
        truth=truth,
        corner=_image(_figures.plot_corner(result, joint, truth=truth)) if has_corner else None,
        in_corner=len(joint),
        traces=_image(_figures.plot_traces(result, [x.name for x in rows if x.name in traced])),
        traced=len(traced),
        surprising=[name for page in sections for name in page["surprising"]],
        sizes=result["posterior"].sizes,
        stats={name: float(x.mean()) for name, x in result["sample_stats"].data_vars.items()},
        attrs=result.attrs,
        remarks=summary.noise_lines(result) + summary.evidence_lines(result),
        settings=json.loads(result.attrs["settings"]),
        format_version=FORMAT_VERSION,
    )


def _image(axes: np.ndarray) -> dict[str, Any]:
    buffer = io.BytesIO()
    figure = axes.flat[0].figure
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return {
        "png": base64.b64encode(buffer.getvalue()).decode(),
        "width": int(95 * figure.get_figwidth()),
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
