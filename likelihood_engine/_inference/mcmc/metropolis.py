"""Metropolis steps (Metropolis et al., 1953; Hastings, 1970), where a gradient cannot lead."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from .state import Chain, Shared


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
    shared: Shared,
    key: jax.Array,
) -> Chain:
    """All the steps of each move in turn. One loop makes them, so the density is compiled once."""
    *starts, total = itertools.accumulate((move.count for move in moves), initial=0)

    def step(number: jax.Array, chain: Chain) -> Chain:
        for_move, for_choice = jax.random.split(jax.random.fold_in(key, number))
        which, chance = sum(number >= x for x in starts[1:]), jax.random.uniform(for_choice)

        def of_its_move(method: str, *rest: Any) -> Any:
            calls = (getattr(move, method) for move in moves)
            own = [functools.partial(f, chain, number - x, *rest) for f, x in zip(calls, starts)]
            return lax.switch(which, own)

        proposal, needed = of_its_move("propose", for_move, chance)
        accepted = needed < (lp := density(proposal)) - chain.lp
        tuned = of_its_move("learn", accepted.astype(float))
        return jax.tree.map(functools.partial(jnp.where, shared.is_warm_up), tuned, chain)._replace(
            position=jnp.where(accepted, proposal, chain.position),
            lp=jnp.where(accepted, lp, chain.lp),
        )

    return lax.fori_loop(0, total, step, chain) if moves else chain
