"""What is wanted of one set of groups, and the strategy that suits it."""

from typing import NamedTuple

from .._data.catalogue import Groups
from .reduce.one_sweep import OneSweep, WholeEvents
from .reduce.row_sum import RowSum
from .reduce.strategy import Strategy
from .reduce.sums import MOST_WAITING
from .reduce.two_sweeps import TwoSweeps
from .trace.staging import StagedModel
from .trace.tracing import TracedModel

_SMALL_GRADIENT, _COST_OF_AN_ENTRY = 64, 8
"""The second is that of moving an entry of an event's gradient, in units of ``sweep_cost``."""


class Task(NamedTuple):
    model: TracedModel
    groups: Groups
    with_variance: bool = False
    """Whether its gradient covers the variance too."""
    finished_with: tuple[str, ...] | None = None
    """If the caller finishes each group, the columns of their data that it needs."""


def choose_strategy(task: Task, model: StagedModel, threaded_width: int | None) -> Strategy:
    """One sweep, unless the events need more than it keeps, or their gradients outweigh them.

    ``threaded_width`` is that of the strips, if they are the events' on a ``threaded_layout``.
    """
    if model.kind.is_plain_sum:
        return RowSum(1)
    if task.finished_with is not None or (task.with_variance and model.kind.is_weighted):
        return TwoSweeps(1, task.finished_with)
    if threaded_width and not task.with_variance and _gains_by_waiting(task, model, threaded_width):
        return WholeEvents(1)
    moments, counts = 1 + task.with_variance, task.groups.source.counts
    affordable = max(_SMALL_GRADIENT, counts.mean() * model.sweep_cost / _COST_OF_AN_ENTRY)
    is_large = moments * model.gradient_size > affordable and len(counts) > 1
    return TwoSweeps(1, None) if is_large else OneSweep(moments)


def _gains_by_waiting(task: Task, model: StagedModel, width: int) -> bool:
    """Whether an event's lookups fit the list, and are fewer than the tables' entries."""
    counts = task.groups.source.counts
    fits = -(-int(counts.max()) // width) * width * model.lookups <= MOST_WAITING
    is_long = model.gradient_size > max(counts.mean() * model.lookups, _SMALL_GRADIENT)
    others = [*model.direct, *(use.table for use in model.table_uses if not use.is_lookup)]
    return fits and is_long and sum(value.size for value in others) <= _SMALL_GRADIENT
