"""The engine beside the user's plain function, on some of the real samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp, softmax

from .._data.catalogue import Kind
from .._data.events import Events, Rows
from .._data.params import Flat
from .._data.tables import BARE, Columns
from .._likelihood import Core

_TABLES, _SAMPLES_OF_A_TABLE = 16, 8
_TOLERANCES = {4: 2e-3, 8: 1e-7}
_MOST_RECHECKED = 16


class Disagreement(NamedTuple):
    message: str
    params: Any


def disagreement(core: Core, parameter_sets: list[Any]) -> Disagreement | None:
    """The first difference in value or gradient, beyond rounding."""
    plan, counts = core.host.plan, core.catalogue.counts
    if len({*plan.loops}) == 1 and core.host.models[0] is core.host.models[1]:
        return _in_one_loop(core, 0, range(len(counts)), parameter_sets)
    ranges = [range(len(core.catalogue.groups[0].normalisers)), range(len(counts) - 1, len(counts))]
    found = (_in_one_loop(core, i, ranges[i], parameter_sets) for i in range(len(plan.loops)))
    return next(filter(None, found), None)


def _in_one_loop(
    core: Core, loop: int, tables: range, parameter_sets: list[Any]
) -> Disagreement | None:
    """The samples go through the same compiled loop as in the run.

    Each is an event by itself, which shows its own log weight and gives its gradient full weight,
    however unlikely it is. One more event has them all, which tests the sums.
    """
    task = core.host.plan.tasks[loop]
    table, prior, places = _some_samples(core, loop, tables)
    events, together = _as_events(task.groups.kind, table, prior)
    engine, plain = core.on(events, loop_of=loop), _Plain(core, loop, table, prior)
    has_rows = task.groups.is_plain_sum
    for params in parameter_sets:
        flat = jax.device_get(core.structure.flatten(params))
        *by_both_passes, gradient = engine.log_sums(params)
        for log_z in (x if has_rows else x[:-1] for x in by_both_passes):
            values, gradients = plain.terms(flat, log_z[:-1])
            with np.errstate(all="ignore"):
                mean = logsumexp(values[together]) - np.log(len(together))
                expected = np.append(values, values.sum() if has_rows else mean)
            if (differs := _differ(log_z, expected)).any():
                row = int(np.argmax(differs))
                where = [*places, "Over some samples together"][row]
                found = f"the engine's log weight is {log_z[row]:.9g}"
                return Disagreement(f"{where}: {found} and the model's {expected[row]:.9g}", params)
        weights = np.ones(len(values))
        if not has_rows and np.isfinite(values[together].max()):
            weights[together] += softmax(values[together])
        is_comparable = not has_rows or np.isfinite(values).all()
        if is_comparable and (
            message := plain.gradient_fault(flat, values, weights, gradients, gradient)
        ):
            return Disagreement(message, params)
    return None


def _as_events(kind: Kind, table: Columns, prior: np.ndarray) -> tuple[Events | Rows, np.ndarray]:
    """Events of the same kind as the run's, and the samples that the last one has."""
    if kind.is_plain_sum:
        return Rows(table.get(BARE, table)), np.arange(len(prior))
    data = {name: table[name] for name in table if name in kind.by_group}
    alike = [(x == x[:1]).reshape(len(x), -1).all(axis=1) for x in data.values()]
    together = np.flatnonzero(np.all([np.ones(len(prior), bool), *alike], axis=0))
    groups = [*np.arange(len(prior))[:, None], together]
    tables = [{n: x[rows] for n, x in table.items() if n not in data} for rows in groups]
    return Events(
        [x.get(BARE, x) for x in tables],
        log_ref_prior=[prior[rows] for rows in groups],
        log_weights=[np.zeros(len(rows)) for rows in groups] if kind.is_weighted else None,
        event_data={n: np.concatenate([x, x[:1]]) for n, x in data.items()} or None,
    ), together


def _some_samples(core: Core, loop: int, tables: range) -> tuple[Columns, np.ndarray, list[str]]:
    """Samples from tables spread over the catalogue, their prior, and how a message names each."""
    catalogue, task = core.catalogue, core.host.plan.tasks[loop]
    # The injections may lack columns that the model names and does not use.
    named = catalogue.groups[0].example() | task.groups.example()
    example = {name: named[name] for name in task.model.columns}
    rows, priors, places = [], [], []
    for table in np.unique(np.linspace(tables[0], tables[-1], _TABLES).astype(int)).tolist():
        (groups, index), last = catalogue.locate(table), catalogue.counts[table] - 1
        count = _SAMPLES_OF_A_TABLE * (_TABLES if len(tables) == 1 else 1)
        for row in np.unique(np.linspace(0, last, count).astype(int)).tolist():
            own = catalogue.read(table, row, row + 1)
            rows.append(example | {name: own[name] for name in task.model.used_columns})
            priors.append(groups.source.read(index, row, row + 1).log_ref_prior[0])
            places.append(f"{catalogue.owner(table)}, sample {row}")
    columns = {name: np.concatenate([row[name] for row in rows]) for name in example}
    return columns, np.array(priors), places


