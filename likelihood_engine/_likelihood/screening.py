"""Samples that a model would misread without any error are refused.

JAX clamps an index that is past the end of its array, and float32 rounds a transit time to a
quarter of a day. Either gives a finite likelihood, which is wrong.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .._data.catalogue import LOG_REF_PRIOR, Groups, Name, describe_column
from .._data.params import Flat
from .._engine import Lookup, Task, TracedModel, lookups_in
from .formulas import Formula

_READ_TOGETHER, _RUN_TOGETHER = 2**16, 2**10
_STRETCHES, _STRETCH = 16, 256
"""Rounding is judged on so many stretches of so many samples, which are spread over the data."""
_MOST_SHIFT = 1e-3
"""How far rounding may move the log density of a typical sample."""
_OWN_ROUNDING = 1e-5
"""The share of a log density that float32's arithmetic loses in any case."""


class Arguments(NamedTuple):
    """All that one of the user's functions is applied to."""

    traced: TracedModel
    length: int
    example: dict[Any, np.ndarray]
    read: Callable[[int, int], dict[Name, np.ndarray]]
    describe: Callable[[int], str]


def _all_arguments(tasks: list[Task], formula: Formula) -> Iterator[Arguments]:
    for traced, groups, *_ in tasks:
        count = int(groups.source.starts[-1])
        yield Arguments(
            traced, count, groups.example(), groups.read_with_data, groups.describe_sample
        )
    if formula.event_term is not None:
        yield _event_data(formula.event_term, tasks[0].groups)


def _event_data(traced: TracedModel, events: Groups) -> Arguments:
    def read(start: int, stop: int) -> dict[Name, np.ndarray]:
        return {name: values[start:stop] for name, values in events.data.items()}

    owners = events.source.owners
    return Arguments(traced, len(events.normalisers), read(0, 1), read, owners.__getitem__)


@functools.partial(jax.jit, static_argnums=0)
def _apply(function: Callable[..., Any], params: Flat, arguments: list[np.ndarray]) -> Any:
    return jax.lax.map(lambda x: function(*params, *x), arguments, batch_size=_RUN_TOGETHER)


def _on_the_host(function: Callable[..., Any], params: Flat, arguments: list[np.ndarray]) -> Any:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return np.asarray(_apply(function, params, arguments))


def require_indices_in_range(tasks: list[Task], formula: Formula, example: Flat) -> None:
    """Every sample is looked at. The processes share out the work."""
    for rows in _all_arguments(tasks, formula):
        lookups = _lookups_by_whole_numbers(rows)
        begin, end = (
            rows.length * (jax.process_index() + x) // jax.process_count() for x in (0, 1)
        )
        for start in range(begin, end, _READ_TOGETHER) if lookups else ():
            table = rows.read(start, min(start + _READ_TOGETHER, end))
            arguments = rows.traced.arguments(table, min(_READ_TOGETHER, end - begin))
            for lookup, names in lookups.items():
                is_whole = all(_is_whole(table[name]) for name in names)
                for row in _harmed(lookup, example, arguments)[:1] if is_whole else ():
                    values = " and ".join(f"{describe_column(x)} is {table[x][row]}" for x in names)
                    raise ValueError(
                        f"{rows.describe(start + row)}: {values}, which indexes past the end of an "
                        f"array of length {lookup.length}. Indices count from 0, so subtract 1 "
                        "from any that count from 1. Or make the array longer, or clip the index."
                    )


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == np.round(values)).all())


def _lookups_by_whole_numbers(rows: Arguments) -> dict[Lookup, list[str]]:
    """Those whose index comes from such columns, and perhaps from integer parameters."""
    columns = dict(enumerate(rows.traced.columns, 3))
    whole = {x for x, name in columns.items() if _is_whole(rows.example.get(name, np.array(0.5)))}
    return {
        lookup: [columns[place] for place in sorted(lookup.sources & whole)]
        for lookup in lookups_in(rows.traced.function)
        if lookup.sources & whole and lookup.sources <= whole | {1}
    }


