"""A Python function frozen as a graph, which no later change to its closure can reach.

JAX's own trace is not frozen. It refers to the NumPy arrays that the function closed over, and
it traces a custom derivative rule only when somebody first differentiates. Here the arrays are
copied and the rules are traced at once, at every depth of nesting.
"""

import dataclasses
import enum
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .graph import Depends, Graph, Op, Operation, Var, content_hash, evaluate, schedule
from .guards import run_guarded

SEARCH = "searchsorted"
"""The name of the one operation that stands for ``jnp.searchsorted`` of a scalar."""

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CONTROL_FLOW = ("cond", "scan", "while")
_PRODUCTS = ("dot_general", "conv_general_dilated")
_LONGEST_GUARDED = 300
"""Guards on a longer function would take XLA minutes to compile. It rounds as ``jit`` would."""
_JAX_PRIMITIVES = {
    primitive
    for module in (lax, core.primitives)
    for primitive in vars(module).values()
    if isinstance(primitive, core.Primitive)
}
_JAX_NAMES = {primitive.name for primitive in _JAX_PRIMITIVES}


@dataclasses.dataclass(frozen=True)
class Freezing:
    """How to treat the functions nested in a trace."""

    orders: int = 2
    """Derivative rules are frozen up to this order. They call themselves, so there must be one."""
    guarded: bool = True
    """Whether nested functions keep their rounding to the last bit. See ``guards``."""
    find_searches: bool = True


