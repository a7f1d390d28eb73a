"""What a run asks of NUTS, HMC or flowMC, and what it gives them to work with."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._posterior import Centring, Density
from .chain import Array, Chain, Record
from .crank_nicolson import Jumps
from .flow import Flow
from .mass_matrix import MassMatrix

Stats = dict[str, jax.Array]
"""What an iteration records."""
Tree = TypeVar("Tree")


class Shared(NamedTuple):
    """What the warm-up has fitted to all chains together. No iteration changes it."""

    mass_matrix: MassMatrix
    centring: Centring | None = None
    is_normal: Array = False
    """Whether those make the posterior nearly a standard normal, of many dimensions."""
    jumps: Jumps | None = None
    flow: Flow | None = None
    least_accept: Array = 0.0
    """The least acceptance rate to aim at. It is raised for chains that go on diverging."""


class Phase(NamedTuple):
    is_warm_up: Array = False
    max_depth: Array = 30
    """A trajectory has at most two to this power of steps, whatever the settings allow."""


class Calls(NamedTuple):
    values: int = 0
    gradients: int = 0

    def plus(self, values: int = 0, gradients: int = 0) -> "Calls":
        return Calls(self.values + values, self.gradients + gradients)


class Target(eqx.Module):
    """The posterior as a kernel sees it, inside a compiled iteration."""

    density: Density
    shared: Shared
    phase: Phase
    hard_edges: tuple[int, ...] = eqx.field(static=True)
    in_turn: bool = eqx.field(static=True)
    """Whether the chains move one after another rather than as a batch."""

    @property
    def moved(self) -> np.ndarray:
        return smooth_coordinates(self.density, self.hard_edges)

    def log_density(self, y: jax.Array) -> jax.Array:
        return self.density.in_centring(y, self.shared.centring)[0]

    def shifted(self, position: jax.Array, z: jax.Array) -> jax.Array:
        """The position after a step of ``z`` in whitened coordinates."""
        step = self.shared.mass_matrix.displacement(z)
        return position.at[self.moved].add(step) if self.hard_edges else position + step

    def each(self, function: Callable[..., Tree], chains: Chain, keys: jax.Array) -> Tree:
        if self.in_turn:
            return lax.map(lambda pair: function(*pair), (chains, keys))
        return jax.vmap(function)(chains, keys)

    def if_warm_up(self, tuned: Tree, untouched: Tree) -> Tree:
        return jax.tree.map(lambda *both: jnp.where(self.phase.is_warm_up, *both), tuned, untouched)

    def acceptance_aimed_at(self, target_accept: float) -> jax.Array:
        return jnp.maximum(target_accept, self.shared.least_accept)

    def with_tuned_step(self, chain: Chain, shortfall: jax.Array) -> Chain:
        """After its acceptance rate has fallen that far short of the target."""
        learnt = chain.step_size.learnt(shortfall, self.shared.is_normal)
        return chain._replace(step_size=self.if_warm_up(learnt, chain.step_size))


def smooth_coordinates(density: Density, hard_edges: tuple[int, ...]) -> np.ndarray:
    """Those that gradient steps move."""
    return np.setdiff1d(np.arange(density.prior.size), hard_edges)


class Kernel(Protocol):
    """It holds only the user's settings, and is hashable, so that equal ones share a program."""

    may_end_early: ClassVar[bool]
    """Whether its warm-up may end as soon as the mass matrix is good."""
    has_superchains: ClassVar[bool]
    waits_in_a_batch: ClassVar[bool]
    """Whether its chains take unequal numbers of steps."""

    def __init__(self, settings: Any) -> None: ...

    def retuned(self, fresh: Chain, before: Chain | None, size: int) -> Chain:
        """Those chains with its own fields, for a new mass matrix of that size."""

    def with_a_proposal(self, shared: Shared, points: np.ndarray, key: jax.Array) -> Shared:
        """With the distribution that it draws proposals from, if any, not yet fitted."""

    def refitted(
        self, shared: Shared, history: np.ndarray, window: Record, key: jax.Array
    ) -> Shared:
        """With that distribution fitted to the warm-up's ``(iterations, chains, size)``."""

    def step(self, target: Target, chains: Chain, keys: jax.Array) -> tuple[Chain, Stats]:
        """Under ``jit``: move all chains, and in the warm-up tune their step sizes."""

    def calls(self, record: Record, size: int) -> Calls:
        """Those that its steps took, in that many smooth coordinates."""


def of_trajectories(record: Record, size: int) -> Calls:
    """For a kernel that records its gradients. With no coordinate to move, it takes one value."""
    if not size:
        return Calls(values=record["lp"].size)
    gradients = record.total("n_steps") + record.total("extra_gradients")
    return Calls(record.total("jumps"), gradients)


def with_unknown_gradients(chains: Chain, size: int) -> Chain:
    return chains._replace(gradient=np.full((len(chains.lp), size), np.nan))


def standing_still(target: Target, chains: Chain, keys: jax.Array) -> Chain:
    """Where every coordinate moves an edge, Metropolis steps do all, and need only the density."""
    lp = target.each(lambda chain, _: target.log_density(chain.position), chains, keys)
    return chains._replace(lp=lp)
