"""The compiled loop as a JAX function."""

import dataclasses
import functools
import hashlib
import math
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..layout.blocks import Block, BlockPlanner
from ..layout.placement import PlacedStrips
from ..reduce.one_sweep import OneSweep, WholeEvents
from ..reduce.row_sum import RowSum
from ..reduce.strategy import Strategy
from ..reduce.stream import merge
from ..reduce.sums import GROUPS, Added, Pass, State
from ..reduce.two_sweeps import TwoSweeps
from ..trace.staging import Prepared, StagedModel
from ..trace.table_uses import LARGEST_SMALL
from .ir import Unsupported
from .loops.accumulator import Accumulator
from .loops.adding_loop import SCALARS, FactorLoop, RowSumLoop
from .loops.event_loop import EventLoop
from .loops.strip_loop import StripLoop
from .loops.weight_loop import WeightLoop
from .loops.whole_event_loop import WholeEventLoop
from .targets.cpu import Cpu
from .targets.cuda import Cuda
from .targets.ffi import Registered

Machine = Cpu | Cuda
_LOOPS: dict[type[Strategy], tuple[type[StripLoop], type[StripLoop]]] = {
    OneSweep: (EventLoop, EventLoop),
    WholeEvents: (EventLoop, WholeEventLoop),
    TwoSweeps: (EventLoop, FactorLoop),
    RowSum: (RowSumLoop, RowSumLoop),
}
"""Each strategy's loop for values, and its loop for gradients."""

TARGET_PREFIX = "likelihood_engine_"
"""Two copies of the package in one process need one each, as XLA takes a name only once."""
_REGISTERED: dict[tuple[str, Machine], Registered] = {}
"""By the name that XLA has been given, and the devices that have been made ready for it."""
_COMPILING = threading.Lock()
"""XLA takes each name only once."""


def machine_for(devices: Sequence[Any], threads: int = 1) -> Machine | None:
    """The kind of machine that the devices are, if there is a loop for it."""
    if devices[0].platform == "cpu":
        return Cpu(threads)
    versions = [str(getattr(device, "compute_capability", "")) for device in devices]
    numbers = [int(x.replace(".", "")) if re.fullmatch(r"\d+\.\d", x) else 0 for x in versions]
    card = Cuda(min(numbers), tuple(device.local_hardware_id for device in devices))
    return card if card.is_supported else None


