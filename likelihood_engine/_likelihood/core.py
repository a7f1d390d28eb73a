"""A likelihood as the layers above see it: a pytree that carries its samples."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .. import _distributed
from .._data.catalogue import Catalogue
from .._data.facts import facts_of
from .._data.params import Flat, Structure
from .._engine import (
    Model,
    Origin,
    Placed,
    Plan,
    Weigher,
    compile_ahead,
    disagreement,
    log_weight_of,
    origin_of_nan,
    quick_jit,
)
from .._messages import is_unnamed, values_of
from .._progress import in_progress
from . import program as programs
from .anywhere import chosen_sets
from .coreset import Coresets
from .diagnostics import Diagnostics, Summary
from .formulas import Formula
from .host import Host, Label, host_of
from .labels import labelled_axes
from .program import Inputs, Program
from .screening import require_enough_digits
from .subset import SubsetProgram

Detail = Literal["few", "events", "all"]
"""Whose terms are wanted one by one: only of few events, of any events, or of rows too."""
BATCH = 32
"""Points are evaluated a batch at a time, so that one compiled program serves every count."""
_MOST_EVENT_TERMS = 2**20
"""In one batch. Larger arrays get fresh pages from the system at every call, which is slow."""
_FEW_EVENTS = 2**12
_KEPT_OF_AN_EVENT, _LARGEST_SHARE = 48, 0.4
_MOST_KEPT = 2**18
"""Every device and process holds all of a subset, so its size has a limit."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class Core:
    """Its methods work under any transformation, but for those that need the ``host``."""

    _inputs: Inputs
    _serial: Any
    _program: Program = dataclasses.field(metadata={"static": True})
    _label: Label = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        self._host, program = host_of(self._serial), self._program
        # What jit returns has the structure that it first traced, perhaps another catalogue's.
        self._label = self._host.label if self._host else self._label
        self.structure, self.formula, self.dtype = program.structure, program.formula, program.dtype

    @property
    def mesh(self) -> Mesh:
        return self._program.mesh

    @property
    def fallback_reason(self) -> str | None:
        return self._program.engine.fallback_reason

    @property
    def is_traced(self) -> bool:
        return self._host is None

    @property
    def names(self) -> Sequence[str]:
        self._label.was_traced |= self.is_traced
        return self._label.names

    def log_likelihood(self, params: Any) -> jax.Array:
        return self._program.call(programs.log_likelihood, params, self._inputs)

    def unnamed_diagnostics(self, params: Any) -> Diagnostics:
        """For compiled code that serves every catalogue. ``named`` completes them."""
        return self._program.call(programs.summary, params, self._inputs)[1]

    def summary(self, params: Any, with_terms: bool) -> tuple[Summary, Diagnostics | None]:
        """With ``unnamed_diagnostics`` too, if they are wanted."""
        if self.has_rows and not with_terms:
            return self._program.call(programs.summary_of_rows, params, self._inputs), None
        summary, diagnostics = self._program.call(programs.summary, params, self._inputs)
        return summary, diagnostics if with_terms else None

    def summaries(self, sets: Flat, with_terms: bool) -> tuple[Summary, Diagnostics | None]:
        """The ``summary`` of each of a batch that is on all the devices. The host alone calls this.

        The program knows nothing of a prior, so it serves every posterior and every later analysis.
        """
        return _summaries(self, sets, with_terms)

    def compile_summaries(self, size: int, with_terms: bool) -> Any:
        """Begin on that program. Ask for the ``result`` before using it."""
        return compile_ahead(_summaries, self, self.blank_sets(size), with_terms)

    def blank_sets(self, size: int) -> Flat:
        """A batch of zeros on all the devices, for which a program can be compiled."""
        zeros = jax.tree.map(lambda x: np.zeros((size, *x.shape), x.dtype), self.host.example)
        return _distributed.replicate(zeros, self.mesh)

    def evaluate(self, sets: Flat, with_terms: bool) -> tuple[Summary, Diagnostics | None]:
        """The same for any number of sets, from the host and to it."""
        count = len(sets.reals)
        size = batch_for(self.formula.events * with_terms)
        parts = []
        with jax.set_mesh(None):
            for start in in_progress("the likelihood", range(0, count, size)):
                batch = chosen_sets(sets, np.minimum(start + np.arange(size), count - 1))
                on_devices = self.summaries(_distributed.replicate(batch, self.mesh), with_terms)
                parts.append(jax.tree.map(np.asarray, on_devices))
        summary, diagnostics = jax.tree.map(lambda *x: np.concatenate(x)[:count], *parts)
        return summary, diagnostics and self.named(diagnostics)

    def diagnostics(self, sets: Flat) -> Diagnostics:
        diagnostics = self.evaluate(sets, True)[1]
        assert diagnostics is not None
        return diagnostics

    def is_covered_by(self, detail: Detail) -> bool:
        return detail == "all" or (not self.has_rows and (detail == "events" or self.has_few_terms))

    @property
    def has_few_terms(self) -> bool:
        return self.formula.events <= _FEW_EVENTS

    @property
    def has_rows(self) -> bool:
        return self._program.has_rows

    @property
    def noun(self) -> str:
        """What its terms are called."""
        return "rows" if self.has_rows else "events"

    @property
    def settings(self) -> dict[str, Any]:
        return self.formula.settings | ({"rows": True} if self.has_rows else {})

    def named(self, diagnostics: Diagnostics) -> Diagnostics:
        return dataclasses.replace(diagnostics, names=self.names)

    def gains_from_a_batch(self, chains: int) -> bool:
        return self._program.engine.gains_from_a_batch(chains, self._inputs.placed)

    @property
    def host(self) -> Host:
        if self._host is None:
            raise TypeError(
                "This needs the likelihood's tables, which are not passed into a transformation "
                "such as jit. Use the likelihood that was built, outside the transformation."
            )
        return self._host

    @property
    def catalogue(self) -> Catalogue:
        return self.host.catalogue

    @property
    def columns(self) -> list[str]:
        """The names of those that the model uses."""
        return [name for name in self.host.plan.columns[0] if isinstance(name, str)]

    def labelled_axes(self) -> dict[tuple[str, int], tuple[str, np.ndarray]]:
        with jax.set_mesh(None):
            return labelled_axes(self.catalogue, self.host.plan.tasks[0].model, self.structure)

    def work(self, sizes: Sequence[int] | None = None) -> float:
        """The numbers that a call computes. See ``Coresets.subset``."""
        counts = [groups.source.counts for groups in self.catalogue.groups]
        kept = [len(x) * size for x, size in zip(counts, sizes)] if sizes else map(np.sum, counts)
        return self.host.plan.work_on(list(kept))

    def subset_sizes(self) -> list[tuple[int, ...]]:
        """Those that would save enough, from the smallest that is likely to do."""
        counts, events = [x.source.counts for x in self.catalogue.groups], self.formula.events
        # The injections' error counts once for each event, so they need about as many as all those.
        first = _KEPT_OF_AN_EVENT, _KEPT_OF_AN_EVENT * max(2 * events // 3, 4)
        width = max(packing.width for packing in self.host.placement.packings)

        def filled(size: int, counts: np.ndarray) -> int:
            """The last strip costs as much whether it is full or not."""
            return min(-(-size * len(counts) // width) * width // len(counts), int(counts.max()))

        options = [
            tuple(filled(size * 2**doubling, x) for size, x in zip(first, counts))
            for doubling in range(7 * self.is_covered_by("few"))
        ]
        return [
            sizes
            for sizes in dict.fromkeys(options)
            if np.dot(sizes, list(map(len, counts))) <= _MOST_KEPT
            and self.work(sizes) <= _LARGEST_SHARE * self.work()
        ]

    @property
    def subset_program(self) -> SubsetProgram:
        """The first time, all processes ask for it together."""
        host = self.host
        if host.subset_program is None:
            with jax.set_mesh(None):
                host.subset_program = SubsetProgram.of(self._program, host.plan.tasks, host.example)
        return host.subset_program

    def components(self, index: int = 0) -> tuple[str, ...]:
        """Those of the model of one set of groups."""
        return self.host.plan.tasks[index].model.components

    def weigher(self, index: int, component: str | None = None) -> Weigher:
        """Of one set of groups. The first time, all processes ask for it together."""
        host = self.host
        whole = self.subset_program.weighers[index]
        if component is None:
            return whole
        if (index, component) not in host.of_components:
            with jax.set_mesh(None):
                part = whole.of_component(component, host.plan.tasks[index], host.example)
            host.of_components[index, component] = part
        return host.of_components[index, component]

    def coresets(self, params: Flat, exact: Diagnostics) -> Coresets:
        return Coresets(self.subset_program, self.host, self._inputs, params, exact)

    @property
    def placed(self) -> Placed:
        return self._inputs.placed

    def _first_fault(self, params: Any) -> tuple[int, int, float] | None:
        """The set of groups, the number and the log weight of the first that is NaN or +inf."""
        slots = self._program.call(programs.slot_weights, params, self._inputs)
        faults = []
        for index, (packing, of_slots) in enumerate(zip(self.host.placement.packings, slots)):
            for start, logs in packing.own_samples(of_slots):
                first = np.flatnonzero(~(logs < np.inf))[:1]
                faults += [(index, start + int(place), float(logs[place])) for place in first]
        of_all = [tuple(fault) for some in _distributed.gather(faults) for fault in some]
        return min(of_all, default=None)

    def faulty_sample(self, params: Any) -> tuple[str, Origin] | None:
        """Where the model is first NaN or +inf, and why. All processes call it together."""
        if not (fault := self._first_fault(params)):
            return None
        index, number, log_weight = fault
        task = self.host.plan.tasks[index]
        sample = task.groups.read_with_data(number, number + 1)
        arguments = [x[0] for x in task.model.arguments(sample, 1)]
        with jax.set_mesh(None):
            flat = self.structure.flatten_on_host(params)
            origin = origin_of_nan(task.model.function, *flat, *arguments)
        used = [name for name in task.model.used_columns if not is_unnamed(name)]
        shown = f" ({values_of({x or 'value': sample[x][0] for x in used})})" * bool(used)
        where = task.groups.describe_sample(number)
        return f"{where}{shown}: the model is {log_weight}", origin

    def disagreement(self, parameter_sets: list[Any]) -> tuple[str, Any] | None:
        """Where the engine first differs from the user's model as it is now, and for which set."""
        host, structure = self.host, self.structure
        points = list(map(structure.flatten_on_host, parameter_sets))
        reductions = [pair for pair in self._program.engine.reductions for _ in pair[0].groups]
        found = []
        for reduction, task, model in zip(reductions, host.plan.tasks, host.models):
            plain = log_weight_of(model, structure, task.model.columns)
            with jax.set_mesh(None):
                found.append(disagreement(*reduction, task, plain, points))
        for message, point, real in filter(None, found):
            if real is not None:
                names = [x.name for x in structure.leaves if x.is_real for _ in np.ndindex(x.shape)]
                message = (
                    f"On some samples the engine's gradient in {names[real]!r} is wrong: {message}"
                )
            return message, parameter_sets[point]
        return None

    def facts(self) -> dict[str, Any]:
        """What identifies the data and the settings, whatever the mesh."""
        data = facts_of(self.catalogue, self.host.plan.columns, read_all=True)
        return _settings(self.structure, self.formula) | data

    def fingerprints(self) -> dict[str, str | None]:
        """A hash of each of the user's functions."""
        model, *of_injections = (task.model for task in self.host.plan.tasks)
        functions = {
            "model": model,
            "selection": next(iter(of_injections), self.formula.selection_function),
            "event_term": self.formula.event_term,
        }
        return {name: getattr(x, "fingerprint", None) for name, x in functions.items()}

    def require_enough_digits(self, params: Any) -> None:
        flat = self.structure.flatten_on_host(params)
        with jax.set_mesh(None):
            require_enough_digits(list(self.host.plan.tasks), self.formula, flat)

    def beside(self, other: "Core") -> "Core":
        """The same likelihood on the other's mesh, as one compiled program needs."""
        if self.mesh == other.mesh:
            return self
        host = self.host
        with jax.set_mesh(None):
            plan = Plan(host.plan.tasks, other.host.plan.layout, host.plan.kernel)
            frozen = host.models, self.structure, host.example
            return build_core(*frozen, host.catalogue, self.formula, plan, host.budget)


@functools.partial(quick_jit, effort=1, static_argnums=2)
def _summaries(core: Core, sets: Flat, with_terms: bool) -> tuple[Summary, Diagnostics | None]:
    return jax.vmap(lambda one: core.summary(core.structure.unflatten(one), with_terms))(sets)


def fingerprint(plan: Plan, formula: Formula) -> str:
    """Of all the user's functions. It is the same in every process."""
    models = [*dict.fromkeys(task.model for task in plan.tasks), formula.event_term]
    functions = *(x and x.function for x in models), formula.selection_function
    return "".join(function.fingerprint for function in functions if function)


def build_core(
    models: list[Model],
    structure: Structure,
    example: Flat,
    catalogue: Catalogue,
    formula: Formula,
    plan: Plan,
    budget: float | None,
) -> Core:
    """Place the samples, once all processes are known to have the same."""
    if jax.process_count() > 1:
        asked = {"model": plan.tasks[0].model.function.fingerprint, "kernel": plan.kernel}
        asked["functions"] = fingerprint(plan, formula)
        _distributed.require_agreement(_settings(structure, formula) | asked)
        rest = {"mesh": str(dict(plan.mesh.shape))}
        _distributed.require_agreement(facts_of(catalogue, plan.columns, read_all=False) | rest)
    engine, placed, placement = plan.build(budget, example)
    host = Host(catalogue, models, example, plan, budget, placement)
    dtype, found = np.dtype(jnp.result_type(float)), catalogue.injections
    log_time = np.array(math.log(found.time), dtype) if found and formula.poisson else None
    log_time, serial = plan.beside_the_samples((log_time, np.int32(host.serial)))
    program = Program(structure, engine, formula, dtype, catalogue.has_rows)
    return Core(Inputs(placed, log_time), serial, program, host.label)


def _settings(structure: Structure, formula: Formula) -> dict[str, Any]:
    return {
        "parameters": [f"{leaf.name}{list(leaf.shape) or ''}" for leaf in structure.leaves],
        "precision": str(structure.abstract().reals.dtype),
        "has_selection": formula.has_selection,
        **formula.settings,
    }


def batch_for(terms: int, most: int = BATCH) -> int:
    """The size of a batch whose points each give that many terms."""
    return min(most, 2 ** int(np.log2(max(_MOST_EVENT_TERMS / max(terms, 1), 1))))


def flat_batch(core: Core, sets: list[Any]) -> Flat:
    """Some parameter sets, stacked on the host."""
    return jax.tree.map(lambda *x: np.stack(x), *map(core.structure.flatten_on_host, sets))
