"""Typed values, and the text of the one LLVM function that computes them.

Arithmetic on a ``Value`` appends an instruction. A Python number becomes a constant of the other
operand's type, and a scalar that meets a vector is copied into every lane, as in NumPy.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

BOOL, I32, I64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
ADDRESS = np.dtype(object)
"""The type of a pointer that is loaded, stored or passed like any other value."""


class Unsupported(Exception):
    """The model does something that only the portable kernel can."""


class Type(NamedTuple):
    dtype: np.dtype
    lanes: int = 1
    """One lane is a scalar."""

    def __str__(self) -> str:
        element = _element(self.dtype)
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic says this type."""
        element = {"float": "f32", "double": "f64"}.get(name := _element(self.dtype), name)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


def _element(dtype: Any) -> str:
    if isinstance(dtype, np.dtype) and dtype.kind in "iu":
        return f"i{8 * dtype.itemsize}"
    names = {BOOL: "i1", F32: "float", F64: "double", ADDRESS: "ptr"}
    if dtype not in names:
        raise Unsupported(f"{dtype} numbers")
    return names[dtype]


def _operator(real: str | None, signed: str | None, unsigned: str | None) -> Any:
    """A binary operator, from its instruction for each kind of number."""

    def apply(x: Any, y: Any) -> "Value":
        x, y = alike(x, y)
        code = {"f": real, "i": signed}.get(x.dtype.kind, unsigned)
        if code is None:
            raise Unsupported(f"{real or signed} of {x.dtype} numbers")
        flags = " contract" if code in ("fadd", "fsub", "fmul") and x.out.fusing else ""
        result = x.type._replace(dtype=BOOL) if "cmp" in code else x.type
        return x.out.let(result, f"{code}{flags} {x.typed}, {y.name}")

    return apply


def _reflected(apply: Any) -> Any:
    return lambda y, x: apply(x, y)


