"""The population likelihood, with its samples placed on the devices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import cloudpickle
import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh

from .. import _distributed
from .._arguments import positive
from .._data.catalogue import Catalogue
from .._data.events import Events, Injections
from .._data.params import Flat, Structure
from .._engine import Model, Plan, trace_model, trace_scalar
from .._snapshots import Snapshot, require_unchanged, unseal
from .core import Core, build_core
from .diagnostics import Diagnostics
from .formulas import Formula


class _Recipe(NamedTuple):
    functions: Snapshot
    options: dict[str, Any]
    has_own_mesh: bool


class Likelihood(eqx.Module):
    """The log likelihood of a population, under any composition of JAX's transformations.

    It is fixed when it is built: a later change to a function, or to an array that one closes
    over, does not reach it. It can be pickled, copied and called from several threads.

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
        kernel: ``"auto"`` takes the compiled loop where it can. ``"compiled"`` refuses a model
            that the loop cannot take, with the reason. ``"portable"`` is plain JAX, and exports.
    """

    _core: Core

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
        kernel: str = "auto",
    ) -> None:
        if not isinstance(events, Events):
            raise TypeError("events must be Events(tables, log_ref_prior=...), not bare tables.")
        catalogue = Catalogue(events, selection if isinstance(selection, Injections) else None)
        with jax.set_mesh(None):
            with _distributed.failing_together():
                structure = Structure.of(params)
                formula = _formula(len(events), structure, selection, poisson, max_variance, taper)
                budget = None if memory_budget is None else positive(memory_budget, "memory_budget")
                traced = trace_model(model, structure, catalogue.shapes())
                plan = Plan(traced, catalogue.groups, mesh, kernel)
                catalogue.require_in_injections(plan.columns)
                volume = getattr(model, "rate_volume", None) if not poisson and selection else None
                volume = volume and trace_scalar("The model's rate_volume", volume, structure)
            frozen = model, traced, structure, _on_host(structure, params)
            self._core = build_core(*frozen, catalogue, formula, kernel, plan, budget)
        functions = Snapshot((model, params, None if catalogue.injections else selection))
        options = formula.settings | {"memory_budget": budget, "kernel": kernel}
        self._core.host.rate_volume = volume
        self._core.host.recipe = _Recipe(functions, options, mesh is not None)

    def __call__(self, params: Any) -> jax.Array:
        """The log likelihood of one parameter set."""
        return self._core.log_likelihood(params)

    def diagnostics(self, params: Any) -> Diagnostics:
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
        return _unpickle, (functions.sealed(_fingerprint(core), rest),)

    def __repr__(self) -> str:
        core, reason = self._core, self._core.fallback_reason
        lines = [f"Likelihood of {core.formula.events:,} events"]
        if not core.is_traced:
            found = core.catalogue.injections
            lines[0] += f", {core.catalogue.events.counts.sum():,} samples"
            lines[0] += "" if found is None else f", {len(found):,} found injections"
            lines += core.host.placement.describe()
        lines.append(f"kernel: {f'portable ({reason})' if reason else 'compiled loop'}")
        return "\n  ".join(lines)


def core_of(likelihood: Likelihood) -> Core:
    """What the layers above work with. It is no part of the public interface."""
    if not isinstance(likelihood, Likelihood):
        raise TypeError(f"likelihood is a {type(likelihood).__name__}. Give a Likelihood.")
    return likelihood._core  # noqa: SLF001


def _formula(
    events: int,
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
        function = trace_scalar("The selection function", selection, structure)
    return Formula(events, isinstance(selection, Injections), function, poisson, limit, taper)


def _on_host(structure: Structure, params: Any) -> Flat:
    """The example's flat form, by NumPy, so that nothing is compiled for it."""
    pairs = [
        (x, y) for x, y in zip(structure.leaves, jax.tree.leaves(params)) if x.dtype is not None
    ]
    vectors = [
        np.concatenate([[], *(np.ravel(y) for x, y in pairs if x.is_real == is_real)])
        for is_real in (True, False)
    ]
    return Flat._make(x.astype(shape.dtype) for x, shape in zip(vectors, structure.abstract()))


def _fingerprint(core: Core) -> str:
    functions = core.host.traced.function, core.formula.selection_function
    return "".join(function.fingerprint for function in functions if function)


def _unpickle(sealed: dict[str, Any]) -> Likelihood:
    with jax.enable_x64(bool(sealed["rest"]["x64"])):
        (model, params, function), rest = unseal(sealed, "likelihood")
        events, injections = cloudpickle.loads(rest["samples"])
        mesh, shape = None, rest["mesh"]
        if shape and math.prod(shape.values()) <= jax.device_count():
            devices = np.array(jax.devices()[: math.prod(shape.values())])
            mesh = Mesh(devices.reshape(*shape.values()), tuple(shape))
        selection = injections or function
        built = Likelihood(model, events, params, selection=selection, mesh=mesh, **rest["options"])
    require_unchanged(sealed, _fingerprint(core_of(built)), "likelihood")
    return built
