"""Metropolis steps (Metropolis et al., 1953; Hastings, 1970), where a gradient cannot lead."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from .chain import Chain

LEARNING_RATE = 0.1
"""In the warm-up the log of a step's length moves by this times its acceptance, less the target."""


class Move(Protocol):
    """One kind of step. ``index`` counts its steps within an iteration."""

    @property
    def count(self) -> Any:
        """Its steps in each iteration. It is the same for all chains."""

    def propose(self, chain: Chain, index: Any, key: jax.Array, chance: Any) -> tuple[Any, Any]:
        """A point, and how much log density it must gain, given a uniform ``chance``."""

    def learn(self, chain: Chain, index: Any, accepted: Any) -> Chain:
        """In the warm-up, the chain with its step tuned. ``accepted`` is 0 or 1."""


def metropolis_steps(
    density: Callable[[jax.Array], jax.Array],
    moves: Sequence[Move],
    chain: Chain,
    is_warm_up: jax.Array,
    key: jax.Array,
) -> Chain:
    """All the steps of each move in turn. One loop makes them, so the density is compiled once."""
    *starts, total = itertools.accumulate((move.count for move in moves), initial=0)

    def step(number: jax.Array, chain: Chain) -> Chain:
        for_move, for_choice = jax.random.split(jax.random.fold_in(key, number))
        which = sum(number >= start for start in starts[1:])

        def propose(move: Move, start: Any) -> tuple[jax.Array, jax.Array]:
            return move.propose(chain, number - start, for_move, jax.random.uniform(for_choice))

        def learn(move: Move, start: Any) -> Chain:
            return move.learn(chain, number - start, accepted.astype(float))

        def of_this_move(function: Callable[[Move, Any], Any]) -> Any:
            return lax.switch(which, [functools.partial(function, *x) for x in zip(moves, starts)])

        proposal, needed = of_this_move(propose)
        lp = density(proposal)
        accepted = needed < lp - chain.lp
        tuned = jax.tree.map(functools.partial(jnp.where, is_warm_up), of_this_move(learn), chain)
        return tuned._replace(
            position=jnp.where(accepted, proposal, chain.position),
            lp=jnp.where(accepted, lp, chain.lp),
        )

    return lax.fori_loop(0, total, step, chain) if moves else chain
