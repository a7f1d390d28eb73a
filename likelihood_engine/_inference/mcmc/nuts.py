"""The No-U-Turn sampler (Hoffman and Gelman, 2014), with NumPyro's trajectories."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from ..._arguments import rate, whole_number
from ..._store import states
from . import step_size
from .chains import Chains
from .crank_nicolson import MOST_COORDINATES, Jumps
from .metric import Metric
from .metropolis import Move
from .state import Chain, ChainsState, Shared

_ABOVE_ANY_ENERGY = 1e37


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


@dataclasses.dataclass
class NutsState(ChainsState):
    proposal: Jumps | None = None


class NutsInfo(NamedTuple):
    gradient: Any
    """At the trajectory's end, in whitened coordinates. The metric is learnt from it."""
    energy: Any
    acceptance_rate: Any
    diverging: Any
    n_steps: Any
    tree_depth: Any
    extra_gradients: Any
    """1 where the gradient at the start was not known."""
    jumps: Any


class NutsSampler(Chains):
    settings_type, state_type, schema = NUTS, NutsState, states.NUTS

    def in_turn(self, chains: int) -> bool:
        # In a batch every chain waits for the longest trajectory.
        return not self.density.likelihood.gains_from_a_batch(chains)

    def untuned(self, points: np.ndarray, key: jax.Array) -> tuple[Chain, Metric, Any]:
        (chains, metric, _), (count, size) = super().untuned(points, key), points.shape
        chains = chains._replace(gradient=np.full((count, len(self.moved)), np.nan))
        if not len(self.moved) or size > MOST_COORDINATES:
            return chains, metric, None
        jumps = Jumps(np.zeros(()), np.zeros(size), np.eye(size))
        return chains._replace(jump_reach=np.full(count, -1.0)), metric, jumps

    def moves(self, shared: Shared) -> list[Move]:
        return self.fixed_moves + ([shared.proposal] if shared.proposal else [])

    def fit_proposal(self, state: ChainsState, key: jax.Array) -> Jumps | None:
        if state.proposal is None:
            return None
        length = float(state.recent("n_steps", self.window_start(state)).mean())
        history = self.geometry(state).y_of(state.recent("position", state.tuned // 3))
        return state.proposal.fitted(history, length)

    def calls(self, state: ChainsState, draws: int) -> tuple[int, int]:
        if not len(self.moved):
            return (state.warmup.iterations + draws) * len(state.starts), 0
        gradients = state.total("n_steps", draws) + state.total("extra_gradients", draws)
        return state.total("jumps", draws), gradients

    def gradient_steps(self, chains: Chain, shared: Shared, keys: jax.Array) -> tuple[Chain, Any]:
        return self.each_with_its_step_size(self._trajectory, chains, shared, keys)

    def _trajectory(self, chain: Chain, shared: Shared, key: jax.Array) -> tuple[Chain, Any, Any]:
        if not (size := len(self.moved)):
            return chain._replace(lp=self.log_density(shared, chain.position)), jnp.zeros(()), None
        _, leapfrog = velocity_verlet(
            lambda z: -self.log_density(shared, self.shifted(chain, shared.metric, z)),
            euclidean_kinetic_energy,
        )
        for_momentum, for_tree = jax.random.split(key)
        momentum, depth = jax.random.normal(for_momentum, (size,)), self.settings.max_tree_depth
        step = step_size.current(chain.averaging, shared.is_warm_up)
        # A standard normal's orbits all have one period. Where a doubling takes a trajectory from
        # just under half of that to just over a whole one, it misses its U-turn again and again
        # (Bou-Rabee and Oberdörster, 2024). So it stops once it has covered half an orbit.
        enough = jnp.ceil(jnp.log2(1 + np.pi / step)).astype(int)
        deepest = jnp.minimum(shared.deepest, jnp.where(shared.is_normal, enough, depth))
        deepest = jnp.clip(deepest, 1, depth)

        def trajectory(is_real: jax.Array, carry: Any) -> tuple[Any, Any, NutsInfo]:
            _, lp, before = carry
            tree = build_tree(
                leapfrog,
                euclidean_kinetic_energy,
                (jnp.zeros(size), momentum, -lp, -before.gradient),
                jnp.ones(size),
                jnp.where(is_real, step, 0),
                for_tree,
                max_tree_depth=(jnp.where(is_real, deepest, 1), depth),
            )
            # A gradient that is NaN makes the step diverge, which leaves it in the end that moved.
            at_the_start = tree.z_left_grad + tree.z_right_grad
            info = before._replace(
                gradient=-jnp.where(is_real, tree.z_proposal_grad, at_the_start),
                energy=tree.z_proposal_energy,
                acceptance_rate=tree.sum_accept_probs / tree.num_proposals,
                diverging=tree.diverging,
                n_steps=tree.num_proposals,
                tree_depth=tree.depth,
            )
            found = tree.z_proposal, -tree.z_proposal_pe, info
            return jax.tree.map(lambda new, old: new.astype(old.dtype), found, carry)

        # XLA compiles the gradient again for each place that calls it, and a second place doubles
        # the wait for the first draw. So where the gradient at the start is not known, it comes
        # from this same loop: one step of length zero, from an energy so high that it is taken.
        is_known = ~jnp.isnan(chain.gradient).any()
        real, whole = jnp.zeros(()), jnp.zeros((), int)
        start = NutsInfo(
            jnp.where(is_known, chain.gradient, 0),
            *(real, real, jnp.array(False), whole, whole),
            extra_gradients=1 - is_known.astype(int),
            jumps=shared.proposal.count if shared.proposal else whole,
        )
        carry = jnp.zeros(size), jnp.where(is_known, chain.lp, -_ABOVE_ANY_ENERGY), start
        z, lp, info = lax.fori_loop(
            is_known.astype(int), jnp.array(2 - shared.is_probe, int), trajectory, carry
        )
        position = self.shifted(chain, shared.metric, z)
        chain = chain._replace(position=position, lp=lp, gradient=info.gradient)
        return chain, self.settings.target_accept - info.acceptance_rate, info
