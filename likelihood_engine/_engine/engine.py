"""A model and its samples, made ready: planned, placed on the devices, and given its kernels."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .. import _distributed
from .._data.catalogue import Groups
from .._data.params import Flat
from .._messages import byte_size, choices
from .kernels import KERNELS, Kernels, choose_kernels
from .layout.blocks import BlockPlanner
from .layout.mesh import CHAINS, DATA, adopt_mesh, all_devices, default_layout, free_memory
from .layout.packing import Packing, best_width
from .layout.placement import place, sample_bytes
from .probe import disagreement
from .reduce.collectives import Reduced
from .reduce.reduction import Placed, Reducer
from .trace.staging import StagedModel, stage
from .trace.tracing import TracedModel
from .xla.kernel import PortableKernel

_BUDGET_WHERE_UNKNOWN = 2**30
_SAMPLES_THAT_FILL_A_CORE = 2**12
_PLACING = threading.RLock()
"""Placing reads the user's files, whose readers need not be safe for threads."""


@dataclasses.dataclass(frozen=True)
class Engine:
    """Sums weights within groups. It holds no samples, and equal engines share compiled code."""

    _reducer: Reducer
    _kernels: Kernels
    _moments: int

    @property
    def mesh(self) -> Mesh:
        return self._reducer.mesh

    @property
    def fallback_reason(self) -> str | None:
        """Why the portable kernel is in use, if it is."""
        return self._kernels.fallback_reason

    def reduce(
        self,
        params: Flat,
        placed: Placed,
        *,
        jacobian: bool = False,
        per_group: bool = False,
        differentiable: bool = False,
    ) -> list[Reduced]:
        """The results of each set of groups, for a batch of parameter sets.

        With ``differentiable``, JAX can take forward derivatives of the results.
        """
        kernel = self._kernels.gradient if jacobian else self._kernels.value
        kernel = PortableKernel() if differentiable else kernel
        return self._reducer(kernel, params, placed, self._moments * jacobian, per_group)

    def log_weights(self, params: Flat, placed: Placed) -> list[jax.Array]:
        """For one parameter set, what ``Placement.in_order`` makes into every sample's."""
        return self._reducer.log_weights(params, placed)

    def gains_from_a_batch(self, chains: int, placed: Placed) -> bool:
        """Whether that many chains are faster together. A busy core gains nothing by it."""
        planner, shards = self._reducer.planner, self.mesh.shape[DATA]
        samples = sum(rows.ending.size for rows in placed) * planner.width // shards
        is_busy = planner.on_cpu and samples >= _SAMPLES_THAT_FILL_A_CORE
        return not is_busy or self._reducer.slices(chains) > 1


class Placement(NamedTuple):
    """What the host knows of where the samples went."""

    packings: list[Packing]
    mesh: Mesh
    bytes_per_sample: int
    columns: list[jax.Array]
    """Kept on the devices for as long as this is, so that another model can share them."""

    def in_order(self, slots: Sequence[jax.Array]) -> np.ndarray:
        """A number for each sample, in the order of the tables, from one for each slot."""
        parts = [x.unpack(_distributed.to_host(own)) for x, own in zip(self.packings, slots)]
        return np.concatenate(parts)

    def describe(self) -> list[str]:
        mesh, width = self.mesh, self.packings[0].width
        held = np.sum([packing.samples_per_shard() for packing in self.packings], axis=0)
        rows = sum(packing.rows for packing in self.packings)
        samples = f"{held.min():,}" + (f" to {held.max():,}" if held.max() > held.min() else "")
        hosts = len({device.process_index for device in mesh.devices.flat})
        return [
            f"devices: {mesh.size} {mesh.devices.flat[0].platform} in {hosts} process(es), as "
            f"{mesh.shape[CHAINS]} for chains x {mesh.shape[DATA]} for data",
            f"on each: {samples} samples, {byte_size(rows * width * self.bytes_per_sample)}, "
            f"in {rows:,} rows of {width:,}",
            f"padding: {1 - held.mean() / (rows * width):.1%}",
        ]


class Plan:
    """All that can be settled before a sample is read or a process is waited for.

    Args:
        mesh: The user's, or None for one that suits the amount of work.
        kernel: One of ``KERNELS``.
        like: An earlier plan, whose width of rows, and so whose compiled loop, this one takes.
    """

    def __init__(
        self,
        traced: TracedModel,
        groups: Sequence[Groups],
        mesh: Mesh | None,
        kernel: str,
        like: "Plan | None" = None,
    ) -> None:
        if kernel not in KERNELS:
            raise ValueError(f"kernel is {kernel!r}. {choices(kernel, KERNELS)}")
        mesh = None if mesh is None else adopt_mesh(mesh)
        on_cpu = (all_devices() if mesh is None else mesh.devices).flat[0].platform == "cpu"
        self._model = stage(traced, on_cpu, cheapen=kernel != "portable")
        self._groups, self._kernel = groups, kernel
        counts = [each.source.counts for each in groups]
        work = sum(int(each.sum()) for each in counts) * self._model.loop_elements
        self.mesh, self._least_shared = default_layout(work) if mesh is None else (mesh, 1)
        self.columns = list(self._model.columns)
        """The names of those that the model uses."""
        self.width: int = like.width if like else best_width(counts, self._shards, not on_cpu)

    @property
    def _shards(self) -> int:
        return self.mesh.shape[DATA]

    def build(
        self, budget: float | None, with_variance: bool, example: Flat
    ) -> tuple[Engine, Placed, Placement]:
        """``with_variance`` is whether the Jacobian covers the variance too."""
        model, mesh, moments = self._model, self.mesh, 2 if with_variance else 1
        packings = [Packing(x.source.counts, self._shards, self.width) for x in self._groups]
        with _PLACING:
            placed, columns = place(self._groups, packings, model, mesh)
        planner = _planner(model, self.width, mesh, budget)
        sizes = tuple(len(packing.counts) for packing in packings)
        reducer = Reducer(model, mesh, self._least_shared, planner, sizes)
        probe = functools.partial(disagreement, reducer, placed[0], example)
        engine = Engine(reducer, choose_kernels(reducer, moments, self._kernel, probe), moments)
        kept = sample_bytes(list({*model.stored, *model.columns.values()}))
        return engine, placed, Placement(packings, mesh, kept, columns)


def _planner(model: StagedModel, width: int, mesh: Mesh, budget: float | None) -> BlockPlanner:
    if budget is None:
        free = [free_memory(device) or 2 * _BUDGET_WHERE_UNKNOWN for device in mesh.local_devices]
        # A power of two, so that small changes in free memory do not change the rounding.
        budget = 2 ** (min(free).bit_length() - 2)
    return BlockPlanner(
        on_cpu=mesh.devices.flat[0].platform == "cpu",
        budget=min(_distributed.gather(int(budget))),
        row_bytes=(width * (model.loop_elements + 8) + 32) * jnp.result_type(float).itemsize,
        chain_bytes=16 * sample_bytes(model.differentiable),
        width=width,
    )
