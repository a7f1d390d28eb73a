"""The engine beside a function in plain JAX, on some of the real samples and on every device.

The samples go through the very loops that the likelihood uses. Each is an event by itself, which
shows its own log weight and gives its gradient full weight, however unlikely it is. A few long
events repeat them, which tests the sums. NumPy then says what all these should come to.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scipy.special import logsumexp, softmax

from .._data.catalogue import LOG_REF_PRIOR, Groups, Name
from .._data.params import Flat
from .._data.sources import JoinedSource, Piece
from .engine import Engine
from .layout.mesh import CHAINS, DATA, EVERYWHERE, on_mesh
from .layout.packing import Packing
from .layout.placement import place
from .llvm.kernel import CompiledKernel
from .reduce.reduction import Kernels, Reducer
from .reduce.strategy import Strategy
from .task import Task

_SAMPLES, _ALONE_ON_A_CARD, _MOST_RECHECKED = 128, 4, 16
_STRIPS_OF_EVENTS, _STRIPS_OF_A_WORKER = (2, 1, 6, 1, 2), 4
"""On a GPU, these events end inside a worker's share, end at its edge, and span a whole one."""
_TOLERANCES = {4: 2e-3, 8: 1e-7}
_PASSED: set[Any] = set()


class Disagreement(NamedTuple):
    message: str
    point: int
    real: int | None = None
    """The real parameter, if it is its derivative that differs."""


def fault_of_a_card(reducer: Reducer, strategy: Strategy, task: Task, example: Flat) -> str | None:
    """Why a GPU's loops cannot be trusted, if they cannot. Each passes once in a process."""
    strips = min(int(task.groups.source.counts.max()) // reducer.planner.width, 6)
    if (trial := (reducer.kernels, task.with_variance, strips, reducer.mesh)) in _PASSED:
        return None
    points = _near(example)
    if found := disagreement(
        reducer, strategy, task, task.model.function, points, _ALONE_ON_A_CARD
    ):
        kind = "values" if found.real is None else "gradients"
        return f"on this card it gives other {kind} than plain JAX ({found.message})"
    _PASSED.add(trial)
    return None


def fault_of_weights(
    reducer: Reducer, weigh: Callable[[Flat, list[Any]], jax.Array], task: Task, example: Flat
) -> str | None:
    """The same for the loop behind ``weigh``, which gives each slot's log weight for a batch."""
    if (trial := (reducer.kernels, reducer.model, reducer.mesh, "weights")) in _PASSED:
        return None
    table, numbers = _some_samples(task.groups)
    alone = np.unique(np.linspace(0, len(numbers) - 1, _ALONE_ON_A_CARD).astype(int))
    groups, events = _as_events(task.groups, table, numbers, alone, reducer.planner.width)
    mesh, packing, strips = _placed_on_each_device(reducer, groups)
    points, members = _near(example), np.concatenate(events)
    each_takes_all = PartitionSpec(CHAINS), EVERYWHERE
    weighed = jax.jit(on_mesh(weigh, mesh, each_takes_all, PartitionSpec(CHAINS)))
    batch = jax.tree.map(lambda *x: np.stack(x), *points * mesh.size)
    plain = _Plain(task.model.function, task.model.arguments(table, len(numbers)))
    for index, slots in enumerate(np.asarray(weighed(batch, strips.stored))):
        ours = packing.unpack(slots.reshape(-1, packing.width))
        expected = plain.terms(points[index % len(points)], members, ours)[0][members]
        ours = np.where(ours == np.inf, np.nan, ours)
        for wrong in np.flatnonzero(_differ(ours[None], expected[None])[0])[:1]:
            return (
                "on this card it gives other weights than plain JAX "
                f"({task.groups.describe_sample(numbers[members[wrong]])}: the engine's log weight "
                f"is {ours[wrong]:.9g} and the model's {expected[wrong]:.9g})"
            )
    _PASSED.add(trial)
    return None


def _near(example: Flat) -> list[Flat]:
    """The example need only have the right structure, so the model may have no weight there."""
    reals = np.asarray(example.reals)
    nearby: list[Any] = [reals, reals * 1.03, reals * 0.9 + 0.01, reals + 0.5]
    return [example._replace(reals=x.astype(reals.dtype)) for x in nearby]


def _some_samples(groups: Groups) -> tuple[dict[Name, np.ndarray], np.ndarray]:
    """A table of samples from all over the groups, and their numbers."""
    numbers = np.unique(np.linspace(0, groups.source.starts[-1] - 1, _SAMPLES).astype(int))
    runs = [groups.read_with_data(number, number + 1) for number in numbers.tolist()]
    return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}, numbers


def _placed_on_each_device(reducer: Reducer, groups: Groups) -> tuple[Mesh, Packing, Any]:
    mesh = Mesh(np.array(reducer.mesh.local_devices).reshape(-1, 1), (CHAINS, DATA))
    packing = Packing(groups.source.counts, 1, reducer.planner.width)
    (strips,), _ = place([groups], [packing], reducer.model, mesh)
    return mesh, packing, strips