class FrozenFunction:
    """Equal to another when both compute the same results and derivatives in the same way.

    Args:
        function: Takes arrays, and returns a pytree of them.
        inputs: A value like each argument.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Var],
        freezing: Freezing | None = None,
    ) -> None:
        self.inputs = [dataclasses.replace(x, op=None, constant=None) for x in inputs]
        # A new lambda, or JAX would answer from its cache of the function's earlier traces.
        traced = jax.make_jaxpr(lambda *arrays: function(*arrays), return_shape=True)
        closed, results = traced(*(value.abstract for value in inputs))
        self.tree = jax.tree.structure(results)
        freezer = _Freezer(freezing or Freezing())
        self.outputs, self._named = freezer.inline(closed, self.inputs), freezer.named
        self.ops = schedule(self.outputs)
        self.opaque = tuple(x for op in self.ops for x in op.operation.opaque)

    def __call__(self, *arrays: Any, run: Callable[..., list[Any]] = Op.__call__) -> Any:
        results = evaluate(self.outputs, dict(zip(self.inputs, arrays, strict=True)), run)
        return jax.tree.unflatten(self.tree, map(jnp.asarray, results))

    def marked(self, prefix: str) -> list[tuple[str, Var]]:
        """The values whose ``checkpoint_name`` has that prefix, each with the rest of its name."""
        named = self._named.items()
        return [(x.removeprefix(prefix), value) for value, x in named if x.startswith(prefix)]

    def inputs_behind(self, result: Var) -> set[int]:
        """The numbers of the arguments on which one of its values depends."""
        used = {result, *(value for op in schedule([result]) for value in op.inputs)}
        return {index for index, value in enumerate(self.inputs) if value in used}

    def inputs_used(self) -> Any:
        """In place of each result, the set of the arguments' numbers on which it depends."""
        return jax.tree.unflatten(self.tree, map(self.inputs_behind, self.outputs))

    def value_of(self, value: Var, *leading: Any) -> Any:
        """One of its values, from as many of the first arguments as that needs."""
        return evaluate([value], dict(zip(self.inputs, leading)))[0]

    def applied(self, graph: Graph, *inputs: Var) -> list[Var]:
        """The results for other inputs, as values of ``graph``."""
        return graph.rebuild(self.outputs, lambda *_: None, dict(zip(self.inputs, inputs)))

    @property
    def elements(self) -> int:
        return sum(op.elements for op in self.ops)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the operations and constants, which is the same in every process."""
        return self._hash(dict(enumerate(self.inputs)))

    def hash_with(self, names: Sequence[str]) -> str:
        """As ``fingerprint``, but the last inputs are known by those names, and count if used."""
        used = {*self.outputs, *(value for op in self.ops for value in op.inputs)}
        named = dict(zip(names, self.inputs[-len(names) :]))
        leading = dict(enumerate(self.inputs[: len(self.inputs) - len(names)]))
        return self._hash(leading | {x: named[x] for x in sorted(named) if named[x] in used})

    def _hash(self, inputs: Mapping[Any, Var]) -> str:
        results = (value for op in self.ops for value in op.outputs)
        labels = {x: name for name, x in [*inputs.items(), *enumerate(results, len(inputs))]}

        def names(values: Sequence[Var]) -> list[Any]:
            return [labels[x] if x.constant is None else content_hash(x.constant) for x in values]

        kinds = [(x.shape, str(x.dtype)) for x in inputs.values()]
        lines = [kinds, names(self.outputs)]
        lines += [[op.operation.text, *names(op.inputs)] for op in self.ops]
        return hashlib.sha256(repr(lines).encode()).hexdigest()[:32]

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, FrozenFunction)
            and (self.fingerprint, self.tree) == (other.fingerprint, other.tree)
            and all(a is b or (a == b) is True for a, b in zip(self.opaque, other.opaque))
        )


def like(array: Any, depends: Depends, differentiable: bool = False) -> Var:
    """An input with the shape and dtype of ``array``."""
    inexact = jnp.issubdtype(array.dtype, jnp.inexact)
    return Var(tuple(array.shape), array.dtype, depends, differentiable and inexact)


class _Freezer:
    """Turns one trace into values."""

    def __init__(self, freezing: Freezing) -> None:
        self._freezing, self._graph = freezing, Graph()
        self._frozen: dict[Any, Operation | None] = {}
        self.named: dict[Var, str] = {}
        """What ``checkpoint_name`` has named, whether or not the results depend on it."""

    def inline(self, traced: Any, inputs: Sequence[Var]) -> list[Var]:
        jaxpr: Any = getattr(traced, "jaxpr", traced)
        if any(_is_mutable(var) for equation in jaxpr.eqns for var in equation.outvars):
            # Its reads and writes have an order that their operands do not show, and JAX cannot
            # run them inside the likelihood's own derivative rule.
            raise TypeError(
                "A model cannot use a mutable array (jax.new_ref). Use array.at[...].set(...)."
            )
        values = dict(zip(jaxpr.invars, inputs))
        for variable, constant in zip(jaxpr.constvars, getattr(traced, "consts", ())):
            values[variable] = self._graph.constant(constant, variable.aval.dtype)

        def read(atom: Any) -> Var:
            aval = atom.aval
            if isinstance(atom, core.Literal):
                return self._graph.constant(atom.val, aval.dtype)
            return values[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            values.update(zip(equation.outvars, self._apply(equation, operands)))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[Var]) -> list[Var]:
        name, params = equation.primitive.name, equation.params
        if name == "name":
            self.named[inputs[0]] = str(params["name"])
        if name == "convert_element_type" and params["new_dtype"] == inputs[0].dtype:
            return inputs  # It changes a weak type alone, which a finished trace has no use for.
        if name in _CALLS:
            # The name only says when it is worth asking whether the call is a search.
            worth_asking = self._freezing.find_searches and params.get("name") == SEARCH
            if worth_asking and (search := self._once(_search, equation, inputs)):
                return self._graph.apply(search, inputs)
            return self.inline(params[_CALLS[name]], inputs)
        if name in _CUSTOM and not any(value.differentiable for value in inputs):
            return self.inline(params["call_jaxpr"], inputs)
        if name == "call_hi_primitive" and not self._freezing.find_searches:
            # From JAX 0.12 these two are primitives that stand for a function of ordinary ones.
            # They are opened only where their own derivative rules are no longer needed.
            known = [x for x in params.values() if type(x).__name__ in ("Einsum", "SearchSorted")]
            if known and not any(value.differentiable for value in inputs):
                opened = FrozenFunction(known[0].expand, inputs, self._freezing)
                return opened.applied(self._graph, *inputs)
        freeze = _custom if name in _CUSTOM else _primitive
        operation = self._once(freeze, equation, inputs)
        assert operation is not None
        return self._graph.apply(operation, inputs)

    def _once(self, freeze: Any, equation: Any, inputs: list[Var]) -> Operation | None:
        """Every call of one jitted function has the same equations, which need freezing once."""
        key = (id(equation), *((x.differentiable, Depends.TANGENT in x.depends) for x in inputs))
        if key not in self._frozen:
            self._frozen[key] = freeze(equation, inputs, self._freezing)
        return self._frozen[key]


def _is_mutable(variable: Any) -> bool:
    return not isinstance(variable.aval, jax.core.ShapedArray)


def _results(variables: Sequence[Any]) -> tuple[Any, ...]:
    return tuple((tuple(var.aval.shape), var.aval.dtype) for var in variables)


def _binding(equation: Any, params: dict[str, Any]) -> Callable[..., list[Any]]:
    primitive, context = equation.primitive, equation.ctx

    def run(*arrays: Any, **overrides: Any) -> list[Any]:
        with context.manager:
            result = primitive.bind(*arrays, **primitive.get_bind_params(params | overrides))
        return list(result) if primitive.multiple_results else [result]

    return run


def _primitive(equation: Any, inputs: list[Var], freezing: Freezing) -> Operation:
    """Any primitive but a call. The branches and bodies of control flow are frozen in turn."""
    name, params = equation.primitive.name, dict(equation.params)
    if name in _PRODUCTS and params["precision"] is None:
        # By default a card rounds the operands of a float32 product to ten bits, in TF32.
        params["precision"] = lax.Precision.HIGHEST, lax.Precision.HIGHEST
    bodies: list[FrozenFunction] = []
    if any(Depends.TANGENT in value.depends for value in inputs):
        freezing = dataclasses.replace(freezing, guarded=False)
    # A branch takes the operands as they are. In a loop's body any may come to have a derivative.
    varied: Iterable[bool] = [value.differentiable for value in inputs[1:]]
    if name != "cond":
        varied = itertools.repeat(any(value.differentiable for value in inputs))

    def frozen(closed: Any) -> Any:
        avals = [variable.aval for variable in closed.jaxpr.invars]
        arguments = [like(aval, Depends.PARAMS, own) for aval, own in zip(avals, varied)]
        bodies.append(body := FrozenFunction(core.jaxpr_as_fun(closed), arguments, freezing))
        # Constants stay inside the jit, as control flow expects of its bodies.
        return jax.make_jaxpr(jax.jit(_runner(body, freezing)))(*avals)

    described = dict(params)
    for key, value in equation.params.items() if name in _CONTROL_FLOW else ():
        if key == "branches" or key.endswith("jaxpr"):
            params[key] = tuple(map(frozen, value)) if key == "branches" else frozen(value)
            del described[key]
    opaque = [x for body in bodies for x in body.opaque]
    if equation.primitive not in _JAX_PRIMITIVES:
        opaque.append(equation.primitive)
        # Somebody else's primitive must not get the rule of one of JAX's that shares its name.
        name = f"another {name}" if name in _JAX_NAMES else name
    results = _results(equation.outvars)
    parts = [name, results, [body.fingerprint for body in bodies]]
    parts += [(key, *_describe(value, opaque)) for key, value in sorted(described.items())]
    inner = sum(body.elements for body in bodies)
    run, clips = _binding(equation, params), _asks_to_clip(equation)
    return Operation(
        name, params, results, run, repr(parts), tuple(opaque), inner, False, tuple(bodies), clips
    )


def _asks_to_clip(equation: Any) -> bool:
    """``a[i]`` and ``a.at[i].get(mode="clip")`` give one equation, and differ in who wrote it."""
    name, traceback = equation.primitive.name, equation.source_info.traceback
    is_clipping = name == "gather" and equation.params["mode"] == lax.GatherScatterMode.CLIP
    if not (is_clipping or name == "dynamic_slice") or traceback is None:
        return is_clipping
    callers = (frame.function_name for frame in traceback.frames)
    form = next((x for x in callers if x.endswith(("getitem__", "_getitem", "Ref.get"))), None)
    return is_clipping if form is None else form.endswith("Ref.get")


def _describe(param: Any, opaque: list[Any]) -> Iterator[str]:
    """Text for a primitive's parameter. One that text cannot tell apart joins ``opaque``."""
    if isinstance(param, tuple | list):
        yield repr([list(_describe(item, opaque)) for item in param])
    elif isinstance(param, np.ndarray):
        yield content_hash(param)
    elif hasattr(param, "eqns"):
        closed = param if hasattr(param, "consts") else core.ClosedJaxpr(param, ())
        inputs = [like(variable.aval, Depends.PARAMS) for variable in closed.jaxpr.invars]
        inner = FrozenFunction(core.jaxpr_as_fun(closed), inputs)
        opaque.extend(inner.opaque)
        yield inner.fingerprint
    else:
        if not isinstance(param, int | float | str | enum.Enum | np.dtype | np.generic | None):
            opaque.append(param)
        yield re.sub(r"0x[0-9a-f]+", "", repr(param))  # Addresses differ between processes.


