"""A function of one sample as instructions on vectors of samples.

A small array is unrolled into a NumPy array of the names of its elements, so that reshaping it
costs nothing. A large one must be a table that is only looked up.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ..graph import Depends, Graph, Op, Value, schedule
from .elementwise import COMPOSITE, convert, instruction
from .ir import INDEX, Unsupported, Writer, scalar_type

LARGEST_UNROLLED = 64
_MOST_INSTRUCTIONS = 20_000


def _broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: np.ndarray, filler: np.ndarray, padding_config: Any) -> np.ndarray:
    if any(low < 0 or high < 0 or inner for low, high, inner in padding_config):
        raise Unsupported("pad")
    return np.pad(x, [sides[:2] for sides in padding_config], constant_values=filler.item())


_REARRANGING: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "optimization_barrier": lambda *xs: list(xs),
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    **dict.fromkeys(["copy", "stop_gradient"], lambda x: x),
}
_REDUCING = {f"reduce_{name}": name for name in ("max", "min", "and", "or")}
_REDUCING |= {"reduce_sum": "add", "reduce_prod": "mul"}
_COSTS = dict.fromkeys(["exp", "expm1", "log", "log1p", "logistic", "tanh", "pow"], 25)
_COSTS |= {"sin": 25, "cos": 25, "erf": 80, "erfc": 70}
_COSTS |= dict.fromkeys(["div", "sqrt", "rsqrt", "gather", "dynamic_slice"], 6)


@dataclasses.dataclass(frozen=True)
class Table:
    """An array that all samples share, in memory as words of the main precision."""

    base: str
    word: np.dtype


def elements(names: Any, shape: Any = ()) -> np.ndarray:
    return np.array(names, object).reshape(shape)


@functools.cache
def _traced(
    function: Callable[..., Any], tree: Any, dtypes: tuple[Any, ...], params: Any = ()
) -> tuple[list[Value], list[Value], Any]:
    """The inputs, the outputs and the outputs' tree of a function of scalars."""
    shapes = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])
    bound = functools.partial(function, **dict(params))
    closed, results = jax.make_jaxpr(bound, return_shape=True)(*shapes)
    inputs = [Value(variable.aval, Depends.DATA) for variable in closed.jaxpr.invars]
    outputs = Graph(keep_derivative_rules=False).inline(closed, inputs)
    return inputs, outputs, jax.tree.structure(results)


def cost(op: Op) -> int:
    """Roughly how many instructions an operation becomes."""
    if op.name in _REARRANGING:
        return 0
    return max(value.size for value in op.outputs) * _COSTS.get(op.name, 1)


