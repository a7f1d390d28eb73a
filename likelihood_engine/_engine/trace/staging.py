"""The model split in three: work on parameters alone, on data alone, and on both."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._data.catalogue import LOG_REF_PRIOR, OFFSET, Kind, Name
from ..._data.params import Flat
from .function import Freezing, FrozenFunction, like
from .graph import Depends, Graph, Op, Var, evaluate, schedule
from .rewrites import rewrite
from .table_uses import entrywise_ops_behind, find_use, run_sparing_unused_entries
from .tracing import TracedModel

_STORED_ELEMENTS = 48
"""The most numbers per sample that work on data alone may leave in memory."""
_LONGEST_FOLDED, _COST_OF_A_WEIGHT = 8, 25


class Prepared(NamedTuple):
    """What the loop needs from one parameter set."""

    differentiable: list[jax.Array]
    fixed: list[jax.Array]


class Gradients(NamedTuple):
    """Derivatives of one sample's log weight."""

    direct: list[Any]
    """With respect to each of ``StagedModel.direct``."""
    at_uses: list[Any]
    """With respect to the result of each table use."""
    partners: list[Any]
    """The value of each table use's partner."""


class StagedModel:
    """A model in the parts that run once for each call, once for all calls, and in the loop.

    Attributes:
        stored: The loop's inputs that depend on data alone. They are kept on the devices. With
            weighted samples, the last is the offset that their variance needs.
        differentiable: Its inputs that depend on parameters alone, and have a gradient.
        fixed: Its other inputs, such as the edges of a support.
        direct: The differentiable inputs that the loop uses other than as a table.
        table_uses: Its lookups in, and products with, the differentiable inputs.
        columns: The columns from which the stored values are computed, by name.
        by_event: The columns and stored values that are the same for all of an event's samples.
    """

    def __init__(self, traced: TracedModel, kind: Kind, on_cpu: bool, cheapen: bool) -> None:
        self.traced, self.kind, self._identity = traced, kind, (traced, kind, on_cpu, cheapen)
        self._params, raw = traced.function.inputs[:2], traced.function.inputs[2:]
        graph = Graph()
        self._output, duplicates = rewrite(graph, traced.function.outputs[0], on_cpu, cheapen)
        inputs, loop = _split([self._output], duplicates)
        reached = _with_a_gradient(self._output, inputs)
        uses = (find_use(graph, op) for op in loop)
        self.table_uses = [use for use in uses if use and use.table in reached]
        self._results = [self._output, *(use.partner for use in self.table_uses)]

        inputs, self._loop = _split(self._results, duplicates)
        self.stored = [value for value in inputs if value.depends == Depends.DATA]
        self.differentiable = [value for value in inputs if value in reached]
        self.fixed = [x for x in inputs if x.depends != Depends.DATA and x not in reached]
        tables = {use.op: use.table for use in self.table_uses}
        used = {value for op in self._loop for value in op.inputs if value is not tables.get(op)}
        self.direct = [value for value in self.differentiable if value in used]
        needed = {*self.stored, *(value for op in schedule(self.stored) for value in op.inputs)}
        names: list[Name] = [LOG_REF_PRIOR, *traced.columns]
        self.columns = {name: value for name, value in zip(names, raw) if value in needed}
        if kind.is_weighted:
            self.columns[OFFSET] = like(raw[0], Depends.DATA)
            self.stored.append(self.columns[OFFSET])
        self.by_event = {x for name, x in self.columns.items() if name in kind.by_group}
        for op in schedule(self.stored):
            if all(x in self.by_event or x.depends == Depends.NOTHING for x in op.inputs):
                self.by_event.update(op.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StagedModel) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def by_sample(self) -> "StagedModel":
        """The same, but it takes each of ``by_event`` from the sample and not from the strip."""
        traced, kind, *options = self._identity
        return stage(traced, kind._replace(by_group=frozenset()), *options)

    def like(self, traced: TracedModel, kind: Kind) -> "StagedModel":
        """Another model, staged for the same kind of device and kernel."""
        return stage(traced, kind, *self._identity[2:])

    @property
    def gradient_size(self) -> int:
        """How many numbers of ``Prepared`` have a gradient."""
        return sum(value.size for value in self.differentiable)

    @property
    def lookups(self) -> int:
        """How many of those numbers one sample looks up."""
        return sum(x.partner.size * len(x.offsets) for x in self.table_uses if x.is_lookup)

    @property
    def loop_length(self) -> int:
        """Work on constants alone does not count, since LLVM makes literals of it."""
        return sum(op.depends != Depends.NOTHING for op in self._loop)

    @functools.cached_property
    def loop_elements(self) -> int:
        """How many numbers the loop computes for one sample: a measure of its work and scratch."""
        computed = sum(op.elements for op in self._loop)
        return computed + sum(value.size for value in self.stored + self.direct)

    @property
    def largest_array(self) -> int:
        """The size of the largest that the loop computes for one sample."""
        return max((value.size for op in self._loop for value in op.outputs), default=1)

    @property
    def sweep_cost(self) -> int:
        """The same, with as many more as would take the time of the sample's exponential."""
        return self.loop_elements + _COST_OF_A_WEIGHT

    @functools.cached_property
    def prepared_elements(self) -> int:
        """How many numbers the work on parameters alone computes."""
        return sum(op.elements for op in schedule(self.differentiable + self.fixed))

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def prepare(self, params: Flat, for_reverse_mode: bool = False) -> Prepared:
        """The work on parameters alone."""
        sparing = entrywise_ops_behind(self.table_uses) if for_reverse_mode else ()

        def run(op: Op, *arrays: Any) -> list[Any]:
            return run_sparing_unused_entries(op, *arrays) if op in sparing else op(*arrays)

        arrays = evaluate(self.differentiable + self.fixed, dict(zip(self._params, params)), run)
        return Prepared(arrays[: len(self.differentiable)], arrays[len(self.differentiable) :])

    def derive(self, columns: Sequence[jax.Array]) -> list[jax.Array]:
        """The work on data alone: the ``stored`` values that are not columns, for one sample."""
        derived = [value for value in self.stored if value.op is not None]
        return evaluate(derived, dict(zip(self.columns.values(), columns)))

    def _known(self, prepared: Prepared, stored: Sequence[jax.Array]) -> dict[Var, Any]:
        arrays = [*prepared.differentiable, *prepared.fixed, *stored]
        return dict(zip(self.differentiable + self.fixed + self.stored, arrays))

    def log_weight(self, prepared: Prepared, stored: Sequence[jax.Array]) -> jax.Array:
        """The loop's work for one sample."""
        return self._if_weighted(evaluate([self._output], self._known(prepared, stored))[0], stored)

    def _if_weighted(self, log_weight: jax.Array, stored: Sequence[jax.Array]) -> jax.Array:
        """A sample whose own weight is zero adds nothing, even where the model is NaN."""
        if not self.kind.is_weighted:
            return log_weight
        return jnp.where(stored[-1] < jnp.inf, log_weight, -jnp.inf)

    def log_weight_and_gradients(
        self, prepared: Prepared, stored: Sequence[jax.Array]
    ) -> tuple[jax.Array, Gradients]:
        """The same with its derivatives.

        A table is held constant, and a zero is added to the result of each of its uses. The
        derivative with respect to that zero is the one at the use's result.
        """
        known = self._known(prepared, stored)
        uses = {use.op: (index, use) for index, use in enumerate(self.table_uses)}

        def perturbed(direct: list[jax.Array], zeros: list[jax.Array]) -> tuple[Any, list[Any]]:
            def run(op: Op, *arrays: Any) -> list[Any]:
                if op not in uses:
                    return op(*arrays)
                index, use = uses[op]
                operands = list(arrays)
                operands[use.operand] = known[use.table]
                return [op(*operands)[0] + zeros[index]]

            output, *partners = evaluate(self._results, known | dict(zip(self.direct, direct)), run)
            return output, partners

        # Only -0 leaves every number as it is, since -0 + 0 is 0.
        results = [use.op.outputs[0] for use in self.table_uses]
        zeros = [jnp.full(value.shape, -0.0, value.dtype) for value in results]
        differentiate = jax.value_and_grad(perturbed, argnums=(0, 1), has_aux=True)
        (output, partners), found = differentiate([known[value] for value in self.direct], zeros)
        return self._if_weighted(output, stored), Gradients(found[0], found[1], partners)