def _runner(function: FrozenFunction, freezing: Freezing) -> Callable[..., Any]:
    is_guarded = freezing.guarded and len(function.ops) <= _LONGEST_GUARDED
    return lambda *arrays: function(*arrays, run=run_guarded if is_guarded else Op.__call__)


def _custom(equation: Any, inputs: list[Var], freezing: Freezing) -> Operation:
    """A function with a derivative rule of its own, which is traced now."""
    name, original = equation.primitive.name, _binding(equation, dict(equation.params))
    inputs = [
        like(x, x.depends & Depends.TANGENT | Depends.PARAMS, x.differentiable) for x in inputs
    ]
    fixed = [like(value, value.depends) for value in inputs]
    primal = FrozenFunction(core.jaxpr_as_fun(equation.params["call_jaxpr"]), fixed, freezing)
    results, varied = _results(equation.outvars), [value.differentiable for value in inputs]
    text, opaque, run = f"{name} {varied} {primal.fingerprint}", primal.opaque, original
    if freezing.orders:
        deeper = dataclasses.replace(freezing, orders=freezing.orders - 1)
        freeze_rule = _with_jvp if name == "custom_jvp_call" else _with_vjp
        try:
            rule, run = freeze_rule(original, inputs, primal, deeper)
            text, opaque = f"{text} {rule.fingerprint}", opaque + rule.opaque
        except Exception:  # The value needs no rule. JAX raises this again for a derivative.
            opaque += (equation,)
    return Operation(name, {}, results, run, text, opaque, primal.elements, _is_entrywise(primal))


