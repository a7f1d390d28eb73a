"""A model and its samples, made ready: planned, placed on the devices, and given its kernels."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .. import _distributed
from .._data.params import Flat
from .._messages import byte_size, choices
from .engine import Engine
from .kernels import KERNELS, choose_kernels, fits_a_cpu
from .layout.blocks import BlockPlanner
from .layout.mesh import (
    CHAINS,
    COST_OF_A_PREPARED_NUMBER,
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
from .layout.placement import PlacedStrips, place, sample_bytes, strip_bytes
from .reduce.one_sweep import OneSweep
from .reduce.reduction import Kernels, Placed, Reducer
from .reduce.strategy import Strategy
from .task import Task, choose_strategy
from .trace.staging import StagedModel, stage
from .verify import fault_of_a_card
from .xla.kernel import PortableKernel

_BUDGET_WHERE_UNKNOWN = 2**30
_NUMBERS_FOR_A_FINISHED_GROUP = 24
_PLACING = threading.RLock()
"""Placing reads the user's files, whose readers need not be safe for threads."""


class Placement(NamedTuple):
    """What the host knows of where the samples went."""

    packings: list[Packing]
    mesh: Mesh
    threads: int
    bytes_on_a_device: int
    columns: list[jax.Array]
    """Kept on the devices for as long as this is, so that another model can share them."""

    def describe(self) -> list[str]:
        mesh, widths = self.mesh, dict.fromkeys(f"{x.width:,}" for x in self.packings)
        held = np.sum([packing.samples_per_shard() for packing in self.packings], axis=0)
        strips = sum(packing.strips for packing in self.packings)
        samples = f"{held.min():,}" + (f" to {held.max():,}" if held.max() > held.min() else "")
        hosts = len({device.process_index for device in mesh.devices.flat})
        threads = f", with up to {self.threads} threads" if self.threads > 1 else ""
        return [
            f"devices: {mesh.size} {mesh.devices.flat[0].platform} in {hosts} process(es), as "
            f"{mesh.shape[CHAINS]} for chains x {mesh.shape[DATA]} for data{threads}",
            f"on each: {samples} samples, {byte_size(self.bytes_on_a_device)}, "
            f"in {strips:,} strips of {' and '.join(widths)}",
            f"padding: {1 - held.mean() / sum(x.slots for x in self.packings):.1%}",
        ]


class Loop(NamedTuple):
    """All that a compiled loop is written for."""

    model: StagedModel
    width: int
    strategy: Strategy


class Plan:
    """All that can be settled before a sample is read or a process is waited for.

    Args:
        mesh: The user's, another plan's ``layout``, or None for one that suits the amount of work.
        kernel: One of ``KERNELS``.
    """

    def __init__(self, tasks: Sequence[Task], mesh: Mesh | Layout | None, kernel: str) -> None:
        if kernel not in KERNELS:
            raise ValueError(f"kernel is {kernel!r}. {choices(kernel, KERNELS)}")
        layout = mesh if mesh is None or isinstance(mesh, Layout) else Layout(adopt_mesh(mesh), 1)
        on_cpu = (layout.mesh.devices if layout else all_devices()).flat[0].platform == "cpu"
        models = [stage(x.model, x.groups.kind, on_cpu, kernel != "portable") for x in tasks]
        counts = [task.groups.source.counts for task in tasks]
        self.tasks, self.kernel, self._models = tasks, kernel, models
        self.work = sum(int(x.sum()) * model.loop_elements for x, model in zip(counts, models))
        self.columns = [list(model.columns) for model in models]
        """For each task, the names of those that its model uses."""
        if layout is None and kernel != "portable":
            threaded = threaded_layout(self.work, sum(x.prepared_elements for x in set(models)))
            if threaded and all(
                fits_a_cpu(*loop, threaded.threads) for _, loop in _loops(tasks, models, threaded)
            ):
                layout = threaded
        self.layout = layout or default_layout(self.work)
        self.mesh = self.layout.mesh
        self._loops = _loops(tasks, models, self.layout)

    def work_on(self, samples: Sequence[int]) -> float:
        """The numbers that are computed in a call on that many samples of each task."""
        prepared = COST_OF_A_PREPARED_NUMBER * sum(x.prepared_elements for x in set(self._models))
        return prepared + sum(int(n) * x.sweep_cost for n, x in zip(samples, self._models))

    def beside_the_samples(self, numbers: Any) -> Any:
        """Some small arrays, on every device that has samples."""
        if is_free(self.mesh):
            return jax.device_put(numbers)
        return _distributed.replicate(numbers, self.mesh)

    def build(self, budget: float | None, example: Flat) -> tuple[Engine, Placed, Placement]:
        reductions, placed, packings = [], list[PlacedStrips](), list[Packing]()
        mesh, columns, size = self.mesh, list[jax.Array](), 0
        for tasks, (model, width, strategy) in self._loops:
            all_groups = [task.groups for task in tasks]
            own = [Packing(x.source.counts, mesh.shape[DATA], width) for x in all_groups]
            with _PLACING:
                strips, held = place(all_groups, own, model, mesh)
            placed += [strategy.completed(*x, mesh) for x in zip(strips, all_groups, own)]
            finished_groups = own[0].reach if placed[-1].groups else 0
            reducer = Reducer(
                model,
                *self.layout[:3],
                _planner(model, width, mesh, budget, finished_groups),
                tuple(groups.terms for groups in all_groups),
                tuple(packing.reach for packing in own),
                Kernels(PortableKernel(), PortableKernel(), None),
            )
            verify = functools.partial(
                fault_of_a_card, strategy=strategy, task=tasks[-1], example=example
            )
            with _PLACING:
                kernels = choose_kernels(reducer, strategy, self.kernel, verify)
            reductions.append((dataclasses.replace(reducer, kernels=kernels), strategy))
            kept = strip_bytes(model, list({*model.stored, *model.columns.values()}), width)
            size += kept * sum(packing.strips for packing in own)
            packings, columns = packings + own, columns + held
        placement = Placement(packings, mesh, self.layout.threads, size, columns)
        return Engine(tuple(reductions)), tuple(placed), placement


def _loops(
    tasks: Sequence[Task], models: Sequence[StagedModel], layout: Layout
) -> list[tuple[Sequence[Task], Loop]]:
    """The tasks that share a loop, and that loop."""
    on_cpu, shards = layout.mesh.devices.flat[0].platform == "cpu", layout.mesh.shape[DATA]

    def width(own: Sequence[Task]) -> int:
        return best_width([x.groups.source.counts for x in own], shards, not on_cpu)

    widths = [width(tasks[:1]) if layout.is_threaded else None, *[None] * (len(tasks) - 1)]
    strategies = list(map(choose_strategy, tasks, models, widths))
    if len(set(models)) == 1 and {*map(type, strategies)} == {OneSweep}:
        return [(tasks, Loop(models[0], width(tasks), max(strategies, key=lambda x: x.moments)))]
    return [([x], Loop(model, width([x]), own)) for x, model, own in zip(tasks, models, strategies)]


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
        strip_bytes=(width * (model.loop_elements + 8) + 32) * itemsize,
        chain_bytes=16 * sample_bytes(model.differentiable) + for_groups,
        width=width,
    )
