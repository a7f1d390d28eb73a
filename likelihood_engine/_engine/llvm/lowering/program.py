"""The model's work on one sample, as instructions on a tile of samples."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from ...trace.function import like
from ...trace.graph import Depends, Var, schedule
from ...trace.staging import Prepared, StagedModel
from .. import ir
from ..ir.arrays import Array, Memory, SampleMemory, SharedMemory, held_as
from ..ir.simd import Simd, Tile
from .steps import write_steps
from .translate import flatten

_MOST_OPERATIONS = 4000


def offsets(values: Sequence[Var]) -> dict[Var, int]:
    """Where each array starts, when all are laid end to end."""
    return dict(zip(values, itertools.accumulate([0, *(value.size for value in values)])))


class SampleProgram:
    """Reads a chain's vector of words: the prepared parameters, then ``constants``.

    ``results`` has the structure of what the staged model gives for one sample.
    """

    def __init__(self, model: StagedModel, with_gradients: bool) -> None:
        if model.loop_length > _MOST_OPERATIONS:
            raise ir.Unsupported(
                f"over {_MOST_OPERATIONS:,} operations, which would be slow to compile"
            )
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
        self.words = max(sum(value.size for value in self._shared), 1)

    def write(
        self,
        simd: Simd,
        tile: Tile,
        words: ir.Pointer,
        arrays: list[ir.Value],
        strip: ir.Value,
        width: int,
    ) -> dict[Var, Array]:
        """Where each of ``results`` is, once the tile has gone through the model."""
        memories: dict[Var, Memory] = {
            value: SharedMemory.of_words(words + start, value.dtype)
            for value, start in offsets(self._shared).items()
        }
        for value, address in zip(self._stored, arrays):
            start = ir.Pointer(address, ir.Type(held_as(value.dtype)))
            if value in self._by_event:
                memories[value] = SharedMemory(start + strip * value.size, value.dtype)
            else:
                memories[value] = SampleMemory(
                    tile, start + strip * (width * value.size), value.dtype, width
                )
        inputs = {value: Array.whole(memory, value.shape) for value, memory in memories.items()}
        return dict(zip(self._results, write_steps(simd, tile, self._results, inputs)))
