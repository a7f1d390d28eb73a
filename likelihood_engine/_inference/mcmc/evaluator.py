"""The chains' calls of the devices. The leading process announces each, and the others join in."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from ..._distributed import announced, lead, replicate, to_host
from ..._node import usable_cores
from ..._posterior import (
    Centring,
    Density,
    compile_ahead,
    find_starts,
    hard_edges_near,
    quick_jit,
    require_usable,
)
from .chain import Chain, Record
from .kernel import Kernel, Phase, Shared, Target
from .transition import advance

Result = TypeVar("Result")


class Slope(NamedTuple):
    lp: np.ndarray
    gradient: np.ndarray
    x: np.ndarray
    """The point in the prior's coordinates."""


class Chunk(NamedTuple):
    """Some iterations to run."""

    hard_edges: tuple[int, ...]
    chains: Chain
    shared: Shared
    phase: Phase
    words: list[int]
    """Of the run's random key."""
    first: int
    length: int


class ChainEvaluator:
    def __init__(self, density: Density, kernel: Kernel) -> None:
        self.density = density
        self._kernel = kernel
        self._compiling: list[concurrent.futures.Future[Any]] = []

    def lead(self, algorithm: Callable[[], Result]) -> Result:
        """Run it in the leading process, and give its result to all."""
        return lead(self, algorithm)

    @announced
    def starts(
        self, seed: list[int], count: int, given: np.ndarray | None, needs_gradients: bool
    ) -> tuple[np.ndarray, int]:
        """Usable points, and the number that were tried."""
        gradients = self.density.gradients if needs_gradients else np.zeros_like
        if given is not None:
            return require_usable(self.density, given, gradients), len(given)
        return find_starts(self.density, seed, count, gradients)

    @announced
    def hard_edges(
        self, known: tuple[int, ...], points: np.ndarray, steps: np.ndarray, with_walls: bool
    ) -> tuple[np.ndarray, int]:
        return hard_edges_near(self.density, known, points, steps, with_walls)

    @announced
    def gradients(self, points: np.ndarray) -> np.ndarray:
        return self.density.gradients(points)

    @announced
    def slope(self, y: np.ndarray, centring: Centring | None) -> Slope:
        slope = _slope(self.density, *self._on_the_devices(self._rounded((y, centring))))
        return Slope(*(to_host(array).astype(float) for array in slope))

    @announced
    def compile_ahead(self, chunk: Chunk) -> None:
        """Begin on its program in another thread."""
        team = self._teams(len(chunk.chains.lp))[0]
        self._compiling.append(compile_ahead(advance, *self._arguments(chunk), team))

    @announced
    def compile_for_the_result(self) -> None:
        self._compiling.extend(self.density.compile_ahead("all"))

    @announced
    def advance(self, chunk: Chunk) -> tuple[Chain, Record]:
        concurrent.futures.wait(self._compiling)
        arguments = self._arguments(chunk)
        is_double = bool(self.density.likelihood.dtype == np.float64)

        def moved(team: np.ndarray) -> Any:
            with jax.enable_x64(is_double):  # A new thread has not the caller's setting.
                return jax.tree.map(to_host, advance(*arguments, team))

        first_team, *other_teams = self._teams(len(chunk.chains.lp))
        with concurrent.futures.ThreadPoolExecutor(2 * usable_cores()) as pool:
            of_others = pool.map(moved, other_teams)
            chains, stats = zip(moved(first_team), *of_others)
        record = {
            name: np.concatenate([team[name][: chunk.length] for team in stats], axis=1)
            for name in stats[0]
        }
        return jax.tree.map(lambda *teams: np.concatenate(teams), *chains), Record(**record)

    def _in_turn(self, chains: int) -> bool:
        likelihood = self.density.likelihood
        return self._kernel.waits_in_a_batch and not likelihood.gains_from_a_batch(chains)

    def _teams(self, chains: int) -> np.ndarray:
        """A row of chains for each thread. Those that move in turn share out one CPU device."""
        mesh = self.density.likelihood.mesh
        is_alone = mesh.size == jax.process_count() == 1 and mesh.devices.flat[0].platform == "cpu"
        least = min(usable_cores(), chains) if is_alone and self._in_turn(chains) else 1
        count = next(count for count in range(least, chains + 1) if not chains % count)
        return np.arange(chains, dtype=np.int32).reshape(count, -1)

    def _arguments(self, chunk: Chunk) -> tuple[Any, ...]:
        """Those of ``advance``, but for the team. Their types never change, so it compiles once."""
        chains, shared = self._rounded((chunk.chains, chunk.shared))
        shared = shared._replace(is_normal=np.bool_(chunk.shared.is_normal))
        phase = Phase(np.bool_(chunk.phase.is_warm_up), np.int32(chunk.phase.max_depth))
        numbers = np.array(chunk.words, np.uint32), np.int32(chunk.first), np.int32(chunk.length)
        chains, shared, phase, numbers = self._on_the_devices((chains, shared, phase, numbers))
        in_turn = self._in_turn(len(chunk.chains.lp))
        target = Target(self.density.led(), shared, phase, chunk.hard_edges, in_turn)
        return self._kernel, target, chains, *numbers

    def _rounded(self, tree: Result) -> Result:
        return jax.tree.map(lambda array: np.asarray(array, self.density.likelihood.dtype), tree)

    def _on_the_devices(self, tree: Result) -> Result:
        return replicate(tree, self.density.likelihood.mesh)


@functools.partial(quick_jit, effort=0)
def _slope(density: Density, y: jax.Array, centring: Centring | None) -> tuple[jax.Array, ...]:
    (lp, x), gradient = jax.value_and_grad(density.in_centring, has_aux=True)(y, centring)
    return lp, gradient, x
