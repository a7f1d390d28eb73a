"""A likelihood as the layers above see it: a pytree that carries its samples."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .. import _distributed
from .._data.catalogue import LOG_REF_PRIOR, Catalogue
from .._data.events import Events
from .._data.params import Flat, Structure
from .._engine import Model, Plan, TracedModel
from . import program as programs
from .diagnostics import Diagnostics
from .formulas import Formula
from .host import Host, Label, host_of
from .program import Inputs, Program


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
    def names(self) -> tuple[str, ...]:
        self._label.was_traced |= self.is_traced
        return self._label.names

    def log_likelihood(self, params: Any) -> jax.Array:
        return self._program.call(programs.log_likelihood, params, self._inputs)

    def unnamed_diagnostics(self, params: Any) -> Diagnostics:
        """For compiled code that serves every catalogue. ``named`` completes them."""
        return self._program.call(programs.diagnostics, params, self._inputs)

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
        return [name for name in self.host.plan.columns if name is not LOG_REF_PRIOR]

    def without_limit(self, d: Diagnostics) -> np.ndarray:
        """The log likelihoods behind a batch of diagnostics on the host, had there been no limit.

        It is ``-inf`` wherever a term has failed.
        """
        found, log_xi = self.catalogue.injections, np.asarray(d.log_selection)
        with np.errstate(all="ignore"):
            expected = np.exp(log_xi) * (found.time if found else 1)
            selection = expected if self.formula.poisson else self.formula.events * log_xi
            value = np.sum(d.event_log_likelihood, axis=-1) - selection
        return np.where(np.isfinite(value), value, -np.inf)

    def log_weights(self, params: Any) -> np.ndarray:
        """Every sample's log weight on the host: the events in order, then the injections."""
        slots = self._program.call(programs.slot_weights, params, self._inputs)
        return self.host.placement.in_order(slots)

    def event_terms(self, params: Any) -> tuple[np.ndarray, ...]:
        """See ``program.event_terms``. An event without weight adds nothing to the gradient."""
        return jax.device_get(self._program.call(programs.event_terms, params, self._inputs))

    def facts(self) -> dict[str, Any]:
        """What identifies the data and the settings, whatever the mesh."""
        data = self.catalogue.facts(self.host.plan.columns, read_all=True)
        return _settings(self.structure, self.formula) | data

    def on(self, events: Events, same_loop: bool = False) -> "Core":
        """The same frozen model on other samples of the same columns, with no selection."""
        host, catalogue = self.host, Catalogue(events, None)
        formula = Formula(len(events), taper=same_loop and self.formula.taper)
        with jax.set_mesh(None):
            like = host.plan if same_loop else None
            plan = Plan(host.traced, catalogue.groups, self.mesh, host.kernel, like)
            frozen = host.model, host.traced, self.structure, host.example
            return build_core(*frozen, catalogue, formula, host.kernel, plan, None)


def build_core(
    model: Model,
    traced: TracedModel,
    structure: Structure,
    example: Flat,
    catalogue: Catalogue,
    formula: Formula,
    kernel: str,
    plan: Plan,
    budget: float | None,
) -> Core:
    """Place the samples, once all processes are known to have the same."""
    if jax.process_count() > 1:
        asked = {"the model": traced.function.fingerprint, "kernel": kernel}
        _distributed.require_agreement(_settings(structure, formula) | asked)
        selection = formula.selection_function and formula.selection_function.fingerprint
        rest = {"the selection": selection, "the mesh": str(dict(plan.mesh.shape))}
        _distributed.require_agreement(catalogue.facts(plan.columns, read_all=False) | rest)
    engine, placed, placement = plan.build(budget, formula.taper, example)
    host = Host(catalogue, model, traced, example, kernel, plan, placement)
    dtype, found = np.dtype(jnp.result_type(float)), catalogue.injections
    log_time = np.array(math.log(found.time), dtype) if found and formula.poisson else None
    log_time, serial = _distributed.replicate((log_time, np.int32(host.serial)), plan.mesh)
    program = Program(structure, engine, formula, dtype)
    return Core(Inputs(placed, log_time), serial, program, host.label)


def _settings(structure: Structure, formula: Formula) -> dict[str, Any]:
    return {
        "the parameters": [f"{leaf.name}{list(leaf.shape) or ''}" for leaf in structure.leaves],
        "the precision": str(structure.abstract().reals.dtype),
        "whether there is a selection": formula.has_selection,
        **formula.settings,
    }
