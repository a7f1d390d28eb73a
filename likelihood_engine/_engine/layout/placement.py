"""The only transfer of samples to the devices, and the work on data alone that follows it."""

import functools
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from ... import _distributed
from ..._data.catalogue import LOG_REF_PRIOR, OFFSET, Groups, Name, describe_column
from ..._data.params import default_dtype
from ..._messages import byte_size
from ..compiling import quick_jit
from ..trace.graph import Var, schedule
from ..trace.staging import StagedModel
from .mesh import BY_STRIP, DATA, free_memory, is_free, on_mesh
from .packing import Packing

_DERIVED_TOGETHER, _LONG_WORK = 2**14, 2**26

# For each source, its columns that some likelihood still holds, which another can then share.
_PLACED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class PlacedStrips(NamedTuple):
    """Samples on the devices. See ``Packing.strip_labels`` for ``event`` and ``ending``."""

    stored: list[jax.Array]
    """``(strips, ..., width)`` each, or ``(strips, ..., 1)`` for one that belongs to the event."""
    event: jax.Array
    ending: jax.Array
    """In a plain sum, which has no events to end, it is each strip's number of samples."""
    groups: "PlacedGroups | None" = None
    """Only where the groups are finished by a function of the caller's."""


class PlacedGroups(NamedTuple):
    """The groups that each device has a part of. See ``Packing.tables_in_reach``."""

    normalisers: jax.Array
    """Zero in a spare place, which otherwise repeats the device's first group."""
    data: dict[str, jax.Array]


def each_sample(function: Callable[..., Any], arrays: Sequence[jax.Array], width: int) -> Any:
    """Apply a function of one sample to a strip."""
    spread = [jnp.broadcast_to(x, (*x.shape[:-1], width)) for x in arrays]
    return jax.vmap(function, -1, -1, axis_size=width)(spread)


def sample_bytes(values: Sequence[Var]) -> int:
    return sum(value.size * value.dtype.itemsize for value in values)


def strip_bytes(model: StagedModel, values: Sequence[Var], width: int) -> int:
    return sum(sample_bytes([x]) * (1 if x in model.by_event else width) for x in values)


def place(
    all_groups: Sequence[Groups], packings: Sequence[Packing], model: StagedModel, mesh: Mesh
) -> tuple[tuple[PlacedStrips, ...], list[jax.Array]]:
    """The strips of each set of groups, and the columns that they were derived from."""
    shared = [_PLACED.setdefault(x.source, weakref.WeakValueDictionary()) for x in all_groups]
    width = packings[0].width
    keys = {name: (mesh, width, name, x.dtype) for name, x in model.columns.items()}
    columns = [{name: earlier.get(key) for name, key in keys.items()} for earlier in shared]
    missing = [{n: x for n, x in model.columns.items() if own[n] is None} for own in columns]
    derived = [value for value in model.stored if value.op is not None]
    with _distributed.failing_together():
        sizes = [strip_bytes(model, [*absent.values(), *derived], width) for absent in missing]
        _require_room(sum(size * packing.strips for size, packing in zip(sizes, packings)), mesh)
        for groups, packing, own, absent in zip(all_groups, packings, columns, missing):
            if absent:
                fill = functools.partial(_fill, groups, absent, packing)
                own.update(zip(absent, _distribute(fill, mesh)))
    placed = []
    for groups, packing, own, earlier in zip(all_groups, packings, columns, shared):
        earlier.update({keys[name]: array for name, array in own.items()})
        arrays = dict(zip(model.columns.values(), own.values()))
        derive = _DERIVE[packing.slots * sum(op.elements for op in schedule(derived)) > _LONG_WORK]
        arrays.update(
            zip(derived, derive(model, mesh, width, list(own.values())) if derived else ())
        )
        event, ending = _distribute(functools.partial(_labels, groups, packing), mesh)
        placed.append(PlacedStrips([arrays[value] for value in model.stored], event, ending))
    return tuple(placed), [array for own in columns for array in own.values()]


