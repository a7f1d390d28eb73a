"""A sampler's calls of the likelihood: exact ones, those of its surrogate, and their counts.

The sampler is written for one process, and runs in the leading one. That announces each call, and
the others join in.
"""

import concurrent.futures
import dataclasses
import functools
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import threadpoolctl

from .._distributed import announced, lead
from .._posterior import Density, Evaluation, Surrogate, blame
from .memory import MOST_NUMBERS
from .particles import Particles, usable_parts

Result = TypeVar("Result")


class SubsetFit(NamedTuple):
    """All that is needed to make the same subsets again. See ``Surrogate.fit``."""

    points: np.ndarray
    inverse_temperature: float
    strictness: int


@dataclasses.dataclass
class Ledger:
    """What a checkpoint keeps of an evaluator."""

    exact: int = 0
    subset: int = 0
    search: int = 0
    seconds: float = 0.0
    """Inside calls of any kind."""
    subset_fit: SubsetFit | None = None


_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def _one_thread() -> Any:
    """NumPy's idle threads would spin on the cores that the devices need."""
    return _thread_pools().limit(limits=1, user_api="blas")


class Evaluator:
    """All processes make it together."""

    def __init__(self, density: Density, ledger: Ledger) -> None:
        self.density = density
        self.ledger = ledger
        self._compiling = density.compile_ahead()
        self._surrogate = Surrogate(density)
        self._compiling += self._surrogate.compile_ahead()
        self._remembered: list[tuple[np.ndarray, Evaluation]] = []
        if ledger.subset_fit:
            concurrent.futures.wait(self._compiling)
            with _one_thread():
                self._surrogate.fit(*ledger.subset_fit)

    def lead(self, algorithm: Callable[[], Result]) -> Result:
        """Run it in the leading process, and give its result to all."""
        with _one_thread():
            return lead(self, algorithm)

    @announced
    def blame(self, point: np.ndarray) -> str:
        """Why the point is not usable."""
        return blame(self.density, point)

    @property
    def can_use_subsets(self) -> bool:
        return self._surrogate.is_possible

    @property
    def uses_subsets(self) -> bool:
        return self._surrogate.is_in_use

    @property
    def strictness(self) -> int:
        return self.ledger.subset_fit.strictness if self.ledger.subset_fit else 0

    @property
    def surrogate_work(self) -> float:
        """Of a call, over that of an exact one."""
        return self._surrogate.relative_work

    def prior_draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        return np.nan_to_num(self.density.prior_draws(count, random).astype(np.float64))

    def _timed(self, evaluate: Callable[..., Evaluation], points: np.ndarray) -> Evaluation:
        concurrent.futures.wait(self._compiling)  # The wait for the compiler is no part of a call.
        began = time.monotonic()
        with np.errstate(over="ignore"):
            evaluation = evaluate(points.astype(self.density.likelihood.dtype))
        self.ledger.seconds += time.monotonic() - began
        return evaluation

    def _exact(self, points: np.ndarray) -> Evaluation:
        self.ledger.exact += len(points)
        return self._timed(self.density.evaluate_shared, points)

    def _on_subsets(self, points: np.ndarray) -> Evaluation:
        self.ledger.subset += len(points)
        return self._timed(self._surrogate.evaluate, points)

    @announced
    def exact(self, points: np.ndarray, remember: bool = False) -> Particles:
        evaluation = self._exact(points)
        size = sum(leaf.size for leaf in jax.tree.leaves(evaluation))
        # The result reuses what is remembered. Any call beyond this bound is made again for it.
        if remember and size * len(self._remembered) < 2 * MOST_NUMBERS:
            self._remembered.append((points.astype(self.density.likelihood.dtype), evaluation))
        return Particles.of(self.density, points, evaluation)

    @announced
    def surrogate(self, points: np.ndarray) -> Particles:
        """On the subsets if there are any, and otherwise exact."""
        evaluation = self._on_subsets(points) if self.uses_subsets else self._exact(points)
        return Particles.of(self.density, points, evaluation)

    @announced
    def searching(self, points: np.ndarray) -> np.ndarray:
        """The surrogate's log density, in calls that have a budget of their own."""
        if self.uses_subsets:
            return np.add(*usable_parts(self._on_subsets(points)))
        self.ledger.search += len(points)
        return np.add(*usable_parts(self._timed(self.density.evaluate_shared, points)))

    @announced
    def at_the_highest(self, points: np.ndarray) -> np.ndarray:
        """The log density that the subsets would give if they were as biased as they may be."""
        self.ledger.subset += len(points)
        return np.add(*usable_parts(self._timed(self._surrogate.at_the_highest, points)))

    @announced
    def misfit(self, points: np.ndarray, inverse_temperature: float) -> float:
        """About the standard deviation of the surrogate's error in the log of the target."""
        exact = self._exact(points)
        on_subsets = self._on_subsets(points)
        return self._surrogate.misfit(exact, on_subsets, inverse_temperature)

    @announced
    def fit_subsets(self, points: np.ndarray, inverse_temperature: float, strictness: int) -> None:
        """New ones for a target like these points, or none if there are no points."""
        fit = SubsetFit(points, inverse_temperature, strictness)
        self.ledger.subset_fit = fit if len(points) else None
        self._surrogate.fit(*fit, self._exact)

    def recall(self, points: np.ndarray) -> Evaluation:
        """In all processes, everything about the points. Only those not remembered cost a call."""
        remembered = [point.tobytes() for batch, _ in self._remembered for point in batch]
        places = {name: place for place, name in enumerate(remembered)}
        evaluations = [evaluation for _, evaluation in self._remembered]
        if missing := {x.tobytes(): x for x in points if x.tobytes() not in places}:
            places |= {name: len(remembered) + index for index, name in enumerate(missing)}
            evaluations.append(self.density.evaluate(np.array(list(missing.values()))))
        chosen = operator.itemgetter([places[point.tobytes()] for point in points])
        return jax.tree.map(lambda *parts: chosen(np.concatenate(parts)), *evaluations)
