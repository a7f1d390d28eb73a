"""Arrays of one sample that lie in memory, and so can be indexed while the loop runs.

Reshaping, slicing or broadcasting such an array moves nothing. It only changes ``Array.places``,
which says where in the memory each element is.
"""

import dataclasses
import hashlib
from typing import NamedTuple, Protocol, Self

import numpy as np

from .simd import Tile
from .values import BOOL, I32, I64, Builder, Pointer, Type, Value, vector

Index = Value | int


class Memory(Protocol):
    @property
    def dtype(self) -> np.dtype: ...

    def load(self, element: Index) -> Value:
        """For the samples in hand. It is a scalar if they all share it."""

    def at(self, positions: Value, offset: int = 0) -> Value:
        """The same, at positions that may differ from lane to lane."""

    def moved(self, elements: Index) -> Self:
        """The memory from that element on."""


@dataclasses.dataclass(frozen=True)
class SharedMemory:
    """Numbers that all of a strip's samples share. They may be held in a wider type."""

    start: Pointer
    dtype: np.dtype

    @classmethod
    def of_words(cls, words: Pointer, dtype: np.dtype) -> "SharedMemory":
        """Where every number takes one word of the main precision."""
        word = words.type.dtype
        return cls(words.to(word if dtype.kind == "f" else np.dtype(f"i{word.itemsize}")), dtype)

    @classmethod
    def of_constants(cls, out: Builder, numbers: np.ndarray) -> "SharedMemory":
        held = np.ravel(numbers).astype(held_as(numbers.dtype))
        name = f"constants_{held.dtype}_{hashlib.sha256(held.tobytes()).hexdigest()[:16]}"
        return cls(out.table(name, held), numbers.dtype)

    def load(self, element: Index) -> Value:
        return (self.start + element).load().astype(self.dtype)

    load_whole = load

    def at(self, positions: Value, offset: int = 0) -> Value:
        return (self.start + offset).gather(positions).astype(self.dtype)

    def moved(self, elements: Index) -> Self:
        return dataclasses.replace(self, start=self.start + elements)


@dataclasses.dataclass(frozen=True)
class SampleMemory:
    """A strip of placed samples, where each element has ``width`` values side by side."""

    tile: Tile
    start: Pointer
    dtype: np.dtype
    width: int

    def _in_hand(self, element: Index) -> Pointer:
        return self.start + element * self.width + self.tile.column

    def load(self, element: Index) -> Value:
        place = self._in_hand(element).to(self.start.type.dtype, self.tile.lanes)
        return place.load().astype(self.dtype)

    def at(self, positions: Value, offset: int = 0) -> Value:
        first, wide = self._in_hand(offset), positions.astype(I64)
        places = [first + lane + wide.lane(lane) * self.width for lane in range(self.tile.lanes)]
        return vector([place.load() for place in places]).astype(self.dtype)

    def moved(self, elements: Index) -> Self:
        return dataclasses.replace(self, start=self.start + elements * self.width)


@dataclasses.dataclass(frozen=True)
class StackMemory:
    """Room on the stack, where each element has its values for a whole tile side by side."""

    tile: Tile
    start: Pointer
    dtype: np.dtype

    @classmethod
    def new(cls, tile: Tile, dtype: np.dtype, count: int = 1) -> "StackMemory":
        # A condition is kept as wide as the values that it will select.
        held = np.dtype(f"i{tile.dtype.itemsize}") if dtype == BOOL else dtype
        room = tile.out.variable(Type(held, tile.lanes), max(count, 1) * tile.span // tile.lanes)
        return cls(tile, room, dtype)

    def _in_hand(self, element: Index) -> Pointer:
        return self.start + element * self.tile.span + self.tile.offset

    def _whole(self, element: Index) -> Pointer:
        return (self.start + element * self.tile.span).to(self.start.type.dtype, self.tile.span)

    def _read(self, held: Value) -> Value:
        return held < 0 if self.dtype == BOOL else held

    def _held(self, value: Value) -> Value:
        return -value.astype(self.start.type.dtype) if self.dtype == BOOL else value

    def load(self, element: Index = 0) -> Value:
        return self._read(self._in_hand(element).load())

    def store(self, element: Index, value: Value) -> None:
        self._in_hand(element).store(self._held(value))

    def load_whole(self, element: Index = 0) -> Value:
        """For all of the tile at once, outside a step. Lanes past the strip's end hold anything."""
        return self._read(self._whole(element).load())

    def store_whole(self, element: Index, value: Value) -> None:
        self._whole(element).store(self._held(value))

    def _by_lane(self, positions: Value, offset: int) -> list[Pointer]:
        first, wide = self._in_hand(offset).to(self.start.type.dtype), positions.astype(I64)
        return [first + lane + wide.lane(lane) * self.tile.span for lane in range(self.tile.lanes)]

    def at(self, positions: Value, offset: int = 0) -> Value:
        if positions.lanes == 1:
            return self.load(positions.astype(I64) + offset)
        return self._read(vector([place.load() for place in self._by_lane(positions, offset)]))

    def put(self, positions: Value, value: Value) -> None:
        if positions.lanes == 1:
            return self.store(positions.astype(I64), value)
        held = self._held(value)
        for lane, place in enumerate(self._by_lane(positions, 0)):
            place.store(held.lane(lane))

    def moved(self, elements: Index) -> Self:
        return dataclasses.replace(self, start=self.start + elements * self.tile.span)


class Array(NamedTuple):
    memory: Memory
    places: np.ndarray
    """In the array's own shape."""

    @classmethod
    def whole(cls, memory: Memory, shape: tuple[int, ...]) -> "Array":
        return cls(memory, np.arange(np.prod(shape, dtype=int)).reshape(shape))

    def element(self, flat_index: int = 0) -> Value:
        return self.memory.load(int(self.places.flat[flat_index]))

    def elements(self) -> np.ndarray:
        values = [self.element(index) for index in range(self.places.size)]
        return np.array(values, object).reshape(self.places.shape)

    def in_order(self) -> Memory | None:
        """Memory that has the elements one after another, if they are."""
        flat = self.places.ravel()
        return self.memory.moved(int(flat[0])) if flat.size and (np.diff(flat) == 1).all() else None


def held_as(dtype: np.dtype) -> np.dtype:
    """How XLA holds such numbers in memory."""
    return np.dtype(np.uint8) if dtype == BOOL else dtype


def strides_of(places: np.ndarray) -> list[int] | None:
    """The step along each axis, if the places rise evenly along all of them."""
    steps = [np.diff(places, axis=axis) for axis in range(places.ndim)]
    if any(x.size and np.ptp(x) for x in steps):
        return None
    return [int(x.flat[0]) if x.size else 0 for x in steps]


def place_of(places: np.ndarray, counter: Value) -> Value:
    """``places.flat[counter]``."""
    flat = places.ravel()
    if (stride := strides_of(flat)) is not None:
        return counter * stride[0] + int(flat[0])
    return SharedMemory.of_constants(counter.out, flat.astype(I32)).load(counter).astype(I64)
