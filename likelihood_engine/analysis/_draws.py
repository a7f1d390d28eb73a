"""The parameters of finished chains, and the samples that they weigh."""

from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import _distributed
from .._likelihood import Core, Diagnostics, Likelihood, core_of, flat_batch
from .._store.result import DataSet, draw_numbers

_BATCH = 16


def gave(values: Any, data_set: DataSet, result: xr.DataTree) -> bool:
    """Whether those are the log likelihoods that were stored for so many draws."""
    stored = np.ravel(result["sample_stats"][data_set.variable("total_log_likelihood")])
    tolerance, chosen = (
        1e-8 if stored.dtype == np.float64 else 1e-3,
        draw_numbers(result, len(values)),
    )
    return bool(
        _distributed.gather(bool(np.allclose(values, stored[chosen], tolerance, tolerance)))[0]
    )


def parameter_draws(likelihood: Likelihood, result: xr.DataTree, draws: int) -> list[Any]:
    """At most that many parameter sets, spread evenly over all chains."""
    structure, sampled = core_of(likelihood).structure, result["posterior"]
    fixed = result["constant_data"].data_vars if "constant_data" in result else {}
    total = sampled.sizes["chain"] * sampled.sizes["draw"]
    picks = draw_numbers(result, draws)
    values = {}
    for leaf in (leaf for leaf in structure.leaves if leaf.dtype is not None):
        if leaf.name in sampled.data_vars:
            values[leaf.name] = np.asarray(sampled[leaf.name]).reshape(total, *leaf.shape)[picks]
        elif leaf.name in fixed:
            values[leaf.name] = np.broadcast_to(fixed[leaf.name].values, (len(picks), *leaf.shape))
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
