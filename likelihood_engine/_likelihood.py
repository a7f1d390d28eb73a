"""The population likelihood, with its samples placed on the devices."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh

from ._arguments import positive
from ._data import Events, Injections
from ._diagnostics import Diagnostics
from ._engine import processes
from ._engine.blocks import BlockPlanner
from ._engine.catalogue import Catalogue
from ._engine.jaxprs import digest
from ._engine.mesh import CHAINS, DATA, adopt_mesh, all_devices, default_layout, free_memory
from ._engine.native import NativeKernel
from ._engine.packing import Packing
from ._engine.placement import place, sample_bytes
from ._engine.reduction import Reducer
from ._engine.staging import StagedModel
from ._engine.stream import Rows
from ._engine.tracing import Model
from ._formulas import Formula
from ._messages import byte_size
from ._params import Structure
from ._program import Program

_BUDGET_WHERE_UNKNOWN = 2**30


class Likelihood(eqx.Module):
    """The log likelihood of a population, under any composition of JAX's transformations.

    Args:
        model: ``model(params, sample)``, the log density of one sample, in plain JAX.
        events: The posterior samples of the events.
        params: An example that fixes the parameters' structure: any pytree.
        selection: ``Injections``, or a function ``params -> log xi``.
        poisson: Whether the model is a rate density. Otherwise the rate is marginalised.
        max_variance: The likelihood is ``-inf`` where its Monte Carlo variance exceeds this.
        taper: Subtract ``100 * max(variance - max_variance, 0)^2`` in place of that cut.
        mesh: The devices. An axis named "chains" shares out a batch, and the others the samples.
        memory_budget: Bytes of scratch that a device may use for one block. The default is up to
            half of what an accelerator has free once the samples are placed.
    """

    _rows: Rows
    _program: Program = eqx.field(static=True)
    _catalogue: Catalogue = eqx.field(static=True)
    _packing: Packing = eqx.field(static=True)

    def __init__(
        self,
        model: Model,
        events: Events,
        params: Any,
        *,
        selection: Injections | Callable[[Any], Any] | None = None,
        poisson: bool = False,
        max_variance: float | None = None,
        taper: bool = False,
        mesh: Mesh | None = None,
        memory_budget: float | None = None,
    ) -> None:
        if not isinstance(events, Events):
            raise TypeError("events must be Events(tables, log_ref_prior=...), not bare tables.")
        catalogue = Catalogue(events, selection if isinstance(selection, Injections) else None)
        mesh = None if mesh is None else adopt_mesh(mesh)
        on_cpu = (all_devices() if mesh is None else mesh.devices).flat[0].platform == "cpu"
        with jax.set_mesh(None):
            with processes.failing_together():
                formula = _formula(len(events), selection, poisson, max_variance, taper)
                budget = None if memory_budget is None else positive(memory_budget, "memory_budget")
                structure = Structure.of(params)
                staged = StagedModel(model, structure, catalogue.shapes(), on_cpu)
                catalogue.require_in_injections(staged.columns)
                formula_digest = digest(_trace_formula(formula, structure))
            work = int(catalogue.counts.sum()) * staged.loop_elements
            mesh, least_shared = default_layout(work) if mesh is None else (mesh, 1)
            if jax.process_count() > 1:
                settings = _settings(structure, formula)
                processes.require_agreement(settings | {"the model": staged.digest})
                data = catalogue.facts(staged.columns, read_all=False)
                rest = {"the selection": formula_digest, "the mesh": str(dict(mesh.shape))}
                processes.require_agreement(data | rest)
            self._packing = Packing(catalogue.counts, len(events), mesh.shape[DATA], not on_cpu)
            self._rows = place(catalogue, staged, self._packing, mesh)
        planner = _planner(staged, self._packing, mesh, budget)
        native = NativeKernel.for_devices(staged, planner.width, mesh.local_devices)
        reducer = Reducer(staged, mesh, least_shared, planner, len(events), native)
        self._program = Program(structure, reducer, formula, formula_digest, events.names)
        self._catalogue = catalogue

    def __call__(self, params: Any) -> jax.Array:
        """The log likelihood of one parameter set."""
        return self._program.log_likelihood(params, self._rows)

    def diagnostics(self, params: Any) -> Diagnostics:
        """The likelihood's terms and their variance, by event. Prints as a table."""
        return self._program.diagnostics(params, self._rows)

    def _log_weights(self, params: Any) -> np.ndarray:
        """Every sample's log weight on the host: the events in order, then the injections."""
        slots = self._program.log_weights(params, self._rows)
        return self._packing.unpack(processes.to_host(slots))

    def _facts(self) -> dict[str, Any]:
        """What identifies the data and the settings, whatever the mesh."""
        data = self._catalogue.facts(self._program.reducer.model.columns, read_all=True)
        return _settings(self._program.structure, self._program.formula) | data

    # Equinox hashes the leaves, but jax.jit(likelihood) needs a hash and arrays have none.
    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        reducer, packing, injections = (
            self._program.reducer,
            self._packing,
            self._catalogue.injections,
        )
        mesh, held, events = reducer.mesh, packing.samples_per_shard(), self._catalogue.events
        kept = list({*reducer.model.stored, *reducer.model.columns.values()})
        found = "" if injections is None else f", {len(injections):,} found injections"
        samples = f"{held.min():,}" + (f" to {held.max():,}" if held.max() > held.min() else "")
        obstacle = reducer.native.obstacle(1)
        hosts = len({device.process_index for device in mesh.devices.flat})
        return (
            f"Likelihood of {len(events):,} events, {events.counts.sum():,} samples{found}\n"
            f"  devices: {mesh.size} {mesh.devices.flat[0].platform} in {hosts} process(es), as "
            f"{mesh.shape[CHAINS]} for chains x {mesh.shape[DATA]} for data\n"
            f"  on each: {samples} samples, {byte_size(packing.slots * sample_bytes(kept))}, "
            f"in {packing.rows:,} rows of {packing.width:,}\n"
            f"  padding: {1 - held.mean() / packing.slots:.1%}\n"
            f"  kernel: {f'portable ({obstacle})' if obstacle else 'compiled loop'}"
        )


