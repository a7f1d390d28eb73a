"""The population likelihood, with its samples placed on the devices."""

import contextlib
import contextvars
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import cloudpickle
import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from .. import _distributed
from .._arguments import positive
from .._data.catalogue import Catalogue, shapes_of
from .._data.events import (
    Events,
    Injections,
    Rows,
    describe_samples,
    describe_searches,
    may_overlook_weights,
    require_one_convention,
)
from .._data.params import Flat, Params, Structure
from .._data.weights import refuse_unused_weights
from .._engine import (
    Model,
    Plan,
    Task,
    trace_event_term,
    trace_model,
    trace_selection,
)
from .._node import cores_for_each_process
from .._store.pickles import Snapshot, require_unchanged, unseal
from .core import Core, build_core, fingerprint
from .coverage import require_same_columns
from .diagnostics import Diagnostics
from .formulas import Formula
from .labels import require_usable_columns
from .screening import require_enough_digits, require_indices_in_range

_STAND_IN: contextvars.ContextVar[Any] = contextvars.ContextVar("stand_in", default=None)


@contextlib.contextmanager
def standing_in(function: Callable[["Likelihood", Any], jax.Array]) -> Iterator[None]:
    """It answers every call of a likelihood, which shows where somebody's model makes those."""
    token = _STAND_IN.set(function)
    try:
        yield
    finally:
        _STAND_IN.reset(token)


class _Recipe(NamedTuple):
    functions: Snapshot
    options: dict[str, Any]
    has_own_mesh: bool


