"""The model's work on one sample, as instructions on a tile of samples."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..trace.function import like
from ..trace.graph import Depends, Op, Value, schedule
from ..trace.staging import Prepared, StagedModel
from . import ir
from .lookups import Table
from .simd import Simd, Tile
from .translate import LARGEST_UNROLLED, cost, elements, flatten, translate


def offsets(values: Sequence[Value]) -> dict[Value, int]:
    """Where each array starts, when all are laid end to end."""
    return dict(zip(values, itertools.accumulate([0, *(value.size for value in values)])))


class SampleProgram:
    """Reads a chain's vector of words: the prepared parameters, ``constants`` and a spare.

    ``results`` has the structure of what the staged model gives for one sample.
    """

    def __init__(self, model: StagedModel, with_gradients: bool) -> None:
        if with_gradients and not all(use.is_lookup for use in model.table_uses):
            raise ir.Unsupported("a matrix product")
        shared = [like(value, Depends.PARAMS) for value in model.differentiable + model.fixed]
        stored = [like(value, Depends.DATA) for value in model.stored]
        for value in shared + stored:
            str(ir.Type(value.dtype))  # This refuses a dtype that the loop does not have.

        def one_sample(*arrays: Any) -> Any:
            count = len(model.differentiable)
            prepared = Prepared(list(arrays[:count]), list(arrays[count : len(shared)]))
            function = model.log_weight_and_gradients if with_gradients else model.log_weight
            return function(prepared, arrays[len(shared) :])

        try:
            flat = flatten(one_sample, shared + stored)
        except Exception as error:  # JAX raises this again if a gradient is ever asked for.
            raise ir.Unsupported("a function that JAX cannot differentiate") from error
        self._results, self._stored = flat.outputs, flat.inputs[len(shared) :]
        self._by_event = {x for x, own in zip(self._stored, model.stored) if own in model.by_event}
        self.results = jax.tree.unflatten(flat.tree, self._results)
        used = dict.fromkeys(value for op in schedule(self._results) for value in op.inputs)
        tables = [value for value in used if value.constant is not None and value.shape]
        self._shared = flat.inputs[: len(shared)] + tables
        self.constants = [value.constant for value in tables]
        self.words = sum(value.size for value in self._shared) + 1

    def write(
        self,
        simd: Simd,
        tile: Tile,
        words: ir.Pointer,
        arrays: list[ir.Value],
        row: ir.Value,
        width: int,
    ) -> dict[Value, list[Any]]:
        """For each of ``results``, what ``Tile.fetch`` needs for each element."""
        columns = dict(zip(self._stored, arrays))
        tables = {x: Table(words + start, x.dtype) for x, start in offsets(self._shared).items()}
        kept: dict[Value, list[Any]] = {}
        for wanted in self._steps(simd.step_cost):
            ops = schedule(wanted, kept)
            with tile.step() as column:
                known: dict[Value, Any] = dict(tables)
                for value in dict.fromkeys([*(x for op in ops for x in op.inputs), *wanted]):
                    if value in kept:
                        known[value] = elements(list(map(tile.fetch, kept[value])), value.shape)
                    elif value in self._by_event:
                        known[value] = _samples(value, columns[value], row, 1)
                    elif value in columns:
                        first = row * width + column
                        known[value] = _samples(value, columns[value], first, simd.lanes)
                for value, result in zip(wanted, translate(simd.out, wanted, known)):
                    kept[value] = [tile.keep(element) for element in result.flat]
        return kept

    def _steps(self, most: float) -> Iterator[list[Value]]:
        """The values that each step leaves. Work that all samples share is redone in each."""
        steps: list[list[Op]] = [[]]
        for op in schedule(self._results):
            if Depends.DATA in op.depends:
                if sum(map(cost, steps[-1])) >= most:
                    steps.append([])
                steps[-1].append(op)
        made = {value for step in steps for op in step for value in op.outputs}
        for index, step in enumerate(steps):
            later = {x for ops in steps[index + 1 :] for op in ops for x in op.inputs}
            wanted = [x for op in step for x in op.outputs if x in later or x in self._results]
            is_last = index == len(steps) - 1
            yield wanted + [x for x in dict.fromkeys(self._results) if is_last and x not in made]


def _samples(value: Value, array: ir.Value, first: ir.Value, lanes: int) -> np.ndarray:
    """The elements of consecutive samples, each as a vector."""
    size, held = value.size, np.dtype(np.uint8) if value.dtype == ir.BOOL else value.dtype
    if not 0 < size <= LARGEST_UNROLLED:
        raise ir.Unsupported("a large or an empty array for each sample")
    block = (ir.Pointer(array, ir.Type(held, lanes * size)) + first * size).load()
    vectors = [block.shuffle(range(element, lanes * size, size)) for element in range(size)]
    return elements([vector.astype(value.dtype) for vector in vectors], value.shape)
