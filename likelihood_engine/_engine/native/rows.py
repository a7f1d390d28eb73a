"""The loop that turns rows of samples into their sums of weights and of derivatives."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..graph import Depends, Graph, Value, schedule
from ..staging import Prepared, StagedModel
from . import runtime
from .elementwise import convert
from .ir import INDEX, Unsupported, Writer, scalar_type
from .translate import Table, Translator, elements

_HEADROOM = 16.0
"""How far a log weight may exceed the row's shift before the sums so far are rescaled."""
SUMS = 3
"""A row's results are its shift, ``sum w`` and ``sum w^2``, then ``G1`` and ``G2`` as wanted."""


class Source(NamedTuple):
    text: str
    constants: list[Any]
    """The tables that follow the prepared parameters in a chain's vector."""


def _offsets(values: Sequence[Value]) -> dict[Value, int]:
    return dict(zip(values, itertools.accumulate([0, *(value.size for value in values)])))


class RowLoop:
    """Its arguments are the first row, each chain's vector, and the stored arrays."""

    def __init__(self, model: StagedModel, width: int, moments: int, lanes: int) -> None:
        if moments and not all(tap.is_lookup for tap in model.taps):
            raise Unsupported("a matrix product")
        self.model, self.width, self.moments = model, width, moments
        self.out = Writer(lanes)
        self.translator = Translator(self.out)
        self.dtype = np.dtype(jax.numpy.result_type(float))
        self.real, self.vector = scalar_type(self.dtype), self.out.vector(self.dtype)
        self.slopes = sum(value.size for value in model.smooth)

        def shapes(values: Sequence[Value]) -> list[Any]:
            return [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in values]

        function = model.log_weight_and_slopes if moments else model.log_weight
        prepared = Prepared(shapes(model.smooth), shapes(model.fixed))
        closed, self.shapes = jax.make_jaxpr(function, return_shape=True)(
            prepared, shapes(model.stored)
        )
        inputs = [Value(variable.aval, Depends.DATA) for variable in closed.jaxpr.invars]
        self.results = Graph(keep_derivative_rules=False).inline(closed, inputs)
        used = dict.fromkeys(value for op in schedule(self.results) for value in op.inputs)
        self.tables = [value for value in used if value.constant is not None and value.aval.shape]
        self.shared = inputs[: -len(model.stored)] + self.tables
        self.stored = inputs[-len(model.stored) :]
        for value in inputs + self.tables:
            scalar_type(value.aval.dtype)

    def source(self) -> Source:
        out, real = self.out, self.real
        first, vectors, *arrays = runtime.arguments(out, 2 + len(self.stored))
        result, chains, rows = runtime.result(out)
        start = out.let(f"sext i32 {out.load('i32', first)} to i64")
        vector_size, row_size = sum(v.size for v in self.shared), SUMS + self.moments * self.slopes
        # Chains are the inner loop, so that a row is read from memory once for all of them.
        with out.loop(rows) as row, out.loop(chains) as chain:
            vector = out.address(vectors, real, out.multiply_add(chain, vector_size + 1))
            target = out.address(
                result, real, out.multiply_add(out.multiply_add(chain, rows, row), row_size)
            )
            self._row(
                vector,
                arrays,
                out.multiply_add(out.let(f"add i64 {start}, {row}"), self.width),
                target,
            )
        return Source(runtime.handler(out), [value.constant for value in self.tables])

    def _row(self, vector: str, arrays: list[str], first_sample: str, target: str) -> None:
        out, real, places = self.out, self.real, _offsets(self.model.smooth)
        direct = [places[value] + i for value in self.model.direct for i in range(value.size)]
        # Sums are kept lane by lane: place in the results -> (power of the weight, variable).
        sums = {power: (power, out.variable(self.vector)) for power in (1, 2)}
        for moment, place in itertools.product(range(self.moments), direct):
            sums[SUMS + moment * self.slopes + place] = (moment + 1, out.variable(self.vector))
        for _, variable in sums.values():
            out.store(self.vector, "zeroinitializer", variable)
        shift = out.variable(self.vector)
        out.store(self.vector, out.constant(np.finfo(self.dtype).min, self.dtype), shift)
        with out.loop(SUMS + self.moments * self.slopes) as entry:
            out.store(real, "0.0", out.address(target, real, entry))

        with out.loop(self.width, out.lanes) as column:
            sample = out.let(f"add i64 {first_sample}, {column}")
            log_weight, slopes = self._evaluate(vector, arrays, sample)
            self._raise_shift(log_weight, shift, list(sums.values()), target)
            weight = self._apply(
                "exp", self._apply("sub", log_weight, out.load(self.vector, shift))
            )
            self._add(sums[1][1], weight)
            self._add(sums[2][1], self._apply("mul", weight, weight))
            if self.moments:
                self._add_slopes(weight, slopes, direct, sums, target)

        out.store(real, out.lane(out.load(self.vector, shift), self.dtype, 0), target)
        for place, (_, variable) in sums.items():
            lanes = f"{self.vector} {out.load(self.vector, variable)}"
            total = out.intrinsic(
                "vector.reduce.fadd", real, self.dtype, f"{real} -0.0", lanes, flags="reassoc"
            )
            self._add(out.address(target, real, place), total, real)

    def _apply(self, name: str, *operands: str) -> str:
        return self.translator.scalar(name, [self.dtype] * len(operands), self.dtype, *operands)

    def _add(self, pointer: str, term: str, kind: str = "", code: str = "fadd contract") -> None:
        out, kind = self.out, kind or self.vector
        out.store(kind, out.let(f"{code} {kind} {out.load(kind, pointer)}, {term}"), pointer)

    def _evaluate(self, vector: str, arrays: list[str], sample: str) -> tuple[str, Any]:
        inputs: dict[Value, Any] = {
            value: Table(self.out.address(vector, self.real, offset), self.dtype)
            for value, offset in _offsets(self.shared).items()
        }
        inputs |= {v: self._samples(v, array, sample) for v, array in zip(self.stored, arrays)}
        names = self.translator.run(self.results, inputs)
        typed = [[(name, v.aval.dtype) for name in x.flat] for x, v in zip(names, self.results)]
        whole = jax.tree.unflatten(jax.tree.structure(self.shapes), typed)
        return names[0].item(), whole[1] if self.moments else None

    def _samples(self, value: Value, array: str, sample: str) -> np.ndarray:
        """The elements of consecutive samples, each as a vector."""
        out, size = self.out, value.size
        held = np.dtype(np.uint8) if value.aval.dtype == np.bool_ else value.aval.dtype
        if not 0 < size <= 64:
            raise Unsupported("a large array for each sample")
        kind = f"<{out.lanes * size} x {scalar_type(held)}>"
        block = out.load(
            kind, out.address(array, scalar_type(held), out.multiply_add(sample, size))
        )
        vectors = []
        for element in range(size):
            picks = ", ".join(f"i32 {lane * size + element}" for lane in range(out.lanes))
            picked = out.let(
                f"shufflevector {kind} {block}, {kind} poison, <{out.lanes} x i32> <{picks}>"
            )
            vectors.append(convert(out, picked, held, value.aval.dtype))
        return elements(vectors, value.aval.shape)

    def _raise_shift(self, log_weight: str, shift: str, sums: list[Any], target: str) -> None:
        out, real = self.out, self.real
        old = out.load(self.vector, shift)
        above = self._apply(
            "gt", log_weight, self._apply("add", old, out.constant(_HEADROOM, self.dtype))
        )
        with out.when(
            out.intrinsic("vector.reduce.or", "i1", np.bool_, f"{out.vector(np.bool_)} {above}")
        ):
            top = out.intrinsic(
                "vector.reduce.fmax", real, self.dtype, f"{self.vector} {log_weight}"
            )
            out.store(self.vector, new := out.splat(top, self.dtype), shift)
            scale = self._apply("exp", self._apply("sub", old, new))
            scales = {1: scale, 2: self._apply("mul", scale, scale)}
            for power, variable in sums:
                self._add(variable, scales[power], code="fmul")
            begun = self._apply("gt", old, out.constant(np.finfo(self.dtype).min, self.dtype))
            for moment in range(self.moments if self.model.taps else 0):
                factor = out.lane(scales[moment + 1], self.dtype, 0)
                slopes = out.address(target, real, SUMS + moment * self.slopes)
                with out.when(out.lane(begun, np.bool_, 0)), out.loop(self.slopes) as place:
                    self._add(out.address(slopes, real, place), factor, real, "fmul")

    def _add_slopes(
        self, weight: str, slopes: Any, direct: list[int], sums: Any, target: str
    ) -> None:
        out, real, zero = self.out, self.real, self.out.constant(0, self.dtype)
        live = self._apply("gt", weight, zero)
        powers = [weight, self._apply("mul", weight, weight)][: self.moments]

        def terms(slope: tuple[str, Any]) -> list[str]:
            masked = out.select(live, convert(out, *slope, self.dtype), zero, self.dtype)
            return [self._apply("mul", power, masked) for power in powers]

        for place, slope in zip(direct, itertools.chain(*slopes.direct)):
            for moment, term in enumerate(terms(slope)):
                self._add(sums[SUMS + moment * self.slopes + place][1], term)
        for tap, at_tap, positions in zip(self.model.taps, slopes.at_taps, slopes.partners):
            table = out.address(target, real, SUMS + _offsets(self.model.smooth)[tap.source])
            for slope, position in zip(at_tap, positions):
                wide = convert(out, position[0], position[1], INDEX)
                # A lookup outside the table adds zero to its first entry.
                inside = out.let(
                    f"icmp ult {out.vector(INDEX)} {wide}, {out.constant(tap.source.size, INDEX)}"
                )
                safe = out.select(inside, wide, out.constant(0, INDEX), INDEX)
                kept = terms((out.select(inside, slope[0], "zeroinitializer", slope[1]), slope[1]))
                for lane, (moment, term) in itertools.product(range(out.lanes), enumerate(kept)):
                    entry = out.let(
                        f"add i64 {out.lane(safe, INDEX, lane)}, {moment * self.slopes}"
                    )
                    self._add(
                        out.address(table, real, entry), out.lane(term, self.dtype, lane), real
                    )
