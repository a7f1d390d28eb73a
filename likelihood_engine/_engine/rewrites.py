"""Identities that move work out of the loop over samples, or make it cheaper."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from . import numerics
from .graph import Depends, Graph, Op, Value, function_name, schedule

# One unit of rounding in an input of these can change the result by a whole step.
_STEPS = {"eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "round", "sign", "rem"}
_FORMS = {"logaddexp": numerics.logaddexp}
_CPU_FORMS = _FORMS | {"log": numerics.log, "log1p": numerics.log1p}


def optimise(graph: Graph, output: Value, on_cpu: bool) -> Value:
    """An equivalent of ``output`` with less work that depends on both parameters and data."""
    output = _rebuild(graph, output, functools.partial(_unrolled_search, graph))
    ops = schedule([output])
    exact = set(schedule(value for op in ops if _is_step(op) for value in op.inputs))

    def substitute(op: Op, inputs: Sequence[Value]) -> Value | None:
        form = None if op in exact else _cheaper_form(op, on_cpu)
        if op.name == "div" and op.inputs[1].differentiable:
            form = form or numerics.divide
        return graph.trace(form, *inputs) if form else None

    return _regroup_sums(graph, _rebuild(graph, output, substitute), exact)


def _is_step(op: Op) -> bool:
    return op.name in _STEPS or not any(value.is_real for value in op.outputs)


def _rebuild(
    graph: Graph, output: Value, replace: Callable[[Op, Sequence[Value]], Value | None]
) -> Value:
    new: dict[Value, Value] = {}
    for op in schedule([output]):
        inputs = [new.get(value, value) for value in op.inputs]
        in_loop = all(value.depends == Depends.BOTH for value in op.outputs)
        replacement = replace(op, inputs) if in_loop else None
        results = [replacement] if replacement else graph.apply(op.equation, inputs)
        new.update(zip(op.outputs, results))
    return new.get(output, output)


def _unrolled_search(graph: Graph, op: Op, inputs: Sequence[Value]) -> Value | None:
    """``searchsorted``, on which ``interp`` and ``digitize`` rest, as lookups with no loop."""
    if function_name(op.equation) != "searchsorted" or len(inputs) != 2:
        return None
    table, key = (value.aval for value in inputs)
    comparable = table.dtype == key.dtype or (inputs[1].is_real and not inputs[0].is_real)
    if key.shape or not table.shape[0] or not comparable:
        return None
    with jax.ensure_compile_time_eval():  # The call does not show its side, but a tie does.
        (tie,) = op(jnp.zeros(table.shape, table.dtype), jnp.zeros((), key.dtype))
        from_the_right = bool(tie)

    def bisect(table: jax.Array, key: jax.Array) -> jax.Array:
        table = lax.stop_gradient(table).astype(key.dtype)
        low, high = jnp.int32(0), jnp.int32(len(table))
        for _ in range(len(table).bit_length()):
            middle = lax.shift_right_logical(low + high, jnp.int32(1))
            entry = lax.dynamic_index_in_dim(
                table, middle, keepdims=False, allow_negative_indices=False
            )
            # NaN sorts last.
            if from_the_right:
                before = (key < entry) | ((entry != entry) & (key == key))
            else:
                before = (key <= entry) | (entry != entry)
            low, high = jnp.where(before, low, middle), jnp.where(before, middle, high)
        return high.astype(tie.dtype)

    return graph.trace(bisect, *inputs)


def _cheaper_form(op: Op, on_cpu: bool) -> Callable[..., Any] | None:
    name, depends = function_name(op.equation), [value.depends for value in op.inputs]
    if not all(value.is_real for value in op.inputs):
        return None
    if name == "div" and depends[1] != Depends.BOTH:
        return lambda x, y: x * (1 / y)
    if name == "pow" and depends == [Depends.DATA, Depends.PARAMS]:
        return _power_of_data
    if name in ("xlogy", "xlog1py") and depends == [Depends.PARAMS, Depends.DATA]:
        return functools.partial(_times_log, jnp.log if name == "xlogy" else jnp.log1p)
    if op.outputs[0].aval.dtype in (jnp.float32, jnp.float64):
        return (_CPU_FORMS if on_cpu else _FORMS).get(name)
    return None


def _power_of_data(base: jax.Array, power: jax.Array) -> jax.Array:
    """``base ** power`` as an exponential, so that the logarithm is taken once."""
    log_base = jnp.log(jnp.where(base == 0, 1, jnp.abs(base)))
    log_base = jnp.minimum(log_base, jnp.finfo(base.dtype).max)
    fixed = lax.stop_gradient(power)
    factor = jnp.where(base < 0, (-1.0) ** fixed, jnp.where(base == 0, 0.0**fixed, 1))
    return factor * jnp.exp(power * log_base)


def _times_log(log: Callable[..., Any], x: jax.Array, y: jax.Array) -> jax.Array:
    logarithm = log(y)
    return x * jnp.where((x == 0) & ~jnp.isfinite(logarithm), 0, logarithm)


def _regroup_sums(graph: Graph, output: Value, exact: set[Op]) -> Value:
    """Add up the terms on parameters alone, and those on data alone, before the others.

    A sum with no term on both, such as ``x - mean``, stays as written: it may cancel.
    """
    ops = schedule([output])
    uses = collections.Counter(value for op in ops for value in op.inputs)
    exact = exact | set(schedule(value for op in ops if _is_step(op) for value in op.inputs))
    terms_of: dict[Value, list[tuple[bool, Value]]] = {}

    def regroup(op: Op, inputs: Sequence[Value]) -> Value | None:
        is_sum = (
            op.name in ("add", "sub") and op.outputs[0].aval.shape == () and op.outputs[0].is_real
        )
        if not is_sum or op in exact or all(v.depends != Depends.BOTH for v in inputs):
            return None
        terms = []
        for negate, old, new in zip((False, op.name == "sub"), op.inputs, inputs):
            inner = terms_of.get(old) if uses[old] == 1 else None
            terms += [(negate != minus, term) for minus, term in inner or [(False, new)]]
        terms_of[op.outputs[0]] = terms
        groups = collections.defaultdict(list)
        for minus, term in terms:
            groups[term.depends or Depends.PARAMS].append((minus, term))
        minus, total = _signed_sum(graph, [_signed_sum(graph, g) for g in groups.values()])
        return graph.trace(lax.neg, total) if minus else total

    return _rebuild(graph, output, regroup)


def _signed_sum(graph: Graph, terms: Sequence[tuple[bool, Value]]) -> tuple[bool, Value]:
    """The sum with its first term's sign taken out, so that a lone column is not copied."""
    (sign, total), *rest = terms
    for minus, term in rest:
        total = graph.trace(lax.add if minus == sign else lax.sub, total, term)
    return sign, total
