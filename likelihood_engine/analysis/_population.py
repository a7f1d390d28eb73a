"""A model's integrals as the sum of its components', which therefore add up exactly.

Within one component most columns are independent as a rule, and their sum ties them all together.
So the parts are also far quicker to integrate than the whole.
"""

import copy
from collections.abc import Callable, Mapping

import numpy as np

from .._data.params import Flat
from .._data.tables import Columns
from .._likelihood import Core, Populations
from .._messages import choices
from ._draws import joined_tables
from ._marginals import Marginals, spread
from ._quadrature import midpoints
from ._support import BINS, equal_shares


def require_component(core: Core, component: str | None) -> None:
    if component is not None and component not in core.components():
        remedy = "Let it return a dict of them."
        if core.components():
            remedy = choices(component, core.components())
        raise ValueError(f"The model has no component {component!r}. {remedy}")


class Population:
    """For some parameter sets.

    Args:
        samples: Some of the events', and then of any injections'. They show where to look.
        ranges: As for ``Marginals``.
    """

    def __init__(
        self,
        core: Core,
        sets: Flat,
        samples: list[Columns],
        ranges: Mapping[str, tuple[float, float]],
    ) -> None:
        self.components = core.components()
        self.samples_of_events = samples[0]
        columns = joined_tables(samples)
        self._parts = {
            name: Marginals(Populations(core.weigher(0, name), sets), columns, ranges)
            for name in self.components or [None]
        }
        self._chosen = list(self._parts.values())
        self.edges = {name: _common([x.edges[name] for x in self._chosen]) for name in columns}

    def part(self, component: str | None) -> "Population":
        """One component on the same grids, or with None the whole."""
        part = copy.copy(self)
        chosen = self._parts if component is None else [component]
        vars(part)["_chosen"] = [self._parts[name] for name in chosen]
        return part

    @property
    def sets(self) -> Flat:
        return self._chosen[0].populations.sets

    def thin(self, most: int) -> None:
        """Keep only so many sets, if some integrals have several dimensions and so are slow."""
        if any(part.is_slow for part in self._parts.values()):
            for part in self._parts.values():
                part.populations = part.populations.spread(most)

    def grid(self, name: str, points: int = 2 * BINS) -> np.ndarray:
        return spread(midpoints(points), self.edges[name])[0]

    def density(self, fixed: Columns) -> np.ndarray:
        """See ``Marginals.density``."""
        return np.sum([part.density(fixed) for part in self._chosen], axis=0)

    def total(self) -> np.ndarray:
        """The integral over all the columns, for each set."""
        name = next(iter(self.edges))
        x, log_density = spread(midpoints(2 * BINS), self.edges[name])
        return (self.density({name: x}) * np.exp(-log_density)).mean(axis=1)

    def below(
        self, function: Callable[[Columns], np.ndarray], used: set[str]
    ) -> tuple[np.ndarray, dict[str | None, np.ndarray]]:
        """``Marginals.below`` of each component, at the same values."""
        parts = {name: part.below(function, used) for name, part in self._parts.items()}
        values = np.unique(np.concatenate([values for values, _ in parts.values()]))
        return values, {
            name: np.array([np.interp(values, of_part, row) for row in masses])
            for name, (of_part, masses) in parts.items()
        }


def _common(edges: list[np.ndarray]) -> np.ndarray:
    """Bins of which each component has chosen an equal share."""
    if len(edges) == 1:
        return edges[0]
    x = np.unique(edges)
    shares = [np.diff(np.interp(x, of_part, np.arange(BINS + 1))) for of_part in edges]
    return equal_shares(x, shares, np.ones(len(edges)).tolist())
