"""A model must be a density in the same columns as the reference prior that it is divided by."""

import numpy as np

from .._data.events import Events, Injections, Rows, coverage_of
from .._engine import Task
from .._messages import listing
from .anywhere import spread_samples

_SAMPLES = 2**14


def require_same_columns(samples: Events | Rows | Injections | None, task: Task) -> None:
    """Without a column, the weights are too large by its range, and so a rate is too small."""
    coverage = coverage_of(samples)
    if not (missing := [name for name in coverage if name not in task.model.used_columns]):
        return
    remedies = list(dict.fromkeys(coverage[name] for name in missing))
    table = spread_samples(task.groups, _SAMPLES)
    line = " ".join(_uniform(name, table[name]) for name in missing)
    remedy = (
        f"Add a density of each to the model. For uniform ones, with jax.scipy.stats.uniform and "
        f"the bounds that the samples suggest, that is: {line}"
    )
    if len(remedies) == 1 and remedies[0]:
        remedy = f"{remedies[0]} Or a{remedy[1:]}"
    raise ValueError(
        f"The reference prior of the {type(samples).__name__.lower()} is a density in "
        f"{listing(missing)} too, which the model leaves out. {remedy}"
    )


def _uniform(name: str, values: np.ndarray) -> str:
    low, high = float(values.min()), float(values.max())
    step = 10 ** np.floor(np.log10((high - low) or 1)) / 2
    low, high = np.floor(low / step) * step, np.ceil(high / step) * step
    return f"+ uniform.logpdf(sample[{name!r}], {low + 0:g}, {high - low:g})"