@functools.lru_cache(maxsize=16)
def stage(traced: TracedModel, kind: Kind, on_cpu: bool, cheapen: bool) -> StagedModel:
    """One staged model for all the catalogues that a model is used on."""
    return StagedModel(traced, kind, on_cpu, cheapen)


def _split(results: Sequence[Var], duplicates: set[Var]) -> tuple[list[Var], list[Op]]:
    """The loop's inputs and its ops."""

    def is_quickly_folded(constant: Var) -> bool:
        """LLVM makes a literal of it. A long way to a constant is left to XLA, outside the loop."""
        return constant.shape == () and len(schedule([constant])) <= _LONGEST_FOLDED

    def stays_inside(value: Var) -> bool:
        return (
            value.depends == Depends.BOTH
            or value.constant is not None
            or value in duplicates
            or (value.depends == Depends.NOTHING and is_quickly_folded(value))
            # The sums of gradients are real, so a complex value cannot take one out of the loop.
            or (value.differentiable and not value.is_real)
        )

    values = [*(value for op in schedule(results) for value in op.inputs), *results]
    outside = {value for value in set(values) if not stays_inside(value)}
    while True:
        loop = schedule(results, outside)
        used = dict.fromkeys([*(value for op in loop for value in op.inputs), *results])
        inputs = [value for value in used if value in outside]
        derived = [x for x in inputs if x.depends == Depends.DATA and x.op is not None]
        if sum(value.size for value in derived) <= _STORED_ELEMENTS:
            return inputs, loop
        # Large values on data alone are computed again in every call, and not stored.
        outside.remove(max(derived, key=lambda value: value.size))


def _with_a_gradient(output: Var, inputs: list[Var]) -> set[Var]:
    """The loop's inputs that a gradient reaches, as JAX finds them.

    One that is only compared, or stopped, has none at all. That is not the same as a gradient of
    zero, which would turn into NaN on its way back through ``log(weight)`` at a weight of zero.
    """
    candidates = [value for value in inputs if value.differentiable]

    def pull_back(cotangent: jax.Array, *arrays: jax.Array) -> Any:
        known = dict(zip(inputs, arrays))

        def at(*varied: jax.Array) -> jax.Array:
            return evaluate([output], known | dict(zip(candidates, varied)))[0]

        return jax.vjp(at, *(known[value] for value in candidates))[1](cotangent)

    arguments = [like(output, Depends.TANGENT), *(like(x, Depends.PARAMS) for x in inputs)]
    try:
        gradients = FrozenFunction(pull_back, arguments, Freezing(find_searches=False)).outputs
    except Exception:  # The model has a value and no gradient. JAX says why when asked for one.
        return set(candidates)
    return {x for x, gradient in zip(candidates, gradients) if Depends.TANGENT in gradient.depends}
