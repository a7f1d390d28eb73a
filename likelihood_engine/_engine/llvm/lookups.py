"""Reading a table that all samples share, at positions that differ from sample to sample."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import lax

from ..trace.graph import Op
from .ir import I32, Function, Pointer, Unsupported, Value, maximum, minimum, select

_CLAMPING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


@dataclasses.dataclass(frozen=True)
class Table:
    """An array in memory, where every number takes one word of the main precision."""

    words: Pointer
    dtype: np.dtype

    def at(self, positions: Value, offset: int = 0) -> Value:
        word = self.words.type.dtype
        held = word if self.dtype.kind == "f" else np.dtype(f"i{word.itemsize}")
        return (self.words + offset).to(held).gather(positions).astype(self.dtype)


def _window(out: Function, op: Op, table: Any, starts: Mapping[int, Value]) -> tuple[Any, Any]:
    """The slice that begins at ``starts`` along those axes, and whether it is all in the table.

    A start is moved as little as will put the slice inside, so no read can leave the table.
    """
    shape, sizes = op.inputs[0].shape, op.params["slice_sizes"]
    if not isinstance(table, Table) or not math.prod(shape):
        raise Unsupported("a lookup in an array that differs from sample to sample")
    corner, inside = out.constant(0, I32), []
    for axis, start in starts.items():
        # Widened first, since a table may be longer than the index's own type can count.
        wide = start.astype(f"{start.dtype.kind}{max(start.dtype.itemsize, 4)}")
        clamped = minimum(maximum(wide, 0), shape[axis] - sizes[axis])
        corner = corner + clamped.astype(I32) * math.prod(shape[axis + 1 :])
        inside.append(clamped.eq(wide))
    offsets = np.ravel_multi_index(tuple(np.indices(sizes).reshape(len(sizes), -1)), shape)
    entries = np.array([table.at(corner, int(offset)) for offset in np.ravel(offsets)], object)
    return entries.reshape(sizes), inside


def dynamic_slice(out: Function, op: Op, table: Any, *starts: np.ndarray) -> np.ndarray:
    return _window(out, op, table, {axis: start.item() for axis, start in enumerate(starts)})[0]


def gather(out: Function, op: Op, table: Any, indices: np.ndarray) -> np.ndarray:
    """A slice for each vector along the last axis of ``indices``. See ``lax.gather``."""
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    if not (fills or mode in _CLAMPING):
        raise Unsupported(f"a lookup in the mode {mode}")
    (result,) = op.outputs
    arranged = np.empty(result.shape, object)
    # A view of the result with the axes of the indices first, and those of a slice last.
    by_index = np.moveaxis(arranged, numbers.offset_dims, range(-len(numbers.offset_dims), 0))
    for place in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(numbers.start_index_map, indices[place]))
        for own, theirs in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
            starts[own] = out.constant(place[theirs], I32)
        entries, inside = _window(out, op, table, starts)
        if fills and inside:
            is_inside, filler = functools.reduce(operator.and_, inside), op.params["fill_value"]
            entries = np.array([select(is_inside, x, filler) for x in entries.flat], object)
        by_index[(*place, ...)] = entries.reshape(by_index.shape[len(place) :])
    return arranged
