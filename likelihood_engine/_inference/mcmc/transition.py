"""Iterations of Markov chains on the devices: a kernel's step, and then any Metropolis steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._posterior import Density, in_lockstep, quick_jit
from ..memory import MOST_NUMBERS
from .chain import Chain
from .edges import EdgeWalk
from .kernel import Kernel, Stats, Target
from .metropolis import Move, metropolis_steps
from .mirror import Mirror

_LONGEST_CHUNK = 64
"""The most iterations between two returns to the host."""


def longest_chunk(chains: Chain) -> int:
    return int(np.clip(MOST_NUMBERS // chains.position.size, 1, _LONGEST_CHUNK))


def fixed_moves(density: Density, hard_edges: tuple[int, ...]) -> list[Move]:
    """Those that any kernel needs for this posterior."""
    moves: list[Move] = [EdgeWalk(hard_edges), Mirror(density.prior.angles)]
    return [move for move in moves if move.count]


def _iteration(
    kernel: Kernel, target: Target, chains: Chain, keys: jax.Array
) -> tuple[Chain, Stats]:
    """What it records is in the prior's coordinates."""
    moves = fixed_moves(target.density, target.hard_edges)
    if target.shared.jumps:
        moves.append(target.shared.jumps)

    def uncentred(y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return target.density.prior.from_centring(y, target.shared.centring)

    def after_the_kernel(before: Chain, key: jax.Array) -> tuple[Chain, Stats]:
        after = metropolis_steps(target.log_density, moves, before, target.phase.is_warm_up, key)
        x, log_jacobian = uncentred(after.position)
        stats = {"position": x, "lp": after.lp - log_jacobian}
        if after.gradient is not None:
            is_still = (after.position == before.position).all()
            after = after._replace(gradient=jnp.where(is_still, after.gradient, jnp.nan))
            stats["gradient"] = before.gradient
            stats["gradient_at"] = uncentred(before.position)[0] if moves else x
        return after, stats

    for_kernel, for_moves = jax.vmap(jax.random.split, out_axes=1)(keys)
    chains, of_kernel = kernel.step(target, chains, for_kernel)
    chains, of_moves = target.each(after_the_kernel, chains, for_moves)
    return chains, of_kernel | of_moves


@functools.partial(quick_jit, effort=1, static_argnums=0)
def advance(
    kernel: Kernel,
    target: Target,
    chains: Chain,
    words: jax.Array,
    first: jax.Array,
    count: jax.Array,
    team: jax.Array,
) -> tuple[Chain, Stats]:
    """Run ``count`` iterations of the chains with the numbers in ``team``.

    Each chain has its own key for each iteration, which is numbered from ``first`` on. So it does
    not matter where a run pauses, or which chains move together.
    """
    total = len(chains.lp)
    length = longest_chunk(chains)

    def of_the_team(array: jax.Array, team: jax.Array) -> jax.Array:
        return array if len(team) == total else array[team]

    def numbered(
        target: Target, chains: Chain, words: jax.Array, team: jax.Array, number: jax.Array
    ) -> tuple[Chain, Stats]:
        key = jax.random.fold_in(jax.random.wrap_key_data(words), number)
        return _iteration(kernel, target, chains, of_the_team(jax.random.split(key, total), team))

    iterate = jax.jit(in_lockstep(numbered, target.density.likelihood.mesh))

    def step(index: jax.Array, carry: tuple[Chain, Stats]) -> tuple[Chain, Stats]:
        chains, record = carry
        chains, stats = iterate(target, chains, words, team, first + index)
        return chains, {name: record[name].at[index].set(stats[name]) for name in stats}

    chains = jax.tree.map(lambda array: of_the_team(array, team), chains)
    _, shapes = iterate.eval_shape(target, chains, words, team, first)
    record = {name: jnp.zeros((length, *one.shape), one.dtype) for name, one in shapes.items()}
    return lax.fori_loop(jnp.zeros_like(count), count, step, (chains, record))
