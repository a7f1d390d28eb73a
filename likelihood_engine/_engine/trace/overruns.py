"""Lookups whose index comes from the data, and may lie past the end of the array.

JAX reads the nearest entry there, and says nothing. That does no harm if the model then discards
what it read, so the test is whether the result depends on which entry is read instead.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .function import FrozenFunction
from .graph import Op, Var, evaluate

Sources = frozenset[int]
"""The positions of the arguments that a value is computed from."""


@dataclasses.dataclass(frozen=True)
class Lookup:
    """One index of one lookup. Its methods take the function's arguments."""

    function: FrozenFunction
    op: Op
    component: int
    """Which of the op's indices it is."""
    sources: Sources

    @property
    def length(self) -> int:
        return self.op.inputs[0].shape[_axes(self.op)[self.component]]

    @property
    def _last(self) -> int:
        return self.length - self.op.params["slice_sizes"][_axes(self.op)[self.component]]

    @property
    def is_nested(self) -> bool:
        """Whether it is inside a loop or a branch, where its index cannot be seen."""
        return self.op not in self.function.ops

    def overruns(self, *arrays: Any) -> jax.Array:
        indices = evaluate(self.op.inputs[1:], dict(zip(self.function.inputs, arrays)))
        is_gather = self.op.name == "gather"
        index = indices[0][..., self.component] if is_gather else indices[self.component]
        return jnp.any(self._is_outside(index))

    def _is_outside(self, index: Any) -> jax.Array:
        wide = jnp.asarray(index).astype(int)  # An int8 could not hold the array's length.
        return (wide < 0) | (wide > self._last)

    def results(self, *arrays: Any) -> jax.Array:
        """The function's, if an overrun reads the first entry, the middle one or the last."""
        runs = (functools.partial(self._run, x) for x in (0, self._last // 2, self._last))
        return jnp.stack([self.function(*arrays, run=run) for run in runs])

    def _run(self, entry: int, op: Op, *arrays: Any) -> list[Any]:
        def moved(index: jax.Array) -> jax.Array:
            held = min(entry, int(jnp.iinfo(index.dtype).max))
            return jnp.where(self._is_outside(index), held, index).astype(index.dtype)

        operands = list(arrays)
        if op is self.op and op.name == "gather":
            indices, own = jnp.asarray(arrays[1]), (..., self.component)
            operands[1] = indices.at[own].set(moved(indices[own]))
        elif op is self.op:
            operands[1 + self.component] = moved(arrays[1 + self.component])
        bodies = iter(op.operation.bodies)

        def traced(closed: Any) -> Any:
            body = functools.partial(next(bodies), run=functools.partial(self._run, entry))
            return jax.make_jaxpr(jax.jit(body))(*closed.in_avals)

        overrides = {
            key: tuple(map(traced, value)) if key == "branches" else traced(value)
            for key, value in op.params.items()
            if op.operation.bodies and (key == "branches" or key.endswith("jaxpr"))
        }
        return op.operation.run(*operands, **overrides)


def lookups_in(function: FrozenFunction) -> list[Lookup]:
    """Those for which the model has not said what an index past the end is to give."""
    sources = {x: frozenset([place]) for place, x in enumerate(function.inputs)}
    return [Lookup(function, *found) for found in _search(function.ops, sources)]


def _axes(op: Op) -> Sequence[int]:
    if op.name == "gather":
        return op.params["dimension_numbers"].start_index_map
    return range(len(op.inputs) - 1)


def _is_unguarded(op: Op) -> bool:
    if op.name == "gather" and op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = op.params["fill_value"]  # By default it is NaN, or the least integer.
        return fill is None or (fill != fill if op.outputs[0].is_real else fill <= -(2**31))
    return op.name in ("gather", "dynamic_slice") and not op.operation.clips


def _search(ops: Sequence[Op], given: Mapping[Var, Sources]) -> Iterator[tuple[Op, int, Sources]]:
    sources = dict(given)
    for op in ops:
        inputs = [sources.get(value, frozenset()) for value in op.inputs]
        sources |= dict.fromkeys(op.outputs, frozenset[int]().union(*inputs))
        for component in range(len(_axes(op))) if _is_unguarded(op) else ():
            yield op, component, inputs[1 if op.name == "gather" else 1 + component]
        for body in op.operation.bodies:
            # A body takes the last of the operands. Before them is a branch's number, or what
            # only a loop's condition needs.
            yield from _search(body.ops, dict(zip(body.inputs[::-1], inputs[::-1])))