def disagreement(
    reducer: Reducer,
    strategy: Strategy,
    task: Task,
    function: Any,
    points: list[Flat],
    singles: int = _SAMPLES,
) -> Disagreement | None:
    """The first difference in value or gradient, beyond rounding, on this process's devices.

    ``function`` takes what the task's traced model takes, and ``singles`` samples are events by
    themselves. All processes call this together.
    """
    groups = task.groups
    table, numbers = _some_samples(groups)
    alone = np.unique(np.linspace(0, len(numbers) - 1, singles).astype(int))
    small, events = _as_events(groups, table, numbers, alone, reducer.planner.width)
    by_values, by_gradients = _run(reducer, strategy, small, task.with_variance, points)
    plain = _Plain(function, task.model.arguments(table, len(numbers)))
    for index, ours in enumerate(by_gradients.by_reals):  # Each device has taken every point.
        point = index % len(points)
        for found in (by_values, by_gradients):
            terms, totals = found.per_group[index, :2], found.totals[index]
            values, gradients = plain.terms(points[point], alone, terms[0, -len(alone) :])
            expected, weights = _expected(values, events, task.with_variance)
            if groups.is_plain_sum:
                terms = np.stack([terms[0], expected[1]])  # Rows have no variance.
                terms[:, 0], expected[:, 0] = totals[0], expected[0].sum()
            if (differs := _differ(terms, expected)).any():
                own = np.flatnonzero(differs[0, -len(alone) :])
                moment, event = (0, own[0] - len(alone)) if len(own) else np.argwhere(differs)[0]
                where = "For many samples together"
                where = groups.describe_sample(numbers[alone[own[0]]]) if len(own) else where
                what = f"{('log weight', 'variance')[moment]} is {terms[moment, event]:.9g}"
                message = (
                    f"{where}: the engine's {what} and the model's {expected[moment, event]:.9g}"
                )
                return Disagreement(message, point)
        # A row that fails takes the whole sum with it, and an event only its own term.
        usable = np.isfinite(values) if groups.is_plain_sum else values < np.inf
        if usable.all() and (fault := plain.wrong_entry(points[point], weights, gradients, ours)):
            real, exact = fault
            return Disagreement(
                f"the engine's is {ours[real]:.9g} and the model's {exact:.9g}", point, real
            )
    return None


def _as_events(
    groups: Groups,
    table: dict[Name, np.ndarray],
    numbers: np.ndarray,
    alone: np.ndarray,
    width: int,
) -> tuple[Groups, list[np.ndarray]]:
    """Groups of the same kind, and the samples of each. Those that are ``alone`` come last."""
    data = [table[name].reshape(len(numbers), -1) for name in groups.shared_with_samples]
    alike = np.flatnonzero(np.all([numbers >= 0, *((x == x[0]).all(axis=1) for x in data)], axis=0))
    lengths = np.minimum(np.multiply(_STRIPS_OF_EVENTS, width), groups.source.counts.max())
    events = [*(np.resize(alike, n) for n in lengths), *alone[:, None]]
    members, counts = np.concatenate(events), np.array(list(map(len, events)))
    tables = np.searchsorted(groups.source.starts, numbers[[x[0] for x in events]], "right") - 1
    if groups.is_plain_sum:
        events, counts = list(members[:, None]), counts.sum(keepdims=True)
    columns = {name: table[name][members] for name in groups.source.column_names}
    log_weights = np.zeros(len(members)) if groups.source.is_weighted else None
    piece = Piece(columns, table[LOG_REF_PRIOR][members], log_weights)
    source = JoinedSource([groups.source.owners[x] for x in tables], counts, piece)
    own_data = {name: x[tables] for name, x in groups.data.items()}
    return groups._replace(source=source, normalisers=counts, data=own_data), events


class _LogSums:
    """A ``Finisher``: ``log Z`` plus ``extras[0]`` times its variance, where there is weight."""

    def group(self, params: Flat, extras: Any, log_z: Any, variance: Any, data: Any) -> jax.Array:
        return jnp.where(log_z == -jnp.inf, 0, jnp.stack([log_z, variance]))

    def objective(self, params: Flat, extras: jax.Array, totals: jax.Array) -> jax.Array:
        return totals[0] + extras[0] * totals[1]


