"""Finished chains in ArviZ's layout."""

import importlib.metadata
import json
from typing import Any

import jax
import numpy as np
import xarray as xr

from .. import __version__
from .._posterior import Density
from .._result_file import FORMAT_VERSION
from .sampler import Arrays

_MOST_POINTWISE = 10**8
_DRAWS = ("chain", "draw")


def require_storable_names(density: Density) -> None:
    for leaf in density.prior.structure.leaves:
        if leaf.name in _DRAWS or "/" in leaf.name:
            raise ValueError(f"A result cannot hold a parameter named {leaf.name!r}. Rename it.")


def rate_name(density: Density) -> str:
    taken = any(leaf.name == "rate" for leaf in density.prior.structure.leaves)
    return "marginalised_rate" if taken else "rate"


def build_result(
    density: Density, record: Arrays, seed: list[int], attrs: dict[str, Any]
) -> xr.DataTree:
    """``record`` holds the kept iterations, as ``(draws, chains, ...)`` arrays."""
    draws, chains, size = record["position"].shape
    names, formula = density.likelihood.names, density.likelihood.formula
    by_event = draws * chains * len(names) <= _MOST_POINTWISE
    parts = []
    distinct, repeats = np.unique(record["position"].reshape(-1, size), axis=0, return_inverse=True)
    for d, _, values in density.surveys(distinct):
        stats = {"total_log_likelihood": d.log_likelihood, "likelihood_variance": d.variance}
        pointwise = d.event_log_likelihood - d.log_selection[:, None] if by_event else None
        parts.append((values, stats | {"log_selection": d.log_selection}, pointwise))
    values, stats, pointwise = jax.tree.map(lambda *x: np.concatenate(x)[repeats], *parts)

    sampled = {name: values[name] for name in density.prior.places}
    for name, value in values.items():
        if name not in sampled and (value != value[0]).any():
            sampled[name] = value  # It is a function of the others.
    fixed = {name: value[0] for name, value in values.items() if name not in sampled}
    if formula.has_selection and not formula.poisson:
        counts = np.random.default_rng(seed).gamma(len(names), size=draws * chains)
        found = density.likelihood.catalogue.injections
        exposure = np.exp(stats["log_selection"].astype(np.float64)) * (found.time if found else 1)
        sampled[rate_name(density)] = counts / (exposure * _rate_volume(density, values))

    def by_chain(flat: np.ndarray) -> np.ndarray:
        return flat.reshape(draws, chains, *flat.shape[1:]).swapaxes(0, 1)

    stats |= {name: x.reshape(-1) for name, x in record.items() if name != "position"}
    coords = {"chain": np.arange(chains), "draw": np.arange(draws)}
    groups = {
        "/": xr.Dataset(attrs=_provenance() | attrs),
        "posterior": _dataset({k: by_chain(x) for k, x in sampled.items()}, _DRAWS, coords),
        "sample_stats": _dataset({k: by_chain(x) for k, x in stats.items()}, _DRAWS, coords),
    }
    if by_event:
        variables = {"events": ((*_DRAWS, "event"), by_chain(pointwise))}
        groups["log_likelihood"] = xr.Dataset(variables, coords | {"event": list(names)})
    if fixed:
        groups["constant_data"] = _dataset(fixed, (), {})
    return xr.DataTree.from_dict(groups)


def _rate_volume(density: Density, values: Arrays) -> Any:
    """What a model's optional ``rate_volume(params)`` divides the rate by."""
    volume, structure = density.likelihood.host.rate_volume, density.prior.structure
    if volume is None:
        return 1.0
    flat = jax.vmap(lambda one: volume(*structure.flatten(structure.from_names(one))))
    return np.asarray(jax.jit(flat)(values))


def _dataset(arrays: Arrays, leading: tuple[str, ...], coords: Arrays) -> xr.Dataset:
    def dims(name: str, array: np.ndarray) -> tuple[str, ...]:
        return (*leading, *(f"{name}_dim_{axis}" for axis in range(array.ndim - len(leading))))

    return xr.Dataset({name: (dims(name, x), x) for name, x in arrays.items()}, coords)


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
