"""NumPyro's No-U-Turn trajectories."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc_util import build_tree, euclidean_kinetic_energy, velocity_verlet

from . import jumps, metric, tuning
from .gradient_sampler import GradientSampler
from .metropolis import calls_per_iteration
from .sampler import Arrays, run_advance

_ABOVE_ANY_ENERGY = 1e37


class NutsSampler(GradientSampler):
    def in_turn(self, chains: int) -> bool:
        # In a batch every chain waits for the longest trajectory.
        return not self.density.likelihood.gains_from_a_batch(chains)

    def init(self, points: np.ndarray, key: jax.Array) -> Arrays:
        state = super().init(points, key) | self._depth_after(0)
        may_jump = len(self.moved) > 0 and points.shape[1] <= jumps.MOST_COORDINATES
        return state | (jumps.no_jumps(*points.shape) if may_jump else {})

    def adapt(self, state: Arrays, record: Arrays, key: jax.Array) -> Arrays:
        done = len(record["lp"])
        learnt = {} if self.draws_alone else self._depth_after(done)
        if "jumps" in state:
            length = float(record["n_steps"][self.window_start(done) :].mean())
            learnt |= jumps.fit_jumps(state, record["position"][done // 3 :], length)
        return super().adapt(state, record, key) | learnt

    def _depth_after(self, iterations: int) -> Arrays:
        """Under the first, poor metrics a whole trajectory can take a thousand steps. Shorter ones
        teach the next metric as much, so they are cut until the last two windows."""
        to_come = sum(end > iterations for end in self.windows())
        depth = self.settings.max_tree_depth
        return {"most_depth": np.array(min(depth, 11 - to_come) if to_come > 1 else depth)}

    def move(self, state: Arrays, key: jax.Array, warm: jax.Array) -> tuple[Any, Any, Arrays]:
        x, size = state["position"], len(self.moved)
        if size == 0:
            return x, jnp.zeros(()), {"lp": self.density(x)}

        _, leapfrog = velocity_verlet(
            lambda z: -self.density(self.shifted(state, z)), euclidean_kinetic_energy
        )
        for_momentum, for_tree = jax.random.split(key)
        momentum, depth = jax.random.normal(for_momentum, (size,)), self.settings.max_tree_depth
        step_size = tuning.step_size(state["averaging"], warm)

        def trajectory(is_real: jax.Array, carry: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
            start = jnp.zeros(size), momentum, -carry[1]["lp"], -carry[1]["gradient"]
            tree = build_tree(
                leapfrog,
                euclidean_kinetic_energy,
                start,
                jnp.ones(size),
                jnp.where(is_real, step_size, 0),
                for_tree,
                max_tree_depth=(jnp.where(is_real, state.get("most_depth", depth), 1), depth),
            )
            stats = {
                "lp": -tree.z_proposal_pe,
                "gradient": -tree.z_proposal_grad,
                "energy": tree.z_proposal_energy,
                "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
                "diverging": tree.diverging,
                "n_steps": tree.num_proposals,
                "tree_depth": tree.depth,
            }
            # A gradient that is NaN makes the step diverge, which leaves it in the end that moved.
            ends = tree.z_left_grad + tree.z_right_grad
            stats["gradient"] = jnp.where(is_real, stats["gradient"], -ends)
            return tree.z_proposal, jax.tree.map(lambda a, b: a.astype(b.dtype), stats, carry[1])

        # Compiling the gradient is most of the wait for the first draw, and each place that calls
        # it compiles it again. So where the gradient at the start is not known, it comes from the
        # same loop: one step of length zero, from an energy so high that the step is always taken.
        is_known = ~jnp.isnan(state["gradient"]).any()
        start = {
            "lp": jnp.where(is_known, state["lp"], -_ABOVE_ANY_ENERGY),
            "gradient": jnp.where(is_known, state["gradient"], 0),
            **dict.fromkeys(["energy", "acceptance_rate"], jnp.zeros(())),
            **dict.fromkeys(["n_steps", "tree_depth"], jnp.zeros((), int)),
            "diverging": jnp.array(False),
        }
        z, stats = lax.fori_loop(is_known.astype(int), 2, trajectory, (jnp.zeros(size), start))
        stats["extra_gradients"] = 1 - is_known.astype(int)
        stats["jumps"] = jnp.asarray(state.get("jumps", 0), int)
        return self.shifted(state, z), self.settings.target_accept - stats["acceptance_rate"], stats

    def first_gradients(self, points: np.ndarray) -> np.ndarray:
        gradients, key = np.zeros(points.shape), jax.random.key(0)
        if len(self.moved):
            # An iteration ends on a gradient that is NaN only if it began on one.
            record = run_advance(self, self.init(points, key), key, 0, 1)[1]
            gradients[:, self.moved] = record["gradient"][0]
        return gradients

    def draws_and_gradients(self, state: Arrays, window: Arrays) -> tuple[np.ndarray, np.ndarray]:
        whitened = window["gradient"]
        gradients = metric.unwhitened_gradients(state, whitened.reshape(-1, len(self.moved)))
        return window["position"][..., self.moved], gradients.reshape(whitened.shape)

    def calls(self, record: Arrays) -> tuple[int, int]:
        each = calls_per_iteration(self.density.prior, self.edges) + (not len(self.moved))
        gradients = sum(np.sum(record.get(name, 0)) for name in ("n_steps", "extra_gradients"))
        return each * record["lp"].size + int(np.sum(record.get("jumps", 0))), int(gradients)