def _is_entrywise(function: FrozenFunction) -> bool:
    """Nothing in it has an axis to act along, but to spread a scalar over the inputs' one shape."""
    shapes = {value.shape for value in (*function.inputs, *function.outputs)}
    return (len(shapes), len(function.outputs)) == (1, 1) and all(
        op.inputs[0].shape == () if op.name == "broadcast_in_dim" else acts_on_no_axis(op)
        for op in function.ops
    )


def acts_on_no_axis(op: Op) -> bool:
    settings = {key for key, value in op.params.items() if value is not None}
    return (
        settings <= {"y", "new_dtype", "weak_type", "rounding_method"} and not op.operation.opaque
    )


def _of_varied(original: Callable[..., Any], inputs: list[Var], arrays: Sequence[Any]) -> Any:
    """``original`` as a function of its differentiable arguments alone, and those arguments."""

    def partial(*varied: Any) -> list[Any]:
        rest = iter(varied)
        return original(*(next(rest) if x.differentiable else a for x, a in zip(inputs, arrays)))

    return partial, [array for x, array in zip(inputs, arrays) if x.differentiable]


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _no_tangent(value: Any) -> np.ndarray:
    return np.zeros(value.shape, jax.dtypes.float0)


def _with_jvp(
    original: Callable[..., Any], inputs: list[Var], primal: FrozenFunction, freezing: Freezing
) -> tuple[FrozenFunction, Callable[..., Any]]:
    def traced(*arrays: Any) -> Any:
        partial, varied = _of_varied(original, inputs, arrays)
        results, tangents = jax.jvp(partial, varied, list(arrays[len(inputs) :]))
        return results, [t for x, t in zip(results, tangents) if _is_inexact(x)]

    tangents = [like(x, Depends.TANGENT, True) for x in inputs if x.differentiable]
    rule = FrozenFunction(traced, [*inputs, *tangents], freezing)
    function = jax.custom_jvp(_runner(primal, freezing))

    @function.defjvp
    def jvp(arrays: Any, tangents: Any) -> Any:
        given = [t for x, t in zip(inputs, tangents) if x.differentiable]
        results, found = _runner(rule, freezing)(*arrays, *given)
        return results, [found.pop(0) if _is_inexact(x) else _no_tangent(x) for x in results]

    return rule, function


