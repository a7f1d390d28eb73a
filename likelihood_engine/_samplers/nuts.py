"""NumPyro's No-U-Turn trajectories."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from . import tuning
from .gradient_sampler import GradientSampler
from .sampler import Arrays


class NutsSampler(GradientSampler):
    def in_turn(self, chains: int) -> bool:
        # In a batch every chain waits for the longest trajectory.
        return not self.density.likelihood.gains_from_a_batch(chains)

    def move(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Any, Any, Arrays]:
        x, size = state["position"], len(self.moved)
        if size == 0:
            return x, jnp.zeros(()), {"lp": self.density(x)}

        begin, leapfrog = velocity_verlet(
            lambda z: -self.density(self.shifted(state, z)), euclidean_kinetic_energy
        )
        for_momentum, for_tree = jax.random.split(key)
        tree = build_tree(
            leapfrog,
            euclidean_kinetic_energy,
            begin(jnp.zeros(size), jax.random.normal(for_momentum, (size,))),
            jnp.ones(size),
            tuning.step_size(state["averaging"], warm),
            for_tree,
            max_tree_depth=self.settings.max_tree_depth,
        )
        acceptance = tree.sum_accept_probs / tree.num_proposals
        stats = {
            "lp": -tree.z_proposal_pe,
            "energy": tree.z_proposal_energy,
            "acceptance_rate": acceptance,
            "diverging": tree.diverging,
            "n_steps": tree.num_proposals,
            "tree_depth": tree.depth,
        }
        return self.shifted(state, tree.z_proposal), self.settings.target_accept - acceptance, stats
