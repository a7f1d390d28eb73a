"""The only transfer of samples to the devices, and the work on data alone that follows it."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from ... import _distributed
from ..._data.catalogue import LOG_REF_PRIOR, Groups, Name, describe_column
from ..._data.params import default_dtype
from ..._messages import byte_size
from ..trace.graph import Value
from ..trace.staging import StagedModel
from .mesh import BY_ROW, DATA, free_memory, on_mesh
from .packing import Packing

_DERIVED_TOGETHER = 2**14

# For each source, its columns that some likelihood still holds, which another can then share.
_PLACED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class PlacedRows(NamedTuple):
    """Samples on the devices. See ``Packing.row_labels`` for ``event`` and ``ending``."""

    stored: list[jax.Array]
    event: jax.Array
    ending: jax.Array


def sample_bytes(values: Sequence[Value]) -> int:
    return sum(value.size * value.dtype.itemsize for value in values)


def place(
    all_groups: Sequence[Groups], packings: Sequence[Packing], model: StagedModel, mesh: Mesh
) -> tuple[tuple[PlacedRows, ...], list[jax.Array]]:
    """The rows of each set of groups, and the columns that they were derived from."""
    shared = [_PLACED.setdefault(x.source, weakref.WeakValueDictionary()) for x in all_groups]
    keys = {name: (mesh, packings[0].width, name, x.dtype) for name, x in model.columns.items()}
    columns = [{name: earlier.get(key) for name, key in keys.items()} for earlier in shared]
    missing = [{n: x for n, x in model.columns.items() if own[n] is None} for own in columns]
    derived = [value for value in model.stored if value.op is not None]
    with _distributed.failing_together():
        sizes = [sample_bytes([*absent.values(), *derived]) for absent in missing]
        _require_room(sum(size * packing.slots for size, packing in zip(sizes, packings)), mesh)
        for groups, packing, own, absent in zip(all_groups, packings, columns, missing):
            if absent:
                fill = functools.partial(_fill, groups, absent, packing)
                own.update(zip(absent, _distribute(fill, mesh)))
    placed = []
    for groups, packing, own, earlier in zip(all_groups, packings, columns, shared):
        earlier.update({keys[name]: array for name, array in own.items()})
        arrays = dict(zip(model.columns.values(), own.values()))
        arrays.update(zip(derived, _derive(model, mesh, list(own.values())) if derived else ()))
        labels = _distribute(functools.partial(_labels, groups, packing), mesh)
        placed.append(PlacedRows([arrays[value] for value in model.stored], *labels))
    return tuple(placed), [array for own in columns for array in own.values()]


def _labels(groups: Groups, packing: Packing, shard: int) -> list[np.ndarray]:
    event, ending = packing.row_labels(shard, groups.normalisers)
    return [event, ending.astype(default_dtype(float))]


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
    groups: Groups, columns: dict[Name, Value], packing: Packing, shard: int
) -> list[np.ndarray]:
    slots = {n: np.empty((packing.slots, *v.shape), v.dtype) for n, v in columns.items()}
    for span in packing.spans(shard):
        piece = groups.read(span.table, span.start, span.stop)
        end = span.slot + span.stop - span.start
        for name, target in slots.items():
            values = piece[name]
            if values.dtype != target.dtype:
                values = _narrow(values, target.dtype, groups.source.owners[span.table], name)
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _derive(model: StagedModel, mesh: Mesh, columns: list[jax.Array]) -> list[jax.Array]:
    def on_device(columns: list[jax.Array]) -> list[jax.Array]:
        rows = max(1, _DERIVED_TOGETHER // columns[0].shape[1])
        return lax.map(jax.vmap(model.derive), columns, batch_size=rows)

    return on_mesh(on_device, mesh, (BY_ROW,), BY_ROW)(columns)
