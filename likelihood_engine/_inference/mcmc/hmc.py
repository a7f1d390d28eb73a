"""Hamiltonian chains in lockstep, tuned by BlackJAX's ChEES (Hoffman, Radul and Sountsov, 2021).

All chains take the same number of steps, so every gradient is one call for the whole ensemble and
none waits for another. BlackJAX is imported only when a step is traced.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..._arguments import rate, whole_number
from .chain import Chain, Record, TrajectoryLength
from .kernel import (
    Calls,
    Shared,
    Stats,
    Target,
    of_trajectories,
    standing_still,
    with_unknown_gradients,
)
from .step_size import StepSize

_FIRST_LENGTH = 2.5
"""A little under half of a standard normal's period."""
_DECAY = 0.5
"""BlackJAX's default, for its moving averages."""
_HALTON_BITS = 24
"""The lengths repeat only after two to this power of iterations."""
_RATE = 0.1
"""Of the trajectory length's ascent. It is four times the paper's, as a warm-up here is shorter."""
_LEAST_ACCEPTANCE = 0.05
"""What a chain that has diverged counts for, in the harmonic mean."""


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


@dataclasses.dataclass(frozen=True)
class CheesKernel:
    """Every chain has the same step size and the same trajectory length."""

    settings: HMC
    may_end_early: ClassVar[bool] = True
    has_superchains: ClassVar[bool] = True
    waits_in_a_batch: ClassVar[bool] = False

    def retuned(self, fresh: Chain, before: Chain | None, size: int) -> Chain:
        zeros = np.zeros(len(fresh.lp))
        length = TrajectoryLength(zeros + np.log(_FIRST_LENGTH), zeros, zeros)
        if before and before.trajectory_length:
            length = before.trajectory_length._replace(mean_square_slope=zeros)
        return with_unknown_gradients(fresh, size)._replace(trajectory_length=length)

    def with_a_proposal(self, shared: Shared, points: np.ndarray, key: jax.Array) -> Shared:
        return shared

    def refitted(
        self, shared: Shared, history: np.ndarray, window: Record, key: jax.Array
    ) -> Shared:
        return shared

    def calls(self, record: Record, size: int) -> Calls:
        return of_trajectories(record, size)

    def step(self, target: Target, chains: Chain, keys: jax.Array) -> tuple[Chain, Stats]:
        from blackjax.mcmc.dynamic_hmc import halton_sequence

        if not len(target.moved):
            return standing_still(target, chains, keys), {}
        tuning = jax.tree.map(lambda each: each[0], (chains.step_size, chains.trajectory_length))
        step_size, length = tuning
        step = step_size.current(target.phase.is_warm_up)
        most = jnp.minimum(self.settings.max_steps, 2**target.phase.max_depth)
        share = halton_sequence(length.iterations.astype(int), _HALTON_BITS)
        steps = jnp.clip(jnp.ceil(share * jnp.exp(length.log_length) / step), 1, most).astype(int)
        is_known = ~jnp.isnan(jnp.asarray(chains.gradient)).any()
        end, info = _trajectories(target, chains, step, steps, is_known, keys)

        offsets = (chains.position - chains.position.mean(axis=0))[:, target.moved]
        before = target.shared.mass_matrix.whitened(offsets, jnp)
        aim = target.acceptance_aimed_at(self.settings.target_accept)
        learnt = _learnt(step_size, length, aim, share, most, before, info)
        step_size, length = target.if_warm_up(learnt, tuning)

        def for_each(tree: Any) -> Any:
            return jax.tree.map(lambda number: jnp.full(len(keys), number), tree)

        chains = chains._replace(
            position=jax.vmap(target.shifted)(chains.position, end.position),
            lp=end.logdensity,
            gradient=end.logdensity_grad,
            step_size=for_each(step_size),
            trajectory_length=for_each(length._replace(iterations=length.iterations + 1)),
        )
        return chains, {
            "energy": info.energy,
            "acceptance_rate": info.acceptance_rate,
            "diverging": info.is_divergent,
            "n_steps": for_each(steps),
            "extra_gradients": for_each(1 - is_known.astype(int)),
            "step_size": for_each(step),
        }


