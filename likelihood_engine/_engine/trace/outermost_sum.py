"""The terms of the log weight, in the order and the form that cost least.

No sum further in is touched, for it may be a cancellation that the user wrote with care. Neither
is a difference such as ``x - mean``.
"""

import collections
from collections.abc import Mapping, Sequence

from jax import lax

from . import forms
from .graph import Depends, Graph, Var, schedule
from .splicing import splice

Term = tuple[bool, Var]
"""Whether it is subtracted, and its value."""

_MOST_JOINED = 32
"""Their product then fits a float32, since each factor is brought between 1 and 2."""


def regrouped(graph: Graph, output: Var, logarithms: Mapping[Var, Sequence[Var]]) -> Var:
    """Add up the terms on parameters alone, and those on data alone, which then leave the loop.

    ``logarithms`` has the operand of each ``log``, and the two of each ``logaddexp``, that may be
    joined with the others.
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

    joinable = [x for x in groups.get(Depends.BOTH, ()) if x[1] in logarithms and uses[x[1]] == 1]
    joined = joinable[:_MOST_JOINED]
    kinds = tuple((minus, len(logarithms[value])) for minus, value in joined)
    # A small logaddexp is exact to far below one rounding of 1, and a product is not. That is lost
    # only where a plain logarithm has already brought an error of that size.
    if len(joined) > 1 and any(count == 1 for _, count in kinds):
        operands = [x for _, value in joined for x in logarithms[value]]
        total = splice(graph, (forms.sum_of_logarithms, kinds), *operands)
        groups[Depends.BOTH] = [
            *(x for x in groups[Depends.BOTH] if x not in joined),
            (False, total),
        ]
    minus, total = _signed_sum(graph, [_signed_sum(graph, terms) for terms in groups.values()])
    return splice(graph, (lax.neg,), total) if minus else total


def _signed_sum(graph: Graph, terms: Sequence[Term]) -> Term:
    """The sum with its first term's sign taken out, so that a lone column is not copied."""
    (sign, total), *rest = terms
    for minus, term in rest:
        total = splice(graph, (lax.add if minus == sign else lax.sub,), total, term)
    return sign, total
