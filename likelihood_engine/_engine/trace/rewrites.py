"""Identities that move work out of the loop over samples, or make it cheaper.

A rewrite changes a result only by rounding, and only where ``rounding`` finds that harmless.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from . import forms
from .function import SEARCH, Freezing, Function, like
from .graph import Depends, Graph, Op, Value, depends_of, schedule
from .guards import PRODUCTS
from .rolling import roll
from .rounding import Need, needs, twins
from .table_uses import find_use

Form = tuple[Any, ...]
"""A function, then its leading arguments that are not arrays."""
Term = tuple[bool, Value]
"""Whether it is subtracted, and its value."""

_WORTH_VECTORS = 2**12
_VECTOR_FORMS: dict[str, Form] = {
    "exp": (forms.exp,),
    "log": (forms.log, True),
    "log1p": (forms.log1p, True),
    "logistic": (forms.logistic,),
}
"""For large arrays of parameters. On a CPU, XLA's own functions take one number at a time."""


def rewrite(graph: Graph, output: Value, on_cpu: bool, cheapen: bool) -> tuple[Value, set[Value]]:
    """An equivalent of ``output`` that rounds as written wherever that matters, and its ``twins``.

    With ``cheapen`` it also has less work that depends on both parameters and data.
    """
    ops = schedule([output])
    log_sums = {op for op in ops if _computes(op, jnp.logaddexp)}
    need = needs(output, log_sums)
    summed = {value for op in ops if op.name != "mul" for value in op.inputs}

    def replace(op: Op, inputs: list[Value]) -> Value | None:
        if cheapen and op.name == SEARCH and op.depends == Depends.BOTH:
            return _call(graph, (forms.bisect, op.params["side"] == "right"), *inputs)
        if cheapen and (found := _flat_lookup(graph, op, inputs)):
            return found
        if len(op.outputs) != 1 or not _is_plain_arithmetic(op):
            return None
        is_exact = need[op.outputs[0]] == Need.EXACT
        if is_exact and op.name in PRODUCTS and op.outputs[0] in summed:
            return _call(graph, (forms.rounded,), *graph.apply(op.operation, inputs))
        if is_exact and op.name == "div" and inputs[0].constant is None:
            return _call(graph, (forms.divide,), *inputs)
        if is_exact or not cheapen:
            return None
        form = None
        if op.depends == Depends.BOTH:
            form = (forms.logaddexp,) if op in log_sums else _cheaper_form(op, on_cpu)
        elif on_cpu and op.depends == Depends.PARAMS and op.outputs[0].size >= _WORTH_VECTORS:
            form = _VECTOR_FORMS.get(op.name)
        return _call(graph, form, *inputs) if form else None

    output, *kept = graph.rebuild([output, *twins(output, need)], replace)
    # A guard puts one more op between a twin and the one before it.
    between = [x for value in kept if value.op for x in value.op.inputs]
    kept += [x for x in between if x.op and x.op.name in PRODUCTS and {*kept} & {*x.op.inputs}]
    if cheapen:
        output = roll(graph, _regroup_outermost_sum(graph, output), kept)
    return output, set(kept)


def _flat_lookup(graph: Graph, op: Op, inputs: list[Value]) -> Value | None:
    """One entry of a table of several axes, at indices that depend on data alone."""
    is_one_entry = op.name == "dynamic_slice" and len(inputs) > 2 and op.outputs[0].size == 1
    if not is_one_entry or depends_of(inputs[1:]) != Depends.DATA:
        return None
    if (use := find_use(graph, Op(op.operation, tuple(inputs), op.outputs))) is None:
        return None
    found = _call(graph, (forms.entry,), use.table, use.partner)
    return _call(graph, (_reshaped, op.outputs[0].shape), found)


