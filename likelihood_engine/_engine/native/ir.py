"""The text of one LLVM function, written a vector instruction at a time."""

import contextlib
import copy
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

INDEX = np.dtype(np.int64)
_BYTES = {"double": 8, "i64": 8, "ptr": 8, "float": 4, "i32": 4, "i16": 2}


class Unsupported(Exception):
    """The model does something that only the portable kernel can."""


def scalar_type(dtype: Any) -> str:
    if dtype == np.bool_:
        return "i1"
    if isinstance(dtype, np.dtype) and dtype.kind in "iu":
        return f"i{8 * dtype.itemsize}"
    if dtype in (np.float32, np.float64):
        return "float" if dtype == np.float32 else "double"
    raise Unsupported(str(dtype))


def _alignment(kind: str) -> int:
    """That of one element, which is all that a vector within an array can count on."""
    return _BYTES.get(re.findall(r"\w+", kind)[-1], 1)


class Writer:
    """Operands and results are the names of values, or constants, without their types."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def single(self) -> "Writer":
        """A writer of the same function, whose vectors have one lane."""
        narrow = copy.copy(self)
        narrow.lanes = 1
        return narrow

    def function(self, head: str, result: str = "void") -> str:
        body = [*self.allocations, *self.lines, f"ret {result}"]
        return "\n".join([*self.declarations, f"define {head} {{", *body, "}"])

    def vector(self, dtype: Any) -> str:
        return f"<{self.lanes} x {scalar_type(dtype)}>"

    def do(self, statement: str) -> None:
        self.lines.append(statement)

    def let(self, expression: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {expression}")
        return name

    def variable(self, kind: str) -> str:
        name = f"%m{next(self._numbers)}"
        self.allocations.append(f"{name} = alloca {kind}")
        return name

    def constant(self, value: Any, dtype: Any) -> str:
        number = np.asarray(value, dtype)
        is_real = number.dtype.kind == "f"
        text = (
            f"0x{int(number.astype(np.float64).view(np.uint64)):016X}" if is_real else int(number)
        )
        return f"splat ({scalar_type(dtype)} {text})"

    def splat(self, scalar: str, dtype: Any) -> str:
        kind = self.vector(dtype)
        first = self.let(f"insertelement {kind} poison, {scalar_type(dtype)} {scalar}, i32 0")
        return self.let(
            f"shufflevector {kind} {first}, {kind} poison, {self.vector(np.dtype(np.int32))} "
            "zeroinitializer"
        )

    def select(self, condition: str, yes: str, no: str, dtype: Any) -> str:
        kind = self.vector(dtype)
        return self.let(f"select {self.vector(np.bool_)} {condition}, {kind} {yes}, {kind} {no}")

    def intrinsic(self, name: str, result: str, dtype: Any, *operands: str, flags: str = "") -> str:
        """Call an intrinsic that is overloaded on a vector of ``dtype``. Operands carry types."""
        element = scalar_type(dtype).replace("double", "f64").replace("float", "f32")
        return self.call(result, f"llvm.{name}.v{self.lanes}{element}", *operands, flags=flags)

    def call(self, result: str, name: str, *operands: str, flags: str = "") -> str:
        callee = f"{result} @{name}"
        kinds = [x[: x.index(">") + 1] if x.startswith("<") else x.split()[0] for x in operands]
        self.declarations[f"declare {callee}({', '.join(kinds)})"] = None
        call = f"call {flags} {callee}({', '.join(operands)})"
        if result != "void":
            return self.let(call)
        self.do(call)
        return ""

    def lane(self, vector: str, dtype: Any, index: int) -> str:
        return self.let(f"extractelement {self.vector(dtype)} {vector}, i32 {index}")

    def address(self, base: str, kind: str, offset: str | int) -> str:
        return self.let(f"getelementptr {kind}, ptr {base}, i64 {offset}")

    def load(self, kind: str, pointer: str) -> str:
        return self.let(f"load {kind}, ptr {pointer}, align {_alignment(kind)}")

    def store(self, kind: str, value: str, pointer: str) -> None:
        self.do(f"store {kind} {value}, ptr {pointer}, align {_alignment(kind)}")

    def update(self, code: str, kind: str, pointer: str, operand: str) -> None:
        result = self.let(f"{code} contract {kind} {self.load(kind, pointer)}, {operand}")
        self.store(kind, result, pointer)

    def multiply_add(self, index: str | int, stride: str | int, offset: str | int = 0) -> str:
        return self.let(f"add i64 {self.let(f'mul i64 {index}, {stride}')}, {offset}")

    def least(self, index: str, other: str | int) -> str:
        return self.call("i64", "llvm.smin.i64", f"i64 {index}", f"i64 {other}")

    def leave(self, result: str) -> None:
        self.do(f"ret {result}\nunreached{next(self._numbers)}:")

    @contextlib.contextmanager
    def when(self, condition: str, rare: bool = False) -> Iterator[None]:
        label = f"when{next(self._numbers)}"
        if rare:
            condition = self.call("i1", "llvm.expect.i1", f"i1 {condition}", "i1 false")
        self.do(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[str], contextlib.AbstractContextManager[None]]]:
        """Write the test of a loop, then its body within the context that this gives."""
        label = f"loop{next(self._numbers)}"

        @contextlib.contextmanager
        def while_(condition: str) -> Iterator[None]:
            with self.when(condition):
                yield
                self.do(f"br label %{label}\n{label}.unreached:")

        self.do(f"br label %{label}\n{label}:")
        yield while_

    @contextlib.contextmanager
    def loop(self, stop: str | int, start: str | int = 0, step: int = 1) -> Iterator[str]:
        counter = self.variable("i64")
        self.store("i64", str(start), counter)
        with self.repeat() as while_:
            index = self.load("i64", counter)
            with while_(self.let(f"icmp slt i64 {index}, {stop}")):
                yield index
                self.store("i64", self.let(f"add i64 {index}, {step}"), counter)
