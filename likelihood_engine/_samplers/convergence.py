"""A table of the parameters, and plain warnings about the chains."""

import json
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from .._messages import listing

_MOST_R_HAT, _LEAST_EFFECTIVE, _MOST_DIVERGENT = 1.05, 100, 0.01
_MOST_VARIANCE, _NEAR_LIMIT, _MOST_NEAR_LIMIT = 1.0, 0.9, 0.1
_MOST_PRINTED = 60


class Row(NamedTuple):
    name: str
    median: float
    low: float
    high: float
    sd: float
    effective: float
    r_hat: float


def scalar_draws(result: xr.DataTree) -> dict[str, np.ndarray]:
    """``(chains, draws)`` arrays, one for each element of each parameter."""
    return {
        f"{name}{list(index) or ''}": values[(slice(None), slice(None), *index)]
        for name, values in ((n, v.values) for n, v in result["posterior"].data_vars.items())
        for index in np.ndindex(values.shape[2:])
    }


def summarise(result: xr.DataTree) -> list[Row]:
    """Medians with 90% intervals, effective draws and split R-hat."""
    rows = []
    for name, draws in scalar_draws(result).items():
        draws, mixing = draws.astype(np.float64), (np.nan, np.nan)
        if draws.shape[1] >= 4:
            with np.errstate(all="ignore"):
                mixing = float(effective_sample_size(draws)), float(split_gelman_rubin(draws))
        median, low, high = np.quantile(draws, [0.5, 0.05, 0.95])
        rows.append(Row(name, median, low, high, draws.std(), *mixing))
    return rows


def concerns(result: xr.DataTree, rows: list[Row]) -> list[str]:
    """Each reason not to trust the result, with its remedy."""
    stats, found = result["sample_stats"], []
    if unmixed := [row.name for row in rows if not row.r_hat < _MOST_R_HAT]:
        found.append(
            f"R-hat is not below {_MOST_R_HAT} for {listing(unmixed)}: the chains disagree. "
            "Use more warm-up and more draws."
        )
    if scarce := [row.name for row in rows if not row.effective >= _LEAST_EFFECTIVE]:
        found.append(
            f"Under {_LEAST_EFFECTIVE} effective draws of {listing(scarce)}. Ask for more draws."
        )
    if "diverging" in stats and (share := float(stats["diverging"].mean())) > _MOST_DIVERGENT:
        found.append(
            f"{share:.1%} of the draws diverged. List parameters that set an edge in hard_edges, "
            "taper the variance limit, or raise target_accept."
        )
    variance = np.asarray(stats["likelihood_variance"])
    limit = json.loads(result.attrs["settings"])["max_variance"]
    if limit is None and (share := float(np.mean(variance > _MOST_VARIANCE))) > _MOST_NEAR_LIMIT:
        found.append(
            f"The likelihood's variance exceeds {_MOST_VARIANCE:g} in {share:.0%} of the draws, so "
            "Monte Carlo noise may shape the result. Add samples or injections, or set "
            "max_variance."
        )
    if (
        limit is not None
        and (share := float(np.mean(variance > _NEAR_LIMIT * limit))) > _MOST_NEAR_LIMIT
    ):
        found.append(
            f"{share:.0%} of the draws press on the variance limit of {limit:g}, so the limit "
            "shapes the result. Add samples or injections."
        )
    return found


def table(rows: list[Row], truth: dict[str, float]) -> str:
    width = max(9, *(len(row.name) for row in rows))
    titles = ["median", "5%", "95%", "sd", "effective", "R-hat"] + ["true"] * bool(truth)
    lines = [f"{'parameter':<{width}}" + "".join(f"{title:>11}" for title in titles)]
    for row in rows[:_MOST_PRINTED]:
        numbers = "".join(f"{number:11.4g}" for number in row[1:5])
        true = f"{truth[row.name]:11.4g}" if row.name in truth else ""
        lines.append(f"{row.name:<{width}}{numbers}{row.effective:11.0f}{row.r_hat:11.3f}{true}")
    if len(rows) > _MOST_PRINTED:
        lines.append(f"and {len(rows) - _MOST_PRINTED:,} more")
    return "\n".join(lines)
