"""Finished chains in ArviZ's layout."""

import importlib.metadata
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import __version__
from .._likelihood import Noise, has_samples, noise_of
from .._messages import stored_name
from .._posterior import COORDINATES, Density, Evaluation
from .._store.result import FORMAT_VERSION, LARGE, DataSet, Piece, data_sets_in, draw_numbers
from .._store.states import Arrays
from .axes import Axes
from .noise import DRAWS, MOST_BITS, with_noise
from .observed import observed_data
from .pointwise import DRAW_DIMS, Pointwise, at_draws
from .protocol import Draws
from .selection import selections_of


def require_storable_names(density: Density) -> None:
    stored: dict[str, str] = {}
    for name in (leaf.name for leaf in density.prior.structure.leaves):
        if name in DRAW_DIMS:
            raise ValueError(f"A result cannot hold a parameter named {name!r}. Rename it.")
        if (other := stored.setdefault(stored_name(name), name)) != name:
            raise ValueError(
                f"A result has a dot for a slash, and so cannot tell {other!r} from {name!r}. "
                "Rename one."
            )
    for name in set(density.likelihood.names) & set(DRAW_DIMS):
        raise ValueError(f"A result cannot hold a likelihood named {name!r}. Rename it.")


def build_result(
    density: Density,
    drawn: Draws,
    seed: list[int],
    attrs: dict[str, Any],
    axes: Axes | None = None,
    store: Callable[[xr.DataTree, Iterator[Piece]], None] | None = None,
) -> xr.DataTree:
    """With a way to ``store`` it, large variables go straight to the file."""
    axes = axes or Axes({}, {}, {})
    draws, chains = drawn.position.shape[:2]
    pointwise = Pointwise(density, axes, drawn.position)
    is_pending = store is not None and pointwise.size > LARGE
    in_one_pass = pointwise.stride == 1 and not is_pending
    data_sets = data_sets_in(density.likelihood.settings())

    def kept(evaluation: Evaluation) -> Any:
        terms = pointwise.of(evaluation) if in_one_pass else {}
        return evaluation.values, _statistics(evaluation, data_sets), terms

    if not all(core.is_covered_by("few") for core in density.likelihood.cores):
        drawn = drawn._replace(recall=None)
    if drawn.recall:
        values, stats, terms = kept(drawn.recall(drawn.position.reshape(draws * chains, -1)))
    else:
        values, stats, terms = _collected(density, drawn.position, in_one_pass, kept)
    if not (in_one_pass or is_pending):
        terms = _collected(density, pointwise.positions, True, pointwise.of)
    selections = selections_of(density, values, stats, np.random.default_rng(seed))

    def by_chain(flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, chains, *flat.shape[1:]).swapaxes(0, 1)

    sampled = {name: values[name] for name in density.prior.places}
    for name, value in values.items():
        if name not in sampled and (value != value[0]).any():
            sampled[name] = value  # It is a function of the others.
    fixed = {name: value[0] for name, value in values.items() if name not in sampled}
    sampled |= selections.rates
    stats |= {name: x.reshape(-1) for name, x in drawn.stats.items()}
    coords = {"chain": np.arange(chains), "draw": np.arange(draws)}
    precision = {"precision": str(density.likelihood.dtype)}
    groups = {
        "/": xr.Dataset(attrs=_provenance() | precision | attrs | drawn.attrs | selections.attrs),
        "posterior": _dataset(
            {k: by_chain(x) for k, x in sampled.items()}, DRAW_DIMS, coords, axes
        ),
        "sample_stats": _dataset({k: by_chain(x) for k, x in stats.items()}, DRAW_DIMS, coords),
        "constant_data": _dataset(fixed, (), {}, axes),
        "observed_data": observed_data(axes),
    }
    for name, meaning in selections.meanings.items():
        groups["posterior"][name].attrs = meaning
    pieces: Iterator[Piece] = iter(())
    if is_pending:
        of_events, pieces = pointwise.pending()
    else:
        of_events = pointwise.groups({path: by_chain(x) for path, x in terms.items()}, False)
    groups |= of_events
    if density.prior.may_have_rounded(drawn.position).any():
        points = (*DRAW_DIMS, "coordinate"), drawn.position.swapaxes(0, 1)
        groups[COORDINATES] = xr.Dataset({"x": points}, coords)
    result = xr.DataTree.from_dict({n: x for n, x in groups.items() if n == "/" or x.data_vars})
    # With less variance it cannot decide the verdict, and is not worth its seconds of compiling.
    if drawn.position[..., 0].size > 1 and np.mean(stats["likelihood_variance"]) > MOST_BITS / 2:
        result = _with_its_noise(result, density, drawn)
    if store:
        store(result, pieces)
    return result


