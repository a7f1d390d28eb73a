"""The names and labels of the axes of a result's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._messages import choices, stored_name
from .._posterior import Observed, Posterior, density_of, observed_sites_of, plates_of
from .._store.result import data_sets_in


class Axes(NamedTuple):
    dims: dict[str, list[str]]
    """For the parameters that are arrays, and for the terms of a NumPyro model's observed sites."""
    coords: dict[str, np.ndarray]
    observed: dict[str, Observed]


def axes_of(
    posterior: Posterior, coords: Mapping[str, Any] | None, dims: Mapping[str, Sequence[str]] | None
) -> Axes:
    """The user's come first, then columns of labels, and then plates."""
    density = density_of(posterior)
    observed = observed_sites_of(posterior)
    dims = dims or {}
    shapes = {leaf.name: leaf.shape for leaf in density.prior.structure.leaves if leaf.dtype}
    shapes |= {name: site.is_kept.shape for name, site in observed.items()}
    plates = {**plates_of(posterior), **{name: site.plates for name, site in observed.items()}}
    taken = {"chain", "draw", *map(stored_name, shapes)}
    data_sets = data_sets_in(density.likelihood.settings())
    taken |= {x.dimension for x in data_sets if x.name not in map(stored_name, observed)}
    indexed = {
        key: x for core in density.likelihood.cores for key, x in core.labelled_axes().items()
    }
    axes = Axes({}, {}, observed)
    sizes = dict[str, int]()
    for name in (name for name in dims if name not in shapes):
        raise ValueError(f"dims has {name!r}, which is no parameter. {choices(name, shapes)}")
    for name, shape in shapes.items():
        given = _given_dims(dims, name, shape)
        axis_names = axes.dims[name] = list[str]()
        for axis, size in enumerate(shape):
            plate = (plates.get(name) or [None] * len(shape))[axis]
            default, labels = indexed.get((name, axis), (plate, None))
            default = default and stored_name(default)
            if default in taken:  # A variable and its axis cannot have one name.
                default = f"{default}_dim"
            if not default or default in axis_names or sizes.get(default, size) != size:
                ending = "event" if name in observed and len(shape) == 1 else f"dim_{axis}"
                default = f"{stored_name(name)}_{ending}"
            dim: Any = given[axis] if axis < len(given) else default
            is_free = isinstance(dim, str) and dim not in taken and "/" not in dim
            if not is_free or sizes.setdefault(dim, size) != size:
                raise ValueError(
                    f"dims calls an axis of {name!r} {dim!r}, which names a parameter, is "
                    "reserved, or has another length elsewhere. Give it another name."
                )
            axis_names.append(dim)
            axes.coords.update({} if labels is None else {dim: labels})
    for dim, labels in (coords or {}).items():
        axes.coords[stored_name(dim)] = _given_labels(stored_name(dim), labels, sizes)
    return axes


def _given_dims(dims: Mapping[str, Sequence[str]], name: str, shape: tuple[int, ...]) -> list[Any]:
    given = [dims[name]] if isinstance(dims.get(name), str) else list(dims.get(name, ()))
    if len(given) > len(shape) or len(set(given)) < len(given):
        raise ValueError(
            f"dims gives {name!r} the axes {given}, but its shape is {shape}. Name each once."
        )
    return given


def _given_labels(dim: str, labels: Any, sizes: Mapping[str, int]) -> np.ndarray:
    if dim not in sizes:
        raise ValueError(
            f"coords has {dim!r}, which is no axis. Name it in dims. {choices(dim, sizes)}"
        )
    values = np.asarray(labels)
    values = values if values.dtype.kind in "iufM" else values.astype(str)
    if values.shape != (sizes[dim],) or len(np.unique(values)) < sizes[dim]:
        raise ValueError(
            f"The axis {dim!r} has {sizes[dim]} entries. Give coords as many distinct labels."
        )
    return values