def _formula(
    events: int, selection: Any, poisson: bool, max_variance: float | None, taper: bool
) -> Formula:
    if not (selection is None or isinstance(selection, Injections) or callable(selection)):
        raise TypeError("selection must be Injections, or a function params -> log xi.")
    if poisson and selection is None:
        raise ValueError("poisson=True needs the expected number of events. Give a selection.")
    if taper and max_variance is None:
        raise ValueError("taper=True needs the variance at which it starts. Give max_variance.")
    limit = None if max_variance is None else positive(max_variance, "max_variance")
    if isinstance(selection, Injections):
        return Formula(events, selection.total, selection.time, None, poisson, limit, taper)
    return Formula(events, None, 1.0, selection, poisson, limit, taper)


def _trace_formula(formula: Formula, structure: Structure) -> Any:
    params = structure.abstract()
    totals = jax.ShapeDtypeStruct((2, 2), params.reals.dtype)
    return jax.make_jaxpr(lambda t, p: formula(t, structure.unflatten(p)))(totals, params)


def _settings(structure: Structure, formula: Formula) -> dict[str, Any]:
    return {
        "the parameters": [f"{leaf.name}{list(leaf.shape) or ''}" for leaf in structure.leaves],
        "the precision": str(structure.abstract().reals.dtype),
        "whether there is a selection": formula.has_selection,
        **{name: getattr(formula, name) for name in ("poisson", "max_variance", "taper")},
    }


def _planner(
    model: StagedModel, packing: Packing, mesh: Mesh, budget: float | None
) -> BlockPlanner:
    if budget is None:
        free = [free_memory(device) or 2 * _BUDGET_WHERE_UNKNOWN for device in mesh.local_devices]
        # A power of two, so that small changes in free memory do not change the rounding.
        budget = 2 ** (min(free).bit_length() - 2)
    itemsize = jax.numpy.result_type(float).itemsize
    return BlockPlanner(
        on_cpu=mesh.devices.flat[0].platform == "cpu",
        budget=min(processes.gather(int(budget))),
        row_bytes=(packing.width * (model.loop_elements + 8) + 32) * itemsize,
        chain_bytes=16 * sample_bytes(model.smooth),
        width=packing.width,
    )
