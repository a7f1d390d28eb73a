"""A graph of one sample's work, cut into steps that each go over a whole tile.

Work on scalars and small arrays is written out element by element, and gathered into steps of a
set cost. Work on larger arrays becomes a loop over their elements, which neighbouring operations
share. A value is stored only if something outside its step or loop needs it.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from ...trace.control_flow import scan_operands
from ...trace.function import like
from ...trace.graph import Depends, Op, Var
from ...trace.table_uses import LARGEST_SMALL
from .. import ir
from ..ir.arrays import Array, SharedMemory, StackMemory
from ..ir.simd import Simd, Tile
from . import rolled
from .allocator import StackAllocator
from .lookups import updates_of
from .ordering import by_critical_path, depth_first, latency
from .rules import RULES, counts_of
from .small_arrays import as_matrices
from .translate import LARGEST_UNROLLED, cost, flatten, require_short, translate

_UPDATES = ("dynamic_update_slice", "scatter", "scatter-add")
OWN_STEPS = {*_UPDATES, "scan", "while"}
"""The primitives that are written here, and not in ``RULES``."""
_LARGEST_SMALL_PRODUCT = 64


def write_steps(
    simd: Simd, tile: Tile, outputs: Sequence[Var], inputs: Mapping[Var, Array]
) -> list[Array]:
    return _Steps(simd, tile, outputs, inputs).write()


class _Steps:
    def __init__(
        self, simd: Simd, tile: Tile, outputs: Sequence[Var], inputs: Mapping[Var, Array]
    ) -> None:
        self._simd, self._tile, self._outputs, self._known = simd, tile, outputs, dict(inputs)
        self._ops = depth_first(outputs, inputs)
        if simd.longest_chain < math.inf:
            self._ops = by_critical_path(self._ops)
        self._users = collections.defaultdict[Var, set[Any]](set)
        for user, values in [(None, outputs), *((op, op.inputs) for op in self._ops)]:
            for value in values:
                self._users[value].add(user)
        # The ops that wait for their step and for their loop. Neither depends on the other.
        self._small: dict[Op, int] = {}
        self._large: dict[Op, None] = {}
        # For each op of a step, the latency from the step's start to its results.
        self._chains: dict[Op, int] = {}
        self._scalars: dict[Var, Any] = {}
        self._allocator = StackAllocator(tile, self._users)

    def write(self) -> list[Array]:
        for op in self._ops:
            self._add(op)
            require_short(self._tile.out)
        self._end_loop()
        self._end_step([x for x in self._outputs if x not in self._known])
        return [self._known[value] for value in self._outputs]

    def _add(self, op: Op) -> None:
        rule, results = RULES.get(op.name), None
        is_large = max(value.size for value in (*op.inputs, *op.outputs)) > LARGEST_SMALL
        if op.name in OWN_STEPS:
            write = self._update if op.name in _UPDATES else getattr(self, f"_{op.name}")
            results = write(op)
        elif rule is None:
            raise ir.Unsupported(op.name)
        elif is_large and rule.of_elements:
            return self._add_to_loop(op)
        elif is_large and rule.only_moves and not self._moves_scalars(op):
            results = self._rearranged(op)
        elif is_large and op.name == "iota":
            results = [self._constant(counts_of(op))]
        elif is_large and rule.combine and op.inputs[0].size:
            results = [self._reduced(op, rule.combine)]
        elif op.name == "dot_general":
            results = self._product(op)
        if results is None:
            return self._add_to_step(op)
        self._known.update(zip(op.outputs, results))

    def _constant(self, numbers: np.ndarray) -> Array:
        return Array.whole(SharedMemory.of_constants(self._tile.out, numbers), numbers.shape)

    def _array(self, value: Var) -> Array:
        """The value in memory, once whatever it waits for has been written."""
        if value.op in self._large:
            self._end_loop()
        if value.constant is not None and value not in self._known:
            return self._constant(value.constant)
        if value not in self._known:
            self._end_step([value])
        return self._known[value]

    def _add_to_step(self, op: Op) -> None:
        if any(value.op in self._large for value in op.inputs):
            self._end_loop()
        if RULES[op.name].looks_up:
            if not op.inputs[0].size:
                raise ir.Unsupported("a lookup in an empty array")
            table = self._array(op.inputs[0])
            self._known[op.inputs[0]] = (
                table if table.in_order() else rolled.copied(self._tile, table)
            )
        if self._is_shared(op):
            # It is written once, on scalars and outside any step. LLVM moves it out of the loops.
            known = {
                x: self._known.get(x) or self._scalars[x]
                for x in op.inputs
                if x.constant is None or x in self._known
            }
            self._scalars.update(zip(op.outputs, translate(self._tile.out, op.outputs, known)))
        else:
            is_full = sum(self._small.values()) >= self._simd.step_cost
            if is_full or self._chain_before(op) >= self._simd.longest_chain:
                self._end_step()
            self._chains[op] = self._chain_before(op) + latency(op)
            self._small[op] = cost(op)

    def _chain_before(self, op: Op) -> int:
        """How long it would wait for other ops of the present step."""
        return max((self._chains[x.op] for x in op.inputs if x.op in self._small), default=0)

    def _is_shared(self, op: Op) -> bool:
        def is_shared(value: Var) -> bool:
            if value in self._known:
                return isinstance(self._known[value].memory, SharedMemory)
            return value in self._scalars or value.constant is not None

        return all(map(is_shared, op.inputs))

    def _moves_scalars(self, op: Op) -> bool:
        """In an array on the stack they would no longer be known to be the same for all samples."""
        fits = max(value.size for value in (*op.inputs, *op.outputs)) <= LARGEST_UNROLLED
        return fits and self._is_shared(op) and any(x in self._scalars for x in op.inputs)

    def _needed_outside(self, ops: Mapping[Op, Any]) -> list[Var]:
        return [x for op in ops for x in op.outputs if not self._users[x] <= ops.keys()]

    def _end_step(self, also: Sequence[Var] = ()) -> None:
        ops, self._small = self._small, {}
        wanted = list(dict.fromkeys([*self._needed_outside(ops), *also]))
        if not wanted:
            return
        with self._tile.step():
            results = translate(self._tile.out, wanted, self._scalars | self._known)
            for value, elements in zip(wanted, results):
                memory = self._allocator.take(value)
                self._known[value] = Array.whole(memory, value.shape)
                for place, element in enumerate(elements.flat):
                    memory.store(place, element)
        self._allocator.release_after(ops)

    def _add_to_loop(self, op: Op) -> None:
        shapes = {other.outputs[0].shape for other in self._large}
        is_full = sum(RULES[other.name].cost for other in self._large) >= self._simd.step_cost
        if is_full or shapes - {op.outputs[0].shape}:
            self._end_loop()
        for value in op.inputs:
            is_a_scalar = not value.shape and (value.constant is not None or value in self._scalars)
            if value.op not in self._large and not is_a_scalar:
                self._known[value] = self._array(value)
        self._large[op] = None

    def _end_loop(self) -> None:
        ops, self._large = self._large, {}
        if not ops:
            return
        shape = next(iter(ops)).outputs[0].shape
        out = self._tile.out
        elements = dict[Var, ir.Value]()

        def element(value: Var) -> ir.Value:
            if value.constant is not None and not value.shape:
                return out.constant(value.constant, value.dtype)
            if value in self._scalars and not value.shape:
                return self._scalars[value].item()
            if value not in elements:
                memory, places = self._known[value]
                elements[value] = rolled.load(
                    Array(memory, np.broadcast_to(places, shape)), counter
                )
            return elements[value]

        with rolled.each_element(self._tile, math.prod(shape)) as counter:
            for op in ops:
                function = RULES[op.name].of_elements(op)  # type: ignore[misc]
                elements[op.outputs[0]] = result = function(*map(element, op.inputs))
                if result.dtype != op.outputs[0].dtype:
                    raise ir.Unsupported(f"this kind of {op.name}")
            for value in self._needed_outside(ops):
                memory, self._known[value] = rolled.new_array(self._tile, value.dtype, shape)
                memory.store(counter, elements[value])

    def _rearranged(self, op: Op) -> list[Array]:
        """The rule moves the elements' numbers, which shows where each one goes."""
        sources = list(map(self._array, op.inputs))
        firsts = np.cumsum([0, *(value.size for value in op.inputs)])
        numbers = [
            first + np.arange(x.size).reshape(x.shape) for first, x in zip(firsts, op.inputs)
        ]
        moved = RULES[op.name].write(self._tile.out, op, *numbers)
        results = []
        for value, own in zip(op.outputs, moved if isinstance(moved, list) else [moved]):
            own = np.reshape(own, value.shape)
            origins = np.searchsorted(firsts, own, side="right") - 1
            parts = {
                origin: Array(
                    sources[origin].memory,
                    sources[origin].places.ravel()[own[origins == origin] - firsts[origin]],
                )
                for origin in np.unique(origins)
            }
            if len(parts) == 1:
                ((memory, places),) = parts.values()
                results.append(Array(memory, places.reshape(value.shape)))
                continue
            target, array = rolled.new_array(self._tile, value.dtype, value.shape)
            singles = {origin: part for origin, part in parts.items() if part.places.size == 1}
            with self._tile.step():
                for origin, part in singles.items():
                    target.store(int(np.argmax(origins == origin)), part.element())
            for origin in parts.keys() - singles.keys():
                rolled.copy(self._tile, parts[origin], target, np.flatnonzero(origins == origin))
            results.append(array)
        return results

    def _reduced(self, op: Op, combine: Any) -> Array:
        (memory, places), axes, (result,) = self._array(op.inputs[0]), op.params["axes"], op.outputs
        runs = np.moveaxis(places, axes, range(-len(axes), 0)).reshape(result.size, -1)
        return Array.whole(rolled.reduce(self._tile, Array(memory, runs), combine), result.shape)

    def _product(self, op: Op) -> list[Array] | None:
        numbers, (result,) = op.params["dimension_numbers"], op.outputs
        length = math.prod(op.inputs[0].shape[axis] for axis in numbers[0][0])
        if length * result.size <= _LARGEST_SMALL_PRODUCT:
            return None
        if {value.dtype for value in op.inputs} != {result.dtype} or result.dtype == ir.BOOL:
            raise ir.Unsupported("a product of mixed types, or of booleans")
        left, right = map(self._array, op.inputs)
        places = as_matrices(left.places, right.places, numbers)
        memory, array = rolled.new_array(self._tile, result.dtype, result.shape)
        factors = Array(left.memory, places[0]), Array(right.memory, places[1])
        rolled.multiply(self._tile, *factors, memory.store_whole)
        return [array]

    def _own_copy(self, value: Var, spare: int = 0) -> tuple[StackMemory, Array]:
        memory, array = rolled.new_array(self._tile, value.dtype, value.shape, spare)
        rolled.copy(self._tile, self._array(value), memory)
        return memory, array

    def _update(self, op: Op) -> list[Array]:
        memory, array = self._own_copy(op.inputs[0], spare=1)
        known = {value: self._array(value) for value in op.inputs[1:] if value.constant is None}
        with self._tile.step():
            operands = translate(self._tile.out, op.inputs[1:], known)
            for place, value in updates_of(self._tile.out, op, *operands):
                memory.put(place, memory.at(place) + value if op.name == "scatter-add" else value)
        return [array]

    def _run(self, closed: Any, arrays: list[Array]) -> list[Array]:
        """The body of a loop. What is in a table is shared by all samples, and stays a scalar."""
        inputs = [
            like(
                variable.aval,
                Depends.PARAMS if isinstance(x.memory, SharedMemory) else Depends.DATA,
            )
            for variable, x in zip(closed.jaxpr.invars, arrays, strict=True)
        ]
        body = flatten(core.jaxpr_as_fun(closed), inputs)
        return write_steps(self._simd, self._tile, body.outputs, dict(zip(body.inputs, arrays)))

    def _carry_on(self, carried: list[tuple[StackMemory, Array]], results: list[Array]) -> None:
        # A result may be another carried value as it was, which must not be overwritten first.
        old = [memory for memory, _ in carried]
        results = [
            rolled.copied(self._tile, x) if any(x.memory is m for m in old) else x for x in results
        ]
        for memory, result in zip(old, results):
            rolled.copy(self._tile, result, memory)

    def _scan(self, op: Op) -> list[Array]:
        closed, length = op.params["jaxpr"], op.params["length"]
        if (operands := scan_operands(op, op.inputs)) is None:
            raise ir.Unsupported("this kind of scan")
        fixed, carries = list(map(self._array, operands.fixed)), len(operands.carried)
        carried = list(map(self._own_copy, operands.carried))
        sequences = list(map(self._array, operands.scanned))
        sequences = [x if x.in_order() else rolled.copied(self._tile, x) for x in sequences]
        stacked = [rolled.new_array(self._tile, x.dtype, x.shape) for x in op.outputs[carries:]]
        with self._tile.out.loop(length) as turn:
            turn = length - 1 - turn if op.params["reverse"] else turn
            slices = [
                Array(x.memory.moved(turn * x.places[0].size), np.asarray(x.places[0]))
                for x in sequences
            ]
            results = self._run(closed, [*fixed, *(array for _, array in carried), *slices])
            for (memory, _), result in zip(stacked, results[carries:]):
                rolled.copy(self._tile, result, memory.moved(turn * result.places.size))
            self._carry_on(carried, results[:carries])
        return [array for _, array in carried + stacked]

    def _while(self, op: Op) -> list[Array]:
        """It goes on while any sample does. The others keep what they have."""
        tile, out, params = self._tile, self._tile.out, op.params
        first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        fixed = list(map(self._array, op.inputs[:last]))
        carried = list(map(self._own_copy, op.inputs[last:]))
        state = [array for _, array in carried]
        going = StackMemory.new(tile, ir.BOOL)
        goes_on = out.variable(ir.Type(ir.BOOL))

        def test() -> ir.Value:
            (condition,) = self._run(params["cond_jaxpr"], fixed[:first] + state)
            goes_on.store(False)
            with tile.step():
                going.store(0, condition.element())
                goes_on.store(goes_on.load() | going.load().any())
            return goes_on.load()

        if params["cond_jaxpr"].out_avals[0].shape:
            raise ir.Unsupported("a while_loop under vmap")
        with out.while_(test):
            results = [
                rolled.copied(tile, x)
                for x in self._run(params["body_jaxpr"], fixed[first:] + state)
            ]
            for (memory, _), result in zip(carried, results):
                with rolled.each_element(tile, result.places.size) as place:
                    memory.store(
                        place,
                        ir.select(going.load(), result.memory.load(place), memory.load(place)),
                    )
        return state
