"""Hamiltonian chains in lockstep, tuned by BlackJAX's ChEES (Hoffman, Radul and Sountsov, 2021).

All chains take the same number of steps, so every gradient is one call for the whole ensemble and
none waits for another. BlackJAX is imported only when a step is traced.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..._arguments import rate, whole_number
from ..._store import states
from . import step_size
from .chains import Chains
from .metric import Metric
from .state import Chain, ChainsState, Shared

_FIRST_LENGTH, _DECAY, _BITS = 2.5, 0.5, 24
_ASCENT = optax.rmsprop(0.1, decay=0.95)
_SUPERCHAINS, _LEAST_IN_A_SUPERCHAIN = range(4, 9), 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class HMC:
    """Many chains that share one step size and one trajectory length. Give it 16 chains or more.

    Args:
        warmup: The most iterations of tuning, which are not kept. It ends once it is tuned.
        target_accept: The harmonic mean of the chains' acceptance rates that is aimed at.
        max_steps: The most gradients of an iteration.
    """

    warmup: int = 500
    target_accept: float = 0.75
    max_steps: int = 1000

    def __post_init__(self) -> None:
        whole_number(self.warmup, "warmup", least=0)
        whole_number(self.max_steps, "max_steps", least=1)
        rate(self.target_accept, "target_accept")


class Tuning(NamedTuple):
    """Every chain has these numbers as its ``averaging``, in this order."""

    log_step: Any
    mean_log_step: Any
    updates: Any
    mean_shortfall: Any
    log_step_aimed_at: Any
    log_length: Any
    """Of the longest trajectory. Each iteration takes a share of it."""
    mean_square_slope: Any
    iterations: Any


class HmcInfo(NamedTuple):
    gradient: Any
    """At the new position, in whitened coordinates."""
    energy: Any
    acceptance_rate: Any
    diverging: Any
    n_steps: Any
    extra_gradients: Any
    """1 where the gradient at the start was not known."""
    step_size: Any


class HmcSampler(Chains):
    settings_type, state_type, schema = HMC, ChainsState, states.HMC

    def distinct_starts(self, chains: int) -> int:
        """Chains that share a start are a superchain, as the nested R-hat needs."""
        fitting = [
            x for x in _SUPERCHAINS if not chains % x and chains >= _LEAST_IN_A_SUPERCHAIN * x
        ]
        return max(fitting, default=chains)

    def untuned(self, points: np.ndarray, key: jax.Array) -> tuple[Chain, Metric, Any]:
        chains, metric, _ = super().untuned(points, key)
        log_step = step_size.first_log_step(len(self.moved))
        tuning = Tuning(log_step, log_step, 1, 0, log_step + 1, np.log(_FIRST_LENGTH), 0, 0)
        unknown = np.full((len(points), len(self.moved)), np.nan)
        return (
            chains._replace(averaging=np.tile(tuning, (len(points), 1)), gradient=unknown),
            metric,
            None,
        )

    def kept_tuning(self, fresh: np.ndarray, old: np.ndarray) -> np.ndarray:
        before = Tuning(*old.T)
        kept = Tuning(*fresh.T)._replace(log_length=before.log_length, iterations=before.iterations)
        return np.transpose(kept)

    def calls(self, state: ChainsState, draws: int) -> tuple[int, int]:
        if not len(self.moved):
            return (state.warmup.iterations + draws) * len(state.starts), 0
        return 0, state.total("n_steps", draws) + state.total("extra_gradients", draws)

    def gradient_steps(self, chains: Chain, shared: Shared, keys: jax.Array) -> tuple[Chain, Any]:
        from blackjax.mcmc import dynamic_hmc, hmc

        if not len(self.moved):  # The Metropolis steps do all the moving, and need the density.
            lp = jax.vmap(lambda y: self.log_density(shared, y))(chains.position)
            return chains._replace(lp=lp), {}
        tuning, (count, size) = Tuning(*chains.averaging[0]), chains.gradient.shape
        step = jnp.exp(jnp.where(shared.is_warm_up, tuning.log_step, tuning.mean_log_step))
        most = jnp.minimum(self.settings.max_steps, 2**shared.deepest)
        share = dynamic_hmc.halton_sequence(tuning.iterations.astype(int), _BITS)
        steps = jnp.clip(jnp.ceil(share * jnp.exp(tuning.log_length) / step), 1, most).astype(int)

        def trajectory(is_real: Any, chain: Chain, key: jax.Array) -> tuple[Any, Any]:
            def log_density(z: jax.Array) -> jax.Array:
                return self.log_density(shared, self.shifted(chain, shared.metric, z))

            start = hmc.HMCState(jnp.zeros(size), chain.lp, jnp.nan_to_num(chain.gradient))
            length = is_real * step, jnp.ones(size), jnp.where(is_real, steps, 1)
            end, info = hmc.build_kernel()(key, start, log_density, *length)
            lp, gradient = (
                jnp.where(is_real, getattr(end, name), getattr(info.proposal, name))
                for name in ("logdensity", "logdensity_grad")
            )
            return chain._replace(lp=lp, gradient=gradient), (end.position, info)

        # As in NUTS, an unknown gradient comes from a step of no length in the same loop, so that
        # the density is compiled only once.
        is_known = ~jnp.isnan(chains.gradient).any()
        together = jax.jit(jax.vmap(trajectory, (None, 0, 0)))
        blank = jax.tree.map(
            jnp.zeros_like, together.eval_shape(jnp.ones((), int), chains, keys)[1]
        )
        passes = is_known.astype(int), jnp.array(2 - shared.is_probe, int)
        after, (z, info) = lax.fori_loop(
            *passes, lambda i, x: together(i, x[0], keys), (chains, blank)
        )

        learnt = self._learnt(
            tuning, share, most, shared.metric.whitened(self._offsets(chains), jnp), info
        )
        tuning = jax.tree.map(
            lambda new, old: jnp.where(shared.is_warm_up, new, old), learnt, tuning
        )
        averaging = jnp.tile(
            jnp.stack(tuning._replace(iterations=tuning.iterations + 1)), (count, 1)
        )
        position = jax.vmap(self.shifted, (0, None, 0))(chains, shared.metric, z)
        same = (jnp.full(count, x) for x in (steps, 1 - is_known.astype(int), step))
        record = HmcInfo(
            after.gradient, info.energy, info.acceptance_rate, info.is_divergent, *same
        )
        return after._replace(position=position, averaging=averaging), record._asdict()

    def _offsets(self, chains: Chain) -> jax.Array:
        return (chains.position - chains.position.mean(axis=0))[:, self.moved]

    def _learnt(self, tuning: Tuning, share: Any, most: Any, z: jax.Array, info: Any) -> Tuning:
        """After one update of ChEES. ``z`` has the whitened positions before the steps."""
        from blackjax.adaptation.chees_adaptation import base
        from blackjax.optimizers.dual_averaging import DualAveragingState

        target, updates = self.settings.target_accept, tuning.updates
        begin, update = base(lambda _: share, lambda x: x, _ASCENT, target, _DECAY, most)
        state = begin(0, jnp.exp(tuning.log_step))
        state = state._replace(
            trajectory_length=jnp.exp(tuning.log_length),
            log_trajectory_length_moving_average=tuning.log_length,
            da_state=DualAveragingState(*tuning[:5]),
            optim_state=optax.tree.set(state.optim_state, nu=tuning.mean_square_slope),
            step=updates,
        )
        # BlackJAX leaves chains that diverged out of the mean, and would never shorten the step for
        # them. Here they count as refused, but for no more than a chain that is seldom accepted.
        accepted = jnp.maximum(info.acceptance_rate, 0.05)
        ends = jnp.where(info.is_divergent[:, None], 0, jnp.stack(info.proposal[:2]))
        state = update(state, z + ends[0], ends[1], z, accepted, accepted < 0, jnp.ones(z.shape[1]))
        slopes = optax.tree.get(state.optim_state, "nu")
        return Tuning._make(
            [*state.da_state, jnp.log(state.trajectory_length), slopes, tuning.iterations]
        )
