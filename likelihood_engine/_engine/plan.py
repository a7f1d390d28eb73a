"""A model and its samples, made ready: planned, placed on the devices, and given its kernels."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .. import _distributed
from .._data.catalogue import Groups
from .._data.params import Flat
from .._messages import byte_size, choices
from .engine import Engine, Part
from .kernels import KERNELS, choose_kernels, fits_a_cpu
from .layout.blocks import BlockPlanner
from .layout.mesh import (
    CHAINS,
    DATA,
    Layout,
    adopt_mesh,
    all_devices,
    default_layout,
    free_memory,
    is_free,
    threaded_layout,
)
from .layout.packing import Packing, best_width
from .layout.placement import place, place_groups, row_bytes, sample_bytes
from .probe import disagreement
from .reduce.reduction import Placed, Reducer
from .reduce.sums import MOST_WAITING, Job
from .trace.staging import StagedModel, stage
from .trace.tracing import TracedModel

_BUDGET_WHERE_UNKNOWN = 2**30
_SMALL_GRADIENT, _COST_OF_AN_ENTRY = 64, 8
"""The second is that of moving an entry of an event's gradient, in units of ``sweep_cost``."""
_NUMBERS_FOR_A_FINISHED_GROUP = 24
_PLACING = threading.RLock()
"""Placing reads the user's files, whose readers need not be safe for threads."""


class Task(NamedTuple):
    """What is wanted of one set of groups."""

    model: TracedModel
    groups: Groups
    with_variance: bool = False
    """Whether its gradient covers the variance too."""
    finished_with: Sequence[str] | None = None
    """If the caller finishes each group, the columns of their data that it needs."""


class Placement(NamedTuple):
    """What the host knows of where the samples went."""

    packings: list[Packing]
    mesh: Mesh
    threads: int
    bytes_on_a_device: int
    columns: list[jax.Array]
    """Kept on the devices for as long as this is, so that another model can share them."""

    def in_order(self, slots: Sequence[jax.Array]) -> np.ndarray:
        """A number for each sample, in the order of the tables, from one for each slot."""
        parts = [x.unpack(_distributed.to_host(own)) for x, own in zip(self.packings, slots)]
        return np.concatenate(parts)

    def describe(self) -> list[str]:
        mesh, widths = self.mesh, dict.fromkeys(f"{x.width:,}" for x in self.packings)
        held = np.sum([packing.samples_per_shard() for packing in self.packings], axis=0)
        rows = sum(packing.rows for packing in self.packings)
        samples = f"{held.min():,}" + (f" to {held.max():,}" if held.max() > held.min() else "")
        hosts = len({device.process_index for device in mesh.devices.flat})
        threads = f", with up to {self.threads} threads" if self.threads > 1 else ""
        return [
            f"devices: {mesh.size} {mesh.devices.flat[0].platform} in {hosts} process(es), as "
            f"{mesh.shape[CHAINS]} for chains x {mesh.shape[DATA]} for data{threads}",
            f"on each: {samples} samples, {byte_size(self.bytes_on_a_device)}, "
            f"in {rows:,} rows of {' and '.join(widths)}",
            f"padding: {1 - held.mean() / sum(x.slots for x in self.packings):.1%}",
        ]


class Loop(NamedTuple):
    """All that a compiled loop is written for."""

    model: StagedModel
    width: int
    job: Job


