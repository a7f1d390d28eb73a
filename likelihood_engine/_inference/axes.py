"""The names and labels of the axes of a result's parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._messages import choices
from .._posterior import Posterior, density_of, plates_of
from .._store.result import data_sets_in


class Axes(NamedTuple):
    dims: dict[str, list[str]]
    """For the parameters that are arrays."""
    coords: dict[str, np.ndarray]


def axes_of(
    posterior: Posterior, coords: Mapping[str, Any] | None, dims: Mapping[str, Sequence[str]] | None
) -> Axes:
    """The user's come first, then columns of labels, and then plates."""
    density, coords, dims = density_of(posterior), dict(coords or {}), dims or {}
    shapes = {leaf.name: leaf.shape for leaf in density.prior.structure.leaves if leaf.dtype}
    taken = {
        "chain",
        "draw",
        *shapes,
        *(x.dimension for x in data_sets_in(density.likelihood.settings())),
    }
    indexed = {
        key: x for core in density.likelihood.cores for key, x in core.labelled_axes().items()
    }
    axes, sizes = Axes({}, {}), dict[str, int]()
    for name in (name for name in dims if name not in shapes):
        raise ValueError(f"dims has {name!r}, which is no parameter. {choices(name, shapes)}")
    for name, shape in shapes.items():
        given = [dims[name]] if isinstance(dims.get(name), str) else list(dims.get(name, ()))
        if len(given) > len(shape) or len(set(given)) < len(given):
            raise ValueError(
                f"dims gives {name!r} the axes {given}, but its shape is {shape}. Name each once."
            )
        own = axes.dims[name] = list[str]()
        for axis, size in enumerate(shape):
            plate = (plates_of(posterior).get(name) or [None] * len(shape))[axis]
            default, labels = indexed.get((name, axis), (plate, None))
            # A parameter and its axis cannot have one name.
            default = default and default.replace("/", ".") + "_dim" * (default in taken)
            if not default or default in own or sizes.get(default, size) != size:
                default = None
            dim: Any = given[axis] if axis < len(given) else default or f"{name}_dim_{axis}"
            if (
                not isinstance(dim, str)
                or dim in taken
                or "/" in dim
                or sizes.setdefault(dim, size) != size
            ):
                raise ValueError(
                    f"dims calls an axis of {name!r} {dim!r}, which names a parameter, is "
                    "reserved, or has another length elsewhere. Give it another name."
                )
            own.append(dim)
            axes.coords.update({} if labels is None else {dim: labels})
    for dim, labels in coords.items():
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
        axes.coords[dim] = values
    return axes
