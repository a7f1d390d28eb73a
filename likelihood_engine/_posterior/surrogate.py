"""A surrogate density, with a weighted subset in place of each likelihood's samples."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from .. import _distributed
from .._data.params import Flat
from .._likelihood import SUBSET_BATCH, TOGETHER, Core, Subset, Summary
from .density import Density, Evaluation

TRAINING = SUBSET_BATCH
HELD_OUT = 32
"""A subset is made from this many points, and judged at this many more."""
MOST_MISFIT = 0.5
"""Of a new subset. Such an error in the log wastes about a fifth of the exact calls."""
_WORTH_A_SUBSET = 2**22
"""A call of that work takes a core about 0.2 ms. A run of cheaper ones is mostly other work."""
_HIGHEST_BIAS = 3.0
"""Over its estimate. A subset that lacks an event's heaviest samples understates its bias too."""
_MOST_IN_FLIGHT = 16


class Surrogate:
    """All processes use it together."""

    def __init__(self, density: Density) -> None:
        self._density = density
        cores = density.likelihood.cores
        self._options = [
            core.subset_sizes() if core.work() >= _WORTH_A_SUBSET else [] for core in cores
        ]
        self._programs = [
            core.subset_program if sizes else None for core, sizes in zip(cores, self._options)
        ]
        self._subsets: list[Subset | None] = [None] * len(cores)
        self.sizes: tuple[Any, ...] = (None,) * len(cores)
        """Those of each likelihood's subset."""
        unit = TOGETHER * density.likelihood.mesh.size
        self._batch = -(-max(TRAINING, density.batch) // unit) * unit

    def compile_ahead(self) -> list[Any]:
        """Begin on the programs that do not depend on a subset's size. See ``Density``'s."""
        if not self.is_possible:
            return []
        with jax.set_mesh(None):
            params = [core.blank_sets(self._batch) for core in self._density.likelihood.cores]
            each = zip(self._programs, params)
            return [program.compile_prepare(sets) for program, sets in each if program]

    @property
    def is_possible(self) -> bool:
        return any(self._options)

    @property
    def is_in_use(self) -> bool:
        return any(self.sizes)

    @property
    def relative_work(self) -> float:
        """Of a call, over that of an exact one."""
        if not self.is_in_use:
            return 1.0
        cores = self._density.likelihood.cores
        return sum(map(Core.work, cores, self.sizes)) / sum(map(Core.work, cores))

    def _sets(self, points: np.ndarray) -> list[Flat]:
        return self._density.constrained(points, self._batch).sets

    def evaluate(self, points: np.ndarray) -> Evaluation:
        """Of points that all processes have. It has neither diagnostics nor values."""
        return self._evaluated(points, self._subsets)

    def at_the_highest(self, points: np.ndarray) -> Evaluation:
        """As high as the exact density may well be, where the subsets are noisy."""
        subsets = [x and x._replace(bias_scale=_HIGHEST_BIAS) for x in self._subsets]
        return self._evaluated(points, subsets)

    def _evaluated(self, points: np.ndarray, subsets: list[Subset | None]) -> Evaluation:
        batches: list[Any] = []
        with jax.set_mesh(None):
            for start in range(0, len(points), self._batch):
                batch = points[start : start + self._batch]
                constrained = self._density.constrained(batch, self._batch)
                each = zip(range(len(subsets)), subsets, constrained.sets)
                tables = [self._summaries(*of_a_likelihood) for of_a_likelihood in each]
                batches.append((tables, constrained._replace(sets=[], values={})))
                # JAX does not wait for the devices, so the host keeps only so far ahead of them.
                jax.block_until_ready(batches[-_MOST_IN_FLIGHT : 1 - _MOST_IN_FLIGHT])
        tables, constrained = jax.tree.map(
            lambda *x: np.concatenate(list(map(_distributed.to_host, x)))[: len(points)], *batches
        )
        return constrained.evaluation([Summary(*table.T) for table in tables], [])

    def _summaries(self, index: int, subset: Subset | None, params: Any) -> jax.Array:
        program = self._programs[index]
        if not (program and subset):
            core = self._density.likelihood.cores[index]
            return jnp.stack(core.summaries(params, False)[0], axis=1)
        return program.summaries(params, program.prepare(params), subset)

    def misfit(
        self, exact: Evaluation, on_subsets: Evaluation, inverse_temperature: float
    ) -> float:
        """At points that follow the surrogate. See ``_misfit``."""
        each = zip(self._density.likelihood.cores, exact.summaries, on_subsets.summaries)
        usual = max(_misfit(*summaries, inverse_temperature) for summaries in each)
        if inverse_temperature < 1:
            return usual
        return max(usual, _spread_of_the_weights(exact.log_likelihood, on_subsets.log_likelihood))

    def fit(
        self,
        points: np.ndarray,
        inverse_temperature: float,
        strictness: int,
        evaluate: Callable[[np.ndarray], Evaluation] | None = None,
    ) -> None:
        """Take the smallest subsets that fit at the last ``HELD_OUT`` points, or else none.

        Args:
            points: Draws of a target that is tempered to that ``inverse_temperature``.
            strictness: Zero for subsets that only guide. From one on they are to choose the draws,
                and each step halves their misfit.
            evaluate: Makes the exact calls, in place of the density.
        """
        self._subsets = [None] * len(self.sizes)
        self.sizes = (None,) * len(self.sizes)
        if not (len(points) and self.is_possible):
            return
        points = points.astype(self._density.likelihood.dtype)
        exact = (evaluate or self._density.evaluate)(points)
        training, held = (
            jax.tree.map(operator.itemgetter(part), exact)
            for part in (np.s_[:-HELD_OUT], np.s_[-HELD_OUT:])
        )
        with jax.set_mesh(None):
            params, tests = map(self._sets, np.split(points, [-HELD_OUT]))
            each = zip(params, training.diagnostics, tests, held.summaries)
            self.sizes = tuple(
                self._smallest(index, evaluated, inverse_temperature, strictness)
                if self._options[index]
                else None
                for index, evaluated in enumerate(each)
            )

    def _smallest(
        self, index: int, evaluated: Any, inverse_temperature: float, strictness: int
    ) -> Any:
        """Give one likelihood its subset, and return the sizes of that."""
        params, diagnostics, tests, exact = evaluated
        core = self._density.likelihood.cores[index]
        coresets = core.coresets(params, diagnostics)
        options = self._options[index]
        for sizes in options:
            self._subsets[index] = subset = coresets.subset(sizes)
            table = _distributed.to_host(self._summaries(index, subset, tests))[:HELD_OUT]
            on_subsets = Summary(*_distributed.from_leader(table).T)
            allowed = MOST_MISFIT
            if strictness and sizes != options[-1]:
                # A misfit wastes its square's share of the exact calls, and each of those needs a
                # few candidates. Twice the samples pay while the first loss is the larger.
                balanced = 3 * np.sqrt(core.work(sizes) / core.work())
                allowed = min(balanced, MOST_MISFIT) / 2 ** (strictness - 1)
            if _misfit(core, exact, on_subsets, inverse_temperature) <= allowed:
                margin = _margin(core, exact, on_subsets) if strictness else 0.0
                self._subsets[index] = subset.with_less_variance(margin)
                return sizes
        self._subsets[index] = None
        return None


def _variance_errors(core: Core, exact: Summary, on_subsets: Summary) -> np.ndarray:
    """Relative ones. They matter only under a limit, and not far below it."""
    if core.formula.max_variance is None:
        return np.zeros(1)
    floor = core.formula.max_variance / 4
    return np.log(np.fmax(on_subsets.known_variance, floor) / np.fmax(exact.known_variance, floor))


def _misfit(core: Core, exact: Summary, on_subsets: Summary, inverse_temperature: float) -> float:
    """About the standard deviation of the error in the log of the target."""
    both = np.isfinite(exact.unlimited) & np.isfinite(on_subsets.unlimited)
    errors = exact.unlimited[both] - on_subsets.unlimited[both] if both.any() else np.zeros(1)
    parts = [
        1.25 * inverse_temperature * np.abs(errors - np.median(errors)).mean(),
        5 * np.abs(_variance_errors(core, exact, on_subsets)).mean(),
        2 * np.mean(exact.failures != on_subsets.failures),
    ]
    return float(np.linalg.norm(parts))


def _spread_of_the_weights(exact: np.ndarray, on_subsets: np.ndarray) -> float:
    """The standard deviation of a normal error that would waste as many exact calls as these do.

    Few points go where a subset is far too low, however much of the posterior is there. One such
    point hardly moves a mean error, but its importance weight shows it.
    """
    both = np.isfinite(exact) & np.isfinite(on_subsets)
    if not both.any():
        return 0.0
    weights = softmax(exact[both] - on_subsets[both])
    return float(np.sqrt(max(np.log(len(weights) * weights @ weights), 0)))


def _margin(core: Core, exact: Summary, on_subsets: Summary) -> float:
    """How much too low to put the variance, so that its error seldom rules out a usable point."""
    errors = _variance_errors(core, exact, on_subsets)
    return float(errors.mean() + (0.5 if core.formula.taper else 2.5) * errors.std())
