"""The engine: kernels for each set of groups, and the ways to run them."""

import dataclasses
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from .._data.params import Flat
from .kernels import Kernels
from .reduce.collectives import Reduced
from .reduce.finishing import Finished, Finisher, finish
from .reduce.reduction import Kernel, Placed, Reducer
from .reduce.sums import Job
from .xla.kernel import PortableKernel

_SAMPLES_THAT_FILL_A_CORE = 2**12


@dataclasses.dataclass(frozen=True)
class Part:
    """Sets of groups that have one model and one kind, and so share their work on parameters."""

    reducer: Reducer
    kernels: Kernels
    job: Job
    """That of the gradient's kernel."""

    def kernel(self, for_gradient: bool, differentiable: bool) -> Kernel:
        own = self.kernels.gradient if for_gradient else self.kernels.value
        return PortableKernel() if differentiable else own


@dataclasses.dataclass(frozen=True)
class Engine:
    """Sums weights within groups. It holds no samples, and equal engines share compiled code."""

    _parts: tuple[Part, ...]

    @property
    def mesh(self) -> Mesh:
        return self._parts[0].reducer.mesh

    @property
    def fallback_reason(self) -> str | None:
        """Why the portable kernel is in use, if it is."""
        return next(filter(None, (part.kernels.fallback_reason for part in self._parts)), None)

    @property
    def sweeps_twice(self) -> bool:
        """Whether the first set's gradient comes from ``finish``, and not from ``reduce``."""
        return self._parts[0].job.with_factors

    def _with_rows(self, placed: Placed) -> Iterator[tuple[Part, Placed]]:
        for part in self._parts:
            yield part, placed[: len(part.reducer.groups)]
            placed = placed[len(part.reducer.groups) :]

    def reduce(
        self,
        params: Flat,
        placed: Placed,
        *,
        jacobian: bool = False,
        per_group: tuple[bool, bool] = (False, False),
        differentiable: bool = False,
        skip_first: bool = False,
    ) -> list[Reduced]:
        """The results of each set of groups, for a batch of parameter sets.

        Args:
            per_group: Whether they are wanted for the first set, and for a later one.
            differentiable: JAX can then take forward derivatives of the results.
            skip_first: Leave out the first set, which must be one that ``sweeps_twice``.
        """
        results: list[Reduced] = []
        for index, (part, rows) in list(enumerate(self._with_rows(placed)))[skip_first:]:
            wanted = any(per_group[index : index + len(rows)])
            kernel, moments = part.kernel(jacobian, differentiable), part.job.moments * jacobian
            results += part.reducer(kernel, params, rows, moments, wanted)
        return results

    def finish(
        self,
        finisher: Finisher,
        params: Flat,
        extras: jax.Array,
        placed: Placed,
        *,
        gradient: bool = False,
        per_group: bool = False,
        differentiable: bool = False,
    ) -> Finished:
        """The first set, if it ``sweeps_twice``, with each group finished by the caller."""
        part = self._parts[0]
        second = part.kernel(True, differentiable) if gradient else None
        kernels = part.kernel(False, differentiable), second
        return finish(part.reducer, kernels, finisher, (params, extras), placed[0], per_group)

    def log_weights(self, params: Flat, placed: Placed) -> list[jax.Array]:
        """For one parameter set, what ``Placement.in_order`` makes into every sample's."""
        parts = self._with_rows(placed)
        return [x for part, rows in parts for x in part.reducer.log_weights(params, rows)]

    def gains_from_a_batch(self, chains: int, placed: Placed) -> bool:
        """Whether that many chains are faster together. A busy core gains nothing by it."""
        slots = sum(
            each.ending.size * part.reducer.planner.width
            for part, rows in self._with_rows(placed)
            for each in rows
        )
        reducer = self._parts[0].reducer
        is_busy = reducer.planner.on_cpu and slots // reducer.shards >= _SAMPLES_THAT_FILL_A_CORE
        return not is_busy or reducer.slices(chains) > 1 or reducer.threads > 1