def _differ(ours: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """The engine gives NaN for a weight that is infinite."""
    tolerance, plain = _TOLERANCES[ours.itemsize], np.where(plain == np.inf, np.nan, plain)
    return ~np.isclose(ours, plain, tolerance, tolerance, equal_nan=True)


class _Plain:
    """The user's function as it is now, in plain JAX, one sample at a time.

    ``jit`` itself is sometimes the one that is wrong, so a difference is confirmed another way.
    """

    def __init__(self, core: Core, loop: int, table: Columns, prior: np.ndarray) -> None:
        traced, model = core.host.plan.tasks[loop].model, core.host.models[loop]
        shapes, self._structure = (
            dict(zip(traced.columns, traced.function.inputs[3:])),
            core.structure,
        )
        columns = {name: values.astype(shapes[name].dtype) for name, values in table.items()}
        self._samples = columns, prior.astype(core.dtype)

        def log_weight(reals: Any, integers: Any, sample: Any) -> jax.Array:
            params, (own, log_ref_prior) = core.structure.unflatten(Flat(reals, integers)), sample
            return jnp.asarray(model(params, own.get(BARE, own)), float) - log_ref_prior

        self._log_weight, self._both = log_weight, jax.value_and_grad(log_weight)
        self._mapped = jax.jit(lambda flat, samples: self._map(self._both, flat, samples))

    @staticmethod
    def _map(function: Callable[..., Any], flat: Flat, samples: Any) -> Any:
        return jax.lax.map(lambda sample: function(*flat, sample), samples)

    def terms(self, flat: Flat, engines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's log weight and gradient. Without ``jit`` where the engine's differs."""
        values, gradients = map(np.array, self._mapped(flat, self._samples))
        for row in np.flatnonzero(_differ(engines, values))[:_MOST_RECHECKED]:
            sample = jax.tree.map(lambda x, row=row: jnp.asarray(x[row]), self._samples)
            values[row], gradients[row] = self._both(*flat, sample)
            if _differ(engines[row : row + 1], values[row : row + 1]).any():
                break
        return values, gradients

    def gradient_fault(
        self,
        flat: Flat,
        values: np.ndarray,
        weights: np.ndarray,
        gradients: np.ndarray,
        ours: np.ndarray,
    ) -> str | None:
        """Where the model's own gradient is NaN, there is nothing to compare."""
        if not (values < np.inf).all() or not np.isfinite(values).any():
            return None
        live = values > -np.inf
        weights = weights[live]

        def compare(gradients: np.ndarray, ours: Any) -> tuple[Any, Any]:
            with np.errstate(all="ignore"):
                total, size = weights @ gradients[live], weights @ np.abs(gradients[live])
                agrees = np.abs(ours - total) <= _TOLERANCES[values.itemsize] * (1 + size)
            return total, np.isfinite(total) & ~agrees

        totals, differs = compare(gradients, ours)
        for index in np.flatnonzero(differs)[:_MOST_RECHECKED]:
            # Reverse mode drops the gradient of an index that is clamped, and forward mode not.
            forward = self._forward(flat, index)
            if forward is None or compare(forward, ours[index])[1]:
                leaves = [leaf for leaf in self._structure.leaves if leaf.is_real]
                names = np.repeat([x.name for x in leaves], [int(np.prod(x.shape)) for x in leaves])
                return (
                    f"On {len(values)} samples the engine's gradient in {str(names[index])!r} is "
                    f"{ours[index]:.9g} and the model's {totals[index]:.9g}"
                )
        return None

    def _forward(self, flat: Flat, index: int) -> np.ndarray | None:
        direction = np.zeros_like(flat.reals)
        direction[index] = 1

        def derivative(reals: Any, *rest: Any) -> jax.Array:
            return jax.jvp(lambda x: self._log_weight(x, *rest), (reals,), (direction,))[1]

        try:
            return np.asarray(self._map(derivative, flat, self._samples))
        except TypeError:  # The model has a custom_vjp, and so no forward mode.
            return None
