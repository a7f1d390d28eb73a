"""The sums over samples of ``weight * d(log weight)``, for each power of the weight.

Each lane keeps its own sums, which join the worker's state in memory now and then: in registers
for scalars and small arrays, and on the stack for large arrays and the matrices of products.
The derivatives by a looked-up entry are handed on at once.
"""

import collections
from collections.abc import Callable, Mapping

import numpy as np

from ...trace import graph
from ...trace.staging import Gradients, StagedModel
from ...trace.table_uses import LARGEST_SMALL, TableUse
from ..ir import Pointer, Type, Unsupported, Value, select
from ..ir.arrays import Array, StackMemory, place_of
from ..ir.simd import Simd, Tile
from ..lowering import rolled
from ..lowering.program import offsets
from ..lowering.small_arrays import as_matrices
from ..lowering.translate import LARGEST_UNROLLED

_SUMS_IN_A_STEP = 8

Results = Mapping[graph.Var, Array]
Targets = Callable[[int], Pointer]
"""For each moment, the gradient in the state."""
Scatter = Callable[[Value, list[tuple[int, int, Value]]], None]
"""Takes each lane's position, and terms that each have a moment and the entry at position zero."""


def times(factor: Value, gradient: Value) -> Value:
    """A product that is zero with its factor: the gradient of no weight may be anything."""
    return factor * select(factor.eq(0), 0, gradient)


def _matrices(use: TableUse) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat positions in the table, the result and the partner, as the gradient's product needs."""
    positions = (np.arange(value.size).reshape(value.shape) for value in use.op.inputs)
    left, right = as_matrices(*positions, use.op.params["dimension_numbers"])  # type: ignore[call-arg]
    result = np.arange(use.op.outputs[0].size).reshape(len(left), left.shape[1], -1)
    if use.operand == 0:
        return left, result, right.swapaxes(1, 2)
    return right.swapaxes(1, 2), result.swapaxes(1, 2), left


