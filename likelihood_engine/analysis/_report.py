"""One self-contained page on a finished run."""

import base64
import io
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._files import replacing
from .._likelihood import Likelihood, core_of
from .._samplers import convergence
from ._curves import NoCurves, population_curves
from ._draws import diagnostics_of, parameter_draws
from ._loo import leave_one_out
from ._predictive import predictive_check
from ._weights import INJECTIONS, variance_advice

FORMAT_VERSION = 1
_MOST_IN_CORNER, _MOST_TRACES, _MOST_PANELS, _MOST_EVENTS = 8, 24, 12, 300


def write_report(
    result: xr.DataTree,
    path: str | os.PathLike[str],
    *,
    likelihood: Likelihood | None = None,
    truth: Mapping[str, float] | None = None,
) -> None:
    """Write the verdict, tables and figures as one HTML file.

    The curves, the predictive check and the events' variances need the ``likelihood`` that was
    sampled. ``truth`` holds known values to mark.
    """
    page = _from_samples(likelihood, result)
    # The other processes wait here, or they would leave while the leader is still drawing.
    with _distributed.failing_together():
        if _distributed.is_leader():
            with replacing(pathlib.Path(path)) as draft:
                draft.write_text(_render(result, page, truth or {}), encoding="utf-8")


def _from_samples(likelihood: Likelihood | None, result: xr.DataTree) -> dict[str, Any]:
    """The parts that need the engine, in which every process takes part."""
    from . import _figures

    page: dict[str, Any] = {"notes": [], "advice": None, "curves": None, "predictive": None}
    if likelihood is None or not _gave(likelihood, result):
        note = "This run's samples and model are not at hand, so what needs them is left out."
        return page | {"notes": [note]}
    page["advice"] = variance_advice(likelihood, result)
    try:
        curves = list(population_curves(likelihood, result).items())[:_MOST_PANELS]
        page["curves"] = _image(_figures.curve_plot(dict(curves)))
    except NoCurves as error:
        page["notes"].append(str(error))
    try:
        checks = predictive_check(likelihood, result, key=jax.random.key(0))
        scalar = [(name, x) for name, x in checks.items() if x.observed.ndim == 2][:_MOST_PANELS]
        page["predictive"] = _image(_figures.predictive_plot(dict(scalar))) if scalar else None
    except NoCurves as error:
        page["notes"].append(str(error))
    return page


def _render(result: xr.DataTree, page: dict[str, Any], truth: Mapping[str, float]) -> str:
    import jinja2

    from . import _figures

    rows, draws = convergence.summarise(result), convergence.scalar_draws(result)
    by_r_hat = sorted(rows, key=lambda row: -np.nan_to_num(row.r_hat, nan=np.inf))
    traced = {row.name for row in by_r_hat[:_MOST_TRACES]}
    joint = dict([(row.name, draws[row.name]) for row in rows if row.sd > 0][:_MOST_IN_CORNER])
    has_corner = joint and result["posterior"].sizes["draw"] > _MOST_IN_CORNER
    events, scores = _events(result, page["advice"])
    loader = jinja2.FileSystemLoader(pathlib.Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    return template.render(
        page,
        concerns=convergence.concerns(result, rows),
        rows=rows,
        truth=truth,
        corner=_image(_figures.corner_plot(joint, truth)) if has_corner else None,
        in_corner=len(joint),
        traces=_image(_figures.trace_plot({n: x for n, x in draws.items() if n in traced})),
        traced=len(traced),
        events=events[:_MOST_EVENTS],
        event_count=len(events),
        surprising=[name for name, (_, k) in scores.items() if k > convergence.MOST_PARETO_K],
        sizes=result["posterior"].sizes,
        stats={name: float(x.mean()) for name, x in result["sample_stats"].data_vars.items()},
        attrs=result.attrs,
        evidence=convergence.evidence_line(result.attrs)
        if "log_evidence" in result.attrs
        else None,
        settings=json.loads(result.attrs["settings"]),
        format_version=FORMAT_VERSION,
    )


def _gave(likelihood: Likelihood, result: xr.DataTree) -> bool:
    """Whether the likelihood still has the value that was stored for the first draw."""
    stored = np.asarray(result["sample_stats"]["total_log_likelihood"])[0, 0]
    now = diagnostics_of(
        core_of(likelihood), parameter_draws(likelihood, result, 1)
    ).log_likelihood[0]
    tolerance = 1e-8 if stored.dtype == np.float64 else 1e-3
    return bool(np.isclose(now, stored, tolerance, tolerance))


def _image(figure: Any) -> dict[str, Any]:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return {
        "png": base64.b64encode(buffer.getvalue()).decode(),
        "width": int(95 * figure.get_figwidth()),
    }


def _events(
    result: xr.DataTree, advice: xr.Dataset | None
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The table's rows, and leave-one-out scores with their Pareto k by event name."""
    pointwise: Any = result.get("log_likelihood")
    if advice is None:
        rows = [
            {"name": str(name)} for name in (() if pointwise is None else pointwise["event"].values)
        ]
    else:
        columns = {"name": advice["source"].values.tolist()} | {
            str(n): x.values for n, x in advice.items()
        }
        rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
    names = [row["name"] for row in rows[:_MOST_EVENTS] if row["name"] != INJECTIONS]
    found = leave_one_out(result, names)
    scores = {} if found is None else dict(zip(names, found.T.tolist()))
    return [row | {"score": scores.get(row["name"])} for row in rows], scores