class Likelihood(eqx.Module):
    """The log likelihood of a population, under any composition of JAX's transformations.

    It is fixed when it is built: a later change to a function, or to an array that one closes
    over, does not reach it. It can be pickled, copied and called from several threads.

    Args:
        model: ``model(params, sample)``, the log density of one sample, in plain JAX. Or it
            gives a dict of subpopulations, each the log of one's density times its weight.
        events: The posterior samples of the events, or ``Rows``.
        params: An example that fixes the parameters' structure: any pytree.
        selection: ``Injections``, or a function ``params -> log xi``. That may return
            ``(log xi, its variance)``.
        poisson: Whether the model is a rate density. Otherwise the rate is marginalised.
        max_variance: The likelihood is ``-inf`` where its Monte Carlo variance exceeds this.
        taper: Subtract ``100 * max(variance - max_variance, 0)^2`` in place of that cut.
        mesh: The devices. An axis named "chains" shares out a batch, and the others the samples.
        memory_budget: Bytes of scratch that a device may use for one block. The default is up to
            half of what an accelerator has free once the samples are placed.
        kernel: ``"auto"`` takes the compiled loop where it can. ``"compiled"`` refuses a model
            that the loop cannot take, with the reason. ``"portable"`` is plain JAX, and exports.
        event_term: ``event_term(params, log_z, event)`` is what an event adds to the log
            likelihood, in place of ``log_z``. ``event`` is its row of ``event_data``. Where the
            rate is marginalised, ``log_z`` is the event's log density given that it was detected.
        selection_model: Weighs the injections in place of ``model``.
    """

    _core: Core

    def __init__(
        self,
        model: Model,
        events: Events | Rows,
        params: Params,
        *,
        selection: Injections | Callable[[Params], ArrayLike] | None = None,
        poisson: bool = False,
        max_variance: float | None = None,
        taper: bool = False,
        mesh: Mesh | None = None,
        memory_budget: float | None = None,
        kernel: str = "auto",
        event_term: Callable[[Any, Any, Any], Any] | None = None,
        selection_model: Model | None = None,
    ) -> None:
        if not isinstance(events, Events | Rows):
            raise TypeError(
                "events must be Events(tables, log_ref_prior=...) or Rows(table), not bare tables."
            )
        if hasattr(selection_model or model, "rate_volume"):
            warnings.warn(
                "A model's rate_volume is no longer used. The result's rate says its unit: divide "
                "it by your volume, unless gw's redshift laws have already done so.",
                stacklevel=2,
            )
        catalogue = Catalogue(events, selection if isinstance(selection, Injections) else None)
        with jax.set_mesh(None):
            # Counting the processes would start JAX, before the plan has made each core a device.
            if jax.distributed.is_initialized():
                cores_for_each_process()  # That is an exchange, which the block below cannot hold.
            with _distributed.failing_together():
                structure = Structure.of(params)
                formula = _formula(catalogue, structure, selection, poisson, max_variance, taper)
                formula = _with_event_term(formula, event_term, catalogue, structure)
                budget = None if memory_budget is None else positive(memory_budget, "memory_budget")
                tasks = _tasks(model, selection_model, catalogue, structure, formula)
                plan, models = Plan(tasks, mesh, kernel), [model, selection_model or model]
                _screen(catalogue, tasks, formula, example := structure.flatten_on_host(params))
            self._core = build_core(models, structure, example, catalogue, formula, plan, budget)
        function = None if catalogue.injections else selection
        functions = Snapshot((model, params, function, event_term, selection_model))
        options = formula.settings | {"memory_budget": budget, "kernel": kernel}
        self._core.host.recipe = _Recipe(functions, options, mesh is not None)

    def __call__(self, params: Params) -> jax.Array:
        """The log likelihood of one parameter set."""
        if stand_in := _STAND_IN.get():
            return stand_in(self, params)
        return self._core.log_likelihood(params)

    def diagnostics(self, params: Params) -> Diagnostics:
        """The likelihood's terms and their variance, by event. Prints as a table."""
        return self._core.named(self._core.unnamed_diagnostics(params))

    @property
    def kernel(self) -> str:
        """``"compiled"`` or ``"portable"``. Printing the likelihood says why it is portable."""
        return "portable" if self._core.fallback_reason else "compiled"

    # Equinox hashes the leaves, but jax.jit(likelihood) needs a hash and arrays have none.
    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code and devices belong to a process, so a pickle says how to build again."""
        core, (functions, options, has_own_mesh) = self._core, self._core.host.recipe
        rest = {
            "samples": cloudpickle.dumps((core.catalogue.events, core.catalogue.injections)),
            "options": options,
            "mesh": dict(core.mesh.shape) if has_own_mesh else None,
            "x64": core.dtype == np.float64,
        }
        return _unpickle, (functions.sealed(fingerprint(core.host.plan, core.formula), rest),)

    def __repr__(self) -> str:
        core, reason = self._core, self._core.fallback_reason
        lines = [f"Likelihood of {core.formula.events:,} {core.noun}"]
        if not core.is_traced:
            found = core.catalogue.injections
            if isinstance(events := core.catalogue.events, Events):
                lines[0] += ", " + describe_samples(events)
            lines[0] += "" if found is None else f", {len(found):,} found injections"
            lines += describe_searches(found) if found else []
            lines += core.host.placement.describe()
        lines.append(f"precision: {core.dtype}")
        lines.append(f"kernel: {f'portable ({reason})' if reason else 'compiled loop'}")
        return "\n  ".join(lines)


def core_of(likelihood: Likelihood) -> Core:
    """What the layers above work with. It is no part of the public interface."""
    if not isinstance(likelihood, Likelihood):
        raise TypeError(f"likelihood is a {type(likelihood).__name__}. Give a Likelihood.")
    return likelihood._core  # noqa: SLF001


def _formula(
    catalogue: Catalogue,
    structure: Structure,
    selection: Any,
    poisson: bool,
    max_variance: float | None,
    taper: bool,
) -> Formula:
    if not (selection is None or isinstance(selection, Injections) or callable(selection)):
        raise TypeError("selection must be Injections, or a function params -> log xi.")
    if poisson and selection is None:
        raise ValueError("poisson=True needs the expected number of events. Give a selection.")
    if taper and max_variance is None:
        raise ValueError("taper=True needs the variance at which it starts. Give max_variance.")
    limit = None if max_variance is None else positive(max_variance, "max_variance")
    function = None
    if callable(selection):
        function = trace_selection(selection, structure)
    settings = function, poisson, limit, taper, None, catalogue.is_exact
    return Formula(len(catalogue.events), isinstance(selection, Injections), *settings)


def _with_event_term(
    formula: Formula, function: Any, catalogue: Catalogue, structure: Structure
) -> Formula:
    if function is None:
        return formula
    if not callable(function):
        raise TypeError("event_term must be a function of (params, log_z, event).")
    if catalogue.has_rows:
        raise ValueError("Rows have no event_term, as the model gives a row's term. Put it there.")
    traced = trace_event_term(function, structure, shapes_of(catalogue.groups[0].data))
    return dataclasses.replace(formula, event_term=traced)


def _tasks(
    model: Model, selection_model: Any, catalogue: Catalogue, structure: Structure, formula: Formula
) -> list[Task]:
    events, *found = catalogue.groups
    if selection_model is not None and not (found and callable(selection_model)):
        raise ValueError(
            "selection_model is a function that weighs injections. Give one, with "
            "selection=Injections(...), or leave it out."
        )
    shapes = catalogue.shapes(with_injections=selection_model is None)
    traced = trace_model("The model", model, structure, shapes, not catalogue.has_rows)
    finished_with = tuple(formula.event_term.used_columns) if formula.event_term else None
    tasks = [Task(traced, events, formula.taper and not formula.is_exact, finished_with)]
    if found and selection_model is not None:
        shapes = shapes_of(found[0].example())
        traced = trace_model("The selection_model", selection_model, structure, shapes)
    elif found:
        require_one_convention(catalogue.events, catalogue.injections)
        catalogue.require_in_injections(traced.used_columns)
        traced = (
            trace_model("The model", model, structure, shapes) if catalogue.has_rows else traced
        )
    return tasks + [Task(traced, groups, formula.taper) for groups in found]


def _screen(catalogue: Catalogue, tasks: list[Task], formula: Formula, example: Flat) -> None:
    for samples, task in zip((catalogue.events, catalogue.injections), tasks):
        if may_overlook_weights(samples):
            refuse_unused_weights(task.groups.source, task.model.used_columns)
        require_same_columns(samples, task)
    require_usable_columns(catalogue, tasks[0].model)
    require_indices_in_range(tasks, formula, example)
    require_enough_digits(tasks, formula, example)


def _unpickle(sealed: dict[str, Any]) -> Likelihood:
    functions, rest = unseal(sealed, "likelihood")
    with jax.enable_x64(bool(rest["x64"])):
        model, params, function, term, selection_model = cloudpickle.loads(functions)
        events, injections = cloudpickle.loads(rest["samples"])
        mesh, shape = None, rest["mesh"]
        if shape and math.prod(shape.values()) <= jax.device_count():
            devices = np.array(jax.devices()[: math.prod(shape.values())])
            mesh = Mesh(devices.reshape(*shape.values()), tuple(shape))
        selection = injections or function
        options = rest["options"] | {"event_term": term, "selection_model": selection_model}
        built = Likelihood(model, events, params, selection=selection, mesh=mesh, **options)
    core = core_of(built)
    require_unchanged(sealed, fingerprint(core.host.plan, core.formula), "likelihood")
    return built