class GradientSums:
    def __init__(self, model: StagedModel, found: Gradients, moments: int, simd: Simd) -> None:
        self._found, self._moments, self._simd = found, moments, simd
        self._uses, self._starts = model.table_uses, offsets(model.differentiable)
        # Where the sum of each distinct derivative goes. Many are the same, and many are zero.
        self._small = collections.defaultdict[tuple[graph.Var, int], list[int]](list)
        self._large: list[graph.Var] = []
        entries = []
        for value, gradient in zip(model.direct, found.direct):
            if value.size > LARGEST_SMALL:
                self._large.append(gradient)
                entries.append(self._starts[value] + np.arange(value.size))
            elif gradient.constant is None or np.any(gradient.constant):
                for element in range(value.size):
                    self._small[gradient, element].append(self._starts[value] + element)
        entries += [
            self._starts[x.table] + _matrices(x)[0].ravel() for x in self._uses if not x.is_lookup
        ]
        self._entries = np.concatenate([np.zeros(0, int), *entries])
        """Where each of the sums on the stack goes."""
        vector = Type(simd.dtype, simd.lanes)
        self._registers = [[simd.out.variable(vector) for _ in self._small] for _ in range(moments)]
        self._on_stack = [simd.out.variable(vector, len(self._entries)) for _ in range(moments)]

    def _each_sum(self, moment: int, change: Callable[[Pointer], None]) -> None:
        for register in self._registers[moment]:
            change(register)
        if len(self._entries):
            with self._simd.out.loop(len(self._entries)) as index:
                change(self._on_stack[moment] + index * self._simd.lanes)

    def clear(self) -> None:
        for moment in range(self._moments):
            self._each_sum(moment, lambda place: place.store(0))

    def rescale(self, moment: int, factor: Value) -> None:
        self._each_sum(moment, lambda place: place.store(times(factor, place.load())))

    def flush(self, targets: Targets, factor: Value | None = None) -> None:
        """Add up the lanes' sums, and add them to the state."""
        simd = self._simd

        def total_of(sums: Pointer) -> Value:
            return simd.total(sums.load()) if factor is None else factor * simd.total(sums.load())

        for moment, registers in enumerate(self._registers):
            totals = list(map(total_of, registers))
            with simd.once():
                for entries, total in zip(self._small.values(), totals):
                    for entry in entries:
                        (targets(moment) + entry).add(total)
            if len(self._entries):
                with simd.out.loop(len(self._entries)) as index:
                    total = total_of(self._on_stack[moment] + index * simd.lanes)
                    with simd.once():
                        (targets(moment) + place_of(self._entries, index)).add(total)

    def add(self, tile: Tile, results: Results, weights: StackMemory, scatter: Scatter) -> None:
        """``weights`` is zero past the strip's end."""
        self._add_small(tile, results, weights)
        first = 0
        for gradient in self._large:
            with rolled.each_element(tile, gradient.size) as index:
                terms = self._terms(weights.load(), rolled.load(results[gradient], index))
                for sums, term in zip(self._on_stack, terms):
                    (sums + (first + index) * tile.lanes).add(term)
            first += gradient.size
        for use, at_use, partner in zip(self._uses, self._found.at_uses, self._found.partners):
            arrays = results[at_use], results[partner]
            if use.is_lookup:
                self._add_lookup(tile, use, *arrays, weights, scatter)
            else:
                self._add_product(tile, use, *arrays, weights, first)
                first += use.table.size

    def _terms(self, weight: Value, gradient: Value) -> list[Value]:
        """A derivative times each power of its weight, and zero without weight whatever it is."""
        masked = select(weight.ne(0), gradient.astype(self._simd.dtype), 0)
        return [power * masked for power in (weight, weight * weight)[: self._moments]]

    def _add_small(self, tile: Tile, results: Results, weights: StackMemory) -> None:
        sums, step = list(zip(self._small, *self._registers)), _SUMS_IN_A_STEP // self._moments
        for first in range(0, len(sums), step):
            with tile.step():
                weight = weights.load()
                for (gradient, element), *registers in sums[first : first + step]:
                    terms = self._terms(weight, results[gradient].element(element))
                    for register, term in zip(registers, terms):
                        register.add(term)

    def _add_lookup(
        self,
        tile: Tile,
        use: TableUse,
        gradient: Array,
        positions: Array,
        weights: StackMemory,
        scatter: Scatter,
    ) -> None:
        if gradient.places.size > LARGEST_UNROLLED:
            raise Unsupported(f"a lookup of over {LARGEST_UNROLLED} numbers")
        remaining = iter(range(gradient.places.size))
        for index in range(positions.places.size):
            with tile.step():
                position, weight = positions.element(index), weights.load()
                if use.op.name == "gather":
                    # One that is outside the table is at -1, and adds zero to the first entry.
                    position, weight = (select(position >= 0, x, 0) for x in (position, weight))
                additions = [
                    (moment, self._starts[use.table] + offset, term)
                    for offset in use.offsets
                    for moment, term in enumerate(
                        self._terms(weight, gradient.element(next(remaining)))
                    )
                ]
                scatter(position, additions)

    def _add_product(
        self,
        tile: Tile,
        use: TableUse,
        gradient: Array,
        partner: Array,
        weights: StackMemory,
        first: int,
    ) -> None:
        """Over a tile, the samples' outer products add up to one matrix product."""
        _, of_result, of_partner = _matrices(use)

        def weighted(array: Array, power: int, places: np.ndarray) -> Array:
            source: Array = (
                array if isinstance(array.memory, StackMemory) else rolled.copied(tile, array)
            )
            memory = StackMemory.new(tile, tile.dtype, array.places.size)
            with tile.out.loop(array.places.size) as index:
                weight = weights.load_whole()
                value = source.memory.load_whole(place_of(source.places, index))  # type: ignore[attr-defined]
                value = select(weight.ne(0), value.astype(tile.dtype), 0)
                memory.store_whole(index, value * [1, weight, weight * weight][power])
            return Array(memory, places)

        masked = weighted(partner, 0, of_partner)
        for moment, sums in enumerate(self._on_stack):

            def add(index: Value, product: Value, sums: Pointer = sums) -> None:
                (sums + (first + index) * tile.lanes).add(product.folded(tile.lanes))

            rolled.multiply(tile, weighted(gradient, moment + 1, of_result), masked, add)
