"""Repeated work on scalars, turned into the same work on arrays.

A mixture that is written with a Python loop has a copy of the same operations for each component,
and compiling takes as long as all the copies. Here operations of one class become one operation on
stacked operands. Two are of one class if they compute the same from operands of the same classes.
No number changes by it.
"""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .function import Freezing, FrozenFunction
from .graph import Depends, Graph, Op, Var, schedule

_LONG_MODEL, _LEAST_REPEATS = 1500, 8
_PICKING = ("dynamic_slice", "reshape", "slice", "split", "squeeze", "unstack")
_NOT_ROLLED = ("cond", "dot_general", "dynamic_slice", "gather", "scan", "searchsorted", "while")
"""Staging must still recognise the uses of tables, and ``vmap`` would change control flow."""


def roll(graph: Graph, output: Var, untouched: Collection[Var]) -> Var:
    ops = schedule([output])
    if sum(1 + op.operation.inner_elements for op in ops) < _LONG_MODEL:
        return output
    rolling = _Rolling(graph)
    for members in _classes(ops, output, set(schedule(untouched))):
        if len(members) >= _LEAST_REPEATS:
            rolling.together(members)
        else:
            for op in members:
                rolling.alone(op)
    return rolling.scalar(output)


def _classes(ops: list[Op], output: Var, untouched: set[Op]) -> list[list[Op]]:
    """In an order that runs. A class's operands are of earlier classes."""
    # A value without a gradient must not share an array with one that has. Its zero could turn
    # into NaN on its way back.
    has_gradient = {output}
    for op in reversed(ops):
        if any(x.differentiable and x in has_gradient for x in op.outputs):
            has_gradient.update(op.inputs)
    classes: dict[Any, list[Op]] = collections.defaultdict(list)
    kinds: dict[Var, Any] = {}
    depths: dict[Any, int] = {}

    def kind(value: Var) -> Any:
        """All single parameters are alike, and so are all constants."""
        return kinds.get(value, (value.shape, value.dtype, value.depends, value.differentiable))

    for op in ops:
        picks = (
            op.name in _PICKING
            and op.depends == Depends.PARAMS
            and not any(x in kinds for x in op.inputs)
        )
        is_small = all(value.size <= 2 for value in (*op.inputs, *op.outputs))
        key: Any = op
        if is_small and not (
            picks or op.name in _NOT_ROLLED or op.operation.opaque or op in untouched
        ):
            key = op.operation.text, *map(kind, op.inputs), *(x in has_gradient for x in op.outputs)
        classes[key].append(op)
        number = depths.setdefault(key, len(depths))
        if not picks:
            kinds.update({value: (number, index) for index, value in enumerate(op.outputs)})
    # What only picks parameters comes first, since a class's later members may need it too.
    return sorted(classes.values(), key=lambda members: members[0].outputs[0] in kinds)


class _Rolling:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._scalars = graph, dict[Var, Var]()
        self._entries: dict[Var, tuple[Var, int]] = {}
        """For a result of a rolled op, the array that holds it and its place there."""

    def _call(self, function: Callable[..., Any], *inputs: Var) -> list[Var]:
        return FrozenFunction(function, inputs, Freezing(guarded=False)).applied(
            self._graph, *inputs
        )

    def scalar(self, value: Var) -> Var:
        if value in self._entries and value not in self._scalars:
            array = self._entries[value][0]
            parts = self._call(jnp.unstack, array)
            self._scalars |= {x: parts[i] for x, (own, i) in self._entries.items() if own is array}
        return self._scalars.get(value, value)

    def alone(self, op: Op) -> None:
        results = self._graph.apply(op.operation, list(map(self.scalar, op.inputs)))
        self._scalars.update(zip(op.outputs, results))

    def together(self, members: list[Op]) -> None:
        operands = list(zip(*(op.inputs for op in members)))
        axes = [None if len(set(values)) == 1 else 0 for values in operands]
        inputs = [
            self.scalar(x[0]) if axis is None else self._stacked(x)
            for x, axis in zip(operands, axes)
        ]
        mapped = jax.vmap(members[0].operation.run, axes, axis_size=len(members))
        for index, array in enumerate(self._call(mapped, *inputs)):
            self._entries |= {op.outputs[index]: (array, place) for place, op in enumerate(members)}

    def _stacked(self, values: Sequence[Var]) -> Var:
        if all(value.constant is not None for value in values):
            return self._graph.constant(np.stack([x.constant for x in values]), values[0].dtype)
        if values[0] in self._entries:
            array, _ = self._entries[values[0]]
            places = [self._entries[value][1] for value in values]
            if places == list(range(array.shape[0])):
                return array
            if array.depends != Depends.BOTH:
                return self._call(lambda x: x[np.array(places)], array)[0]
        return self._call(lambda *x: jnp.stack(x), *map(self.scalar, values))[0]