class Translator:
    def __init__(self, out: Writer) -> None:
        self.out = out

    def run(self, outputs: Sequence[Value], inputs: dict[Value, Any]) -> list[np.ndarray]:
        known = dict(inputs)
        for op in schedule(outputs, inputs):
            if max(v.size for v in op.outputs) > LARGEST_UNROLLED:
                raise Unsupported("a large array for each sample")
            if len(self.out.lines) > _MOST_INSTRUCTIONS:
                raise Unsupported("too long a program")
            results = self._apply(op, known)
            for value, result in zip(
                op.outputs, results if isinstance(results, list) else [results]
            ):
                known[value] = elements(result, value.aval.shape)
        return [self._read(value, known) for value in outputs]

    def scalar(self, name: str, dtypes: Any, result: Any, *operands: str, **params: Any) -> str:
        """One elementwise primitive."""
        if name not in COMPOSITE:
            return instruction(self.out, name, dtypes, result, *operands)
        return self.call(COMPOSITE[name], dtypes, *operands, **params)

    def call(
        self, function: Callable[..., Any], dtypes: Any, *arguments: Any, **params: Any
    ) -> Any:
        """A JAX function of pytrees of scalars, given one dtype or that of each leaf."""
        names, tree = jax.tree.flatten(arguments)
        dtypes = [dtypes] * len(names) if isinstance(dtypes, np.dtype) else dtypes
        inputs, outputs, shape = _traced(function, tree, tuple(dtypes), tuple(params.items()))
        results = self.run(outputs, dict(zip(inputs, map(elements, names))))
        return jax.tree.unflatten(shape, [result.item() for result in results])

    def _read(self, value: Value, known: dict[Value, Any]) -> np.ndarray:
        shape, dtype, held = value.aval.shape, value.aval.dtype, known.get(value)
        if isinstance(held, np.ndarray):
            return held
        if value.size > LARGEST_UNROLLED:
            raise Unsupported("a large array that is not looked up")
        if held is None:
            return elements([self.out.constant(x, dtype) for x in np.ravel(value.constant)], shape)
        word = _word(held, dtype)
        vectors = [self.out.splat(self._fetch(held, word, i), word) for i in range(value.size)]
        return elements([convert(self.out, vector, word, dtype) for vector in vectors], shape)

    def _fetch(self, table: Table, word: np.dtype, position: str | int) -> str:
        kind = scalar_type(word)
        return self.out.load(kind, self.out.address(table.base, kind, position))

    def _apply(self, op: Op, known: dict[Value, Any]) -> Any:
        params, result = op.equation.params, op.outputs[0].aval
        dtypes = [value.aval.dtype for value in op.inputs]
        if op.name in ("gather", "dynamic_slice"):
            return self._lookup(op, known)
        if op.name == "jit":
            raise Unsupported(f"this kind of {params['name']}")
        operands = [self._read(value, known) for value in op.inputs]
        if op.name in _REARRANGING:
            return _REARRANGING[op.name](*operands, **params)
        if op.name == "iota":
            counts = np.indices(result.shape)[params["dimension"]]
            return elements([self.out.constant(count, result.dtype) for count in counts.flat], -1)
        if op.name in _REDUCING and operands[0].size:
            merge = functools.partial(self.scalar, _REDUCING[op.name], dtypes * 2, result.dtype)
            moved = np.moveaxis(operands[0], params["axes"], range(len(params["axes"])))
            runs = moved.reshape(-1, op.outputs[0].size).T
            return elements([functools.reduce(merge, run) for run in runs], -1)
        if (
            not operands
            or len(op.outputs) > 1
            or any(x.ndim not in (0, result.ndim) for x in operands)
        ):
            raise Unsupported(op.name)
        settings = params if op.name in COMPOSITE else {}
        if (
            op.name not in COMPOSITE
            and len({x.shape for x in operands if x.ndim and 1 not in x.shape}) > 1
        ):
            raise Unsupported(op.name)
        together = zip(*(x.flat for x in np.broadcast_arrays(*operands)))
        return elements(
            [self.scalar(op.name, dtypes, result.dtype, *xs, **settings) for xs in together], -1
        )

    def _lookup(self, op: Op, known: dict[Value, Any]) -> np.ndarray:
        """One slice of a table. Starts are clamped, so no read can leave it."""
        out, params, source, table = (
            self.out,
            op.equation.params,
            op.inputs[0],
            known.get(op.inputs[0]),
        )
        shape, dtype, sizes = source.aval.shape, source.aval.dtype, params["slice_sizes"]
        counter = np.dtype(jax.numpy.result_type(int))
        starts = [
            convert(out, name, value.aval.dtype, counter)
            for value in op.inputs[1:]
            for name in self._read(value, known).flat
        ]
        numbers = params.get("dimension_numbers")
        axes = numbers.start_index_map if numbers else range(len(shape))
        batched = numbers and numbers.operand_batching_dims
        if not isinstance(table, Table) or len(starts) != len(axes) or batched or not source.size:
            raise Unsupported("this kind of lookup")

        def index(name: str, *operands: str) -> str:
            return self.scalar(name, [counter] * len(operands), counter, *operands)

        numbered = np.arange(source.size).reshape(shape)
        corner, inside = out.constant(0, counter), out.constant(True, np.bool_)
        for axis, start in zip(axes, starts):
            last = out.constant(shape[axis] - sizes[axis], counter)
            clamped = index("clamp", out.constant(0, counter), start, last)
            stride = out.constant(np.prod(shape[axis + 1 :]), counter)
            corner = index("add", corner, index("mul", clamped, stride))
            inside = out.let(f"and {out.vector(np.bool_)} {inside}, {index('eq', start, clamped)}")
        word, wide = _word(table, dtype), convert(out, corner, counter, INDEX)
        lanes = [out.lane(wide, INDEX, i) for i in range(out.lanes)]
        results = []
        for offset in numbered[tuple(map(slice, sizes))].flat:
            vector = "poison"
            for lane, position in enumerate(lanes):
                item = self._fetch(table, word, out.let(f"add i64 {position}, {offset}"))
                vector = out.let(
                    f"insertelement {out.vector(word)} {vector}, {scalar_type(word)} {item}, "
                    f"i32 {lane}"
                )
            vector = convert(out, vector, word, dtype)
            if params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
                vector = out.select(
                    inside, vector, out.constant(params["fill_value"], dtype), dtype
                )
            results.append(vector)
        return elements(results, -1)


def _word(table: Table, dtype: Any) -> np.dtype:
    return table.word if dtype.kind == "f" else np.dtype(f"i{table.word.itemsize}")