def _learnt(
    step_size: StepSize,
    length: TrajectoryLength,
    target_accept: jax.Array,
    share: jax.Array,
    most_steps: jax.Array,
    before: jax.Array,
    info: Any,
) -> tuple[StepSize, TrajectoryLength]:
    """After one update of ChEES. ``before`` has the whitened positions before the steps."""
    from blackjax.adaptation.chees_adaptation import base
    from blackjax.optimizers.dual_averaging import DualAveragingState

    ascent = optax.rmsprop(_RATE, decay=0.95)  # The paper's Adam without momentum.
    begin, update = base(
        lambda _: share, lambda key: key, ascent, target_accept, _DECAY, most_steps
    )
    number = step_size.updates + 1  # BlackJAX counts from one.
    averaging = DualAveragingState(
        step_size.log_step,
        step_size.mean_log_step,
        number,
        step_size.mean_shortfall,
        step_size.log_step_aimed_at,
    )
    state = begin(0, jnp.exp(step_size.log_step))
    state = state._replace(
        trajectory_length=jnp.exp(length.log_length),
        log_trajectory_length_moving_average=length.log_length,
        da_state=averaging,
        optim_state=optax.tree.set(state.optim_state, nu=length.mean_square_slope),
        step=number,
    )
    # BlackJAX leaves chains that diverged out of the mean, and would never shorten the step for
    # them. Here they count as refused, but for no more than a chain that is seldom accepted.
    accepted = jnp.maximum(info.acceptance_rate, _LEAST_ACCEPTANCE)
    none_diverged = jnp.zeros_like(info.is_divergent)
    moves, momenta = jnp.where(info.is_divergent[:, None], 0, jnp.stack(info.proposal[:2]))
    unit = jnp.ones(before.shape[1])
    state = update(state, before + moves, momenta, before, accepted, none_diverged, unit)
    log_step, mean_log_step, _, mean_shortfall, aimed_at = state.da_state
    slope = optax.tree.get(state.optim_state, "nu")
    return (
        StepSize(log_step, mean_log_step, mean_shortfall, number, aimed_at),
        TrajectoryLength(jnp.log(state.trajectory_length), slope, length.iterations),
    )


def _trajectories(
    target: Target,
    chains: Chain,
    step: jax.Array,
    steps: jax.Array,
    is_known: jax.Array,
    keys: jax.Array,
) -> tuple[Any, Any]:
    """BlackJAX's state at the end of each, in whitened coordinates from its start, and its info."""
    from blackjax.mcmc import hmc

    def one(is_real: jax.Array, start: hmc.HMCState, position: jax.Array, key: jax.Array) -> Any:
        def log_density(z: jax.Array) -> jax.Array:
            return target.log_density(target.shifted(position, z))

        unit = jnp.ones(len(target.moved))
        number = jnp.where(is_real, steps, 1)
        end, info = hmc.build_kernel()(key, start, log_density, is_real * step, unit, number)
        in_place = start._replace(
            logdensity=info.proposal.logdensity, logdensity_grad=info.proposal.logdensity_grad
        )
        return jax.tree.map(lambda *both: jnp.where(is_real, *both), end, in_place), info

    # As in NUTS, an unknown gradient comes from a step of no length in the same loop, so that the
    # density is compiled only once.
    together = jax.jit(jax.vmap(one, (None, 0, 0, 0)))
    gradients = jnp.where(is_known, jnp.asarray(chains.gradient), 0)
    starts = hmc.HMCState(jnp.zeros_like(gradients), chains.lp, gradients)
    _, info = together.eval_shape(jnp.ones((), int), starts, chains.position, keys)
    return lax.fori_loop(
        is_known.astype(int),
        jnp.array(2, int),
        lambda is_real, last: together(is_real, last[0], chains.position, keys),
        (starts, jax.tree.map(jnp.zeros_like, info)),
    )
