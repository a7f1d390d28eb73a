"""The model's work on one sample, as instructions on a team's lanes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..graph import Depends, Graph, Op, Value, schedule
from ..staging import Prepared, StagedModel
from .elementwise import convert
from .ir import Unsupported, Writer, scalar_type
from .team import Team, Tile
from .translate import LARGEST_UNROLLED, Table, Translator, cost, elements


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
        closed, shape = jax.make_jaxpr(function, return_shape=True)(
            Prepared(shapes(model.smooth), shapes(model.fixed)), shapes(model.stored)
        )
        variables, split = closed.jaxpr.invars, -len(model.stored)
        prepared = [Value(variable.aval, Depends.PARAMS) for variable in variables[:split]]
        self._stored = [Value(variable.aval, Depends.DATA) for variable in variables[split:]]
        self._results = Graph(keep_derivative_rules=False).inline(closed, prepared + self._stored)
        self.results = jax.tree.unflatten(jax.tree.structure(shape), self._results)
        used = dict.fromkeys(value for op in schedule(self._results) for value in op.inputs)
        tables = [value for value in used if value.constant is not None and value.aval.shape]
        self._shared = prepared + tables
        for value in self._shared + self._stored:
            scalar_type(value.aval.dtype)
        self.constants = [value.constant for value in tables]
        self.words = sum(value.size for value in self._shared) + 1

    def write(
        self, team: Team, tile: Tile, vector: str, arrays: list[str], row_start: str
    ) -> dict[Value, list[Any]]:
        """For each of ``results``, what ``Tile.fetch`` needs for each element."""
        out, columns = team.out, dict(zip(self._stored, arrays))
        kept: dict[Value, list[Any]] = {}
        tables = {
            value: Table(out.address(vector, scalar_type(team.dtype), offset), team.dtype)
            for value, offset in offsets(self._shared).items()
        }
        for wanted in self._stages(team.stage_cost):
            ops = schedule(wanted, kept)
            with tile.stage() as column:
                known: dict[Value, Any] = dict(tables)
                for value in dict.fromkeys([*(v for op in ops for v in op.inputs), *wanted]):
                    if value in kept:
                        known[value] = elements(
                            list(map(tile.fetch, kept[value])), value.aval.shape
                        )
                    elif value in columns:
                        first = out.multiply_add(row_start, 1, column)
                        known[value] = _samples(out, value, columns[value], first)
                for value, names in zip(wanted, Translator(out).run(wanted, known)):
                    kept[value] = [tile.keep(name, value.aval.dtype) for name in names.flat]
        return kept

    def _stages(self, most: float) -> Iterator[list[Value]]:
        """The values that each stage leaves. Work that all samples share is redone in each."""
        stages: list[list[Op]] = [[]]
        for op in schedule(self._results):
            if Depends.DATA in op.outputs[0].depends:
                if sum(map(cost, stages[-1])) >= most:
                    stages.append([])
                stages[-1].append(op)
        made = {value for stage in stages for op in stage for value in op.outputs}
        for index, stage in enumerate(stages):
            later = {v for ops in stages[index + 1 :] for op in ops for v in op.inputs}
            wanted = [v for op in stage for v in op.outputs if v in later or v in self._results]
            is_last = index == len(stages) - 1
            yield wanted + [v for v in dict.fromkeys(self._results) if is_last and v not in made]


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
