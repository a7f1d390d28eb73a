"""Values that know what they depend on, and the operations between them."""

import dataclasses
import enum
import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SERIALS = itertools.count()


class Depends(enum.Flag):
    NOTHING = 0
    PARAMS = 1
    DATA = 2
    BOTH = 3
    TANGENT = 4
    """Only inside a derivative rule, where it marks the linear part."""


@dataclasses.dataclass(eq=False)
class Var:
    """An array: an input, a ``constant``, or a result of ``op``."""

    shape: tuple[int, ...]
    dtype: Any
    depends: Depends
    differentiable: bool = False
    """Whether a derivative with respect to the parameters may pass through it."""
    op: "Op | None" = None
    constant: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """What is computed, apart from the values that it is applied to."""

    name: str
    params: Mapping[str, Any]
    results: tuple[tuple[tuple[int, ...], Any], ...]
    """The shape and dtype of each."""
    run: Callable[..., list[Any]]
    text: str
    """The same for two operations that compute the same, derivatives included, in any process."""
    opaque: tuple[Any, ...] = ()
    """What else it depends on and no text can describe, such as a Python callback."""
    inner_elements: int = 0
    """How many numbers the functions inside it compute."""
    entrywise: bool = False
    """Whether it is a function with a rule of its own that treats each entry of arrays alone."""
    bodies: tuple[Any, ...] = ()
    """Of control flow: a ``FrozenFunction`` for each branch, or for the body of the loop."""
    clips: bool = False
    """Of a lookup: whether the model asked for an index past the end to be clipped."""


@dataclasses.dataclass(eq=False)
class Op:
    """An operation applied to values."""

    operation: Operation
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...] = ()
    serial: int = dataclasses.field(default_factory=_SERIALS.__next__)
    """Inputs are made before the ops that use them, so this order can always be run."""

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.operation.params

    @property
    def depends(self) -> Depends:
        return depends_of(self.inputs)

    @property
    def elements(self) -> int:
        return self.operation.inner_elements + sum(value.size for value in self.outputs)

    def __call__(self, *arrays: Any) -> list[Any]:
        return self.operation.run(*arrays)


def depends_of(values: Iterable[Var]) -> Depends:
    return functools.reduce(operator.or_, (value.depends for value in values), Depends.NOTHING)


def content_hash(array: Any) -> str:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    numbers = np.asarray(jax.random.key_data(array) if is_key else array)
    return f"{array.dtype}{array.shape}{hashlib.sha256(numbers.tobytes()).hexdigest()}"


class Graph:
    """Makes values, and gives back the earlier ones where the same work is asked for again."""

    def __init__(self) -> None:
        self._ops: dict[Any, Op] = {}
        self._constants: dict[str, Var] = {}
        self.in_range: set[tuple[Var, int]] = set()
        """Positions that are known to be within a table of that size."""

    def apply(self, operation: Operation, inputs: Sequence[Var]) -> list[Var]:
        key = (operation.text, tuple(map(id, operation.opaque)), tuple(inputs))
        if key not in self._ops:
            op = self._ops[key] = Op(operation, tuple(inputs))
            flows = op.name != "stop_gradient" and any(value.differentiable for value in inputs)
            op.outputs = tuple(
                Var(shape, dtype, op.depends, flows and jnp.issubdtype(dtype, jnp.inexact), op)
                for shape, dtype in operation.results
            )
        return list(self._ops[key].outputs)

    def constant(self, array: Any, dtype: Any) -> Var:
        """A copy, so that a later change to the user's array changes nothing here."""
        if isinstance(dtype, np.dtype):  # A random key is not, and cannot change.
            with np.errstate(over="ignore"):
                array = np.asarray(array).astype(dtype)
            array.flags.writeable = False
        value = Var(array.shape, dtype, Depends.NOTHING, constant=array)
        return self._constants.setdefault(content_hash(array), value)

    def rebuild(
        self,
        outputs: Sequence[Var],
        replace: Callable[[Op, list[Var]], Var | list[Var] | None],
        given: Mapping[Var, Var] | None = None,
    ) -> list[Var]:
        """``outputs`` made anew, with the ``given`` values swapped for others.

        ``replace`` sees each op with its new inputs, and may return what stands for its results.
        """
        new = dict(given or {})
        for op in schedule(outputs, new):
            inputs = [new.get(value, value) for value in op.inputs]
            results = replace(op, inputs) or self.apply(op.operation, inputs)
            new.update(zip(op.outputs, results if isinstance(results, list) else [results]))
        return [new.get(value, value) for value in outputs]


def schedule(outputs: Iterable[Var], known: Container[Var] = ()) -> list[Op]:
    """The ops that give ``outputs`` from ``known`` values, in an order that runs."""
    needed: set[Op] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value.op is not None and value.op not in needed and value not in known:
            needed.add(value.op)
            pending.extend(value.op.inputs)
    return sorted(needed, key=lambda op: op.serial)


def evaluate(
    outputs: Sequence[Var],
    known: Mapping[Var, Any],
    run: Callable[..., list[Any]] = Op.__call__,
) -> list[Any]:
    """Compute ``outputs`` in JAX, from arrays for the ``known`` values."""
    arrays = dict(known)

    def read(value: Var) -> Any:
        return arrays[value] if value.constant is None else value.constant

    for op in schedule(outputs, known):
        arrays.update(zip(op.outputs, run(op, *map(read, op.inputs))))
    return [read(value) for value in outputs]