def _run(
    reducer: Reducer, strategy: Strategy, groups: Groups, with_variance: bool, points: list[Flat]
) -> list[Any]:
    """The results of the value's pass and of the gradient's, with all the points on each device."""
    mesh, packing, strips = _placed_on_each_device(reducer, groups)
    workers = len(points) * -(-packing.strips // _STRIPS_OF_A_WORKER)
    value, gradient = (
        dataclasses.replace(x, at_once=workers)
        if isinstance(x, CompiledKernel) and not x.joins_workers
        else x
        for x in reducer.kernels[:2]
    )
    sizes: Any = {"groups": (groups.terms,), "reaches": (packing.reach,), "least_shared": 1}
    small = dataclasses.replace(reducer, mesh=mesh, kernels=Kernels(value, gradient, None), **sizes)
    engine = Engine(((small, strategy),))

    @jax.jit
    def both(batch: Flat, strips: Any) -> list[Any]:
        extras = jnp.full((len(batch.reals), 1), with_variance, batch.reals.dtype)
        given = _LogSums(), lambda _: extras, batch, (strips,), True
        return [x.reduce(*given).first for x in (engine.for_values(), engine)]

    batch = jax.tree.map(lambda *x: np.stack(x), *points * mesh.size)
    batch = jax.device_put(batch, NamedSharding(mesh, EVERYWHERE))
    return jax.tree.map(np.array, both(batch, strategy.completed(strips, groups, packing, mesh)))


def _expected(
    values: np.ndarray, events: list[np.ndarray], with_variance: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The events' ``log Z`` and variance, and how much each sample's gradient counts in all."""
    terms, weights = np.zeros((2, len(events))), np.zeros(len(values))
    values = np.where(values == np.inf, np.nan, values.astype(np.float64))
    for index, members in enumerate(events):
        if len(members) == 1:
            terms[0, index] = values[members[0]]
            weights[members] += values[members] > -np.inf
        else:
            with np.errstate(all="ignore"):
                shares = np.nan_to_num(softmax(values[members]))
                terms[0, index] = logsumexp(values[members]) - np.log(len(members))
            terms[1, index] = shares @ shares - 1 / len(members)
            slopes = 1 + with_variance * 2 * (shares - shares @ shares)
            np.add.at(weights, members, shares * slopes)
    return terms, weights


def _differ(ours: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """For terms and, below them, variances, which mean nothing where a term is not finite."""
    tolerance = _TOLERANCES[ours.itemsize]
    differs = ~np.isclose(
        ours, np.where(plain == np.inf, np.nan, plain), tolerance, tolerance, True
    )
    # A variance changes with the differences of log weights, and so has the rounding of their size.
    allowed = tolerance * (1 + np.abs(plain[0]))
    with np.errstate(invalid="ignore"):
        differs[1:] = np.isfinite(plain[0]) & ~(np.abs(ours[1:] - plain[1:]) <= allowed)
    return differs


class _Plain:
    """The function in plain JAX, one sample at a time.

    ``jit`` itself is sometimes the one that is wrong, so a difference is confirmed another way.
    """

    def __init__(self, function: Callable[..., jax.Array], samples: list[np.ndarray]) -> None:
        self._function, self._both, self._samples = function, jax.value_and_grad(function), samples
        self._mapped = jax.jit(functools.partial(self._map, self._both))

    @staticmethod
    def _map(function: Callable[..., Any], point: Flat, samples: Any) -> Any:
        return jax.lax.map(lambda sample: function(*point, *sample), samples)

    def terms(
        self, point: Flat, alone: np.ndarray, engines: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's log weight and gradient. Without ``jit`` where the engine's differs."""
        values, gradients = map(np.array, self._mapped(point, self._samples))
        differs = _differ(engines[None], values[None, alone])[0]
        for index, ours in list(zip(alone[differs], engines[differs]))[:_MOST_RECHECKED]:
            sample = (jnp.asarray(x[index]) for x in self._samples)
            values[index], gradients[index] = self._both(*point, *sample)
            if _differ(ours[None, None], values[None, [index]]).any():
                break
        return values, gradients

    def wrong_entry(
        self, point: Flat, weights: np.ndarray, gradients: np.ndarray, ours: np.ndarray
    ) -> tuple[int, float] | None:
        """Its place and its right value. Where the model's own is NaN, nothing is compared."""
        live = weights != 0

        def compare(gradients: np.ndarray, ours: Any) -> tuple[Any, Any]:
            with np.errstate(all="ignore"):
                total = weights[live] @ gradients[live]
                size = np.abs(weights[live]) @ np.abs(gradients[live])
                agrees = np.abs(ours - total) <= _TOLERANCES[gradients.itemsize] * (1 + size)
            return total, np.isfinite(total) & ~agrees

        totals, differs = compare(gradients, ours)
        for index in np.flatnonzero(differs)[:_MOST_RECHECKED].tolist():
            # Reverse mode drops the gradient of an index that is clamped, and forward mode not.
            forward = self._forward(point, index)
            if forward is None or compare(forward, ours[index])[1]:
                return index, float(totals[index])
        return None

    def _forward(self, point: Flat, index: int) -> np.ndarray | None:
        direction = np.zeros_like(point.reals)
        direction[index] = 1

        def derivative(reals: Any, *rest: Any) -> jax.Array:
            return jax.jvp(lambda x: self._function(x, *rest), (reals,), (direction,))[1]

        try:
            return np.asarray(self._map(derivative, point, self._samples))
        except TypeError:  # The model has a custom_vjp, and so no forward mode.
            return None
