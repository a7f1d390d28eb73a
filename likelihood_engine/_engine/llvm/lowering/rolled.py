"""Work on large arrays of one sample, as loops over their elements.

The code then does not grow with the arrays. Sums and products take a whole tile at once, which
gives the processor several independent sums to work on.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..ir import Type, Value
from ..ir.arrays import Array, SampleMemory, StackMemory, place_of, strides_of
from ..ir.simd import Tile


def new_array(
    tile: Tile, dtype: np.dtype, shape: tuple[int, ...], spare: int = 0
) -> tuple[StackMemory, Array]:
    memory = StackMemory.new(tile, dtype, int(np.prod(shape)) + spare)
    return memory, Array.whole(memory, shape)


@contextlib.contextmanager
def each_element(tile: Tile, count: int) -> Iterator[Value]:
    with tile.out.loop(count) as counter, tile.step():
        yield counter


def load(array: Array, counter: Value) -> Value:
    return array.memory.load(place_of(array.places, counter))


def copy(tile: Tile, source: Array, target: StackMemory, places: np.ndarray | None = None) -> None:
    """To those places of the target, or to its first ones."""
    if source.places.size:
        with each_element(tile, source.places.size) as counter:
            target.store(
                counter if places is None else place_of(places, counter), load(source, counter)
            )


def copied(tile: Tile, source: Array) -> Array:
    memory, array = new_array(tile, source.memory.dtype, source.places.shape)
    copy(tile, source, memory)
    return array


class _Strided:
    """An array whose elements a nest of loops can reach, for a whole tile at once."""

    def __init__(self, tile: Tile, array: Array) -> None:
        if isinstance(array.memory, SampleMemory) or strides_of(array.places) is None:
            array = copied(tile, array)
        self._memory: Any = array.memory
        self._first, self._strides = int(array.places.flat[0]), strides_of(array.places) or []

    def load(self, *counters: Value) -> Value:
        return self._memory.load_whole(
            sum(x * n for x, n in zip(counters, self._strides)) + self._first
        )


def reduce(tile: Tile, runs: Array, combine: Callable[[Value, Value], Value]) -> StackMemory:
    """Combine each row of a matrix."""
    out, (count, length), source = tile.out, runs.places.shape, _Strided(tile, runs)
    result = StackMemory.new(tile, runs.memory.dtype, count)
    with out.loop(count) as run:
        result.store_whole(run, source.load(run))
        with out.loop(length, start=1) as place:
            result.store_whole(run, combine(result.load_whole(run), source.load(run, place)))
    return result


def multiply(tile: Tile, left: Array, right: Array, take: Callable[[Value, Value], None]) -> None:
    """``(batch, m, k)`` times ``(batch, k, n)``. ``take`` gets each flat index and entry."""
    out, (batch, rows, length), columns = tile.out, left.places.shape, right.places.shape[2]
    first, second = _Strided(tile, left), _Strided(tile, right)
    total = out.variable(Type(left.memory.dtype, tile.span))
    with out.loop(batch) as b, out.loop(rows) as m, out.loop(columns) as n:
        total.store(first.load(b, m) * second.load(b, 0 * n, n))
        if length > 1:
            with out.loop(length, start=1) as k:
                total.add(first.load(b, m, k) * second.load(b, k, n))
        take((b * rows + m) * columns + n, total.load())
