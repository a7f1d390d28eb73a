"""The engine: a reducer and a strategy for each loop."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from .._data.params import Flat
from .reduce.collectives import Reduced
from .reduce.reduction import Kernels, Placed, Reducer
from .reduce.strategy import Finished, Finisher, Strategy
from .xla.kernel import PortableKernel

_SAMPLES_THAT_FILL_A_CORE = 2**12
FEW_CHAINS = 4
"""On one CPU device so few run as fast in turn, and a batch takes a second longer to trace."""


class Results(NamedTuple):
    """Of a batch of parameter sets."""

    first: Finished
    others: list[Reduced]
    extras: jax.Array


@dataclasses.dataclass(frozen=True)
class Engine:
    """Sums weights within groups. It holds no samples, and equal engines share compiled code."""

    reductions: tuple[tuple[Reducer, Strategy], ...]
    """Sets of groups that have one model and one kind share one, and its work on parameters."""

    @property
    def mesh(self) -> Mesh:
        return self.reductions[0][0].mesh

    @property
    def fallback_reason(self) -> str | None:
        """Why the portable kernel is in use, if it is."""
        return next(filter(None, (x.kernels.fallback_reason for x, _ in self.reductions)), None)

    def _with_strips(self, placed: Placed) -> Iterator[tuple[Reducer, Strategy, Placed]]:
        for reducer, strategy in self.reductions:
            yield reducer, strategy, placed[: len(reducer.groups)]
            placed = placed[len(reducer.groups) :]

    def differentiable(self) -> "Engine":
        """The same sums in plain JAX, which can take their forward derivatives."""
        kernels = Kernels(PortableKernel(), PortableKernel(), None)
        return Engine(
            tuple((dataclasses.replace(x, kernels=kernels), y) for x, y in self.reductions)
        )

    def for_values(self) -> "Engine":
        """The same sums, without their gradient."""
        return Engine(tuple((reducer, x.for_values) for reducer, x in self.reductions))

    def reduce(
        self,
        finisher: Finisher,
        extras_of: Callable[[list[Reduced]], jax.Array],
        params: Flat,
        placed: Placed,
        per_group: bool = False,
    ) -> Results:
        """``extras_of`` makes the finisher's extras of the results of all sets but the first."""
        swept, *others = (
            found
            for reducer, strategy, strips in self._with_strips(placed)
            for found in strategy.sweep(reducer, params, strips, per_group)
        )
        (reducer, strategy), extras = self.reductions[0], extras_of(others)
        first = strategy.finish(reducer, finisher, (params, extras), placed[0], swept, per_group)
        return Results(first, others, extras)

    def log_weights(self, params: Flat, placed: Placed) -> list[jax.Array]:
        """For one parameter set, those of every slot, in plain JAX."""
        own = self._with_strips(placed)
        return [x for reducer, _, strips in own for x in reducer.log_weights(params, strips)]

    def gains_from_a_batch(self, chains: int, placed: Placed) -> bool:
        """Whether that many chains are faster together. A busy core gains nothing by it."""
        slots = sum(
            each.ending.size * reducer.planner.width
            for reducer, _, strips in self._with_strips(placed)
            for each in strips
        )
        reducer = self.reductions[0][0]
        is_busy = slots // reducer.shards >= _SAMPLES_THAT_FILL_A_CORE
        if reducer.slices(chains) > 1 or not reducer.planner.on_cpu:
            return True
        return not is_busy and (reducer.shards > 1 or chains > FEW_CHAINS)
