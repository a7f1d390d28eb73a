"""The verdict on a result: its estimates, and each reason not to trust them."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats

from .._messages import listing
from .._store.result import DataSet, data_sets_of
from .noise import stored_error

MOST_R_HAT = 1.05
_LEAST_EFFECTIVE = 100
_MOST_DIVERGENT = 0.001
"""These limits are judged by the suite. See ``docs/trust.md``."""
_MOST_VARIANCE = 1.0
"""Of the log likelihood (Talbot and Golomb, 2023)."""
_NEAR_LIMIT = 0.9
_MOST_NEAR_LIMIT = 0.1
"""A limit shapes the result if more than this share of the draws is above that share of it."""
MOST_PRINTED = 60
_LONG_CHAIN = 200
"""The draws from which a chain is judged by itself, and not within its superchain."""
NEARLY_ALL = 0.8
"""The particle sampler stops once its draws are worth this share of their number."""
MOST_PARETO_K = 0.7
"""Vehtari et al.'s limit (2024)."""
_MOST_UNREACHED = 0.01
_MOST_FOUND_BY_ONE = 0.1


class ConvergenceWarning(UserWarning):
    """A reason not to trust a result, with its remedy."""


class Estimate(NamedTuple):
    name: str
    median: float
    low: float
    high: float
    sd: float
    effective: float
    """In the bulk."""
    tail: float
    """The lesser effective size of the 5% and the 95% quantile."""
    r_hat: float


def scalar_draws(result: xr.DataTree) -> dict[str, np.ndarray]:
    """``(chains, draws)`` arrays, one for each element of each parameter."""
    return {
        label: draws
        for x in result["posterior"].data_vars.values()
        for (_, label), draws in zip(
            _entries(x), x.values.reshape(*x.shape[:2], -1).transpose(2, 0, 1)
        )
    }


def _entries(variable: xr.DataArray) -> Iterator[tuple[tuple[int, ...], str]]:
    """Each one's index and its name, which has the labels of the axes that have any."""
    labels = [list(map(str, variable[dim].values)) for dim in variable.dims[2:]]
    for index in np.ndindex(variable.shape[2:]):
        inside = ", ".join(axis_labels[place] for axis_labels, place in zip(labels, index))
        yield index, f"{variable.name}[{inside}]" if index else str(variable.name)


def summarise(result: xr.DataTree, screened: bool = False) -> list[Estimate]:
    """Medians with 90% intervals, and ArviZ's effective sizes and rank-normalised R-hat.

    ``screened`` keeps only those that are printed and those that seem to mix worst. For thousands
    of parameters, ArviZ would take longer than the sampler did.
    """
    estimates = []
    constant = constant_entries(result)
    superchains = superchains_of(result)
    scalars = {name: x for name, x in scalar_draws(result).items() if name not in constant}
    names = list(scalars)
    if screened and len(rest := names[MOST_PRINTED:]) > MOST_PRINTED:
        worst = np.argsort([-_slowness(scalars[name]) for name in rest])[:MOST_PRINTED]
        names[MOST_PRINTED:] = [rest[index] for index in np.sort(worst)]
    for name in names:
        draws = scalars[name].astype(np.float64)
        spread = *np.quantile(draws, [0.5, 0.05, 0.95]), draws.std()
        estimates.append(Estimate(name, *spread, *mixing(draws, superchains)))  # type: ignore[call-arg]
    return estimates