def _labels(groups: Groups, packing: Packing, shard: int) -> list[np.ndarray]:
    event, ending = packing.strip_labels(shard, groups.normalisers)
    ending = packing.samples_in_strips(shard) if groups.is_plain_sum else ending
    return [event, ending.astype(default_dtype(float))]


def place_groups(
    groups: Groups, packing: Packing, names: Sequence[str], mesh: Mesh
) -> PlacedGroups:
    """``names`` are the columns of the groups' data that are wanted."""
    with _distributed.failing_together():
        owner = groups.source.owners.__getitem__
        data = [
            _narrow(groups.data[x], default_dtype(groups.data[x].dtype), owner, x) for x in names
        ]

    def build(shard: int) -> list[np.ndarray]:
        tables = packing.tables_in_reach(shard)
        normalisers = np.where(tables < 0, 0, groups.normalisers[tables])
        strips = np.where(tables < 0, tables[0], tables)
        return [normalisers.astype(default_dtype(float)), *(values[strips] for values in data)]

    normalisers, *placed = _distribute(build, mesh)
    return PlacedGroups(normalisers, dict(zip(names, placed)))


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
    if is_free(mesh):
        return jax.block_until_ready(jax.device_put(build(0)))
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
            NamedSharding(mesh, BY_STRIP),
            parts,
        )
        for _, parts in sorted(buffers.items())
    ]


def _fill(
    groups: Groups, columns: dict[Name, Var], packing: Packing, shard: int
) -> list[np.ndarray]:
    owners, filled = groups.source.owners, dict[Name, np.ndarray]()
    name: Name
    for name, values in groups.shared_with_samples.items():
        if name in columns:
            values = _narrow(values, columns[name].dtype, owners.__getitem__, name)
            filled[name] = values[packing.real_tables(shard), ..., None]
    slots = {
        name: np.empty((packing.strips, *value.shape, packing.width), value.dtype)
        for name, value in columns.items()
        if name not in filled
    }
    for span in packing.spans(shard) if slots else ():
        run = groups.read_run(span.start, span.stop)

        def owner(sample: int, start: int = span.start) -> str:
            return owners[groups.source.overlaps(start + sample, start + sample + 1)[0][0]]

        for name, target in slots.items():
            values = _narrow(run[name], target.dtype, owner, name)
            by_sample = np.moveaxis(target[span.strips], -1, 1)
            np.take(values, span.samples, axis=0, out=by_sample, mode="clip")
            if name in (LOG_REF_PRIOR, OFFSET):
                target[span.strips][span.is_padding] = np.inf
    return [(filled | slots)[name] for name in columns]


def _narrow(values: np.ndarray, dtype: Any, owner: Callable[[int], str], name: Name) -> np.ndarray:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(dtype)
    kept = np.isfinite(narrowed) == np.isfinite(values) if dtype.kind == "f" else narrowed == values
    if not kept.all():
        raise ValueError(
            f"{owner(int(np.argwhere(~kept)[0, 0]))}: {describe_column(name)} has values that "
            f"{dtype} cannot hold. Give it as floats in every table, rescale it, or use float64."
        )
    return narrowed


def _derive(
    model: StagedModel, mesh: Mesh, width: int, columns: list[jax.Array]
) -> list[jax.Array]:
    derived = [value for value in model.stored if value.op is not None]

    def one_strip(columns: list[jax.Array]) -> list[jax.Array]:
        results = each_sample(model.derive, columns, width)
        return [x[..., :1] if value in model.by_event else x for value, x in zip(derived, results)]

    def on_device(columns: list[jax.Array]) -> list[jax.Array]:
        return lax.map(one_strip, columns, batch_size=max(1, _DERIVED_TOGETHER // width))

    return on_mesh(on_device, mesh, (BY_STRIP,), BY_STRIP)(columns)


_DERIVE = [quick_jit(_derive, effort, static_argnums=(0, 1, 2)) for effort in (0, 1)]
"""It runs only once, so XLA takes trouble over it only where the work is long."""
