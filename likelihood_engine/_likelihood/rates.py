"""What a marginalised rate is a rate of.

The likelihood gives the factor that turns the model into a density of sources in a unit of time.
Times the model's integral, that is their number. A part of a model may also know the volume that
they fill, and says so by a mark. That is in the trace, so it is found however the model wraps it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from .._data.params import Flat
from .._engine import TracedModel, Weigher, quick_jit
from .anywhere import SETS, chosen_sets, spread_samples, spread_sets
from .core import Core
from .integral import TOLERANCE, Integral

_MARK = "the volume of a rate in "
_SAMPLES, _SETS_TRIED = 2**12, 64
_NEAR = 1e-4
"""The share of a typical distance at which a rate is taken for that at no distance."""
_TOTAL = "per unit of the injections' time"
_NUMBER = "the number of sources, detected or not"


def mark_rate_volume(
    distance: jax.Array, log_law: jax.Array, log_volume: jax.Array, unit: str
) -> None:
    """Say that a rate over that volume is the one at zero distance, in ``"UNIT: MEANING"``.

    Args:
        distance: Any measure of the sample's, in which ``log_law`` is a normalised log density.
        log_volume: The number of sources that a local rate of 1 would give under that law.
    """
    if jnp.size(log_law) == 1:  # A law of many distances at once is no part of a model.
        parts = [jnp.reshape(x, ()).astype(float) for x in (distance, log_law, log_volume)]
        checkpoint_name(jnp.stack(parts), _MARK + unit)


class RateScale(NamedTuple):
    scale: np.ndarray | float
    """For each parameter set, what the likelihood's factor must be multiplied by."""
    meaning: dict[str, str]
    """The result's ``description``, and its ``units`` if it is known to have those."""


def rate_scale(core: Core, sets: Flat) -> RateScale:
    """Of the model that the selection is of.

    Nothing shows whether a selection function has the same constant factor as its model, so with
    one, only a normalised model's rate has a unit.
    """
    task = core.host.plan.tasks[-1]
    traced = task.model
    weigher = core.weigher(-1)
    has_injections = core.formula.has_injections
    table = spread_samples(task.groups, _SAMPLES)
    samples = {name: table[name] for name in traced.used_columns}
    law = _Law.of(traced, samples)
    # A model that depends on its event's data is no one population, and has no one integral.
    is_one_population = task.groups.data.keys().isdisjoint(samples)
    logs = law.log_normalisation(weigher, sets, samples) if law and is_one_population else None
    if logs is None and is_one_population and (whole := Integral.of(weigher, sets, samples, {})):
        is_normalised = _is_normalised(whole.estimates(spread_sets(sets, _SETS_TRIED))[0])
        logs, law = np.zeros(len(sets.reals)) if is_normalised else whole(sets), None
    over_volume = np.exp(-law.log_volume(sets)) if law else 1.0
    if logs is None or not np.isfinite(logs).all() or (np.any(logs) and not has_injections):
        per = " in a unit of volume" if law else ""
        description = f"the factor that turns the model into a density of sources{per}"
        return RateScale(over_volume, {"description": description})
    unit, description = _TOTAL if has_injections else "in the survey", _NUMBER
    if law:
        unit, _, description = law.unit.partition(": ")
    return RateScale(np.exp(logs) * over_volume, {"units": unit, "description": description})


def _is_normalised(log_integrals: np.ndarray) -> bool:
    """If some parameter sets show that, none needs an integral, with its cost and its error."""
    return bool(np.sqrt(np.mean(log_integrals**2)) < 2 * TOLERANCE)


@dataclasses.dataclass
class _Law:
    """A model's one law of distance, which is a function of one column."""

    column: str
    typical: float
    unit: str
    program: Callable[..., Any]

    @classmethod
    def of(cls, traced: TracedModel, samples: dict[str, np.ndarray]) -> "_Law | None":
        if len(marks := traced.function.marked(_MARK)) != 1:
            return None
        (unit, mark), function = marks[0], traced.function
        names = [traced.columns[x - 3] for x in function.inputs_behind(mark) if x >= 3]
        if len(names) != 1 or names[0] not in samples or samples[names[0]].ndim > 1:
            return None

        def marked(flat: Flat, value: jax.Array) -> jax.Array:
            columns = (value if name == names[0] else None for name in traced.columns)
            return function.value_of(mark, *flat, None, *columns)

        def in_the_column(flat: Flat, value: jax.Array) -> tuple[jax.Array, jax.Array]:
            (_, log_law, log_volume), slopes = jax.jvp(
                functools.partial(marked, flat), [value], [jnp.ones_like(value)]
            )
            return log_law + jnp.log(slopes[0]), log_volume

        program = quick_jit(jax.vmap(in_the_column, (0, None)), effort=0)
        return cls(names[0], float(np.median(samples[names[0]])), unit, program)

    def _at(self, sets: Flat, value: float) -> list[np.ndarray]:
        """The law's log density in the column at that value, and the log of its volume."""
        count, parts = len(sets.reals), []
        with jax.set_mesh(None):
            for start in range(0, count, _SETS_TRIED):
                batch = chosen_sets(sets, np.minimum(start + np.arange(_SETS_TRIED), count - 1))
                parts.append(self.program(batch, np.asarray(value, sets.reals.dtype)))
        return [np.concatenate(x, dtype=np.float64)[:count] for x in zip(*parts)]

    def log_volume(self, sets: Flat) -> np.ndarray:
        return self._at(sets, self.typical)[1]

    def log_normalisation(
        self, weigher: Weigher, sets: Flat, samples: dict[str, np.ndarray]
    ) -> np.ndarray | None:
        """The model nearby over the law there, integrated over the other columns.

        None if that has no limit, as where the law covers only one part of a mixture.
        """
        rest = {name: x for name, x in samples.items() if name != self.column}
        near = _NEAR * self.typical
        if (integral := Integral.of(weigher, sets, rest, {self.column: near})) is None:
            return None

        def logs_at(value: float, some: Flat) -> np.ndarray:
            there = dataclasses.replace(integral, held={self.column: value})
            return there.estimates(some)[0] - self._at(some, value)[0]

        some = spread_sets(sets, SETS)
        with np.errstate(invalid="ignore"):
            if not (np.abs(logs_at(near, some) - logs_at(2 * near, some)) < TOLERANCE).all():
                return None
        if _is_normalised(logs_at(near, spread_sets(sets, _SETS_TRIED))):
            return np.zeros(len(sets.reals))
        return integral(sets) - self._at(sets, near)[0]
