"""The model split in three: work on parameters alone, on data alone, and on both."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._params import Flat, Structure
from .graph import Depends, Graph, Op, Value, evaluate, schedule
from .jaxprs import digest, elements_computed
from .rewrites import optimise
from .tracing import Model, Shapes, trace_log_weight

LOG_REF_PRIOR = None
"""The key of the reference prior among the raw columns, which no user's column can have."""

_STORED_ELEMENTS = 48
"""The most numbers per sample that work on data alone may leave in memory."""


class Prepared(NamedTuple):
    """What the loop needs from one parameter set. Only ``smooth`` has derivatives."""

    smooth: list[jax.Array]
    fixed: list[jax.Array]


class Tap(NamedTuple):
    """A table lookup or matrix product that is linear in one array of ``Prepared.smooth``.

    Its derivative is taken at its small result, so no sample holds a copy of the whole array.
    ``partner`` is a product's other operand, or the flat positions from which a lookup reads the
    table. It reads one entry at each of the ``offsets`` from each of those.
    """

    op: Op
    operand: int
    partner: Value
    offsets: tuple[int, ...] = (0,)

    @property
    def source(self) -> Value:
        return self.op.inputs[self.operand]

    @property
    def is_lookup(self) -> bool:
        return self.op.name != "dot_general"


class Slopes(NamedTuple):
    """Derivatives of one sample's log weight."""

    direct: list[jax.Array]
    at_taps: list[jax.Array]
    partners: list[jax.Array]


class StagedModel:
    """Equal to another when both are the same function traced to the same program."""

    def __init__(self, model: Model, structure: Structure, columns: Shapes, on_cpu: bool) -> None:
        closed = trace_log_weight(model, structure, columns)
        self.model = model
        self.digest = digest(closed)
        self._identity = (id(model), self.digest, on_cpu)
        reals, integers, *raw = (variable.aval for variable in closed.jaxpr.invars)
        self._params = [Value(reals, Depends.PARAMS, True), Value(integers, Depends.PARAMS)]
        self._raw = dict(zip([LOG_REF_PRIOR, *columns], (Value(a, Depends.DATA) for a in raw)))
        graph = Graph()
        (output,) = graph.inline(closed, [*self._params, *self._raw.values()])
        self._output = optimise(graph, output, on_cpu)
        self.taps = [tap for op in schedule([self._output]) if (tap := _tap(graph, op))]
        self._results = [self._output, *(tap.partner for tap in self.taps)]

        inputs, self._loop = _split(self._results)
        self.stored = [value for value in inputs if value.depends == Depends.DATA]
        self.smooth = [value for value in inputs if value.differentiable]
        self.fixed = [v for v in inputs if v.depends != Depends.DATA and not v.differentiable]
        tapped = {tap.op: tap.source for tap in self.taps}
        untapped = {v for op in self._loop for v in op.inputs if v is not tapped.get(op)}
        self.direct = [value for value in self.smooth if value in untapped]
        needed = {*self.stored, *(value for op in schedule(self.stored) for value in op.inputs)}
        self.columns = {name: value for name, value in self._raw.items() if value in needed}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StagedModel) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def slope_count(self) -> int:
        """How many numbers of ``Prepared`` have derivatives."""
        return sum(value.size for value in self.smooth)

    @property
    def loop_elements(self) -> int:
        """How many numbers the loop computes for one sample: a measure of its scratch."""
        computed = sum(elements_computed(op.equation) for op in self._loop)
        return computed + sum(value.size for value in self.stored + self.direct)

    @functools.partial(jax.jit, static_argnums=0)
    def prepare(self, params: Flat) -> Prepared:
        arrays = evaluate(self.smooth + self.fixed, dict(zip(self._params, params)))
        return Prepared(arrays[: len(self.smooth)], arrays[len(self.smooth) :])

    def derive(self, wanted: Sequence[Value], columns: Sequence[jax.Array]) -> list[jax.Array]:
        """Some of the ``stored`` values, from one sample's ``columns``."""
        return evaluate(wanted, dict(zip(self.columns.values(), columns)))

    def _known(self, prepared: Prepared, stored: Sequence[jax.Array]) -> dict[Value, Any]:
        arrays = [*prepared.smooth, *prepared.fixed, *stored]
        return dict(zip(self.smooth + self.fixed + self.stored, arrays))

    def log_weight(self, prepared: Prepared, stored: Sequence[jax.Array]) -> jax.Array:
        return evaluate([self._output], self._known(prepared, stored))[0]

    def log_weight_and_slopes(
        self, prepared: Prepared, stored: Sequence[jax.Array]
    ) -> tuple[jax.Array, Slopes]:
        known = self._known(prepared, stored)
        taps = {tap.op: (index, tap) for index, tap in enumerate(self.taps)}

        def perturbed(direct: list[jax.Array], nudges: list[jax.Array]) -> tuple[Any, list[Any]]:
            def run(op: Op, *arrays: Any) -> list[Any]:
                if op not in taps:
                    return op(*arrays)
                index, tap = taps[op]
                operands = list(arrays)
                operands[tap.operand] = known[tap.source]
                return [op(*operands)[0] + nudges[index]]

            output, *partners = evaluate(self._results, known | dict(zip(self.direct, direct)), run)
            return output, partners

        zeros = [
            jnp.zeros(t.op.outputs[0].aval.shape, t.op.outputs[0].aval.dtype) for t in self.taps
        ]
        differentiate = jax.value_and_grad(perturbed, argnums=(0, 1), has_aux=True)
        (output, partners), slopes = differentiate([known[value] for value in self.direct], zeros)
        return output, Slopes(slopes[0], slopes[1], partners)