def _with_its_noise(result: xr.DataTree, density: Density, drawn: Draws) -> xr.DataTree:
    product = density.likelihood
    points = drawn.position.swapaxes(0, 1).reshape(-1, density.prior.size)
    points = points[draw_numbers(result, DRAWS)]
    evaluation = drawn.recall(points) if drawn.recall else density.evaluate(points, "events")
    noises = dict.fromkeys(product.names, Noise.none(len(points)))
    for name, core, d in zip(product.names, product.cores, evaluation.diagnostics):
        if core.formula.selection_function is not None and (
            d is None or d.selection_variance.any()
        ):
            return result  # Nothing says how much of such a function's noise the draws share.
        if has_samples(core):
            noises[name] = noise_of(core, density.sets_of(core, evaluation.values), d)
    return with_noise(result, noises)


def _collected(
    density: Density, positions: np.ndarray, with_terms: bool, kept: Callable[[Evaluation], Any]
) -> Any:
    """What is ``kept`` of each draw's evaluation. Each batch goes straight to its place."""
    whole: list[np.ndarray] = []
    count = positions[..., 0].size
    for evaluation, draws, rows in at_draws(density, positions, with_terms):
        parts, tree = jax.tree.flatten(kept(evaluation))
        whole = whole or [np.empty((count, *x.shape[1:]), x.dtype) for x in parts]
        for array, part in zip(whole, parts):
            array[draws] = part[rows]
    return jax.tree.unflatten(tree, whole)


def _statistics(evaluation: Evaluation, data_sets: list[DataSet]) -> Arrays:
    stats = {f"log_factor_{name}": value for name, value in evaluation.factors.items()}
    for data_set, summary in zip(data_sets, evaluation.summaries):
        stats[data_set.variable("total_log_likelihood")] = summary.log_likelihood
        stats[data_set.variable("likelihood_variance")] = summary.variance
        stats[data_set.variable("log_selection")] = summary.log_selection
    stats["total_log_likelihood"] = evaluation.log_likelihood
    stats["likelihood_variance"] = sum(
        (x.variance for x in evaluation.summaries), np.zeros_like(evaluation.log_prior)
    )
    return stats


def _dataset(
    arrays: Arrays, leading: tuple[str, ...], coords: Arrays, axes: Axes | None = None
) -> xr.Dataset:
    dims, labels = (axes.dims, axes.coords) if axes else ({}, {})
    variables = {}
    for name, array in arrays.items():
        stored = stored_name(name)
        further_dims = dims.get(name) or [
            f"{stored}_dim_{i}" for i in range(array.ndim - len(leading))
        ]
        variables[stored] = (
            (*leading, *further_dims),
            array,
            {"site": name} if stored != name else {},
        )
    used = {dim for further_dims, *_ in variables.values() for dim in further_dims}
    return xr.Dataset(variables, coords | {dim: x for dim, x in labels.items() if dim in used})


def _provenance() -> dict[str, Any]:
    versions = {"likelihood-engine": __version__}
    for package in ("jax", "jaxlib", "numpy", "numpyro", "flowMC"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {
        "format_version": FORMAT_VERSION,
        "inference_library": "likelihood-engine",
        "inference_library_version": __version__,
        "versions": json.dumps(versions),
    }