class Plan:
    """All that can be settled before a sample is read or a process is waited for.

    Args:
        mesh: The user's, another plan's ``layout``, or None for one that suits the amount of work.
        kernel: One of ``KERNELS``.
        like: One of an earlier plan's ``loops``, for a single task to run through.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        mesh: Mesh | Layout | None,
        kernel: str,
        like: Loop | None = None,
    ) -> None:
        if kernel not in KERNELS:
            raise ValueError(f"kernel is {kernel!r}. {choices(kernel, KERNELS)}")
        layout = mesh if mesh is None or isinstance(mesh, Layout) else Layout(adopt_mesh(mesh), 1)
        on_cpu = (layout.mesh.devices if layout else all_devices()).flat[0].platform == "cpu"
        models = [stage(x.model, x.groups.kind, on_cpu, kernel != "portable") for x in tasks]
        counts = [task.groups.source.counts for task in tasks]
        self.tasks, self.kernel = tasks, kernel
        self.work = sum(int(x.sum()) * model.loop_elements for x, model in zip(counts, models))
        self.columns = [list(model.columns) for model in models]
        """For each task, the names of those that its model uses."""
        if layout is None and kernel != "portable":
            threaded = threaded_layout(self.work, sum(x.prepared_elements for x in set(models)))
            if threaded and all(
                fits_a_cpu(*loop, threaded.threads)
                for _, loop in _parts(tasks, models, threaded, like)
            ):
                layout = threaded
        self.layout = layout or default_layout(self.work)
        self.mesh = self.layout.mesh
        self._parts = _parts(tasks, models, self.layout, like)
        self.loops = [loop for part, loop in self._parts for _ in tasks[part]]
        """For each task."""

    def beside_the_samples(self, numbers: Any) -> Any:
        """Some small arrays, on every device that has samples."""
        if is_free(self.mesh):
            return jax.device_put(numbers)
        return _distributed.replicate(numbers, self.mesh)

    def build(self, budget: float | None, example: Flat) -> tuple[Engine, Placed, Placement]:
        parts, placed, packings = [], list[Placed](), list[Packing]()
        columns, size = list[jax.Array](), 0
        for part, (model, width, job) in self._parts:
            tasks = self.tasks[part]
            own = [Packing(x.groups.source.counts, self.mesh.shape[DATA], width) for x in tasks]
            with _PLACING:
                rows, held = place([task.groups for task in tasks], own, model, self.mesh)
            if job.with_factors:
                groups = place_groups(
                    tasks[0].groups, own[0], tasks[0].finished_with or (), self.mesh
                )
                rows = (rows[0]._replace(groups=groups),)
            planner = _planner(model, width, self.mesh, budget, own[0].reach * job.with_factors)
            sizes = tuple(
                int(x.counts[0]) if model.kind.is_plain_sum else len(x.counts) for x in own
            )
            reducer = Reducer(model, *self.layout[:3], planner, sizes, tuple(x.reach for x in own))
            probe = functools.partial(disagreement, reducer, rows[0], example)
            parts.append(Part(reducer, choose_kernels(reducer, job, self.kernel, probe), job))
            kept = row_bytes(model, list({*model.stored, *model.columns.values()}), width)
            size += kept * sum(packing.rows for packing in own)
            placed, packings, columns = [*placed, rows], packings + own, columns + held
        return (
            Engine(tuple(parts)),
            sum(placed, ()),
            Placement(packings, self.mesh, self.layout.threads, size, columns),
        )


def _parts(
    tasks: Sequence[Task], models: Sequence[StagedModel], layout: Layout, like: Loop | None
) -> list[tuple[slice, Loop]]:
    """Which of the tasks share a loop, and that loop."""
    counts, jobs = [x.groups.source.counts for x in tasks], list(map(_job, tasks, models))
    on_cpu, shards = layout.mesh.devices.flat[0].platform == "cpu", layout.mesh.shape[DATA]
    width = like.width if like else best_width(counts[:1], shards, not on_cpu)
    can_wait = layout.is_threaded and _can_wait(tasks[0], models[0], width)
    if like:
        is_safe = can_wait or not like.job.whole_events
        return [(slice(None), like if is_safe else like._replace(job=jobs[0]))]
    can_wait = can_wait and _gains_by_waiting(tasks[0], models[0])
    if can_wait:
        jobs[0] = Job(1, whole_events=True)
    shared = len(set(models)) == 1 and not (jobs[0].with_factors or can_wait)
    return [
        (part, Loop(models[part][0], best_width(counts[part], shards, not on_cpu), max(jobs[part])))
        for part in ([slice(None)] if shared else [slice(i, i + 1) for i in range(len(tasks))])
    ]


def _can_wait(task: Task, model: StagedModel, width: int) -> bool:
    """Whether the gradient may come from a list of each event's lookups."""
    is_plain = not (task.with_variance or task.finished_with is not None or model.kind.is_plain_sum)
    slots = -(-int(task.groups.source.counts.max()) // width) * width
    return is_plain and slots * model.lookups <= MOST_WAITING


def _gains_by_waiting(task: Task, model: StagedModel) -> bool:
    """Whether that list is shorter than the gradient, which is nearly all of looked-up tables."""
    others = [*model.direct, *(use.table for use in model.table_uses if not use.is_lookup)]
    listed = task.groups.source.counts.mean() * model.lookups
    is_long = model.gradient_size > max(listed, _SMALL_GRADIENT)
    return is_long and sum(value.size for value in others) <= _SMALL_GRADIENT


def _job(task: Task, model: StagedModel) -> Job:
    """One sweep, unless the events need more than it keeps, or their gradients outweigh them."""
    moments, counts = 1 + task.with_variance, task.groups.source.counts
    entries = moments * model.gradient_size
    sweep = counts.mean() * model.sweep_cost
    is_large = entries > max(_SMALL_GRADIENT, sweep / _COST_OF_AN_ENTRY)
    needs_more = task.finished_with is not None or (task.with_variance and model.kind.is_weighted)
    return Job(1, True) if needs_more or (is_large and len(counts) > 1) else Job(moments)


def _planner(
    model: StagedModel, width: int, mesh: Mesh, budget: float | None, finished_groups: int
) -> BlockPlanner:
    if budget is None:
        free = [free_memory(device) or 2 * _BUDGET_WHERE_UNKNOWN for device in mesh.local_devices]
        # A power of two, so that small changes in free memory do not change the rounding.
        budget = 2 ** (min(free).bit_length() - 2)
    itemsize = jnp.result_type(float).itemsize
    for_groups = _NUMBERS_FOR_A_FINISHED_GROUP * finished_groups * itemsize
    return BlockPlanner(
        on_cpu=mesh.devices.flat[0].platform == "cpu",
        budget=min(_distributed.gather(int(budget))),
        row_bytes=(width * (model.loop_elements + 8) + 32) * itemsize,
        chain_bytes=16 * sample_bytes(model.differentiable) + for_groups,
        width=width,
    )
