"""Which parameters a table's labels name."""

from typing import Any

import jax
import numpy as np

from .._data.catalogue import Catalogue
from .._data.events import labels_of
from .._data.params import Flat, Structure
from .._engine import TracedModel, quick_jit

_LOOKUPS = ("gather", "dynamic_slice")


def require_usable_columns(catalogue: Catalogue, model: TracedModel) -> None:
    """A label's number is arbitrary, so it may pick an entry of an array and do no more."""
    held, function = labels_of(catalogue.events), model.function
    for name in model.used_columns:
        if name in held.faults:
            raise ValueError(f"The table of rows: column {name!r} {held.faults[name]}")
        reached = {function.inputs[3 + model.columns.index(name)]}
        for op in function.ops if name in held.labels else ():
            if op.name not in _LOOKUPS and reached.intersection(op.inputs):
                reached.update(op.outputs)
        if name in held.labels and any(value.is_real for value in reached):
            raise ValueError(
                (held.typos or {}).get(name)
                or f"The table of rows: column {name!r} holds labels, such as "
                f"{str(held.labels[name][0])!r}, which can only index an array, as in "
                f"params[NAME][row[{name!r}]]. For arithmetic, convert it to numbers."
            )


def labelled_axes(
    catalogue: Catalogue, model: TracedModel, structure: Structure
) -> dict[tuple[str, int], tuple[str, np.ndarray]]:
    """For a parameter's axis, the column that indexes it and the labels.

    It is one along which a row's gradient is only in the entry of that row's label.
    """
    held, found = labels_of(catalogue.events).labels, dict[tuple[str, int], Any]()
    columns = [name for name in model.used_columns if name in held]
    if not columns:
        return found
    shapes, random = structure.abstract(), np.random.default_rng(0)
    reals = random.uniform(0.3, 0.7, shapes.reals.shape).astype(shapes.reals.dtype)
    integers, count = (
        np.zeros(shapes.integers.shape, shapes.integers.dtype),
        min(len(catalogue.events), 16),
    )
    rows = catalogue.groups[0].read_run(0, count)
    rows |= {name: random.integers(len(held[name]), size=count) for name in columns}

    def gradient(*row: jax.Array) -> dict[str, jax.Array]:
        flat = Flat(jax.grad(model.function)(reals, integers, *row), integers)  # type: ignore[arg-type]
        return structure.by_name(structure.unflatten(flat))

    gradients = quick_jit(jax.vmap(gradient), effort=0)(*model.arguments(rows, count))
    for parameter, values in jax.device_get(gradients).items():
        for axis, name in ((x, y) for x in range(values.ndim - 1) for y in columns):
            row, *entry = np.nonzero(np.nan_to_num(values))
            if (
                values.shape[1 + axis] == len(held[name])
                and len(row)
                and (entry[axis] == rows[name][row]).all()
            ):
                found[parameter, axis] = name, held[name]
    return found