def _harmed(lookup: Lookup, example: Flat, arguments: list[np.ndarray]) -> np.ndarray:
    """The samples whose index is past the end, and is not masked."""
    overruns = lookup.is_nested or _on_the_host(lookup.overruns, example, arguments)
    if not np.any(overruns):
        return np.zeros(0, int)
    # An example may be all zeros, in which no entry could be told from another.
    reals, noise = example.reals, np.random.default_rng(0).uniform(0.1, 1, len(example.reals))
    points: list[Any] = [reals, reals + 0.05 * noise * (1 + abs(reals)), noise]
    results = np.array(
        [
            _on_the_host(lookup.results, example._replace(reals=x.astype(reals.dtype)), arguments)
            for x in points
        ]
    )
    rounding = 16 * np.finfo(results.dtype).eps
    matters = ~np.isclose(results, results[..., :1], rounding, 0, equal_nan=True).all(axis=(0, 2))
    # A model that has no weight anywhere cannot show that it masks the index.
    is_unknown = not lookup.is_nested and not np.isfinite(results).any()
    return np.flatnonzero(overruns & (matters | is_unknown))


def require_enough_digits(tasks: list[Task], formula: Formula, params: Flat) -> None:
    """In float32, whether rounding a column changes the model's values at those parameters."""
    if params.reals.dtype == np.float64:
        return
    for rows in _all_arguments(tasks, formula):
        table, first = _spread_sample(rows)
        for name in filter(table.__contains__, [*rows.traced.used_columns, LOG_REF_PRIOR]):
            with np.errstate(all="ignore"):
                error = np.abs(table[name] - table[name].astype(np.float32).astype(float))
                error = np.where(np.isfinite(error), error, 0)  # Placing refuses what overflows.
                if not error.any():
                    continue
                shifts = _shifts(rows.traced, params, table, name, error)
            if len(shifts) and np.mean(np.minimum(shifts, 1)) > _MOST_SHIFT:
                row = int(np.argmax(error.reshape(len(error), -1).max(axis=1)))
                raise ValueError(
                    f"float32 has too few digits for {describe_column(name)}: rounding it changes "
                    f"the model's values. {rows.describe(int(first[row]))} has "
                    f"{table[name][row]}, which moves by {error[row].max():.2g}. Use float64, "
                    "which is the default, or subtract a nearby number from the column."
                )


def _spread_sample(rows: Arguments) -> tuple[dict[Name, np.ndarray], np.ndarray]:
    """Some of the rows, and their numbers."""
    stretches = 1 if rows.length <= _STRETCHES * _STRETCH else _STRETCHES
    length = min(rows.length, _STRETCHES * _STRETCH) // stretches
    starts = np.linspace(0, rows.length - length, stretches).astype(int)
    parts = [rows.read(start, start + length) for start in starts.tolist()]
    table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return table, np.add.outer(starts, np.arange(length)).ravel()


def _shifts(
    traced: TracedModel, params: Flat, table: dict[Name, np.ndarray], name: Name, error: np.ndarray
) -> np.ndarray:
    """How far the rounding of one column moves the log density of each sample that has one.

    A true value lies between two float32 numbers, and the model is taken to be linear from one to
    the other. It is also tried on the far side, and the lesser change counts, so that a value
    which lies on a step of the model is not blamed for the step.
    """
    values, function = table[name], traced.function
    rounded = values.astype(np.float32)
    gap = np.abs(np.spacing(rounded)).astype(float)
    step = np.sign(values - rounded.astype(float)) * gap
    here, *beside = (
        _on_the_host(function, params, traced.arguments(table | {name: x}, len(x))).astype(float)
        for x in (values, rounded + step, rounded - step)
    )
    share = (error / gap).reshape(len(values), -1).max(axis=1)
    shifts = share * np.abs(np.subtract(beside, here)).min(axis=0)
    # An example far from the data gives huge log densities, whose last digits say nothing. That is
    # no excuse for a column whose values can no longer be told apart.
    spread = values.std(axis=0)
    is_blurred = (100 * error.mean(axis=0) > spread) & (spread > 1e-14 * abs(values).max(axis=0))
    shifts -= 0 if is_blurred.any() else _OWN_ROUNDING * np.abs(here)
    return np.maximum(shifts[np.isfinite(here) & ~np.isnan(shifts)], 0)
