"""The compiled loop as a JAX function."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..blocks import Block, BlockPlanner
from ..staging import Prepared, StagedModel
from ..stream import GROUPS, Pass, Rows, State, merge
from .cpu import Cpu
from .cuda import Cuda, DriverError
from .ir import Unsupported
from .ledger import LEDGER_SIZE, Ledger
from .walk import Walk, state_size

_SLOPES_PER_SAMPLE = 32
"""An event's derivatives are a dense vector, which does not pay for a far larger table."""


class Target(NamedTuple):
    name: str
    constants: list[Any]
    at_once: int
    """How many walkers a device runs side by side."""


_TARGETS: dict[str, int] = {}
"""``at_once`` for each name that XLA has been given."""


@dataclasses.dataclass(frozen=True)
class NativeKernel:
    model: StagedModel
    width: int
    machine: Cpu | Cuda

    @classmethod
    def for_devices(cls, model: StagedModel, width: int, devices: Sequence[Any]) -> "NativeKernel":
        if devices[0].platform == "cpu":
            return cls(model, width, Cpu())
        versions = [str(getattr(device, "compute_capability", "")) for device in devices]
        numbers = [int(x.replace(".", "")) if re.fullmatch(r"\d+\.\d", x) else 0 for x in versions]
        return cls(model, width, Cuda(min(numbers), tuple(x.local_hardware_id for x in devices)))

    def obstacle(self, moments: int) -> str | None:
        """Why this kernel cannot run the model, if it cannot."""
        target = _compile(self, moments)
        return target if isinstance(target, str) else None

    def plan(self, planner: BlockPlanner, chains: int, rows: int, moments: int) -> Block:
        state_bytes = state_size(self.model, moments) * jnp.result_type(float).itemsize
        return planner.plan_walks(chains, rows, state_bytes, self._target(moments).at_once)

    def _target(self, moments: int) -> Target:
        target = _compile(self, moments)
        assert isinstance(target, Target), target
        return target

    def __call__(self, plan: Pass, prepared: Prepared, rows: Rows) -> State:
        """One chain's pass, shared among walkers that each take up to ``plan.block_rows``."""
        target = self._target(plan.moments)
        walkers = -(-len(rows.ending) // plan.block_rows)
        # The spare word at the end keeps the vector from being empty.
        parts = (*prepared.smooth, *prepared.fixed, *target.constants, 0.0)
        vector = jnp.concatenate(list(map(_words, parts)))

        @jax.custom_batching.custom_vmap
        def call(vectors: jax.Array, rows: Rows) -> list[jax.Array]:
            shape = (len(vectors), walkers, state_size(self.model, plan.moments))
            per_event = jnp.zeros((len(vectors), 3, plan.events), vectors.dtype)
            arguments = vectors, rows.event, rows.ending, *rows.stored, per_event
            results = jax.ffi.ffi_call(
                target.name,
                [jax.ShapeDtypeStruct(x, vectors.dtype) for x in (shape, per_event.shape)],
                input_output_aliases={len(arguments) - 1: 1} if plan.events else {},
            )(*arguments)
            return list(results)

        @call.def_vmap
        def call_for_chains(_: int, mapped: Any, vectors: jax.Array, rows: Rows) -> Any:
            assert not any(jax.tree.leaves(mapped[1])), "only parameters vary between chains"
            return [x[:, None] for x in call(vectors[:, 0], rows)], [True, True]

        (states,), (per_event,) = call(vector[None], rows)
        ledger = Ledger.of(jnp.unstack(states[:, :LEDGER_SIZE], axis=1))
        slopes = states[:, LEDGER_SIZE:].reshape(
            walkers, len(GROUPS), plan.moments, self.model.slope_count
        )
        totals = jnp.stack([ledger.log_z, ledger.variance], axis=1)
        walks = State(totals, ledger.first, ledger.first_count, ledger.open, slopes, per_event)
        return merge(plan, walks, rows)


@functools.lru_cache(maxsize=64)
def _write(kernel: NativeKernel, moments: int) -> tuple[Walk, str] | str:
    """The loop and its text, or the reason why there is none."""
    # A model without a loop for its values may have no derivative to trace.
    if moments and isinstance(for_values := _write(kernel, 0), str):
        return for_values
    if moments and kernel.model.slope_count > _SLOPES_PER_SAMPLE * kernel.width:
        return "the model's tables are far larger than a row"
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            team = kernel.machine.team(kernel.width, np.dtype(jnp.result_type(float)))
            walk = Walk(kernel.model, kernel.width, moments, team)
            return walk, kernel.machine.write(walk)
    except Unsupported as error:
        return f"the model uses {error}"


@functools.lru_cache(maxsize=64)
def _compile(kernel: NativeKernel, moments: int) -> Target | str:
    written = kernel.machine.obstacle() or _write(kernel, moments)
    if isinstance(written, str):
        return written
    walk, text = written
    name = "likelihood_engine_" + hashlib.sha256(text.encode()).hexdigest()[:24]
    try:
        if name not in _TARGETS:
            _TARGETS[name] = kernel.machine.register(name, walk, text)
    except DriverError as error:
        return str(error)
    return Target(name, walk.program.constants, _TARGETS[name])


def _words(array: Any) -> jax.Array:
    """Floats as they are, and integers as their bits, in the main precision."""
    array = jnp.ravel(array)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return lax.bitcast_convert_type(array.astype(int), jnp.result_type(float))
