"""A run of Markov chains, as the host leads it: their start, their warm-up and their draws."""

import abc
import dataclasses
import json
import time
from typing import Any, ClassVar, Self

import jax
import numpy as np

from ... import _distributed
from ..._posterior import (
    Centring,
    EdgeSearch,
    compile_ahead,
    find_starts,
    key_numbers,
    prior_steps,
    require_usable,
)
from .. import keys
from ..protocol import Draws, Progress, Request
from . import schedule, step_size
from .curvature import slope_at, start_from_curvature
from .ensemble import Ensemble, advance, longest_chunk
from .geometry import Geometry
from .metric import Metric
from .state import Chain, ChainsState, Shared

_FOR_TUNING = ("gradient", "gradient_at")
_NOT_IN_THE_RESULT = ("position", "extra_gradients", "jumps")
_NEARLY_NORMAL = 1.2
_MOST_EDGES, _LINES = 8, 4
"""With more coordinates than the first, Metropolis steps would cost more than the edges do."""


class Chains(Ensemble):
    ends_when_tuned: ClassVar[bool] = True

    @abc.abstractmethod
    def calls(self, state: ChainsState, draws: int) -> tuple[int, int]:
        """The values alone and the gradients up to that draw, but for those of ``fixed_moves``."""

    def distinct_starts(self, chains: int) -> int:
        return chains

    def untuned(self, points: np.ndarray, key: jax.Array) -> tuple[Chain, Metric, Any]:
        """The chains, the metric and the proposal that a warm-up begins with."""
        count, size = len(points), len(self.moved)
        steps = step_size.fresh(count, size), np.zeros((count, len(self.hard_edges)))
        return Chain(points, np.zeros(count), *steps), Metric.unit(size), None

    def kept_tuning(self, fresh: np.ndarray, old: np.ndarray) -> np.ndarray:
        """The chains' ``averaging`` under a new metric."""
        return fresh

    def fit_proposal(self, state: ChainsState, key: jax.Array) -> Any:
        """At the end of a window, what the next one has as ``Shared.proposal``."""

    def start_gradients(self, points: np.ndarray) -> np.ndarray:
        """Arrays that are finite where the gradient at a starting point is."""
        gradients, key = np.zeros(points.shape), jax.random.key(0)
        if len(self.moved):
            chains, shared = self._blank(points, key)
            record = self.iterate(chains, shared._replace(is_probe=True), key, 0, 1)[1]
            gradients[:, self.moved] = record["gradient"][0]
        return gradients

    def gradients_since(self, state: ChainsState, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Points of the warm-up from that iteration on, and the gradients there."""
        geometry, x = self.geometry(state), state.recent("gradient_at", first)
        gradients = np.zeros(x.shape)
        if len(self.moved):
            # They are whitened by the present metric, which began with this window.
            whitened = state.recent("gradient", first).reshape(-1, len(self.moved))
            found = geometry.metric.unwhitened_gradients(whitened)
            gradients[..., self.moved] = found.reshape(*x.shape[:2], -1)
        return x, geometry.gradients_in_x(x, np.nan_to_num(gradients, posinf=0, neginf=0))

    def geometry(self, state: ChainsState) -> Geometry:
        assert state.metric
        return Geometry(self.density.prior, self.moved, state.metric, state.centring)

    def window_start(self, state: ChainsState) -> int:
        return schedule.window_start(self.settings.warmup, state.tuned)

    @property
    def _first_geometry(self) -> Geometry:
        prior = self.density.prior
        centring = Centring.none(prior.size) if prior.is_centred.any() else None
        return Geometry(prior, self.moved, Metric.unit(len(self.moved)), centring)

    @property
    def uses_curvature(self) -> bool:
        """A dense metric is quickly learnt from draws, and needs no other program compiled."""
        return self._first_geometry.metric.directions is not None and self.settings.warmup > 0

    def _blank(self, points: np.ndarray, key: jax.Array) -> tuple[Chain, Shared]:
        geometry = self._first_geometry
        chains, metric, proposal = self.untuned(geometry.y_of(points), key)
        return chains, Shared(metric, proposal, True, 0, geometry.centring)

    def compiling(self, request: Request) -> Any:
        """The iterations compile on another core, while this one seeks their start."""
        chains, *rest = self.untuned(
            np.zeros((request.chains, self.density.prior.size)), request.key
        )
        shared = Shared(rest[0], rest[1], True, 0, self._first_geometry.centring)
        given = self.inputs(chains, shared, request.key, 0, 0)
        return compile_ahead(advance, self, *given, self.teams(request.chains)[0])

    def _of(self, state: ChainsState) -> Self:
        """With the edges that the run has found."""
        if state.edges is None:
            return self
        return dataclasses.replace(self, hard_edges=tuple(state.edges.tolist()))

    def init(self, request: Request) -> tuple[ChainsState, np.ndarray]:
        density, compiled = self.density, self.compiling(request)
        state = self._first_state(request, lambda points: 0 * points)
        if request.seeks_edges:
            draws = density.prior_draws(128, np.random.default_rng(key_numbers(request.start_key)))
            state.edges = self._edges(state, state.starts, prior_steps(draws), with_walls=False)
        if (own := self._of(state)).hard_edges != self.hard_edges:
            compiled = own.compiling(request)
        centring, for_result = self._first_geometry.centring, density.compile_ahead("all")
        keys.fold_in(keys.split(request.key)[0], 0)  # These too compile meanwhile.

        def gradients(points: np.ndarray) -> np.ndarray:
            y = self._first_geometry.y_of(points)
            if own.uses_curvature:
                return np.array([slope_at(density, one, centring).gradient for one in y])
            compiled.result()
            return own.start_gradients(points)

        if not np.isfinite(gradients(state.starts)).all():
            state.starts = self._first_state(request, gradients).starts
        starts = state.starts
        own.begin(state, request)
        compiled.result(), for_result.result()
        return state, starts

    def _first_state(self, request: Request, gradients: Any) -> ChainsState:
        if request.initial is not None:
            points, calls = require_usable(self.density, request.initial, gradients), request.chains
        else:
            distinct = self.distinct_starts(request.chains)
            each = request.chains // distinct
            points, calls = find_starts(
                self.density,
                request.start_key,
                distinct,
                lambda x: gradients(x.repeat(each, 0))[::each],
            )
            points = points.repeat(each, axis=0)
        return ChainsState(_distributed.from_leader(points), calls)

    def _edges(self, state: ChainsState, x: np.ndarray, steps: Any, with_walls: bool) -> np.ndarray:
        """The coordinates of those that are known, and of any more that lie near the points."""
        density, found = self.density, list(self.hard_edges)
        points = x[np.arange(_LINES) * len(x) // _LINES]
        search = EdgeSearch(density, points, steps, x.dtype != np.float64, with_walls)
        for name, place in density.prior.places.items():
            own = range(density.prior.size)[place]
            if (
                len(found) + len(own) <= _MOST_EDGES
                and own[0] not in found
                and search.has_an_edge(name)
            ):
                found += own
        state.calls_to_start += search.calls
        return np.array(sorted(found), int)

    def begin(self, state: ChainsState, request: Request) -> None:
        geometry, starts = self._first_geometry, state.starts
        if self.uses_curvature:
            random = np.random.default_rng(key_numbers(request.tuning_key))
            geometry, drawn, calls = start_from_curvature(self.density, geometry, starts, random)
            state.gradients_to_start += calls
            starts = drawn if request.initial is None else starts
        chains, _, proposal = self.untuned(geometry.y_of(starts), request.tuning_key)
        state.chains, state.proposal = _distributed.from_leader((chains, proposal))
        state.metric, state.centring = geometry.metric, geometry.centring

    def step(self, state: ChainsState, request: Request) -> ChainsState:
        if (own := self._of(state)).hard_edges != self.hard_edges:
            return own.step(state, request)
        if state.chains is None:
            self.begin(state, request)
        assert state.chains and state.metric
        for_steps, for_tuning = keys.split(request.key)
        ends = [] if state.warmup_end else schedule.window_ends(self.settings.warmup)
        stops = [end - state.tuned for end in [*ends, state.warmup_end or self.settings.warmup]]
        is_warm_up, to_come = stops[-1] > 0, sum(stop > 0 for stop in stops[:-1])
        left = (
            min(x for x in stops if x > 0) if is_warm_up else request.draws - state.draws.iterations
        )
        count, done = min(state.chunk, left), state.warmup.iterations + state.draws.iterations
        shared = Shared(
            state.metric, state.proposal, is_warm_up, to_come, state.centring, state.is_normal
        )
        began = time.monotonic()
        state.chains, record = self.iterate(state.chains, shared, for_steps, done, count)
        # Clocks differ between processes, and their chunks must not.
        chunk = int(np.clip(count / (time.monotonic() - began), 1, longest_chunk(state.chains)))
        state.chunk = _distributed.gather(chunk)[0]
        if not is_warm_up:
            state.draws.append({name: x for name, x in record.items() if name not in _FOR_TUNING})
            return state
        state.warmup.append(record)
        is_settled = state.tuned == schedule.first_settled(self.settings.warmup)
        if is_settled and state.edges is not None and (again := self._with_more_edges(state)):
            return again
        if state.tuned in ends:
            self._adapt(state, keys.fold_in(for_tuning, done + count))
        if state.tuned == state.warmup_end:
            state.chains = state.chains._replace(averaging=step_size.pooled(state.chains.averaging))
        return state

    def _with_more_edges(self, state: ChainsState) -> ChainsState | None:
        """A warm-up that begins again, if the chains have come to an edge that was not known."""
        x = state.recent("position", self.window_start(state))
        edges = self._edges(state, x[-1], 3 * x.std(axis=(0, 1)), with_walls=True)
        if len(edges) == len(self.hard_edges):
            return None
        values, gradients = self.all_calls(state, 0)
        return type(state)(state.starts, values, gradients, edges)

    def _adapt(self, state: ChainsState, key: jax.Array) -> None:
        assert state.chains
        first, old = self.window_start(state), state.chains
        x, lp = state.recent("position", first), state.recent("lp", first)
        geometry, before, misfit = self.geometry(state).refitted(
            *self.gradients_since(state, first)
        )
        # The step sizes and the whitened gradients belong to the metric that has been replaced.
        fresh = self.untuned(geometry.y_of(x[-1]), key)[0]
        averaging = self.kept_tuning(fresh.averaging, old.averaging)
        chains = old._replace(position=fresh.position, averaging=averaging, gradient=fresh.gradient)
        tuning = chains, geometry.metric, geometry.centring
        state.chains, state.metric, state.centring = _distributed.from_leader(tuning)
        state.proposal = _distributed.from_leader(self.fit_proposal(state, key))
        state.is_normal = _distributed.gather(self.uses_curvature and misfit < _NEARLY_NORMAL)[0]
        if self.ends_when_tuned and not self._still_diverges(state, first):
            values, was_normal = np.dstack([x, lp]), before < _NEARLY_NORMAL
            end = schedule.early_end(
                self.settings.warmup, state.tuned, values, before / misfit, was_normal
            )
            state.warmup_end = _distributed.gather(end)[0]

    def _still_diverges(self, state: ChainsState, first: int) -> bool:
        """In the later half of a window. A variance limit is a wall, which no tuning removes."""
        if self.density.likelihood.has_a_limit or "diverging" not in state.warmup:
            return False
        return bool(state.recent("diverging", (first + state.tuned) // 2).any())

    def progress(self, state: ChainsState, request: Request) -> Progress:
        drawn, warmup = state.draws.iterations, state.warmup_end or self.settings.warmup
        label = "warm-up" if state.tuned < warmup else "sampling"
        if divergences := int(np.sum(state.draws.get("diverging", 0))):
            label += f", {divergences:,} divergent"
        return Progress(drawn >= request.draws, state.tuned + drawn, warmup + request.draws, label)

    def visited(self, state: ChainsState) -> tuple[np.ndarray, np.ndarray]:
        if not (record := state.draws or state.warmup):
            return state.starts[:0], np.zeros(0)
        # The first iterations fall from far away, where rounding is large.
        points, lp = (record[name][record.iterations // 2 :] for name in ("position", "lp"))
        return points.reshape(lp.size, -1), lp.ravel()

    def all_calls(self, state: ChainsState, draws: int) -> tuple[int, int]:
        values, gradients = self.calls(state, draws)
        steps = (state.warmup.iterations + draws) * len(state.starts)
        values += steps * sum(move.count for move in self.fixed_moves)
        return values + state.calls_to_start, gradients + state.gradients_to_start

    def finish(self, state: ChainsState, request: Request) -> Draws:
        own, kept = self._of(state), {name: x[: request.draws] for name, x in state.draws.items()}
        values, gradients = own.all_calls(state, request.draws)
        attrs = {
            "likelihood_calls": values + gradients,
            "gradient_calls": gradients,
            "warmup": state.tuned,
            "hard_edges": json.dumps(self.density.prior.names_at(own.hard_edges)),
        }
        if (distinct := self.distinct_starts(request.chains)) < request.chains:
            groups = state.starts.reshape(distinct, -1, self.density.prior.size)
            if (groups == groups[:, :1]).all() and (groups != groups[:1]).any():
                attrs["superchains"] = distinct
        stats = {name: x for name, x in kept.items() if name not in _NOT_IN_THE_RESULT}
        return Draws(kept["position"], stats, attrs)
