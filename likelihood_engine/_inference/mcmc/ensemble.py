"""An iteration of Markov chains on the devices: a gradient step, and then any Metropolis moves."""

import abc
import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _distributed
from ..._node import usable_cores
from ..._posterior import in_lockstep, key_numbers, quick_jit
from ..protocol import Sampler
from . import step_size
from .edges import EdgeWalk
from .metric import Metric
from .metropolis import Move, metropolis_steps
from .mirror import Mirror
from .state import Chain, ChainsState, Record, Shared

_LONGEST_CHUNK, _MOST_RECORDED = 64, 2**23


def longest_chunk(chains: Chain) -> int:
    return int(np.clip(_MOST_RECORDED // chains.position.size, 1, _LONGEST_CHUNK))


class Ensemble(Sampler[ChainsState]):
    """Chains that move under one geometry. Their positions are in its coordinates."""

    uses_hard_edges = True

    def __post_init__(self) -> None:
        self.density = self.density.led()

    @abc.abstractmethod
    def gradient_steps(self, chains: Chain, shared: Shared, keys: jax.Array) -> tuple[Chain, Any]:
        """All the chains, with their step sizes tuned, and a dict of what to record of each."""

    @property
    def moved(self) -> np.ndarray:
        """The coordinates that the gradient steps move."""
        return np.setdiff1d(np.arange(self.density.prior.size), self.hard_edges)

    @property
    def fixed_moves(self) -> list[Move]:
        moves: list[Move] = [EdgeWalk(self.hard_edges), Mirror(self.density.prior.angles)]
        return [move for move in moves if move.count]

    def moves(self, shared: Shared) -> list[Move]:
        return self.fixed_moves

    def in_turn(self, chains: int) -> bool:
        """Whether the chains move one after another rather than as a batch."""
        return False

    def teams(self, chains: int) -> np.ndarray:
        """A row of chains for each thread. Those that move in turn share out one CPU device."""
        mesh = self.density.likelihood.mesh
        is_alone = mesh.size == jax.process_count() == 1 and mesh.devices.flat[0].platform == "cpu"
        least = min(usable_cores(), chains) if is_alone and self.in_turn(chains) else 1
        count = next(count for count in range(least, chains + 1) if not chains % count)
        return np.arange(chains, dtype=np.int32).reshape(count, -1)

    def log_density(self, shared: Shared, y: jax.Array) -> jax.Array:
        return self.density.in_centring(y, shared.centring)[0]

    def shifted(self, chain: Chain, metric: Metric, z: jax.Array) -> jax.Array:
        """One chain's position after a step of ``z`` in whitened coordinates."""
        step = metric.displacement(z)
        return chain.position.at[self.moved].add(step) if self.hard_edges else chain.position + step

    def each(self, function: Callable[..., Any], chains: Chain, keys: jax.Array) -> Any:
        if self.in_turn(len(keys)):
            return lax.map(lambda x: function(*x), (chains, keys))
        return jax.vmap(function)(chains, keys)

    def each_with_its_step_size(
        self, step: Callable[..., Any], chains: Chain, shared: Shared, keys: jax.Array
    ) -> tuple[Chain, Any]:
        """``gradient_steps``, from a ``step(chain, shared, key)`` of one chain.

        That gives the chain, how far its acceptance rate fell short, and a named tuple to record.
        """

        def one(before: Chain, key: jax.Array) -> tuple[Chain, dict[str, Any]]:
            after, shortfall, info = step(before, shared, key)
            record = {"step_size": step_size.current(before.averaging, shared.is_warm_up)}
            averaging = step_size.learn(before.averaging, shortfall, shared)
            return after._replace(averaging=averaging), record | (info._asdict() if info else {})

        return self.each(one, chains, keys)

    def iteration(self, chains: Chain, shared: Shared, keys: jax.Array) -> tuple[Chain, Any]:
        """Under ``jit``: the chains, and what to record of each, in the prior's coordinates."""

        def place(y: jax.Array) -> tuple[jax.Array, Any]:
            return self.density.prior.from_centring(y, shared.centring)

        def rest(stepped: Chain, key: jax.Array) -> tuple[Chain, dict[str, Any]]:
            moves = self.moves(shared)
            after = metropolis_steps(
                lambda y: self.log_density(shared, y), moves, stepped, shared, key
            )
            if after.gradient is not None:
                is_still = (after.position == stepped.position).all()
                after = after._replace(gradient=jnp.where(is_still, after.gradient, jnp.nan))
            x, log_jacobian = place(after.position)
            record = {"position": x, "lp": after.lp - log_jacobian}
            if after.gradient is not None:
                record["gradient_at"] = place(stepped.position)[0] if moves else x
            return after, record

        keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        chains, record = self.gradient_steps(chains, shared, keys[0])
        chains, found = self.each(rest, chains, keys[1])
        return chains, record | found

    def iterate(
        self, chains: Chain, shared: Shared, key: jax.Array, first: int, count: int
    ) -> tuple[Chain, Record]:
        """``advance``, from and to the host."""
        given, teams = self.inputs(chains, shared, key, first, count), self.teams(len(chains.lp))
        is_double = self.density.likelihood.dtype == np.float64

        def moved(team: np.ndarray) -> Any:
            with jax.enable_x64(bool(is_double)):  # A new thread has not the caller's setting.
                return jax.tree.map(_distributed.to_host, advance(self, *given, team))

        with concurrent.futures.ThreadPoolExecutor(2 * usable_cores()) as pool:
            others = pool.map(moved, teams[1:])
            found = zip(moved(teams[0]), *others)
        chains, record = _distributed.from_leader(
            [
                jax.tree.map(lambda *x, axis=axis: np.concatenate(x, axis), *parts)
                for axis, parts in enumerate(found)
            ]
        )
        return chains, Record(**{name: x[:count].copy() for name, x in record.items()})

    def inputs(self, chains: Chain, shared: Shared, key: jax.Array, first: int, count: int) -> Any:
        arrays = chains, shared.metric, shared.proposal, shared.centring
        dtype = self.density.likelihood.dtype
        chains, metric, proposal, centring = jax.tree.map(lambda x: np.asarray(x, dtype), arrays)
        flags = np.bool_(shared.is_warm_up), np.int32(shared.windows_to_come)
        shared = Shared(
            metric,
            proposal,
            *flags,
            centring,
            np.bool_(shared.is_normal),
            np.int32(shared.is_probe),
        )
        words = np.array(key_numbers(key), np.uint32)
        return self.density.everywhere((chains, shared, words, np.int32(first), np.int32(count)))


@functools.partial(quick_jit, effort=1)
def advance(
    sampler: Ensemble,
    chains: Chain,
    shared: Shared,
    words: jax.Array,
    first: Any,
    count: Any,
    team: Any,
) -> tuple[Chain, dict[str, jax.Array]]:
    """Run ``count`` iterations of the chains with the numbers in ``team``.

    Each chain has its own key for each iteration, so it does not matter where a run pauses, or
    which chains move together.
    """
    total, length = len(chains.lp), longest_chunk(chains)

    def own(x: jax.Array, team: jax.Array) -> jax.Array:
        return x if len(team) == total else x[team]

    def one(sampler: Ensemble, chains: Chain, shared: Shared, words: Any, team: Any, n: Any) -> Any:
        key = jax.random.fold_in(jax.random.wrap_key_data(words), n)
        return sampler.iteration(chains, shared, own(jax.random.split(key, total), team))

    chains = jax.tree.map(lambda x: own(x, team), chains)
    iterate = jax.jit(in_lockstep(one, sampler.density.likelihood.mesh))

    def step(index: jax.Array, carry: Any) -> Any:
        chains, stats = iterate(sampler, carry[0], shared, words, team, first + index)
        return chains, {name: carry[1][name].at[index].set(stats[name]) for name in stats}

    shapes = iterate.eval_shape(sampler, chains, shared, words, team, first)[1]
    record = {name: jnp.zeros((length, *x.shape), x.dtype) for name, x in shapes.items()}
    return lax.fori_loop(jnp.zeros_like(count), count, step, (chains, record))