def _tap(graph: Graph, op: Op) -> Tap | None:
    sources = [v.depends == Depends.PARAMS and v.differentiable for v in op.inputs]
    if sum(sources) != 1 or not any(Depends.DATA in value.depends for value in op.inputs):
        return None
    operand = sources.index(True)
    if op.name == "dot_general":
        return Tap(op, operand, op.inputs[1 - operand])
    if op.name not in ("gather", "dynamic_slice"):
        return None
    table = op.inputs[0]
    shape, sizes = table.aval.shape, op.equation.params["slice_sizes"]

    def gathered(indices: jax.Array) -> jax.Array:
        return op(lax.iota(jnp.int32, table.size).reshape(shape), indices, fill_value=-1)[0]

    def corner(*starts: jax.Array) -> jax.Array:
        position = jnp.int32(0)
        for start, length, size in zip(starts, shape, sizes):
            position *= length
            if size < length:
                position += jnp.clip(start, 0, length - size).astype(jnp.int32)
        return position

    if op.name == "gather":
        return Tap(op, 0, graph.trace(gathered, op.inputs[1]))
    offsets = np.arange(table.size).reshape(shape)[tuple(map(slice, sizes))]
    return Tap(op, 0, graph.trace(corner, *op.inputs[1:]), tuple(offsets.ravel().tolist()))


def _split(results: Sequence[Value]) -> tuple[list[Value], list[Op]]:
    """The loop's inputs and its operations. Large values on data alone stay in the loop."""
    ops = schedule(results)
    values = dict.fromkeys([*(value for op in ops for value in op.inputs), *results])
    outside = {v for v in values if v.depends != Depends.BOTH and v.constant is None}
    # A constant scalar is left in the loop, where the compiler folds it.
    outside -= {v for v in outside if v.depends == Depends.NOTHING and v.aval.shape == ()}
    while True:
        loop = schedule(results, outside)
        used = dict.fromkeys([*(value for op in loop for value in op.inputs), *results])
        inputs = [value for value in used if value in outside]
        derived = [v for v in inputs if v.depends == Depends.DATA and v.op is not None]
        if sum(value.size for value in derived) <= _STORED_ELEMENTS:
            return inputs, loop
        outside.remove(max(derived, key=lambda value: value.size))
