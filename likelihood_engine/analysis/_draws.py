"""The parameters of finished chains, and the samples that they weigh."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from .. import _distributed
from .._data.catalogue import Groups
from .._data.params import Flat
from .._data.sources import LARGEST_READ
from .._data.tables import Columns
from .._inference.pointwise import DRAW_DIMS
from .._likelihood import Core, Likelihood, core_of, flat_batch
from .._messages import stored_name
from .._store.result import DataSet, data_sets_of, draw_numbers

_COMPARED = 16
_MOST_TYPICAL = 2**18
Drawn: TypeAlias = xr.DataTree | pd.DataFrame | Mapping[str, Any]
"""A result, or a table of draws such as a paper has published."""


def as_result(drawn: Drawn) -> xr.DataTree:
    """A table becomes one chain. In a dict, the first axis of each array has the draws."""
    if isinstance(drawn, xr.DataTree) and "posterior" in drawn:
        return drawn
    if isinstance(drawn, xr.DataTree) or not isinstance(drawn, pd.DataFrame | Mapping):
        raise TypeError(
            "This needs a result. Give what sample or io.read_result returned, or a DataFrame or "
            "a dict of draws."
        )
    columns = {stored_name(str(name)): np.asarray(values) for name, values in drawn.items()}
    columns = {n: x for n, x in columns.items() if x.dtype.kind in "iuf" and n not in DRAW_DIMS}
    lengths = {len(values) if values.ndim else 0 for values in columns.values()}
    if len(lengths) != 1 or 0 in lengths:
        shapes = {name: values.shape for name, values in columns.items()}
        raise ValueError(f"The draws have the shapes {shapes}. Give as many numbers of each.")
    variables = {
        name: ((*DRAW_DIMS, *(f"{name}_dim_{axis}" for axis in range(x.ndim - 1))), x[None])
        for name, x in columns.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def was_sampled_here(result: xr.DataTree) -> bool:
    return "settings" in result.attrs and "sample_stats" in result


def data_sets_of_likelihood(likelihood: Likelihood, result: xr.DataTree) -> list[DataSet]:
    """Which of the result's likelihoods this is, by the values that were stored for some draws.

    Any other is refused. Draws that were not made here have no such values, and give none.
    """
    if not was_sampled_here(result):
        return []
    core = core_of(likelihood)
    sets = _parameter_sets(likelihood, result, _COMPARED)
    values = core.evaluate(sets, core.has_few_terms)[0].log_likelihood
    chosen = draw_numbers(result, _COMPARED)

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


def parameter_draws(
    likelihood: Likelihood, result: Drawn, draws: int, other_likelihood: bool = False
) -> Flat:
    """At most that many parameter sets, spread evenly over all chains.

    Everything that takes a likelihood and a result gets its draws here, and so checks the pair.
    """
    result = as_result(result)
    if not other_likelihood:
        data_sets_of_likelihood(likelihood, result)
    return _parameter_sets(likelihood, result, draws)


def log_selections(
    likelihood: Likelihood, result: Drawn, sets: Flat, is_sampled: bool
) -> np.ndarray:
    """At those of the result's draws. If it ``is_sampled`` from the likelihood, it has them."""
    core = core_of(likelihood)
    result = as_result(result)
    if data_sets := is_sampled and data_sets_of_likelihood(likelihood, result):
        stored = np.ravel(result["sample_stats"][data_sets[0].variable("log_selection")])
        return stored[draw_numbers(result, len(sets.reals))].astype(float)
    return core.evaluate(sets, core.has_few_terms)[0].log_selection.astype(float)


def posterior_draws(result: xr.DataTree) -> dict[str, np.ndarray]:
    """Each variable's ``(chains, draws, ...)`` values, as NumPyro's ``Predictive`` takes them.

    They have the model's own names, of which the result has any slash as a dot.
    """
    variables = result["posterior"].data_vars.items()
    return {x.attrs.get("site", str(name)): x.values for name, x in variables}


def _parameter_sets(likelihood: Likelihood, result: xr.DataTree, draws: int) -> Flat:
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
    each = ({name: x[row] for name, x in values.items()} for row in range(len(picks)))
    return flat_batch(core_of(likelihood), list(map(structure.from_names, each)))


def _pieces(core: Core, groups: Groups) -> Iterator[tuple[int, Columns]]:
    """Each one's first sample, and the columns that the model uses.

    A column that injections with a model of their own lack is left out.
    """
    names = [name for name in core.columns if name in core.catalogue.groups[-1].example()]
    total = int(groups.source.starts[-1])
    for start in range(0, total, LARGEST_READ):
        piece = groups.read_with_data(start, min(start + LARGEST_READ, total))
        yield start, {name: piece[name] for name in names}


def joined_tables(tables: list[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def typical_samples(core: Core) -> list[Columns]:
    """Some from all over the events, and from any injections, with the extremes of each column."""
    stride = -(-int(core.catalogue.counts.sum()) // _MOST_TYPICAL)

    def some_of(piece: Columns) -> Columns:
        scalar = [values for values in piece.values() if values.ndim == 1]
        extremes = [find(values) for values in scalar for find in (np.argmin, np.argmax)]
        length = max(map(len, piece.values()), default=0)
        rows = np.union1d(np.arange(0, length, stride), np.array(extremes, int))
        return {name: values[rows] for name, values in piece.items()}

    return [
        joined_tables([some_of(piece) for _, piece in _pieces(core, groups)])
        for groups in core.catalogue.groups
    ]


def samples_at(core: Core, groups: Groups, numbers: np.ndarray) -> Columns:
    """Each column has the shape of the ``numbers`` first."""
    wanted, places = np.unique(numbers, return_inverse=True)
    kept = []
    for start, piece in _pieces(core, groups):
        rows = wanted[slice(*np.searchsorted(wanted, [start, start + LARGEST_READ]))] - start
        kept.append({name: values[rows] for name, values in piece.items()})
    return {name: x[places.reshape(numbers.shape)] for name, x in joined_tables(kept).items()}


class NotApplicable(ValueError):
    """The likelihood is of a kind for which this has no meaning."""


def require_events(likelihood: Likelihood, what: str) -> None:
    if core_of(likelihood).has_rows:
        raise NotApplicable(f"{what} needs events with samples, and this likelihood has rows.")
