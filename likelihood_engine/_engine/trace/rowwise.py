"""A function of whole arrays, turned into a function of one row.

Going backwards from the result, each operation says which axis of its operands the row lies along.
That ends at an array of data, which becomes a column, or at one that depends on the parameters,
which is then computed whole and looked up. A row keeps its axis, with a length of one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .function import FrozenFunction, acts_on_no_axis, like
from .graph import Depends, Op, Var, content_hash, evaluate, schedule

INDEX = "row"
Axes = Sequence[int | None]
"""For each operand, the axis of the rows, or None if every row needs all of it."""
Along = tuple[Var, int]


class Step(NamedTuple):
    axes: Axes
    run: Callable[..., list[Any]]


class NotByRow(ValueError):
    """It says why."""


class Rowwise:
    """One row of ``result``, along that axis. ``given`` says which inputs come as a row already."""

    def __init__(
        self, result: Var, axis: int, given: Mapping[Var, int | None] | None = None
    ) -> None:
        self._result, self._steps = (result, axis), list[tuple[Op, int, Step]]()
        wanted: dict[Var, set[int]] = {result: {axis}}
        whole = list[Var]()
        for op in reversed(schedule([result])):
            # Work on data alone is done once, on the whole table. Only a repetition is not stored.
            is_stored = (
                given is None and op.depends == Depends.NOTHING and op.name != "broadcast_in_dim"
            )
            for own in sorted(wanted.get(op.outputs[0], ())) if len(op.outputs) == 1 else ():
                if not is_stored and (step := _step(op, own)):
                    wanted[op.outputs[0]].remove(own)
                    self._steps.insert(0, (op, own, step))
                    for value, its in zip(op.inputs, step.axes):
                        whole += [value] * (its is None)
                        wanted.setdefault(value, set()).update([] if its is None else [its])
        self.ends: list[Along] = [(value, own) for value in wanted for own in sorted(wanted[value])]
        self.whole = list(dict.fromkeys(whole))
        if given is not None and not self._needs_only(given):
            raise NotByRow("a function with a derivative of its own mixes the rows")

    def _needs_only(self, given: Mapping[Var, int | None]) -> bool:
        behind = {*self.whole, *(x for op in schedule(self.whole) for x in op.inputs)}
        return all(given.get(x) == own for x, own in self.ends) and all(
            given.get(x) is None for x in behind
        )

    def __call__(self, known: Mapping[Var, Any], rows: Mapping[Along, Any]) -> Any:
        """``known`` gives the ``whole`` values, and ``rows`` has one of each of the ``ends``."""
        arrays: dict[Any, Any] = {
            (x, None): y for x, y in zip(self.whole, evaluate(self.whole, known))
        }
        arrays |= rows
        for op, axis, step in self._steps:
            (arrays[op.outputs[0], axis],) = step.run(*map(arrays.get, zip(op.inputs, step.axes)))
        return arrays[self._result]


def by_row(
    inputs: Sequence[Var], terms: Var, observed: Var
) -> tuple[Callable[[Sequence[Any], Any], Any], dict[str, np.ndarray]]:
    """A function of the inputs and one row that gives its share of ``sum(terms)``, and the table.

    The rows lie along the longest axis. A column is named by its content, or is ``observed``.
    """
    if terms.size < 2:
        raise NotByRow("it has only one term")
    count = max(terms.shape)
    plan = Rowwise(terms, terms.shape.index(count))
    tables = [value for value, _ in plan.ends if value.depends != Depends.NOTHING]
    behind = schedule([*tables, *(x for x in plan.whole if x.depends != Depends.NOTHING)])
    used = [x for op in behind if op.depends != Depends.NOTHING for x in op.inputs]
    if (
        any(count in x.shape and x.depends == Depends.NOTHING and _is_data(x) for x in used)
        and tables
    ):
        raise NotByRow("its terms depend on other rows' data")
    constants = [x for x in [*plan.whole, *used, *dict(plan.ends)] if x.depends == Depends.NOTHING]
    fixed = dict(zip(constants, map(np.asarray, evaluate(constants, {}))))
    names, table = {}, {INDEX: np.arange(count)} if tables or not plan.ends else {}
    for value, axis in (end for end in plan.ends if end[0] in fixed):
        if not np.isfinite(column := np.moveaxis(fixed[value], axis, 0)).all():
            raise NotByRow("its data are not all finite")
        names[value, axis] = (
            "observed" if value is observed else f"{content_hash(column)[-12:]} {column.shape[1:]}"
        )
        # With the row's own axis in place, the loop reads the column itself and needs no copy.
        table[names[value, axis]] = (
            column if value is observed else np.expand_dims(column, axis + 1)
        )
    kept = {x: fixed[x] for x in [*plan.whole, *used] if x in fixed}

    def term(arrays: Sequence[Any], row: Any) -> Any:
        known, rows = kept | dict(zip(inputs, arrays)), {}
        for value, axis in plan.ends:
            own = row[names[value, axis]] if (value, axis) in names else None
            if own is None:
                own = jnp.moveaxis(evaluate([value], known)[0], axis, 0)[row[INDEX]]
            rows[value, axis] = own.astype(value.dtype).reshape(_one_row(value.shape, axis))
        return jnp.sum(plan(known, rows))

    return term, table


def _is_data(value: Var) -> bool:
    """As against one number that is repeated."""
    behind = [value, *(x for op in schedule([value]) for x in op.inputs)]
    return any(x.constant is not None and x.size > 1 for x in behind)


def _one_row(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _step(op: Op, axis: int) -> Step | None:
    """None if the operation is not known to treat each row alone."""
    params, shape, first = op.params, op.outputs[0].shape, op.inputs[0].shape if op.inputs else ()
    alike = [axis if len(x.shape) == len(shape) and x.shape[axis] > 1 else None for x in op.inputs]

    def step(axes: Axes, **changes: Any) -> Step:
        return Step(axes, lambda *arrays: op.operation.run(*arrays, **changes))

    def without(dropped: Sequence[int], rank: int) -> list[int]:
        return [x for x in range(rank) if x not in dropped]

    match op.name:
        case "custom_jvp_call":
            return _with_its_rule(op, axis, alike)
        case "broadcast_in_dim":
            spread = params["broadcast_dimensions"]
            is_own = axis in spread and first[spread.index(axis)] > 1
            return step([spread.index(axis) if is_own else None], shape=_one_row(shape, axis))
        case "reshape" if params["dimensions"] is None:
            before = math.prod(shape[:axis])
            own = [
                i for i, n in enumerate(first) if (n, math.prod(first[:i])) == (shape[axis], before)
            ]
            return step(own[:1], new_sizes=_one_row(shape, axis)) if own else None
        case "transpose":
            return step([params["permutation"][axis]])
        case "squeeze":
            return step([without(params["dimensions"], len(first))[axis]])
        case name if name.startswith(("reduce_", "argm")) and "axes" in params:
            return step([without(params["axes"], len(first))[axis]])
        case name if name.startswith("cum") and params["axis"] != axis:
            return step([axis])
        case "concatenate" if params["dimension"] != axis:
            return step(alike)
        case "stack" if params["axis"] != axis:
            return step([axis - (params["axis"] < axis)] * len(op.inputs))
        case "slice" if first[axis] == shape[axis]:
            return step([axis], limit_indices=_one_row(params["limit_indices"], axis))
        case "pad" if not any(params["padding_config"][axis]):
            return step([axis, None])
        case "triangular_solve" if axis != len(shape) - 1 - params["left_side"]:
            return step([axis if axis < len(shape) - 2 else None, axis])
        case "dot_general":
            summed, batched = params["dimension_numbers"]
            free = (without([*x, *y], len(z.shape)) for x, y, z in zip(summed, batched, op.inputs))
            left, right = free
            return step(
                [*zip(*batched), *((x, None) for x in left), *((None, x) for x in right)][axis]
            )
        case "gather":
            return _of_a_gather(op, axis, step)
        case name if name != "cholesky" and acts_on_no_axis(op) and op.inputs:
            return step(alike) if all(len(x.shape) in (0, len(shape)) for x in op.inputs) else None
    return None


def _of_a_gather(op: Op, axis: int, step: Callable[..., Step]) -> Step | None:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    if axis in numbers.offset_dims:  # The rows are the table's, and each takes the same entries.
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        own = [x for x in range(len(sizes)) if x not in dropped][numbers.offset_dims.index(axis)]
        is_whole = sizes[own] == op.inputs[0].shape[own] and own not in numbers.start_index_map
        return step([own, None], slice_sizes=_one_row(sizes, own)) if is_whole else None
    own = axis - sum(x < axis for x in numbers.offset_dims)
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    return step([paired.get(own), own])


def _with_its_rule(op: Op, axis: int, axes: Axes) -> Step | None:
    """The function and its derivative rule, each for one row."""
    varied = [index for index, value in enumerate(op.inputs) if value.differentiable]

    def tangent(*arrays: Any) -> Any:
        def partial(*own: Any) -> Any:
            return op(*(dict(enumerate(arrays[: len(axes)])) | dict(zip(varied, own))).values())[0]

        return jax.jvp(partial, [arrays[x] for x in varied], list(arrays[len(axes) :]))[1]

    def for_a_row(function: Callable[..., Any], operands: Sequence[int]) -> Callable[..., Any]:
        # Inputs without a derivative make the freezer write the function out.
        whole = FrozenFunction(function, [like(op.inputs[x], Depends.PARAMS) for x in operands])
        given = dict(zip(whole.inputs, (axes[x] for x in operands)))
        plan = Rowwise(whole.outputs[0], axis, given)
        return lambda *x: plan(dict(zip(given, x)), dict(zip(given.items(), x)))  # type: ignore[arg-type]

    try:
        every = list(range(len(axes)))
        function, rule = jax.custom_jvp(for_a_row(op, every)), for_a_row(tangent, every + varied)
    except NotByRow:
        return None
    function.defjvp(lambda x, dx: (function(*x), rule(*x, *(dx[index] for index in varied))))
    return Step(axes, lambda *arrays: [function(*arrays)])
