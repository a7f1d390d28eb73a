"""Chains that each move alone, under one metric that they learn together in the warm-up.

An iteration is a gradient step, which a subclass supplies, and then any Metropolis moves.
"""

import abc
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _distributed
from ..._posterior import find_starts, in_lockstep, key_numbers, quick_jit, require_usable
from ..protocol import Draws, Progress, Request, Sampler
from . import step_size
from .edges import EdgeWalk
from .metric import Metric, fit_metric, within_chains
from .metropolis import Move, metropolis_steps
from .mirror import Mirror
from .state import Chain, ChainsState, Record, Shared

LONGEST_CHUNK = 64
_WINDOWS = (0.08, 0.16, 0.3, 0.5, 0.8)
"""The shares of the warm-up after which the metric is fitted anew."""
_NOT_IN_THE_RESULT = ("position", "extra_gradients", "jumps")


class Chains(Sampler[ChainsState]):
    uses_hard_edges = True

    def __post_init__(self) -> None:
        self.density = self.density.led()

    @abc.abstractmethod
    def gradient_step(self, chain: Chain, shared: Shared, key: jax.Array) -> tuple[Chain, Any, Any]:
        """The chain, how far its acceptance rate fell short, and a named tuple for the record."""

    @abc.abstractmethod
    def fit_proposal(self, state: ChainsState, key: jax.Array) -> Any:
        """At the end of a window, what the next one has as ``Shared.proposal``."""

    @abc.abstractmethod
    def gradients_since(self, state: ChainsState, first: int) -> np.ndarray:
        """At the positions of the warm-up from that iteration on, in the ``moved`` coordinates."""

    @abc.abstractmethod
    def calls(self, state: ChainsState, draws: int) -> tuple[int, int]:
        """The values alone and the gradients up to that draw, but for those of ``fixed_moves``."""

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

    def shifted(self, chain: Chain, metric: Metric, z: jax.Array) -> jax.Array:
        """One chain's position after a step of ``z`` in whitened coordinates."""
        return chain.position.at[self.moved].add(metric.displacement(z))

    def untuned(self, points: np.ndarray, key: jax.Array) -> tuple[Chain, Metric, Any]:
        """The chains, the metric and the proposal that a warm-up begins with."""
        count, size = len(points), len(self.moved)
        steps = step_size.fresh(count, size), np.zeros((count, len(self.hard_edges)))
        return Chain(points, np.zeros(count), *steps), Metric.unit(size), None

    def start_gradients(self, points: np.ndarray) -> np.ndarray:
        """Arrays that are finite where the gradient at a starting point is."""
        return self.density.gradients(points)

    def in_turn(self, chains: int) -> bool:
        """Whether the chains move one after another rather than as a batch."""
        return False

    def init(self, request: Request) -> tuple[ChainsState, np.ndarray]:
        with ThreadPoolExecutor(1) as pool:
            # The iterations compile on another core while the starts are sought.
            blank = self.untuned(np.zeros((request.chains, self.density.prior.size)), request.key)
            inputs = self._inputs(blank[0], Shared(*blank[1:], True, 0), request.key, 0, 0)
            compiled = pool.submit(advance.lower(self, *inputs).compile)

            def gradients(points: np.ndarray) -> np.ndarray:
                compiled.result()
                return self.start_gradients(points)

            if request.initial is None:
                points, calls = find_starts(
                    self.density, request.start_key, request.chains, gradients
                )
            else:
                points = require_usable(self.density, request.initial, gradients)
                calls = request.chains
        points = _distributed.from_leader(points)
        return ChainsState(points, calls), points

    def step(self, state: ChainsState, request: Request) -> ChainsState:
        if state.chains is None or state.metric is None:
            untuned = self.untuned(state.starts, request.tuning_key)
            state.chains, state.metric, state.proposal = _distributed.from_leader(untuned)
        for_steps, for_tuning = jax.random.split(request.key)
        stops = [end - state.tuned for end in [*self.windows, self.settings.warmup]]
        is_warm_up, to_come = stops[-1] > 0, sum(stop > 0 for stop in stops[:-1])
        left = (
            min(x for x in stops if x > 0) if is_warm_up else request.draws - state.draws.iterations
        )
        count, done = min(state.chunk, left), state.warmup.iterations + state.draws.iterations
        shared, began = Shared(state.metric, state.proposal, is_warm_up, to_come), time.monotonic()
        state.chains, record = self.iterate(state.chains, shared, for_steps, done, count)
        # Clocks differ between processes, and their chunks must not.
        chunk = int(np.clip(count / (time.monotonic() - began), 1, LONGEST_CHUNK))
        state.chunk = _distributed.gather(chunk)[0]
        if is_warm_up:
            state.warmup.append(record)
        else:
            state.draws.append({name: x for name, x in record.items() if name != "gradient"})
        if is_warm_up and state.tuned in self.windows:
            tuning = self._adapted(state, jax.random.fold_in(for_tuning, done + count))
            state.chains, state.metric, state.proposal = _distributed.from_leader(tuning)
        return state

    def progress(self, state: ChainsState, request: Request) -> Progress:
        drawn, warmup = state.draws.iterations, self.settings.warmup
        label = "warm-up" if state.tuned < warmup else "sampling"
        return Progress(drawn >= request.draws, state.tuned + drawn, warmup + request.draws, label)

    def visited(self, state: ChainsState) -> tuple[np.ndarray, np.ndarray]:
        # The first iterations fall from far away, where rounding is large.
        record = state.draws or state.warmup
        points, lp = (record[name][record.iterations // 2 :] for name in ("position", "lp"))
        return points.reshape(lp.size, -1), lp.ravel()

    def finish(self, state: ChainsState, request: Request) -> Draws:
        kept = {name: x[: request.draws] for name, x in state.draws.items()}
        values, gradients = self.calls(state, request.draws)
        iterations = state.warmup.iterations + request.draws
        values += iterations * request.chains * sum(move.count for move in self.fixed_moves)
        calls = state.calls_to_start + values + gradients
        stats = {name: x for name, x in kept.items() if name not in _NOT_IN_THE_RESULT}
        return Draws(
            kept["position"], stats, {"likelihood_calls": calls, "gradient_calls": gradients}
        )

    @property
    def windows(self) -> list[int]:
        """The iterations of the warm-up after which the chains adapt."""
        ends = {int(share * self.settings.warmup) for share in _WINDOWS}
        return sorted(end for end in ends if end >= 10)

    def window_start(self, end: int) -> int:
        """The first window leaves out the chains' fall from their starting points."""
        return max([end // 3, *(earlier for earlier in self.windows if earlier < end)])

    def _adapted(self, state: ChainsState, key: jax.Array) -> tuple[Chain, Metric, Any]:
        assert state.chains and state.metric
        metric, first, size = state.metric, self.window_start(state.tuned), len(self.moved)
        if size:
            found = (
                state.recent("position", first)[..., self.moved],
                self.gradients_since(state, first),
            )
            draws, gradients = (within_chains(x).reshape(-1, size) for x in found)
            metric = fit_metric(draws, np.nan_to_num(gradients, posinf=0, neginf=0), metric)
        # The step sizes and the whitened gradients belong to the metric that has been replaced.
        fresh = self.untuned(state.chains.position, key)[0]
        chains = state.chains._replace(averaging=fresh.averaging, gradient=fresh.gradient)
        return chains, metric, self.fit_proposal(state, key)

    def iterate(
        self, chains: Chain, shared: Shared, key: jax.Array, first: int, count: int
    ) -> tuple[Chain, Record]:
        """``advance``, from and to the host."""
        outputs = advance(self, *self._inputs(chains, shared, key, first, count))
        chains, record = _distributed.from_leader(jax.tree.map(_distributed.to_host, outputs))
        return chains, Record(**{name: x[:count].copy() for name, x in record.items()})

    def _inputs(self, chains: Chain, shared: Shared, key: jax.Array, first: int, count: int) -> Any:
        dtype = self.density.likelihood.dtype
        arrays = chains, shared.metric, shared.proposal
        chains, metric, proposal = jax.tree.map(lambda x: np.asarray(x, dtype), arrays)
        flags = np.bool_(shared.is_warm_up), np.int32(shared.windows_to_come)
        shared = Shared(metric, proposal, *flags)
        words = np.array(key_numbers(key), np.uint32)
        return self.density.everywhere((chains, shared, words, np.int32(first), np.int32(count)))

    def iteration(self, chains: Chain, shared: Shared, key: jax.Array) -> tuple[Chain, Any]:
        """Of the whole ensemble, under ``jit``: the chains, and what to record of each."""

        def one(before: Chain, key: jax.Array) -> tuple[Chain, dict[str, Any]]:
            for_step, for_moves = jax.random.split(key)
            stepped, shortfall, info = self.gradient_step(before, shared, for_step)
            after = metropolis_steps(self.density, self.moves(shared), stepped, shared, for_moves)
            if after.gradient is not None:
                is_still = (after.position == stepped.position).all()
                after = after._replace(gradient=jnp.where(is_still, after.gradient, jnp.nan))
            record = {
                "position": after.position,
                "lp": after.lp,
                **(info._asdict() if info else {}),
            }
            record["step_size"] = step_size.current(before.averaging, shared.is_warm_up)
            averaging = step_size.learn(before.averaging, shortfall, shared.is_warm_up)
            return after._replace(averaging=averaging), record

        keys = jax.random.split(key, len(chains.position))
        if self.in_turn(len(keys)):
            return lax.map(lambda x: one(*x), (chains, keys))
        return jax.vmap(one)(chains, keys)


@quick_jit
def advance(
    sampler: Chains, chains: Chain, shared: Shared, words: jax.Array, first: Any, count: Any
) -> tuple[Chain, dict[str, jax.Array]]:
    """Run ``count`` iterations. Each has its own key, so it does not matter where a run pauses."""

    def one(sampler: Chains, chains: Chain, shared: Shared, words: jax.Array, number: Any) -> Any:
        key = jax.random.fold_in(jax.random.wrap_key_data(words), number)
        return sampler.iteration(chains, shared, key)

    iterate = jax.jit(in_lockstep(one, sampler.density.likelihood.mesh))

    def step(index: jax.Array, carry: Any) -> Any:
        chains, stats = iterate(sampler, carry[0], shared, words, first + index)
        return chains, {name: carry[1][name].at[index].set(stats[name]) for name in stats}

    shapes = iterate.eval_shape(sampler, chains, shared, words, first)[1]
    record = {name: jnp.zeros((LONGEST_CHUNK, *x.shape), x.dtype) for name, x in shapes.items()}
    return lax.fori_loop(jnp.zeros_like(count), count, step, (chains, record))