class Value:
    """A scalar or a vector in a register, or a constant."""

    __array_ufunc__ = None  # NumPy's numbers then leave their arithmetic with a value to us.

    def __init__(self, out: "Builder", type: Type, name: str, literal: bool = False) -> None:
        self.out, self.type, self.name, self.literal = out, type, name, literal
        self.dtype, self.lanes = type
        self.typed = f"{type} {name}"

    __add__ = __radd__ = _operator("fadd", "add", "add")
    __sub__ = _operator("fsub", "sub", "sub")
    __mul__ = __rmul__ = _operator("fmul", "mul", "mul")
    __truediv__ = _operator("fdiv", None, None)
    __rsub__, __rtruediv__ = _reflected(__sub__), _reflected(__truediv__)
    # These two round towards zero, as XLA's do.
    __floordiv__ = _operator(None, "sdiv", "udiv")
    __mod__ = _operator(None, "srem", "urem")
    __and__ = _operator(None, "and", "and")
    __or__ = _operator(None, "or", "or")
    __xor__ = _operator(None, "xor", "xor")
    __lshift__ = _operator(None, "shl", "shl")
    __rshift__ = _operator(None, "lshr", "lshr")
    """Shifts zeros in, whatever the sign."""
    shifted_with_sign = _operator(None, "ashr", "ashr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    eq = _operator("fcmp oeq", "icmp eq", "icmp eq")
    ne = _operator("fcmp une", "icmp ne", "icmp ne")

    def __bool__(self) -> bool:
        raise TypeError("A value is known only when the loop runs. Use select or Builder.when.")

    def __neg__(self) -> "Value":
        return self.out.let(self.type, f"fneg {self.typed}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ ~np.zeros((), self.dtype)

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.dtype.kind == "f" else select(self < 0, -self, self)

    def astype(self, dtype: Any) -> "Value":
        """Convert as XLA does."""
        source, target = self.dtype, Type(np.dtype(dtype), self.lanes)
        if str(target) == str(self.type):
            return Value(self.out, target, self.name, self.literal)
        if target.dtype == BOOL:
            return self.ne(0)
        grows = source == BOOL or target.dtype.itemsize > source.itemsize
        if source.kind == "f" and target.dtype.kind != "f":
            return self._saturated(target)
        if source.kind == "f":
            code = "fpext" if grows else "fptrunc"
        elif target.dtype.kind == "f":
            code = "sitofp" if source.kind == "i" else "uitofp"
        else:
            code = ("sext" if source.kind == "i" else "zext") if grows else "trunc"
        return self.out.let(target, f"{code} {self.typed} to {target}")

    def _saturated(self, target: Type) -> "Value":
        """A float as an integer. LLVM's plain conversion is undefined for NaN and out of range."""
        code, limits = f"fpto{target.dtype.kind.replace('i', 's')}i", np.iinfo(target.dtype)
        if self.lanes == 1 or target.dtype != I32:
            return self.out.call(
                target, f"llvm.{code}.sat.{target.suffix}.{self.type.suffix}", self
            )
        # The saturating one would take the lanes one by one. A float64 holds both limits exactly.
        x = select(self.eq(self), self, 0).astype(F64)
        x = select(x > limits.min, x, limits.min)
        return self.out.let(
            target, f"{code} {select(x < limits.max, x, limits.max).typed} to {target}"
        )

    def view(self, dtype: Any) -> "Value":
        """The same bits as numbers of another type, with more or fewer lanes to hold them."""
        dtype = np.dtype(dtype)
        target = Type(dtype, self.lanes * self.dtype.itemsize // dtype.itemsize)
        return self.out.let(target, f"bitcast {self.typed} to {target}")

    def spread(self, lanes: int) -> "Value":
        """A scalar in that many lanes. A vector stays as it is."""
        if self.lanes == lanes:
            return self
        target = Type(self.dtype, lanes)
        if self.literal:
            return Value(self.out, target, f"splat ({self.typed})")
        first = self.out.let(target, f"insertelement {target} poison, {self.typed}, i32 0")
        return first.shuffle([0] * lanes)

    def lane(self, index: int) -> "Value":
        if self.lanes == 1:
            return self
        return self.out.let(Type(self.dtype), f"extractelement {self.typed}, i32 {index}")

    def shuffle(self, lanes: Sequence[int]) -> "Value":
        """A vector of some of this one's lanes."""
        if len(lanes) == self.lanes and list(lanes) == list(range(self.lanes)):
            return self
        if len(lanes) == 1:
            return self.lane(lanes[0])
        picks = f"{Type(I32, len(lanes))} <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        shuffled = f"shufflevector {self.typed}, {self.type} poison, {picks}"
        return self.out.let(Type(self.dtype, len(lanes)), shuffled)

    def folded(self, lanes: int) -> "Value":
        """The sum of this vector's pieces of that many lanes."""
        pieces = [
            self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)
        ]
        return self if len(pieces) == 1 else sum(pieces[1:], pieces[0])

    def any(self) -> "Value":
        """Whether a condition holds in some lane of this vector."""
        name = f"llvm.vector.reduce.or.{self.type.suffix}"
        return self if self.lanes == 1 else self.out.call(Type(BOOL), name, self)


def alike(*operands: Any) -> list[Value]:
    """Values and Python numbers, as values of one type."""
    values = [x for x in operands if isinstance(x, Value)]
    out, dtype, lanes = values[0].out, values[0].dtype, max(value.lanes for value in values)
    if any(value.dtype != dtype for value in values):
        raise Unsupported("an operation on numbers of mixed types")
    return [(x if isinstance(x, Value) else out.constant(x, dtype)).spread(lanes) for x in operands]


def select(condition: Value, yes: Any, no: Any) -> Value:
    lanes = max(x.lanes for x in (condition, yes, no) if isinstance(x, Value))
    yes, no = (value.spread(lanes) for value in alike(yes, no))
    return yes.out.let(yes.type, f"select {condition.typed}, {yes.typed}, {no.typed}")


def intrinsic(name: str, *operands: Any) -> Value:
    """One of LLVM's functions whose operands and result are of one type."""
    first, *rest = alike(*operands)
    return first.out.call(first.type, f"llvm.{name}.{first.type.suffix}", first, *rest)


def maximum(x: Any, y: Any) -> Value:
    """NaN if either is, as in JAX."""
    x, y = alike(x, y)
    return intrinsic({"f": "maximum", "i": "smax"}.get(x.dtype.kind, "umax"), x, y)


def minimum(x: Any, y: Any) -> Value:
    x, y = alike(x, y)
    return intrinsic({"f": "minimum", "i": "smin"}.get(x.dtype.kind, "umin"), x, y)


def seldom(condition: Value, usual: Value, rare: Callable[[], Value]) -> Value:
    """A select whose rare side is computed only when some lane needs it."""
    out = usual.out
    (result := out.variable(Type(usual.dtype, max(usual.lanes, condition.lanes)))).store(usual)
    with out.when(condition.any(), rare=True):
        result.store(select(condition, rare(), usual))
    return result.load()


def vector(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    out, target = scalars[0].out, Type(scalars[0].dtype, len(scalars))
    result = Value(out, target, "poison")
    for lane, scalar in enumerate(scalars):
        result = out.let(target, f"insertelement {result.typed}, {scalar.typed}, i32 {lane}")
    return result


class Pointer:
    """The address of a value of that type. Adding to it counts in single numbers."""

    def __init__(self, address: Value, type: Type) -> None:
        self.address, self.type = address, type
        # That of one number, which is all that a vector within an array can count on.
        self._place = f"{address.typed}, align {type.dtype.itemsize}"

    def __add__(self, offset: Value | int) -> "Pointer":
        if not isinstance(offset, Value) and offset == 0:
            return self
        index = offset.astype(I64).typed if isinstance(offset, Value) else f"i64 {offset}"
        moved = f"getelementptr {Type(self.type.dtype)}, {self.address.typed}, {index}"
        return Pointer(self.address.out.let(Type(ADDRESS), moved), self.type)

    def to(self, dtype: np.dtype, lanes: int = 1) -> "Pointer":
        return Pointer(self.address, Type(dtype, lanes))

    def load(self) -> Value:
        return self.address.out.let(self.type, f"load {self.type}, {self._place}")

    def store(self, value: Any) -> None:
        out = self.address.out
        value = value if isinstance(value, Value) else out.constant(value, self.type.dtype)
        assert value.dtype == self.type.dtype, (value.type, self.type)
        out.do(f"store {value.spread(self.type.lanes).typed}, {self._place}")

    def add(self, value: Value) -> None:
        self.store(self.load() + value)

    def gather(self, positions: Value) -> Value:
        """The number at each lane's position. Single loads are faster than a gather instruction."""
        wide = positions.astype(I64)
        return vector([(self + wide.lane(lane)).load() for lane in range(wide.lanes)])


class Builder:
    """The body of a function, to which values append their instructions."""

    def __init__(self) -> None:
        self.fusing = True
        """Whether LLVM may fuse a product with the sum that follows it."""
        self.stack_bytes = 0
        self._lines: list[str] = []
        self._allocations: list[str] = []
        self._globals: dict[str, None] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._lines)

    def text(self, head: str, result: str = "void") -> str:
        body = [*self._allocations, *self._lines, f"ret {result}"]
        return "\n".join([*self._globals, f"define {head} {{", *body, "}"])

    def do(self, statement: str) -> None:
        self._lines.append(statement)

    def let(self, type: Type, expression: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {expression}")
        return Value(self, type, name)

    def constant(self, number: Any, dtype: Any) -> Value:
        type = Type(dtype)
        str(type)  # This refuses a dtype that the loop does not have.
        if dtype == ADDRESS:
            return Value(self, type, f"inttoptr (i64 {number} to ptr)" if number else "null")
        array = np.asarray(number).astype(dtype)
        if dtype.kind == "f":
            return Value(self, type, f"0x{int(array.astype(F64).view(np.uint64)):016X}", True)
        return Value(self, type, str(int(array)), True)

    def variable(self, type: Type, count: int = 1) -> Pointer:
        """Room on the stack, which LLVM turns into registers where it can."""
        name = f"%m{next(self._numbers)}"
        self.stack_bytes += count * type.lanes * type.dtype.itemsize
        self._allocations.append(f"{name} = alloca [{count} x {type}]")
        return Pointer(Value(self, Type(ADDRESS), name), type)

    def table(self, name: str, numbers: np.ndarray) -> Pointer:
        """Constants in memory."""
        entries = ", ".join(self.constant(number, numbers.dtype).typed for number in numbers)
        array = f"[{len(numbers)} x {Type(numbers.dtype)}] [{entries}]"
        self._globals[f"@{name} = internal constant {array}"] = None
        return Pointer(Value(self, Type(ADDRESS), f"@{name}"), Type(numbers.dtype))

    def call(
        self, result: Type | None, callee: str | Value, *operands: Value, flags: str = ""
    ) -> Any:
        """Call a function by its name, which declares it, or by its address."""
        name = callee.name if isinstance(callee, Value) else f"@{callee}"
        if isinstance(callee, str):
            types = ", ".join(str(operand.type) for operand in operands)
            self._globals[f"declare {result or 'void'} {name}({types})"] = None
        call = f"call {flags} {result or 'void'} {name}({', '.join(x.typed for x in operands)})"
        return self.let(result, call) if result else self.do(call)

    def leave(self, result: Value) -> None:
        self.do(f"ret {result.typed}\nunreached{next(self._numbers)}:")

    @contextlib.contextmanager
    def unfused(self) -> Iterator[None]:
        """Round every operation by itself, as arithmetic that tracks its own errors needs."""
        before, self.fusing = self.fusing, False
        yield
        self.fusing = before

    @contextlib.contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        label = f"when{next(self._numbers)}"
        if rare:
            condition = intrinsic("expect", condition, False)
        self.do(f"br {condition.typed}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextlib.contextmanager
    def while_(self, test: Callable[[], Value]) -> Iterator[None]:
        label = f"loop{next(self._numbers)}"
        self.do(f"br label %{label}\n{label}:")
        with self.when(test()):
            yield
            self.do(f"br label %{label}\n{label}.unreached:")

    @contextlib.contextmanager
    def loop(self, stop: Value | int, start: Value | int = 0, step: int = 1) -> Iterator[Value]:
        counter = self.variable(Type(I64))
        counter.store(start)
        with self.while_(lambda: counter.load() < stop):
            index = counter.load()
            yield index
            counter.store(index + step)
