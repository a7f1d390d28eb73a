"""The numbers and the sentences that sum up a result."""

import json

import numpy as np
import pandas as pd
import xarray as xr

from .._inference.diagnostics import (
    concerns,
    constant_entries,
    has_noise,
    limit_lines,
    scalar_draws,
    summarise,
    superchains_of,
)
from .._inference.noise import error_parts, stored_error
from .._messages import listing
from .._store.result import DataSet
from ._draws import Drawn, as_result, was_sampled_here
from ._subpopulations import stored_subpopulations

_COLUMNS = "median", "5%", "95%", "sd", "bulk ESS", "tail ESS", "R-hat"


def noise_lines(result: xr.DataTree) -> list[str]:
    """What the samples' noise does, as far as that is not among the concerns."""
    if (error := stored_error(result.attrs)) is None or not error.log_evidence:
        return []
    return [repr(error)] * error.is_acceptable + limit_lines(result)


def unit_lines(result: xr.DataTree) -> list[str]:
    """What each variable is that no model has named."""
    lines = []
    for name, variable in result["posterior"].data_vars.items():
        if "description" in variable.attrs:
            unit = variable.attrs.get("units", "no unit is known for it")
            lines.append(f"{name} is {variable.attrs['description']} ({unit}).")
    return lines


def chain_lines(result: xr.DataTree) -> list[str]:
    lines = []
    if edges := json.loads(result.attrs.get("hard_edges", "[]")):
        lines.append(f"Metropolis steps moved what sets a hard edge: {listing(edges)}.")
    if count := superchains_of(result):
        lines.append(f"The chains are short, so R-hat is nested, over {count} superchains.")
    return lines


def search_lines(result: xr.DataTree) -> list[str]:
    """What a particle run's search for modes can and cannot show."""
    # Before format 3 the number is of draws that were not all followed so far.
    starts = json.loads(result.attrs.get("smc", "{}")).get("searched")
    if starts is None or result.attrs["format_version"] < 3:
        return []
    if not starts:
        return ["The search for modes reached no maximum, so it rules out no other mode."]
    # A region of that share holds none of the draws once in twenty times.
    percent = 100 * (1 - 0.05 ** (1 / starts))
    return [
        f"The search for modes followed {starts:,} draws of the prior to their maxima. It may not "
        f"have met a mode to which under {percent:.2g}% of the prior leads."
    ]


def thinning_lines(result: xr.DataTree) -> list[str]:
    attrs = result["log_likelihood"].attrs if "log_likelihood" in result else {}
    if (stride := attrs.get("thinned_by", 1)) > 1:
        return [f"The log_likelihood group has one draw in {stride}, to keep it small."]
    return []


def evidence_error(result: xr.DataTree) -> tuple[float, str]:
    """All that is known of the stored log evidence's error, and a phrase that gives its parts."""
    error = stored_error(result.attrs)
    whole, parts = error_parts(
        result.attrs["log_evidence_error"], error.log_evidence_parts if error else ()
    )
    lacks_some = error is None and has_noise(result)
    return whole, parts + " alone, without the noise of the samples" * lacks_some


def evidence_lines(result: xr.DataTree) -> list[str]:
    if "log_evidence" not in (attrs := result.attrs):
        return []
    error, parts = evidence_error(result)
    line = f"The log evidence is {attrs['log_evidence']:.3f} +- {error:.3f} ({parts})."
    if (kept := attrs["prior_share_kept"]) < 1:
        line += (
            f" The variance limit keeps {100 * kept:.3g}% of the prior, and the rest counts as "
            "zero likelihood."
        )
    return [line]


def share_lines(result: xr.DataTree, data_set: DataSet) -> list[str]:
    stored = stored_subpopulations(result, data_set)
    lines = []
    for name in stored.membership.columns if stored and stored.shares else ():
        assert stored and stored.shares
        parts = []
        for kind, shares in stored.shares.sel(component=name).data_vars.items():
            if np.isfinite(shares).all():
                low, median, high = 100 * np.quantile(shares, [0.05, 0.5, 0.95])
                parts.append(f"{median:.3g}% of the {kind} ({low:.3g} to {high:.3g} at 90%)")
        lines.append(f"The component {name!r} is {' and '.join(parts)}.")
    return lines


def _effort(result: xr.DataTree, fewest: float) -> str:
    stats = result["sample_stats"]
    attrs = result.attrs
    seconds = attrs["sampling_time"]
    divergent = f", {int(stats['diverging'].sum()):,} divergent" if "diverging" in stats else ""
    on_subsets = f" and {count:,} on a subset" if (count := attrs.get("subset_calls")) else ""
    return (
        f"{seconds:.0f} s of sampling, {attrs['likelihood_calls']:,} likelihood calls{on_subsets}, "
        f"at least {fewest:.0f} effective draws ({fewest / seconds:.3g} a second){divergent}, "
        f"likelihood variance up to {float(stats['likelihood_variance'].max()):.2g}"
    )


def summary(result: Drawn, *, brief: bool = False) -> pd.DataFrame:
    """What ``run`` prints: a row for each parameter, with its median and its 90% interval.

    Its ``attrs`` have the ``notes`` and the ``warnings``, the number of ``parameters``, and any
    ``log_evidence`` with its whole ``log_evidence_error``. Draws from elsewhere may have been
    sorted or thinned, so they get no effective sizes.

    Args:
        brief: Of very many parameters, keep only the first 60 and the 60 that seem to mix worst.
    """
    result = as_result(result)
    is_ours = was_sampled_here(result)
    estimates = summarise(result, screened=brief)
    names = pd.Index([each.name for each in estimates], name="parameter")
    table = pd.DataFrame([each[1:] for each in estimates], names, _COLUMNS)
    table = table if is_ours else table.iloc[:, :4]
    table.attrs = {
        "parameters": len(scalar_draws(result)) - len(constant_entries(result)),
        "notes": unit_lines(result),
        "warnings": concerns(result, estimates) if is_ours else [],
    }
    if "log_evidence" in result.attrs:
        table.attrs["log_evidence"] = float(result.attrs["log_evidence"])
        error = evidence_error(result)[0] if is_ours else result.attrs.get("log_evidence_error")
        table.attrs["log_evidence_error"] = np.nan if error is None else float(error)
    if is_ours and "sampling_time" in result.attrs:
        # A parameter that never moved has no effective size, and counts as having no such draws.
        table.attrs["notes"].insert(0, _effort(result, table["bulk ESS"].fillna(0).min()))
        for lines in (thinning_lines, chain_lines, search_lines, noise_lines, evidence_lines):
            table.attrs["notes"] += lines(result)
    return table
