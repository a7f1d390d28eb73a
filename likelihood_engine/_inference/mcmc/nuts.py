"""The No-U-Turn sampler (Hoffman and Gelman, 2014), with NumPyro's trajectories."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from ..._arguments import rate, whole_number
from .chain import Chain, Record
from .crank_nicolson import Jumps
from .kernel import (
    Calls,
    Shared,
    Stats,
    Target,
    of_trajectories,
    standing_still,
    with_unknown_gradients,
)

_ABOVE_ANY_ENERGY = 1e37
"""It is still finite in float32."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class NUTS:
    """The No-U-Turn sampler (Hoffman and Gelman, 2014), with one mass matrix for all chains.

    Args:
        warmup: The most iterations of tuning, which are not kept. It ends once it is tuned.
        target_accept: The acceptance rate that the step size is tuned to.
        max_tree_depth: An iteration takes fewer than ``2 ** max_tree_depth`` gradients.
    """

    warmup: int = 500
    target_accept: float = 0.85
    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        whole_number(self.warmup, "warmup", least=0)
        whole_number(self.max_tree_depth, "max_tree_depth", least=1)
        rate(self.target_accept, "target_accept")


class NutsInfo(NamedTuple):
    """What is recorded of a trajectory, under ArviZ's names."""

    energy: jax.Array
    acceptance_rate: jax.Array
    diverging: jax.Array
    n_steps: jax.Array
    tree_depth: jax.Array


class _End(NamedTuple):
    """Where a trajectory leads, in whitened coordinates from its start."""

    z: jax.Array
    lp: jax.Array
    gradient: jax.Array
    info: NutsInfo


@dataclasses.dataclass(frozen=True)
class NutsKernel:
    settings: NUTS
    may_end_early: ClassVar[bool] = True
    has_superchains: ClassVar[bool] = False
    waits_in_a_batch: ClassVar[bool] = True

    def retuned(self, fresh: Chain, before: Chain | None, size: int) -> Chain:
        return with_unknown_gradients(fresh, size)

    def with_a_proposal(self, shared: Shared, points: np.ndarray, key: jax.Array) -> Shared:
        if not (shared.mass_matrix.factor.size and shared.mass_matrix.is_dense):
            return shared
        return shared._replace(jumps=Jumps.none(points.shape[1]))

    def refitted(
        self, shared: Shared, history: np.ndarray, window: Record, key: jax.Array
    ) -> Shared:
        assert shared.jumps
        jumps = shared.jumps.fitted(history[len(history) // 2 :], window["n_steps"].mean())
        return shared._replace(jumps=jumps)

    def calls(self, record: Record, size: int) -> Calls:
        return of_trajectories(record, size)

    def step(self, target: Target, chains: Chain, keys: jax.Array) -> tuple[Chain, Stats]:
        if not len(target.moved):
            steps = chains.step_size.current(target.phase.is_warm_up)
            return standing_still(target, chains, keys), {"step_size": steps}
        return target.each(functools.partial(self._step, target), chains, keys)

    def _step(self, target: Target, chain: Chain, key: jax.Array) -> tuple[Chain, Stats]:
        step = chain.step_size.current(target.phase.is_warm_up)
        is_known = ~jnp.isnan(jnp.asarray(chain.gradient)).any()
        end = self._trajectory(target, chain, step, is_known, key)
        position = target.shifted(chain.position, end.z)
        chain = chain._replace(position=position, lp=end.lp, gradient=end.gradient)
        aim = target.acceptance_aimed_at(self.settings.target_accept)
        chain = target.with_tuned_step(chain, aim - end.info.acceptance_rate)
        return chain, end.info._asdict() | {
            "step_size": step,
            "extra_gradients": 1 - is_known.astype(int),
            "jumps": target.shared.jumps.count if target.shared.jumps else jnp.zeros((), int),
        }

    def _max_depth(self, target: Target, step: jax.Array) -> jax.Array:
        # A standard normal's orbits all have one period. Where a doubling takes a trajectory from
        # just under half of that to just over a whole one, it misses its U-turn again and again
        # (Bou-Rabee and Oberdörster, 2024). So it stops once it has covered half an orbit.
        half_an_orbit = jnp.ceil(jnp.log2(1 + np.pi / step)).astype(int)
        depth = target.phase.max_depth
        depth = jnp.where(target.shared.is_normal, jnp.minimum(depth, half_an_orbit), depth)
        return jnp.clip(depth, 1, self.settings.max_tree_depth)

    def _trajectory(
        self, target: Target, chain: Chain, step: jax.Array, is_known: jax.Array, key: jax.Array
    ) -> _End:
        size = len(target.moved)
        _, leapfrog = velocity_verlet(
            lambda z: -target.log_density(target.shifted(chain.position, z)),
            euclidean_kinetic_energy,
        )
        for_momentum, for_tree = jax.random.split(key)
        momentum = jax.random.normal(for_momentum, (size,))
        depth = self._max_depth(target, step)

        def build(is_real: jax.Array, start: _End) -> _End:
            tree = build_tree(
                leapfrog,
                euclidean_kinetic_energy,
                (jnp.zeros(size), momentum, -start.lp, -start.gradient),
                jnp.ones(size),
                jnp.where(is_real, step, 0),
                for_tree,
                max_tree_depth=(jnp.where(is_real, depth, 1), self.settings.max_tree_depth),
            )
            # A gradient that is NaN makes the step diverge, which leaves it in the end that moved.
            at_the_start = tree.z_left_grad + tree.z_right_grad
            info = NutsInfo(
                energy=tree.z_proposal_energy,
                acceptance_rate=tree.sum_accept_probs / tree.num_proposals,
                diverging=tree.diverging,
                n_steps=tree.num_proposals,
                tree_depth=tree.depth,
            )
            gradient = -jnp.where(is_real, tree.z_proposal_grad, at_the_start)
            end = _End(tree.z_proposal, -tree.z_proposal_pe, gradient, info)
            return jax.tree.map(lambda new, old: new.astype(old.dtype), end, start)

        # XLA compiles the gradient again for each place that calls it, and a second place doubles
        # the wait for the first draw. So where the gradient at the start is not known, it comes
        # from this same loop: one step of length zero, from an energy so high that it is taken.
        real = jnp.zeros(())
        whole = jnp.zeros((), int)
        start = _End(
            z=jnp.zeros(size),
            lp=jnp.where(is_known, chain.lp, -_ABOVE_ANY_ENERGY),
            gradient=jnp.where(is_known, jnp.asarray(chain.gradient), 0),
            info=NutsInfo(real, real, jnp.array(False), whole, whole),
        )
        return lax.fori_loop(is_known.astype(int), jnp.array(2, int), build, start)
