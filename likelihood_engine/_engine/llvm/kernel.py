"""The compiled loop as a JAX function."""

import dataclasses
import functools
import hashlib
import re
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..layout.blocks import Block, BlockPlanner
from ..layout.placement import PlacedRows
from ..reduce.stream import merge
from ..reduce.sums import GROUPS, Pass, State
from ..trace.staging import Prepared, StagedModel
from .accumulator import ACCUMULATOR_SIZE, Accumulator
from .cpu import Cpu
from .cuda import Cuda
from .row_loop import RowLoop, state_size

Machine = Cpu | Cuda

_AT_ONCE: dict[str, int] = {}
"""For each name that XLA has been given, how many workers a device runs side by side."""
_COMPILING = threading.Lock()
"""LLVM's global context serves one thread at a time, and XLA takes each name only once."""


def machine_for(devices: Sequence[Any]) -> Machine | None:
    """The kind of machine that the devices are, if there is a loop for it."""
    if devices[0].platform == "cpu":
        return Cpu()
    versions = [str(getattr(device, "compute_capability", "")) for device in devices]
    numbers = [int(x.replace(".", "")) if re.fullmatch(r"\d+\.\d", x) else 0 for x in versions]
    card = Cuda(min(numbers), tuple(device.local_hardware_id for device in devices))
    return card if card.is_supported else None


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    target: str
    """The loop's name in XLA, which is a hash of its text."""
    state_bytes: int
    at_once: int
    constants: list[np.ndarray] = dataclasses.field(compare=False)
    """The model's constant tables. They are the same wherever the model is."""

    def plan(self, planner: BlockPlanner, chains: int, rows: int) -> Block:
        return planner.plan_workers(chains, rows, self.state_bytes, self.at_once)

    def __call__(self, plan: Pass, prepared: Prepared, rows: PlacedRows) -> State:
        """One chain's pass, shared among workers that each take up to ``plan.block_rows``."""
        workers, dtype = -(-len(rows.ending) // plan.block_rows), rows.ending.dtype
        # The spare word at the end keeps the vector from being empty.
        parts = (*prepared.differentiable, *prepared.fixed, *self.constants, 0)
        vector = jnp.concatenate([_words(part, dtype) for part in parts])

        @jax.custom_batching.custom_vmap
        def call(vectors: jax.Array, rows: PlacedRows) -> list[jax.Array]:
            shape = (len(vectors), workers, state_size(plan.model, plan.moments))
            per_event = jnp.zeros((len(vectors), 3, plan.events), dtype)
            arguments = vectors, rows.event, rows.ending, *rows.stored, per_event
            results = jax.ffi.ffi_call(
                self.target,
                [jax.ShapeDtypeStruct(x, dtype) for x in (shape, per_event.shape)],
                input_output_aliases={len(arguments) - 1: 1} if plan.events else {},
            )(*arguments)
            return list(results)

        @call.def_vmap
        def call_for_chains(_: int, mapped: Any, vectors: jax.Array, rows: PlacedRows) -> Any:
            assert not any(jax.tree.leaves(mapped[1])), "only parameters vary between chains"
            return [x[:, None] for x in call(vectors[:, 0], rows)], [True, True]

        (states,), (per_event,) = call(vector[None], rows)
        sums = Accumulator.of(jnp.unstack(states[:, :ACCUMULATOR_SIZE], axis=1))
        gradients = states[:, ACCUMULATOR_SIZE:].reshape(
            workers, len(GROUPS), plan.moments, plan.model.gradient_size
        )
        totals = jnp.stack([sums.log_z, sums.variance], axis=1)
        shares = State(totals, sums.first, sums.first_count, sums.open, gradients, per_event)
        return merge(plan, shares, rows)


def write_loop(
    model: StagedModel, width: int, moments: int, machine: Machine, dtype: np.dtype
) -> tuple[RowLoop, str]:
    """The loop and its text. Raises ``Unsupported`` for a model that it cannot take."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        loop = RowLoop(model, width, moments, machine.simd(width, dtype))
        return loop, machine.write(loop)


@functools.lru_cache(maxsize=64)
def compile_loop(
    model: StagedModel, width: int, moments: int, machine: Machine, dtype: np.dtype
) -> CompiledKernel:
    with _COMPILING:
        loop, text = write_loop(model, width, moments, machine, dtype)
        name = "likelihood_engine_" + hashlib.sha256(text.encode()).hexdigest()[:24]
        if name not in _AT_ONCE:
            _AT_ONCE[name] = machine.register(name, loop, text)
    state_bytes = state_size(model, moments) * dtype.itemsize
    return CompiledKernel(name, state_bytes, _AT_ONCE[name], loop.program.constants)


def _words(array: Any, real: np.dtype) -> jax.Array:
    """Numbers of any type as integers as wide as ``real``, with floats as their bits."""
    array, word = jnp.ravel(array), np.dtype(f"i{real.itemsize}")
    if jnp.issubdtype(array.dtype, jnp.floating):
        return lax.bitcast_convert_type(array.astype(real), word)
    return array.astype(word)
