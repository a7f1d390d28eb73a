"""Finished chains in ArviZ's layout."""

import importlib.metadata
import json
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import __version__
from .._likelihood import Core, Noise, has_samples, noise_of, pointwise
from .._messages import stored_name
from .._posterior import COORDINATES, Density, Evaluation
from .._store.result import FORMAT_VERSION, DataSet, data_sets_in, draw_numbers
from .._store.states import Arrays
from .axes import Axes
from .noise import DRAWS, MOST_BITS, with_noise
from .observed import observed_data, of_site
from .protocol import Draws
from .selection import selections_of

_MOST_POINTWISE = 250_000_000
"""The events' terms that a result holds, which are 2 GB. Beyond that only some draws have them."""
_DRAWS = ("chain", "draw")


def require_storable_names(density: Density) -> None:
    stored: dict[str, str] = {}
    for name in (leaf.name for leaf in density.prior.structure.leaves):
        if name in _DRAWS:
            raise ValueError(f"A result cannot hold a parameter named {name!r}. Rename it.")
        if (other := stored.setdefault(stored_name(name), name)) != name:
            raise ValueError(
                f"A result has a dot for a slash, and so cannot tell {other!r} from {name!r}. "
                "Rename one."
            )
    for name in set(density.likelihood.names) & set(_DRAWS):
        raise ValueError(f"A result cannot hold a likelihood named {name!r}. Rename it.")


def build_result(
    density: Density, drawn: Draws, seed: list[int], attrs: dict[str, Any], axes: Axes | None = None
) -> xr.DataTree:
    axes = axes or Axes({}, {}, {})
    draws, chains = drawn.position.shape[:2]
    data_sets = list(zip(data_sets_in(density.likelihood.settings()), density.likelihood.cores))
    count = sum(core.formula.events for _, core in data_sets)
    count += sum(x.is_kept.size for x in axes.observed.values() if not x.has_a_row_for_each)
    stride = -(-draws // max(_MOST_POINTWISE // (chains * count or 1), 1))
    is_remembered = all(core.is_covered_by("few") for _, core in data_sets) and stride == 1
    drawn = drawn if is_remembered else drawn._replace(recall=None)
    if drawn.recall:
        evaluated = _stored(
            drawn.recall(drawn.position.reshape(draws * chains, -1)), data_sets, True
        )
    else:
        evaluated = _at_draws(density, drawn.position, data_sets, stride == 1)
    values, stats, terms, influences = evaluated
    with_terms = values
    if stride > 1:
        with_terms, _, terms, influences = _at_draws(
            density, drawn.position[::stride], data_sets, True
        )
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
        "posterior": _dataset({k: by_chain(x) for k, x in sampled.items()}, _DRAWS, coords, axes),
        "sample_stats": _dataset({k: by_chain(x) for k, x in stats.items()}, _DRAWS, coords),
        "constant_data": _dataset(fixed, (), {}, axes),
        "observed_data": observed_data(axes),
    }
    for name, meaning in selections.meanings.items():
        groups["posterior"][name].attrs = meaning
    for group, arrays in [("log_likelihood", terms), ("event_influence", influences)]:
        variables = {
            x.name: xr.DataArray(
                by_chain(arrays[x.name]), dims=(*_DRAWS, x.dimension)
            ).assign_coords({x.dimension: list(core.names)})
            for x, core in data_sets
            if x.name in arrays and x.name not in map(stored_name, axes.observed)
        }
        for name, site in axes.observed.items() if group == "log_likelihood" else ():
            if site.is_kept.any():
                site_terms = (
                    terms[stored_name(name)] if site.has_a_row_for_each else site.terms(with_terms)
                )
                variables[stored_name(name)] = of_site(name, by_chain(site_terms), _DRAWS, axes)
        thinned = coords | {"draw": coords["draw"][::stride]}
        groups[group] = xr.Dataset(variables, thinned, {"thinned_by": stride})
    if density.prior.may_have_rounded(drawn.position).any():
        points = (*_DRAWS, "coordinate"), drawn.position.swapaxes(0, 1)
        groups[COORDINATES] = xr.Dataset({"x": points}, coords)
    result = xr.DataTree.from_dict({n: x for n, x in groups.items() if n == "/" or x.data_vars})
    # With less variance it cannot decide the verdict, and is not worth its seconds of compiling.
    if drawn.position[..., 0].size > 1 and np.mean(stats["likelihood_variance"]) > MOST_BITS / 2:
        return _with_its_noise(result, density, drawn)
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


def _at_draws(
    density: Density, positions: np.ndarray, data_sets: list[tuple[DataSet, Core]], by_event: bool
) -> Any:
    """The parameters, the statistics, and each likelihood's terms and influences by event."""
    points = positions.reshape(-1, density.prior.size)
    distinct, repeats = np.unique(points, axis=0, return_inverse=True)
    evaluations = density.evaluations(distinct, "all" if by_event else "few")
    repeats = repeats.ravel()
    whole = None
    done = 0
    # Each batch goes straight to its place, since the terms of many rows can take gigabytes.
    for evaluation in evaluations:
        parts, tree = jax.tree.flatten(_stored(evaluation, data_sets, by_event))
        whole = whole or [np.empty((len(points), *x.shape[1:]), x.dtype) for x in parts]
        (places,) = np.nonzero((repeats >= done) & (repeats < done + len(parts[0])))
        for array, part in zip(whole, parts):
            array[places] = part[repeats[places] - done]
        done += len(parts[0])
    return jax.tree.unflatten(tree, whole or [])


def _stored(evaluation: Evaluation, data_sets: list[tuple[DataSet, Core]], by_event: bool) -> Any:
    stats = {f"log_factor_{name}": value for name, value in evaluation.factors.items()}
    terms = dict[str, Any]()
    influences = dict[str, Any]()
    for (data_set, _), summary, d in zip(data_sets, evaluation.summaries, evaluation.diagnostics):
        stats[data_set.variable("total_log_likelihood")] = summary.log_likelihood
        stats[data_set.variable("likelihood_variance")] = summary.variance
        stats[data_set.variable("log_selection")] = summary.log_selection
        terms |= {data_set.name: pointwise(d)} if by_event else {}
        influences |= (
            {data_set.name: d.event_influence} if by_event and d.event_term is not None else {}
        )
    stats["total_log_likelihood"] = evaluation.log_likelihood
    stats["likelihood_variance"] = sum(
        (x.variance for x in evaluation.summaries), np.zeros_like(evaluation.log_prior)
    )
    return evaluation.values, stats, terms, influences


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