def _with_vjp(
    original: Callable[..., Any], inputs: list[Var], primal: FrozenFunction, freezing: Freezing
) -> tuple[FrozenFunction, Callable[..., Any]]:
    def traced(*arrays: Any) -> Any:
        partial, varied = _of_varied(original, inputs, arrays)
        results, pull_back = jax.vjp(partial, *varied)
        given = list(arrays[len(inputs) :])
        return pull_back([given.pop(0) if _is_inexact(x) else _no_tangent(x) for x in results])

    cotangents = [like(x, Depends.TANGENT, True) for x in primal.outputs if _is_inexact(x)]
    rule = FrozenFunction(traced, [*inputs, *cotangents], freezing)
    value = _runner(primal, freezing)
    function = jax.custom_vjp(value)

    def backward(arrays: Any, cotangents: Any) -> tuple[Any, ...]:
        given = [c for x, c in zip(primal.outputs, cotangents) if _is_inexact(x)]
        found = list(_runner(rule, freezing)(*arrays, *given))
        return tuple(found.pop(0) if x.differentiable else None for x in inputs)

    function.defvjp(lambda *arrays: (function(*arrays), arrays), backward)
    return rule, function


def _search(equation: Any, inputs: list[Var], _: Freezing) -> Operation | None:
    """The call as one operation, if it computes what ``jnp.searchsorted`` does for one key."""
    if len(inputs) != 2 or len(inputs[0].shape) != 1 or not inputs[0].size or inputs[1].size != 1:
        return None
    freezing, fixed = Freezing(find_searches=False), [like(x, Depends.PARAMS) for x in inputs]
    found = FrozenFunction(core.jaxpr_as_fun(equation.params["jaxpr"]), fixed, freezing)
    results = _results(equation.outvars)
    for side in ("left", "right"):
        search = functools.partial(_searched, side)
        if found.fingerprint == FrozenFunction(search, fixed, freezing).fingerprint:
            return Operation(SEARCH, {"side": side}, results, search, f"{SEARCH} {side}")
    return None


def _searched(side: Any, table: jax.Array, key: jax.Array) -> list[jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        return [jnp.searchsorted(table, key, side=side)]
