"""The particle sampler's calls of the likelihood, on all the samples or on a subset of them.

The leading process runs the sampler. It announces each call, and the others join in.
"""

import concurrent.futures
import dataclasses
import functools
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import threadpoolctl

from ... import _distributed
from ..._posterior import Approximation, Density, Evaluation
from .particles import Particles, usable_parts

_MOST_REMEMBERED = 2**27
"""The bytes of evaluations that are kept for the result."""


class Recipe(NamedTuple):
    """All that is needed to make the same subsets again. See ``Approximation.renew``."""

    points: np.ndarray
    power: float
    strictness: int


@dataclasses.dataclass
class Account:
    exact: int = 0
    subset: int = 0
    search: int = 0
    seconds: float = 0.0
    """Inside calls of any kind."""
    recipe: Recipe | None = None


_thread_pools = functools.cache(threadpoolctl.ThreadpoolController)


def _one_thread() -> Any:
    """NumPy's idle threads would spin on the cores that the devices need."""
    return _thread_pools().limit(limits=1, user_api="blas")


def _announced(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that takes points, and then numbers."""

    @functools.wraps(method)
    def call(self: "Calls", x: np.ndarray, *options: Any) -> Any:
        if _distributed.is_leader():
            _distributed.gather([method.__name__, len(x), options])
        return method(self, _distributed.from_leader(x) if len(x) else x, *options)

    return call


class Calls:
    """All processes make it together. Its methods for points work only inside ``lead``."""

    def __init__(self, density: Density, account: Account) -> None:
        self.density, self.account = density, account
        self._compiling = [density.compile_ahead()]
        self.approximation = Approximation(density)
        self._compiling += self.approximation.compile_ahead()
        self._remembered: list[tuple[np.ndarray, Evaluation]] = []
        if account.recipe:
            concurrent.futures.wait(self._compiling)
            with _one_thread():
                self.approximation.renew(*account.recipe)

    def lead(self, action: Callable[[], Any]) -> Any:
        """Its result in the leading process, and None in the others."""
        with _distributed.failing_together(), _one_thread():
            if _distributed.is_leader():
                try:
                    return action()
                finally:
                    _distributed.gather(None)
            while order := _distributed.gather(None)[0]:
                name, count, options = order
                getattr(self, name)(np.zeros((count, self.density.prior.size)), *options)
            return None

    def _timed(self, evaluate: Callable[..., Evaluation], x: np.ndarray) -> Evaluation:
        concurrent.futures.wait(self._compiling)  # The wait for the compiler is no part of a call.
        began = time.monotonic()
        evaluation = evaluate(x.astype(self.density.likelihood.dtype))
        self.account.seconds += time.monotonic() - began
        return evaluation

    def _exact(self, x: np.ndarray) -> Evaluation:
        self.account.exact += len(x)
        return self._timed(self.density.evaluate, x)

    def _rough(self, x: np.ndarray) -> Evaluation:
        self.account.subset += len(x)
        return self._timed(self.approximation.evaluate, x)

    @_announced
    def exact(self, x: np.ndarray, remember: bool = False) -> Particles:
        evaluation = self._exact(x)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(evaluation))
        if remember and size * len(self._remembered) < _MOST_REMEMBERED:
            self._remembered.append((x.astype(self.density.likelihood.dtype), evaluation))
        return Particles.of(self.density, x, evaluation)

    @_announced
    def rough(self, x: np.ndarray) -> Particles:
        """On the subsets, if there are any."""
        evaluation = self._rough(x) if self.approximation.is_in_use else self._exact(x)
        return Particles.of(self.density, x, evaluation)

    @_announced
    def searching(self, x: np.ndarray) -> np.ndarray:
        """The exact log density, for calls so cheap that no limit need count them."""
        self.account.search += len(x)
        return np.add(*usable_parts(self._timed(self.density.evaluate, x)))

    @_announced
    def misfit(self, x: np.ndarray, power: float) -> float:
        return self.approximation.misfit(self._exact(x), self._rough(x), power)

    @_announced
    def renew(self, x: np.ndarray, power: float, strictness: int) -> None:
        """New subsets for a target like these points, or none if there are no points."""
        self.account.recipe = Recipe(x, power, strictness) if len(x) else None
        self.approximation.renew(x, power, strictness, self._exact)

    def recall(self, x: np.ndarray) -> Evaluation:
        """In all processes, everything about the points. Only those not remembered cost a call."""
        places = {
            point.tobytes(): place
            for place, point in enumerate(point for batch, _ in self._remembered for point in batch)
        }
        found, known = (
            [evaluation for _, evaluation in self._remembered],
            sum(len(batch) for batch, _ in self._remembered),
        )
        if missing := {point.tobytes(): point for point in x if point.tobytes() not in places}:
            places |= {name: known + index for index, name in enumerate(missing)}
            found.append(self.density.evaluate(np.array(list(missing.values()))))
        chosen = operator.itemgetter([places[point.tobytes()] for point in x])
        return jax.tree.map(lambda *parts: chosen(np.concatenate(parts)), *found)
