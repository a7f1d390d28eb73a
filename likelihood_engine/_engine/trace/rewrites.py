"""Identities that move work out of the loop over samples, or make it cheaper.

A rewrite changes a result only by rounding, and only where ``rounding`` finds that harmless.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from . import forms
from .broadcasts import without_repeats
from .control_flow import opened
from .entries import one_entry
from .function import SEARCH
from .graph import Depends, Graph, Op, Var, schedule
from .guards import PRODUCTS
from .outermost_sum import regrouped
from .rolling import roll
from .rounding import Need, duplicates, needs
from .splicing import Form, frozen, splice

_WORTH_VECTORS = 2**12
_VECTOR_FORMS: dict[str, Form] = {
    "exp": (forms.exp,),
    "log": (forms.log, True),
    "log1p": (forms.log1p, True),
    "logistic": (forms.logistic,),
}
"""For large arrays of parameters. On a CPU, XLA's own functions take one number at a time."""


def rewrite(graph: Graph, output: Var, on_cpu: bool, cheapen: bool) -> tuple[Var, set[Var]]:
    """An equivalent of ``output`` that rounds as written where that matters, and its duplicates.

    With ``cheapen`` it also has less work that depends on both parameters and data.
    """
    if cheapen:
        output = without_repeats(graph, opened(graph, [output])[0])
    ops = schedule([output])
    log_sums = {op for op in ops if _computes(op, jnp.logaddexp)}
    need = needs(output, log_sums)
    summed = {value for op in ops if op.name != "mul" for value in op.inputs}
    logarithms: dict[Var, list[Var]] = {}

    def replace(op: Op, inputs: list[Var]) -> Var | None:
        if cheapen and op.name == SEARCH and op.depends == Depends.BOTH:
            return splice(graph, (forms.bisect, op.params["side"] == "right"), *inputs)
        if cheapen and (found := one_entry(graph, op, inputs)):
            return found
        if len(op.outputs) != 1 or not _is_plain_arithmetic(op):
            return None
        is_exact = need[op.outputs[0]] == Need.EXACT
        if is_exact and op.name in PRODUCTS and op.outputs[0] in summed:
            return splice(graph, (forms.rounded,), *graph.apply(op.operation, inputs))
        if is_exact and op.name == "div" and inputs[0].constant is None:
            return splice(graph, (forms.divide,), *inputs)
        if is_exact and cheapen and op.name == "pow" and op.depends == Depends.BOTH:
            return splice(graph, (forms.exact_power, on_cpu), *inputs)
        if is_exact or not cheapen:
            return None
        form = None
        if op.depends == Depends.BOTH:
            form = (forms.logaddexp,) if op in log_sums else _cheaper_form(op, on_cpu)
        elif on_cpu and op.depends == Depends.PARAMS and op.outputs[0].size >= _WORTH_VECTORS:
            form = _VECTOR_FORMS.get(op.name)
        if form is None:
            return None
        result = splice(graph, form, *inputs)
        if on_cpu and op.depends == Depends.BOTH and (op.name == "log" or op in log_sums):
            logarithms[result] = inputs
        return result

    output, *kept = graph.rebuild([output, *duplicates(output, need)], replace)
    # A guard puts one more op between a duplicate and the one before it.
    between = [x for value in kept if value.op for x in value.op.inputs]
    kept += [x for x in between if x.op and x.op.name in PRODUCTS and {*kept} & {*x.op.inputs}]
    if cheapen:
        output = roll(graph, regrouped(graph, output, logarithms), kept)
    return output, set(kept)


def _is_plain_arithmetic(op: Op) -> bool:
    dtypes = {value.dtype for value in (*op.inputs, *op.outputs)}
    return len(dtypes) == 1 and dtypes <= {np.dtype(np.float32), np.dtype(np.float64)}


def _computes(op: Op, function: Callable[..., Any]) -> bool:
    """Whether an op is that function of two arguments, in its value and in its derivatives.

    Its name cannot tell. ``vmap`` keeps the name and changes the axes, and ``custom_jvp`` keeps
    the name and changes the rule. So the function is traced on the same inputs, and compared.
    """
    if op.name != "custom_jvp_call" or len(op.inputs) != 2 or not _is_plain_arithmetic(op):
        return False
    if len({value.shape for value in op.inputs} - {()}) > 1:
        return False
    reference = frozen((function,), op.inputs)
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
    if _ends_with(op, "abs", "neg", "exp", "log1p"):
        return (forms.log1p_up_to_one,)
    if form := {"log": forms.log, "log1p": forms.log1p, "pow": forms.power}.get(op.name):
        return form, on_cpu
    for function, log in [(special.xlogy, jnp.log), (special.xlog1py, jnp.log1p)]:
        if depends == [Depends.PARAMS, Depends.DATA] and _computes(op, function):
            return forms.times_log, function, log
    return None


def _ends_with(op: Op | None, *names: str) -> bool:
    """Whether it is the last of those ops, each of which takes the result of the one before."""
    if not names:
        return True
    return op is not None and op.name == names[-1] and _ends_with(op.inputs[0].op, *names[:-1])
