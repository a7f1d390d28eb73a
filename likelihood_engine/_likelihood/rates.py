"""What a marginalised rate is a rate of.

The likelihood gives the number of sources in a unit of time. A part of a model may know the volume
that they fill, and says so by marking its normaliser. The mark is in the trace, so it is found
however the model wraps that part.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from .._data.catalogue import Groups
from .._data.params import Flat
from .._engine import TracedModel, quick_jit

_MARK = "the log volume of a rate in "
_TRIED = 64
TOTAL = "per unit of the injections' time"


def as_rate_volume(log_volume: jax.Array, unit: str) -> jax.Array:
    """Mark the term that a normalised density subtracts. The rate over it has that ``unit``."""
    return checkpoint_name(log_volume, _MARK + unit)


class RateVolume(NamedTuple):
    volumes: Any
    unit: str


def rate_volume(traced: TracedModel, groups: Groups, batch: Flat) -> RateVolume | None:
    """For a batch of parameter sets, if the model has one."""
    marks = traced.function.marked(_MARK)
    if len(marks) != 1 or not _only_normalises(traced, marks[0][1], groups, batch):
        return None
    unit, mark = marks[0]
    logs = quick_jit(jax.vmap(lambda one: traced.function.value_of(mark, *one)), effort=0)(batch)
    return RateVolume(np.exp(np.asarray(logs, np.float64)), unit)


def _only_normalises(traced: TracedModel, mark: Any, groups: Groups, batch: Flat) -> bool:
    """Whether the volume divides the whole density, and not just one part of a mixture."""
    count, function = min(_TRIED, int(groups.source.starts[-1])), traced.function
    columns = traced.arguments(groups.read_with_data(0, count), count)[1:]

    def with_slope(one: Flat, *sample: jax.Array) -> tuple[jax.Array, jax.Array]:
        volume, inputs = function.value_of(mark, *one), (*one, jnp.zeros(()), *sample)
        return jax.jvp(
            lambda x: function.with_value(mark, x, *inputs), [volume], [jnp.ones_like(volume)]
        )

    def tried(part: int) -> np.ndarray:
        each = jax.vmap(lambda *x: with_slope(*x)[part], (None, *[0] * len(columns)))
        return np.asarray(quick_jit(each, effort=0)(jax.tree.map(lambda x: x[0], batch), *columns))

    # The slopes as a rule need none of the model to be compiled. A sample with no weight has any.
    is_whole = np.isclose(tried(1), -1, atol=1e-3)
    return bool(is_whole.all() or is_whole[np.isfinite(tried(0))].all())
