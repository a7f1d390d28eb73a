"""The parameters of finished chains, and the samples that they weigh."""

from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._likelihood import Core, Diagnostics, Likelihood, core_of, flat_batch
from .._messages import stored_name
from .._store.result import DataSet, data_sets_of, draw_numbers

_BATCH = 16


def data_sets_of_likelihood(likelihood: Likelihood, result: xr.DataTree) -> list[DataSet]:
    """Which of the result's likelihoods this is, by the values that were stored for some draws.

    Any other is refused. Draws that were not made here have no such values, and give none.
    """
    if "settings" not in result.attrs or "sample_stats" not in result:
        return []
    core = core_of(likelihood)
    points = _parameter_sets(likelihood, result, _BATCH)
    values = np.asarray(_log_likelihoods(core, points))
    chosen = draw_numbers(result, _BATCH)

    def agrees(data_set: DataSet) -> bool:
        stored = np.ravel(result["sample_stats"][data_set.variable("total_log_likelihood")])[chosen]
        tolerance = 1e-8 if stored.dtype == core.dtype == np.float64 else 1e-3
        return _distributed.gather(bool(np.allclose(values, stored, tolerance, tolerance)))[0]

    if matches := list(filter(agrees, data_sets_of(result))):
        return matches
    raise ValueError(
        "The result came from another likelihood: the model, the data or the settings differ. Give "
        "the one that was sampled. To apply these draws to another on purpose, give "
        "other_likelihood=True where that is taken."
    )


def _log_likelihoods(core: Core, points: list[Any]) -> Any:
    if core.has_rows:  # Their terms one by one could fill the memory.
        return [core.log_likelihood(params) for params in points]
    return diagnostics_of(core, points).log_likelihood


def parameter_draws(
    likelihood: Likelihood, result: xr.DataTree, draws: int, other_likelihood: bool = False
) -> list[Any]:
    """At most that many parameter sets, spread evenly over all chains.

    Everything that takes a likelihood and a result gets its draws here, and so checks the pair.
    """
    if not other_likelihood:
        data_sets_of_likelihood(likelihood, result)
    return _parameter_sets(likelihood, result, draws)


def posterior_draws(result: xr.DataTree) -> dict[str, np.ndarray]:
    """Each variable's ``(chains, draws, ...)`` values, as NumPyro's ``Predictive`` takes them.

    They have the model's own names, of which the result has any slash as a dot.
    """
    variables = result["posterior"].data_vars.items()
    return {x.attrs.get("site", str(name)): x.values for name, x in variables}


def _parameter_sets(likelihood: Likelihood, result: xr.DataTree, draws: int) -> list[Any]:
    if not isinstance(result, xr.DataTree) or "posterior" not in result:
        raise TypeError("This needs a result. Give what sample or io.read_result returned.")
    structure = core_of(likelihood).structure
    sampled = result["posterior"]
    fixed = result["constant_data"].data_vars if "constant_data" in result else {}
    total = sampled.sizes["chain"] * sampled.sizes["draw"]
    picks = draw_numbers(result, draws)
    values = {}
    for leaf in (leaf for leaf in structure.leaves if leaf.dtype is not None):
        if (name := stored_name(leaf.name)) in sampled.data_vars:
            values[leaf.name] = np.asarray(sampled[name]).reshape(total, *leaf.shape)[picks]
        elif name in fixed:
            values[leaf.name] = np.broadcast_to(fixed[name].values, (len(picks), *leaf.shape))
        else:
            raise ValueError(
                f"The result has no parameter {leaf.name!r}. Give the likelihood that it came from."
            )
    return [structure.from_names({n: x[i] for n, x in values.items()}) for i in range(len(picks))]


@jax.jit
def _batch_diagnostics(core: Core, flat: Any) -> Diagnostics:
    return jax.vmap(lambda one: core.unnamed_diagnostics(core.structure.unflatten(one)))(flat)


def diagnostics_of(core: Core, points: list[Any]) -> Diagnostics:
    """Diagnostics on the host, with a leading axis over the parameter sets."""
    batches = ((points[x : x + _BATCH] * _BATCH)[:_BATCH] for x in range(0, len(points), _BATCH))
    parts = [jax.device_get(_batch_diagnostics(core, flat_batch(core, x))) for x in batches]
    return core.named(jax.tree.map(lambda *x: np.concatenate(x)[: len(points)], *parts))


def used_columns(likelihood: Likelihood) -> dict[str, np.ndarray]:
    """The columns that the model uses: all events in order, then the injections.

    One that injections with a model of their own lack is left out.
    """
    catalogue = core_of(likelihood).catalogue
    names = [x for x in core_of(likelihood).columns if x in catalogue.groups[-1].example()]
    tables = (catalogue.read(index, 0, count) for index, count in enumerate(catalogue.counts))
    parts = [[table[name] for name in names] for table in tables]
    return {name: np.concatenate(column) for name, column in zip(names, zip(*parts))}


def normalised_weights(likelihood: Likelihood, params: Any) -> np.ndarray:
    """Every sample's share of its event's weight, and likewise for the injections.

    It is zero throughout an event that has none, which an ``event_term`` can allow.
    """
    logs = core_of(likelihood).log_weights(params).astype(np.float64)
    counts = core_of(likelihood).catalogue.counts
    starts = np.cumsum(counts) - counts
    weights = np.exp(logs - np.repeat(np.nan_to_num(np.maximum.reduceat(logs, starts)), counts))
    return weights / np.repeat(np.maximum(np.add.reduceat(weights, starts), 1), counts)


class NotApplicable(ValueError):
    """The likelihood is of a kind for which this has no meaning."""


def require_events(likelihood: Likelihood, what: str) -> None:
    if core_of(likelihood).has_rows:
        raise NotApplicable(f"{what} needs events with samples, and this likelihood has rows.")
