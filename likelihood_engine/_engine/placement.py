"""The only transfer of samples to the devices, and the work on data alone that follows it."""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from .._messages import byte_size
from .._params import default_dtype
from . import processes
from .catalogue import Catalogue, Name, describe_column
from .graph import Value
from .mesh import DATA, free_memory
from .packing import Packing
from .reduction import BY_ROW, map_rows, on_mesh
from .staging import LOG_REF_PRIOR, StagedModel
from .stream import Rows

_DERIVED_TOGETHER = 2**14

# Raw columns stay on the devices while their events live, for the next model to use.
_PLACED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _placed_columns(catalogue: Catalogue, mesh: Mesh) -> dict[Any, jax.Array]:
    by_injections = _PLACED.setdefault(catalogue.events, weakref.WeakKeyDictionary())
    key = catalogue.events if catalogue.injections is None else catalogue.injections
    return by_injections.setdefault(key, {}).setdefault(mesh, {})


def sample_bytes(values: Sequence[Value]) -> int:
    return sum(value.size * value.aval.dtype.itemsize for value in values)


def place(catalogue: Catalogue, model: StagedModel, packing: Packing, mesh: Mesh) -> Rows:
    placed = _placed_columns(catalogue, mesh)
    missing = {n: v for n, v in model.columns.items() if (n, v.aval.dtype) not in placed}
    derived = [value for value in model.stored if value.op is not None]
    with processes.failing_together():
        _require_room(packing.slots * sample_bytes([*missing.values(), *derived]), mesh)
        if missing:
            columns = _distribute(lambda shard: _fill(catalogue, missing, packing, shard), mesh)
            placed.update(zip([(n, v.aval.dtype) for n, v in missing.items()], columns))
    arrays = {value: placed[name, value.aval.dtype] for name, value in model.columns.items()}
    if derived:
        arrays.update(zip(derived, _derive(model, derived, list(arrays.values()), mesh)))

    def labels(shard: int) -> list[np.ndarray]:
        event, count = packing.row_labels(shard)
        return [event, count.astype(default_dtype(float))]

    return Rows([arrays[value] for value in model.stored], *_distribute(labels, mesh))


def _require_room(per_device: int, mesh: Mesh) -> None:
    devices = mesh.local_devices
    if not devices:
        raise ValueError("The mesh has no device of this process. Build it from jax.devices().")
    room = [free_memory(device) for device in devices]
    if devices[0].platform == "cpu" and hasattr(os, "sysconf"):
        room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(devices)]
    if (least := min((size for size in room if size is not None), default=math.inf)) < per_device:
        raise MemoryError(
            f"The samples need {byte_size(per_device)} on each of {mesh.size} devices, but one "
            f"has {byte_size(least)}. Use more devices along the data axis, fewer samples, "
            "or float32."
        )


def _distribute(build: Callable[[int], list[np.ndarray]], mesh: Mesh) -> list[jax.Array]:
    """Sharded arrays from this process's shards, only one of which is on the host at a time."""
    buffers: dict[int, list[jax.Array]] = {}
    for shard, replicas in enumerate(np.moveaxis(mesh.devices, mesh.axis_names.index(DATA), 0)):
        local = [device for device in replicas if device.process_index == jax.process_index()]
        arrays = build(shard) if local else []
        while arrays:
            array = arrays.pop()
            copies = jax.block_until_ready([jax.device_put(array, device) for device in local])
            buffers.setdefault(len(arrays), []).extend(copies)
    return [
        jax.make_array_from_single_device_arrays(
            (len(parts[0]) * mesh.shape[DATA], *parts[0].shape[1:]),
            NamedSharding(mesh, BY_ROW),
            parts,
        )
        for _, parts in sorted(buffers.items())
    ]


def _fill(
    catalogue: Catalogue, columns: dict[Name, Value], packing: Packing, shard: int
) -> list[np.ndarray]:
    slots = {n: np.empty((packing.slots, *v.aval.shape), v.aval.dtype) for n, v in columns.items()}
    for span in packing.spans(shard):
        piece = catalogue.read(span.table, span.start, span.stop)
        end = span.slot + span.stop - span.start
        for name, target in slots.items():
            values = piece[name]
            if values.dtype != target.dtype:
                values = _narrow(values, target.dtype, catalogue.owner(span.table), name)
            if span.slot >= 0:
                target[span.slot : end] = values
            if span.padding:
                target[end : end + span.padding] = np.inf if name is LOG_REF_PRIOR else values[-1]
    return [x.reshape(packing.rows, packing.width, *x.shape[1:]) for x in slots.values()]


def _narrow(values: np.ndarray, dtype: np.dtype, owner: str, name: Name) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(dtype)
    if not (np.isfinite(narrowed) if dtype.kind == "f" else narrowed == values).all():
        raise ValueError(
            f"{owner}: {describe_column(name)} has values that {dtype} cannot hold. Give it as "
            "floats in every table, rescale it, or turn on jax_enable_x64."
        )
    return narrowed


def _derive(
    model: StagedModel, wanted: list[Value], columns: list[jax.Array], mesh: Mesh
) -> list[jax.Array]:
    def on_device(columns: list[jax.Array]) -> list[jax.Array]:
        per_row = jax.vmap(lambda sample: model.derive(wanted, sample))
        return map_rows(per_row, columns, max(1, _DERIVED_TOGETHER // columns[0].shape[1]))

    return jax.jit(on_mesh(on_device, mesh, (BY_ROW,), BY_ROW))(columns)
