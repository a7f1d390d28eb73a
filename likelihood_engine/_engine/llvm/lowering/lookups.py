"""Reading and writing an array at positions that differ from sample to sample."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...trace.graph import Op
from ..ir import I32, Builder, Unsupported, Value, maximum, minimum, select
from ..ir.arrays import Memory

_MODES = lax.GatherScatterMode


@dataclasses.dataclass(frozen=True)
class _Slices:
    """Slices of those sizes from an array of that shape. ``read`` is ``Memory.at``."""

    out: Builder
    shape: Sequence[int]
    sizes: Sequence[int]
    read: Any

    def window(self, starts: Mapping[int, Value]) -> tuple[np.ndarray, list[Value]]:
        """The slice that begins at ``starts`` along those axes, and whether it is all inside.

        A start is moved as little as will put the slice inside, so no read can leave the array.
        """
        shape, sizes = self.shape, self.sizes
        corner, inside = self.out.constant(0, I32), []
        for axis, start in starts.items():
            # Widened first, since a table may be longer than the index's own type can count.
            wide = start.astype(f"{start.dtype.kind}{max(start.dtype.itemsize, 4)}")
            clamped = minimum(maximum(wide, 0), shape[axis] - sizes[axis])
            corner = corner + clamped.astype(I32) * math.prod(shape[axis + 1 :])
            inside.append(clamped.eq(wide))
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        offsets = np.tensordot(strides, np.indices(sizes), 1)
        entries = np.array([self.read(corner, int(offset)) for offset in np.ravel(offsets)], object)
        return entries.reshape(sizes), inside

    def gathered(
        self, numbers: Any, indices: np.ndarray, shape: Sequence[int], filler: Any
    ) -> np.ndarray:
        """A slice for each vector along the last axis of ``indices``. See ``lax.gather``.

        A slice that is partly outside is the ``filler``, or is moved inside if that is None.
        """
        arranged = np.empty(shape, object)
        # A view of the result with the axes of the indices first, and those of a slice last.
        by_index = np.moveaxis(arranged, numbers.offset_dims, range(-len(numbers.offset_dims), 0))
        for place in np.ndindex(indices.shape[:-1]):
            starts = dict(zip(numbers.start_index_map, indices[place]))
            for own, theirs in zip(
                numbers.operand_batching_dims, numbers.start_indices_batching_dims
            ):
                starts[own] = self.out.constant(place[theirs], I32)
            entries, inside = self.window(starts)
            if filler is not None and inside:
                is_inside = functools.reduce(operator.and_, inside)
                entries = np.array([select(is_inside, x, filler) for x in entries.flat], object)
            by_index[(*place, ...)] = entries.reshape(by_index.shape[len(place) :])
        return arranged


def _starts(starts: Sequence[np.ndarray]) -> dict[int, Value]:
    return {axis: start.item() for axis, start in enumerate(starts)}


def dynamic_slice(out: Builder, op: Op, table: Memory, *starts: np.ndarray) -> np.ndarray:
    slices = _Slices(out, op.inputs[0].shape, op.params["slice_sizes"], table.at)
    return slices.window(_starts(starts))[0]


def gather(out: Builder, op: Op, table: Memory, indices: np.ndarray) -> np.ndarray:
    mode = op.params["mode"]
    if mode not in (_MODES.FILL_OR_DROP, _MODES.CLIP, _MODES.PROMISE_IN_BOUNDS):
        raise Unsupported(f"a lookup in the mode {mode}")
    slices = _Slices(out, op.inputs[0].shape, op.params["slice_sizes"], table.at)
    filler = op.params["fill_value"] if mode == _MODES.FILL_OR_DROP else None
    return slices.gathered(op.params["dimension_numbers"], indices, op.outputs[0].shape, filler)


def updates_of(out: Builder, op: Op, *operands: np.ndarray) -> list[tuple[Value, Value]]:
    """The positions and values that a scatter or a ``dynamic_update_slice`` writes.

    They are where the matching gather would read. One that is dropped goes just past the end.
    """
    shape = op.inputs[0].shape
    if op.name == "dynamic_update_slice":
        values, *starts = operands
        positions = _Slices(out, shape, values.shape, operator.add).window(_starts(starts))[0]
        return list(zip(positions.flat, values.flat))
    (indices, values), numbers = operands, op.params["dimension_numbers"]
    lengths = iter(values.shape[axis] for axis in numbers.update_window_dims)
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    sizes = [1 if axis in single else next(lengths) for axis in range(len(shape))]
    as_a_gather = lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    dropped = None if op.params["mode"] == _MODES.CLIP else math.prod(shape)
    positions = _Slices(out, shape, sizes, operator.add).gathered(
        as_a_gather, indices, values.shape, dropped
    )
    return list(zip(positions.flat, values.flat))
