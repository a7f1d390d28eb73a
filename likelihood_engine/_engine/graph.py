"""A traced function as a graph whose values know what they depend on."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal


class Depends(enum.Flag):
    NOTHING = 0
    PARAMS = 1
    DATA = 2
    BOTH = 3


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    depends: Depends
    differentiable: bool = False
    op: "Op | None" = None
    constant: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.aval.shape)

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)


@dataclasses.dataclass(eq=False)
class Op:
    equation: JaxprEqn
    inputs: tuple[Value, ...]
    serial: int
    outputs: tuple[Value, ...] = ()

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def __call__(self, *arrays: Any, **overrides: Any) -> list[Any]:
        primitive = self.equation.primitive
        params = primitive.get_bind_params({**self.equation.params, **overrides})
        with self.equation.ctx.manager:
            result = primitive.bind(*arrays, **params)
        return list(result) if primitive.multiple_results else [result]


def function_name(equation: JaxprEqn) -> str:
    """The primitive's name, or for a call that of JAX's own function. A user's has none."""
    body = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(equation.primitive.name)
    if body is None:
        return equation.primitive.name
    info = equation.params[body].jaxpr.debug_info
    return info.func_name if (info.func_filename or "").startswith(jax.__path__[0]) else ""


class Graph:
    """Builds values, inlining nested ``jit`` calls and sharing repeated work.

    A search stays whole for ``rewrites`` to find, as do functions with derivatives of their own.
    """

    def __init__(self, keep_derivative_rules: bool = True) -> None:
        self._calls = {"jit": "jaxpr"}
        if not keep_derivative_rules:
            self._calls |= dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], "call_jaxpr")
        self._known: dict[Any, Any] = {}
        self._serials = itertools.count()

    def trace(self, function: Callable[..., Any], *inputs: Value) -> Value:
        """Apply a JAX function with one result to values."""
        shapes = [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in inputs]
        return self.inline(jax.make_jaxpr(function)(*shapes), inputs)[0]

    def inline(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, inputs))
        for variable, constant in zip(jaxpr.constvars, closed.consts):
            values[variable] = self._constant(constant, variable.aval)

        def read(atom: Any) -> Value:
            literal = isinstance(atom, Literal)
            return self._constant(atom.val, atom.aval) if literal else values[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            body = self._calls.get(equation.primitive.name)
            if body and function_name(equation) != "searchsorted":
                results = self.inline(equation.params[body], operands)
            else:
                results = self.apply(equation, operands)
            values.update(zip(equation.outvars, results))
        return [read(atom) for atom in jaxpr.outvars]

    def apply(self, equation: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
        key = (equation.primitive, tuple(inputs), _hashable(equation.params))
        if key not in self._known:
            op = Op(equation, tuple(inputs), next(self._serials))
            depends = Depends.NOTHING
            for value in inputs:
                depends |= value.depends
            op.outputs = tuple(Value(var.aval, depends, op=op) for var in equation.outvars)
            flows = op.name != "stop_gradient" and any(value.differentiable for value in inputs)
            for value in op.outputs:
                value.differentiable = flows and value.is_real
            self._known[key] = op
        return list(self._known[key].outputs)

    def _constant(self, constant: Any, aval: Any) -> Value:
        plain = aval.shape == () and isinstance(aval.dtype, np.dtype)
        key = (aval, np.asarray(constant).tobytes() if plain else id(constant))
        return self._known.setdefault(key, Value(aval, Depends.NOTHING, constant=constant))


def _hashable(params: Mapping[str, Any]) -> Any:
    key = tuple(params.items())
    try:
        hash(key)
    except TypeError:
        return object()
    return key


def schedule(outputs: Iterable[Value], known: Container[Value] = ()) -> list[Op]:
    """The operations that give ``outputs`` from ``known`` values, in an order that runs."""
    needed: set[Op] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value.op is not None and value.op not in needed and value not in known:
            needed.add(value.op)
            pending.extend(value.op.inputs)
    return sorted(needed, key=lambda op: op.serial)


def evaluate(
    outputs: Sequence[Value],
    known: Mapping[Value, Any],
    run: Callable[..., list[Any]] = Op.__call__,
) -> list[Any]:
    arrays = dict(known)

    def read(value: Value) -> Any:
        return arrays[value] if value.constant is None else value.constant

    for op in schedule(outputs, known):
        arrays.update(zip(op.outputs, run(op, *map(read, op.inputs))))
    return [read(value) for value in outputs]
