"""NumPyro's No-U-Turn trajectories."""

from typing import Any

import jax
import jax.numpy as jnp
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from .._engine.mesh import DATA
from .._engine.stream import Rows
from . import tuning
from .kernel import Arrays, Kernel

_SAMPLES_THAT_FILL_A_CORE = 2**12


class NutsKernel(Kernel):
    def in_turn(self, chains: int, rows: Rows) -> bool:
        # In a batch every chain waits for the longest trajectory, and busy cores gain nothing.
        reducer = self.density.program.reducer
        samples = rows.ending.size * reducer.planner.width // reducer.mesh.shape[DATA]
        busy = samples >= _SAMPLES_THAT_FILL_A_CORE
        return reducer.planner.on_cpu and reducer.lanes(chains) == 1 and busy

    def move(
        self, state: Arrays, key: jax.Array, warm: jax.Array, rows: Rows
    ) -> tuple[Any, Any, Arrays]:
        x, size = state["position"], len(self.moved)
        if size == 0:
            return x, jnp.zeros(()), {"lp": self.density(x, rows)}

        begin, leapfrog = velocity_verlet(
            lambda z: -self.density(self.shifted(state, z), rows), euclidean_kinetic_energy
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