@dataclasses.dataclass(frozen=True)
class CompiledKernel:
    target: str
    """The loop's name in XLA, which is a hash of its text."""
    state_size: int
    itemsize: int
    at_once: int
    least_strips: int
    joins_workers: bool
    joins_gradients: bool
    constants: list[np.ndarray] = dataclasses.field(compare=False)
    """The model's constant tables. They are the same wherever the model is."""
    start_compiling: Callable[[], None] = dataclasses.field(compare=False)
    may_launch: bool
    """A card's loop may be launched only to be verified, and once it has been."""

    def plan(self, planner: BlockPlanner, chains: int, strips: int) -> Block:
        at_once = self.at_once
        if planner.on_cpu:
            at_once = max(1, min(at_once, chains * strips // self.least_strips))
        return planner.plan_workers(chains, strips, self.state_size * self.itemsize, at_once)

    def __call__(self, plan: Pass, prepared: Prepared, strips: PlacedStrips) -> State:
        blank = jnp.zeros((4 + plan.is_weighted, plan.events), strips.ending.dtype)
        states, per_event = self._launch(plan, prepared, strips, blank)
        scalars = Accumulator.size(plan.is_weighted)
        sums = Accumulator.of(jnp.unstack(self._distinct(states)[:, :scalars], axis=1))
        shape = plan.moments, plan.model.gradient_size
        groups = (self.state_size - scalars) // math.prod(shape) if all(shape) else len(GROUPS)
        gradients = states[:, scalars:].reshape(len(states), groups, *shape)
        if not self.joins_gradients:
            # XLA fuses these additions with their slices. For one reduction it would make a copy.
            gradients = functools.reduce(jnp.add, jnp.split(gradients, len(gradients)))
        gradients = self._distinct(gradients)
        totals = jnp.stack([sums.log_z, sums.variance], axis=1)
        shares = State(totals, sums.first, sums.first_count, sums.open, gradients, per_event)
        return merge(plan, shares, strips)

    def add_up(
        self, plan: Pass, prepared: Prepared, strips: PlacedStrips, factors: jax.Array | None
    ) -> Added:
        slots = len(strips.ending) * plan.width if plan.events and not plan.moments else 0
        given = jnp.zeros((1, slots), strips.ending.dtype) if factors is None else factors
        states, terms = self._launch(plan, prepared, strips, given)
        sums = self._distinct(states).sum(axis=0)
        return Added(sums[:2], sums[SCALARS:], terms if slots else None)

    def log_weights(self, plan: Pass, prepared: Prepared, strips: PlacedStrips) -> jax.Array:
        """Of every slot, from a ``WeightLoop``."""
        blank = jnp.zeros((1, len(strips.ending) * plan.width), strips.ending.dtype)
        return self._launch(plan, prepared, strips, blank)[1].reshape(-1, plan.width)

    def _distinct(self, states: jax.Array) -> jax.Array:
        """The workers' states, less those that have been joined to the first."""
        return states[:1] if self.joins_workers else states

    def _launch(
        self, plan: Pass, prepared: Prepared, strips: PlacedStrips, per_event: jax.Array
    ) -> list[jax.Array]:
        """One chain's pass, shared among workers that each take up to ``plan.block_strips``."""
        assert self.may_launch, "the loop has not been verified on this card"
        workers, dtype = -(-len(strips.ending) // plan.block_strips), strips.ending.dtype
        self.start_compiling()
        vector = _words([*prepared.differentiable, *prepared.fixed, *self.constants], dtype)

        @jax.custom_batching.custom_vmap
        def call(vectors: jax.Array, per_event: jax.Array, arrays: list[jax.Array]) -> Any:
            shapes = (len(vectors), workers, self.state_size), per_event.shape
            results = jax.ffi.ffi_call(
                self.target,
                [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes],
                input_output_aliases={len(arrays) + 1: 1} if per_event.size else {},
            )(vectors, *arrays, per_event)
            return list(results)

        @call.def_vmap
        def call_for_chains(chains: int, mapped: Any, *given: Any) -> Any:
            assert not any(mapped[2]), "only parameters vary between chains"
            own = [
                x[:, 0] if is_mapped else jnp.broadcast_to(x, (chains, *x.shape[1:]))
                for x, is_mapped in zip(given[:2], mapped)
            ]
            return [x[:, None] for x in call(*own, given[2])], [True, True]

        results = call(vector[None], per_event[None], [strips.event, strips.ending, *strips.stored])
        return [x[0] for x in results]


def write_loop(
    model: StagedModel, width: int, strategy: Strategy | None, machine: Machine, dtype: np.dtype
) -> tuple[StripLoop, str]:
    """The loop and its text. Raises ``Unsupported`` for a model that it cannot take.

    With no strategy it is the loop that gives each sample's own log weight.
    """
    moments = strategy.moments if strategy else 0
    kind = _LOOPS[type(strategy)][bool(moments)] if strategy else WeightLoop
    # Sums of gradients, and products of large arrays, keep their running totals in registers.
    sums_nothing = not moments or kind is WholeEventLoop
    spare_registers = sums_nothing and model.largest_array <= LARGEST_SMALL
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        loop = kind(model, width, moments, machine.simd(width, dtype, spare_registers))
        text = machine.write(loop)
    if loop.out.stack_bytes > loop.simd.most_scratch:
        raise Unsupported("arrays for each sample that are too large to stay in the cache")
    return loop, text


@functools.lru_cache(maxsize=64)
def compile_loop(
    model: StagedModel, width: int, strategy: Strategy | None, machine: Machine, dtype: np.dtype
) -> CompiledKernel:
    with _COMPILING:
        loop, text = write_loop(model, width, strategy, machine, dtype)
        name = TARGET_PREFIX + hashlib.sha256(f"{machine}{text}".encode()).hexdigest()[:24]
        if (name, machine) not in _REGISTERED:
            _REGISTERED[name, machine] = machine.register(name, loop, text)
    at_once, start_compiling = _REGISTERED[name, machine]
    sizes = loop.state_size, dtype.itemsize, at_once, machine.least_strips(loop)
    joins = machine.joins_workers, loop.joins_gradients
    constants, may_launch = loop.program.constants, not machine.needs_verifying
    return CompiledKernel(name, *sizes, *joins, constants, start_compiling, may_launch)


def _words(arrays: Sequence[Any], real: np.dtype) -> jax.Array:
    """Numbers of any type, end to end, each as wide as ``real``. There is at least one."""
    parts, word = [jnp.ravel(x) for x in arrays if np.size(x)], np.dtype(f"i{real.itemsize}")
    parts = [x.astype(real if jnp.issubdtype(x.dtype, jnp.floating) else word) for x in parts]
    if any(x.dtype == word for x in parts):
        # Floats travel as integers, because an integer's bits might not survive as a float.
        parts = [lax.bitcast_convert_type(x, word) for x in parts]
    return jnp.concatenate(parts) if parts else jnp.zeros(1, real)
