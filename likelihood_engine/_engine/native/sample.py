"""The model's work on one sample, as instructions on a team's lanes."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..graph import Depends, Graph, Value, schedule
from ..staging import Prepared, StagedModel
from .elementwise import convert
from .ir import Unsupported, Writer, scalar_type
from .translate import LARGEST_UNROLLED, Table, Translator, elements


def offsets(values: Sequence[Value]) -> dict[Value, int]:
    return dict(zip(values, itertools.accumulate([0, *(value.size for value in values)])))


class SampleProgram:
    """Reads a chain's vector of words: the prepared parameters, ``constants`` and a spare."""

    def __init__(self, model: StagedModel, with_slopes: bool) -> None:
        if with_slopes and not all(tap.is_lookup for tap in model.taps):
            raise Unsupported("a matrix product")

        def shapes(values: Sequence[Value]) -> list[Any]:
            return [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in values]

        function = model.log_weight_and_slopes if with_slopes else model.log_weight
        closed, self._shapes = jax.make_jaxpr(function, return_shape=True)(
            Prepared(shapes(model.smooth), shapes(model.fixed)), shapes(model.stored)
        )
        inputs = [Value(variable.aval, Depends.DATA) for variable in closed.jaxpr.invars]
        self._results = Graph(keep_derivative_rules=False).inline(closed, inputs)
        used = dict.fromkeys(value for op in schedule(self._results) for value in op.inputs)
        tables = [value for value in used if value.constant is not None and value.aval.shape]
        self._shared = inputs[: -len(model.stored)] + tables
        self._stored = inputs[-len(model.stored) :]
        for value in inputs + tables:
            scalar_type(value.aval.dtype)
        self.constants = [value.constant for value in tables]
        self.words = sum(value.size for value in self._shared) + 1

    def write(self, out: Writer, word: np.dtype, vector: str, arrays: list[str], at: str) -> Any:
        """The model's results, each array as a list of ``(name, dtype)``."""
        inputs: dict[Value, Any] = {
            value: Table(out.address(vector, scalar_type(word), offset), word)
            for value, offset in offsets(self._shared).items()
        }
        inputs |= {v: _samples(out, v, array, at) for v, array in zip(self._stored, arrays)}
        names = Translator(out).run(self._results, inputs)
        typed = [[(name, v.aval.dtype) for name in x.flat] for x, v in zip(names, self._results)]
        return jax.tree.unflatten(jax.tree.structure(self._shapes), typed)


def _samples(out: Writer, value: Value, array: str, first: str) -> np.ndarray:
    """The elements of consecutive samples, each as a vector."""
    size = value.size
    held = np.dtype(np.uint8) if value.aval.dtype == np.bool_ else value.aval.dtype
    if not 0 < size <= LARGEST_UNROLLED:
        raise Unsupported("a large array for each sample")
    kind = f"<{out.lanes * size} x {scalar_type(held)}>"
    block = out.load(kind, out.address(array, scalar_type(held), out.multiply_add(first, size)))
    vectors = []
    for element in range(size):
        picks = ", ".join(f"i32 {lane * size + element}" for lane in range(out.lanes))
        picked = out.let(
            f"shufflevector {kind} {block}, {kind} poison, <{out.lanes} x i32> <{picks}>"
        )
        vectors.append(convert(out, picked, held, value.aval.dtype))
    return elements(vectors, value.aval.shape)