def _slowness(draws: np.ndarray) -> float:
    """How much the stretches of the chains differ, in their shares of the bulk and of the tails."""
    chains, length = draws.shape
    stretches = min(max(16 // chains, 1), length)
    cut = np.ascontiguousarray(draws[:, length % stretches :]).reshape(chains * stretches, -1)
    levels = np.array([0.05, 0.5, 0.95])
    some = np.sort(cut.ravel()[:: 1 + cut.size // 512])
    if not some[0] < some[-1]:
        return np.inf
    shares = (cut <= some[(levels * len(some)).astype(int), None, None]).mean(axis=2)
    return float(np.max(shares.var(axis=1) / (levels * (1 - levels))))


def superchains_of(result: xr.DataTree) -> int | None:
    """How many groups of chains share a start, if the chains are too short to be judged alone."""
    is_short = result["posterior"].sizes["draw"] < _LONG_CHAIN
    return int(result.attrs["superchains"]) if is_short and "superchains" in result.attrs else None


def mixing(draws: np.ndarray, superchains: int | None = None) -> tuple[float, float, float]:
    """The bulk and tail effective sizes and the R-hat of ``(chains, draws)``.

    With superchains it is the nested R-hat (Margossian et al., 2024).
    """
    # ArviZ's R-hat needs two chains, and it counts draws that never moved as all effective.
    halves = draws if len(draws) > 1 else draws[0, draws.shape[1] % 2 :].reshape(2, -1)
    if halves.shape[1] < 4 or not np.ptp(draws) > 0:
        return np.nan, np.nan, np.nan
    with np.errstate(all="ignore"):
        bulk = array_stats.ess(draws)
        tail = array_stats.ess(draws, method="tail", prob=0.05)
        if superchains:
            groups = np.arange(len(draws)) * superchains // len(draws)
            return float(bulk), float(tail), float(array_stats.rhat_nested(draws, groups))
        return float(bulk), float(tail), float(array_stats.rhat(halves))


def constant_entries(result: xr.DataTree) -> set[str]:
    """Those that an array's form fixes, such as the zeros of a Cholesky factor.

    Where a whole parameter is constant the chains are stuck, and that must be reported.
    """
    names = set()
    for variable in result["posterior"].data_vars.values():
        values = variable.values.astype(np.result_type(variable.dtype, np.float32))
        rounding = 16 * np.finfo(values.dtype).eps * np.abs(values).max(axis=(0, 1))
        is_constant = np.ptp(values, axis=(0, 1)) <= rounding
        if not is_constant.all():
            names |= {label for index, label in _entries(variable) if is_constant[index]}
    return names


def _of_particles(result: xr.DataTree) -> list[str]:
    signs = json.loads(result.attrs["smc"])
    reasons = []
    wanted = result["posterior"].sizes["chain"] * result["posterior"].sizes["draw"]
    use_nuts = "or use NUTS, which copes with many dimensions"
    if signs["effective_draws"] < NEARLY_ALL * wanted:
        reasons.append(
            f"The calls ran out with {signs['effective_draws']:.0f} of {wanted} effective draws. "
            f"The proposal gives one for every {1 / signs['efficiency']:.3g} calls. Raise "
            f"max_calls, {use_nuts}."
        )
    if signs["pareto_k"] > MOST_PARETO_K:
        reasons.append(
            f"The importance weights are heavy-tailed (Pareto k = {signs['pareto_k']:.2f}), so the "
            f"errors are too small and the evidence may be low. Ask for more draws, {use_nuts}."
        )
    if signs["unreached"] > _MOST_UNREACHED:
        reasons.append(
            f"The proposal is poor: it does not reach {signs['unreached']:.0%} of the posterior "
            f"that probe chains found, so the draws lack that part. Use more particles, {use_nuts}."
        )
    if signs.get("found_by_one_half", 0) > _MOST_FOUND_BY_ONE:  # Earlier releases had two halves.
        reasons.append(
            "The two independent halves of the particles disagree: only one found "
            f"{signs['found_by_one_half']:.0%} of the posterior, so both may have missed a mode. "
            f"Use more particles, {use_nuts}."
        )
    if signs.get("modes_left"):
        reasons.append(
            "The search found more modes than the proposal has room for, so the draws and the "
            "evidence may lack some. Break the model's symmetry, or narrow the prior."
        )
    if signs.get("nan_calls"):  # Only a result of an earlier release can have any.
        reasons.append(
            f"The likelihood was NaN at {signs['nan_calls']:,} points, which count as zero in the "
            "draws and the evidence. Run check to find them."
        )
    return reasons


def concerns(result: xr.DataTree, estimates: list[Estimate]) -> list[str]:
    """Each reason not to trust the result, with its remedy."""
    stats = result["sample_stats"]
    is_smc = "smc" in result.attrs
    reasons = _of_particles(result) if is_smc else []
    if unmixed := [each.name for each in estimates if not each.r_hat < MOST_R_HAT]:
        reasons.append(
            f"{'The nested ' * bool(superchains_of(result))}R-hat is not below {MOST_R_HAT} for "
            f"{listing(unmixed)}: the chains disagree. "
            f"Use {'' if is_smc else 'more warm-up and '}more draws."
        )
    if scarce := [
        each.name
        for each in estimates
        if not (each.effective >= _LEAST_EFFECTIVE and each.tail >= _LEAST_EFFECTIVE)
    ]:
        reasons.append(
            f"Under {_LEAST_EFFECTIVE} effective draws of {listing(scarce)}, in the bulk or in "
            "the tails. Ask for more draws."
        )
    if "diverging" in stats and (share := float(stats["diverging"].mean())) > _MOST_DIVERGENT:
        settings = [data_set.settings for data_set in data_sets_of(result)]
        has_a_cut = any(x["max_variance"] is not None and not x["taper"] for x in settings)
        taper = "taper the variance limit, " * has_a_cut
        reasons.append(
            f"{int(stats['diverging'].sum()):,} draws diverged, which is {share:.1%}. Raise "
            f"target_accept, {taper}or use the particle sampler, which needs no gradient."
        )
    reasons += json.loads(result.attrs.get("beyond_the_injections", "[]"))
    reasons += json.loads(result.attrs.get("log_evidence_warnings", "[]"))
    if error := stored_error(result.attrs):
        return reasons + [repr(error)] * (not error.is_acceptable)
    # Without that figure, only the variance can tell.
    for data_set, variance, limit in _variances(result):
        if (
            limit is None
            and (share := float(np.mean(variance > _MOST_VARIANCE))) > _MOST_NEAR_LIMIT
        ):
            reasons.append(
                data_set.about(
                    f"The likelihood's variance exceeds {_MOST_VARIANCE:g} in {share:.0%} of the "
                    "draws, so Monte Carlo noise may shape the result. Add samples or injections."
                )
            )
    return reasons + limit_lines(result)


def _variances(result: xr.DataTree) -> Iterator[tuple[DataSet, np.ndarray, float | None]]:
    for data_set in data_sets_of(result):
        variance = np.asarray(result["sample_stats"][data_set.variable("likelihood_variance")])
        yield data_set, variance, data_set.settings["max_variance"]


def limit_lines(result: xr.DataTree) -> list[str]:
    return [
        data_set.about(
            f"{share:.0%} of the draws press on the variance limit of {limit:g}, so the limit "
            "shapes the result. More samples or injections would move it outwards."
        )
        for data_set, variance, limit in _variances(result)
        if limit and (share := np.mean(variance > _NEAR_LIMIT * limit)) > _MOST_NEAR_LIMIT
    ]


def has_noise(result: xr.DataTree) -> bool:
    return bool(np.any(result["sample_stats"]["likelihood_variance"]))