def _reshaped(shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    return x.reshape(shape)


def _is_plain_arithmetic(op: Op) -> bool:
    dtypes = {value.dtype for value in (*op.inputs, *op.outputs)}
    return len(dtypes) == 1 and dtypes <= {np.dtype(np.float32), np.dtype(np.float64)}


def _frozen(form: Form, inputs: Sequence[Value]) -> Function:
    kinds = tuple((value.shape, value.dtype, value.differentiable) for value in inputs)
    return _frozen_for(form, kinds, jnp.result_type(float))


@functools.lru_cache(maxsize=512)
def _frozen_for(form: Form, kinds: tuple[Any, ...], _precision: Any) -> Function:
    inputs = [like(jax.ShapeDtypeStruct(*kind[:2]), Depends.PARAMS, kind[2]) for kind in kinds]
    # The primitives broadcast a scalar against an array, whatever the user's settings allow.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return Function(functools.partial(form[0], *form[1:]), inputs, Freezing(guarded=False))


def _call(graph: Graph, form: Form, *inputs: Value) -> Value:
    return _frozen(form, inputs).applied(graph, *inputs)[0]


def _computes(op: Op, function: Callable[..., Any]) -> bool:
    """Whether an op is that function of two arguments, in its value and in its derivatives.

    Its name cannot tell. ``vmap`` keeps the name and changes the axes, and ``custom_jvp`` keeps
    the name and changes the rule. So the function is traced on the same inputs, and compared.
    """
    if op.name != "custom_jvp_call" or len(op.inputs) != 2 or not _is_plain_arithmetic(op):
        return False
    if len({value.shape for value in op.inputs} - {()}) > 1:
        return False
    reference = _frozen((function,), op.inputs)
    found = [(x.operation.text, list(x.inputs)) for x in reference.ops]
    return found == [(op.operation.text, reference.inputs)]


def _cheaper_form(op: Op, on_cpu: bool) -> Form | None:
    depends = [value.depends or Depends.PARAMS for value in op.inputs]
    if op.name == "div" and depends[1] == Depends.PARAMS:
        return (forms.times_reciprocal,)
    if op.name == "div" and op.inputs[1].differentiable:
        return (forms.divide,)
    if op.name == "pow" and depends == [Depends.DATA, Depends.PARAMS]:
        return (forms.power_of_data,)
    if form := {"log": forms.log, "log1p": forms.log1p, "pow": forms.power}.get(op.name):
        return form, on_cpu
    for function, log in [(special.xlogy, jnp.log), (special.xlog1py, jnp.log1p)]:
        if depends == [Depends.PARAMS, Depends.DATA] and _computes(op, function):
            return forms.times_log, function, log
    return None


def _regroup_outermost_sum(graph: Graph, output: Value) -> Value:
    """Add up the terms on parameters alone, and those on data alone, before the others.

    The first two sums then leave the loop. No sum further in is touched, for it may be a
    cancellation that the user wrote with care. Neither is a difference such as ``x - mean``.
    """
    uses = collections.Counter(value for op in schedule([output]) for value in op.inputs)
    groups: dict[Depends, list[Term]] = collections.defaultdict(list)
    pending = [(False, output)]
    while pending:
        minus, value = pending.pop()
        op = value.op
        if (
            op is not None
            and op.name in ("add", "sub", "neg")
            and uses[value] <= 1
            and any(operand.depends == Depends.BOTH for operand in op.inputs)
        ):
            signs = {"add": [minus, minus], "sub": [minus, not minus], "neg": [not minus]}
            pending += reversed(list(zip(signs[op.name], op.inputs)))
        else:
            groups[value.depends or Depends.PARAMS].append((minus, value))
    minus, total = _signed_sum(graph, [_signed_sum(graph, terms) for terms in groups.values()])
    return _call(graph, (lax.neg,), total) if minus else total


def _signed_sum(graph: Graph, terms: Sequence[Term]) -> Term:
    """The sum with its first term's sign taken out, so that a lone column is not copied."""
    (sign, total), *rest = terms
    for minus, term in rest:
        total = _call(graph, (lax.add if minus == sign else lax.sub,), total, term)
    return sign, total
