"""What a finished run prints."""

import json

import numpy as np
import xarray as xr

from .._messages import listing
from .diagnostics import (
    MOST_PRINTED,
    Estimate,
    concerns,
    constant_entries,
    has_noise,
    limit_lines,
    scalar_draws,
    summarise,
    superchains_of,
)
from .noise import error_parts, stored_error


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
    if not starts or result.attrs["format_version"] < 3:
        return []
    # A region of that share holds none of the draws once in twenty times.
    return [
        f"The search for modes followed {starts:,} draws of the prior to their maxima. It may not "
        f"have met a mode to which under {min(300 / starts, 100):.2g}% of the prior leads."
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


def summary_lines(result: xr.DataTree, truth: dict[str, float]) -> list[str]:
    """What a finished run prints."""
    estimates = summarise(result, True)
    stats = result["sample_stats"]
    attrs = result.attrs
    seconds = attrs["sampling_time"]
    # A parameter that never moved has no effective size, and counts as having no effective draws.
    fewest = np.nan_to_num([each.effective for each in estimates]).min()
    divergent = f", {int(stats['diverging'].sum()):,} divergent" if "diverging" in stats else ""
    on_subsets = f" and {count:,} on a subset" if (count := attrs.get("subset_calls")) else ""
    return [
        _table(estimates, truth, len(scalar_draws(result)) - len(constant_entries(result))),
        f"{seconds:.0f} s of sampling, {attrs['likelihood_calls']:,} likelihood calls{on_subsets}, "
        f"at least {fewest:.0f} effective draws ({fewest / seconds:.3g} a second){divergent}, "
        f"likelihood variance up to {float(stats['likelihood_variance'].max()):.2g}",
        *unit_lines(result),
        *thinning_lines(result),
        *chain_lines(result),
        *search_lines(result),
        *noise_lines(result),
        *evidence_lines(result),
        *(f"WARNING: {concern}" for concern in concerns(result, estimates)),
    ]


def _table(estimates: list[Estimate], truth: dict[str, float], count: int) -> str:
    width = max(9, *(len(each.name) for each in estimates))
    titles = ["median", "5%", "95%", "sd", "bulk ESS", "tail ESS", "R-hat"] + ["true"] * bool(truth)
    lines = [f"{'parameter':<{width}}" + "".join(f"{title:>11}" for title in titles)]
    for each in estimates[:MOST_PRINTED]:
        numbers = "".join(f"{number:11.4g}" for number in each[1:5])
        true = f"{truth[each.name]:11.4g}" if each.name in truth else ""
        numbers += f"{each.effective:11.0f}{each.tail:11.0f}{each.r_hat:11.3f}"
        lines.append(f"{each.name:<{width}}{numbers}{true}")
    if count > MOST_PRINTED:
        lines.append(f"and {count - MOST_PRINTED:,} more")
    return "\n".join(lines)
