"""NUTS, HMC and flowMC as the run loop sees them. They differ only in their kernel."""

import json
from typing import ClassVar

import numpy as np

from ..._store import states
from ..protocol import Draws, Progress, Request, Sampler
from .context import Context, Run
from .evaluator import ChainEvaluator
from .factors import MOST_DENSE
from .flowmc import FlowKernel, FlowMC, require_a_known_flowmc
from .hmc import HMC, CheesKernel
from .kernel import Kernel
from .nuts import NUTS, NutsKernel
from .schedule import Schedule, WarmUpTuning
from .stages import CurvatureStage, SamplingStage, StartStage, WarmUpStage
from .starts import choose_starts, distinct_starts
from .state import ChainsState

_NOT_IN_THE_RESULT = ("position", "extra_gradients", "jumps")
_MOST_TUNED_TO = 256
"""The draws of an earlier result to which the first geometry is fitted. Each costs a gradient."""


class ChainSampler(Sampler[ChainsState]):
    state_type = ChainsState
    schema = states.CHAINS
    uses_hard_edges = True
    kernel_type: ClassVar[type[Kernel]]
    tuning: ClassVar[WarmUpTuning] = WarmUpTuning()

    def _context(self, state: ChainsState, request: Request) -> Context:
        kernel = self.kernel_type(self.settings)
        state.evaluator = state.evaluator or ChainEvaluator(self.density, kernel)
        schedule = Schedule(self.settings.warmup, self.tuning)
        return Context(state.evaluator, kernel, schedule, request, self.hard_edges, state.run)

    def init(self, request: Request) -> tuple[ChainsState, np.ndarray]:
        nowhere = np.zeros((0, self.density.prior.size))
        state = ChainsState(Run(nowhere), StartStage(nowhere))
        context = self._context(state, request)

        def begin() -> np.ndarray:
            choose_starts(context)
            are_given = request.initial is not None
            state.stage = StartStage(state.run.starts, are_given, _to_tune_to(request))
            return state.run.starts

        return state, context.evaluator.lead(begin)

    def step(self, state: ChainsState, request: Request) -> ChainsState:
        context = self._context(state, request)

        def take_a_step() -> None:
            state.stage = state.stage.step(context)

        context.evaluator.lead(take_a_step)
        return state

    def progress(self, state: ChainsState, request: Request) -> Progress:
        return self._context(state, request).evaluator.lead(lambda: self._progress(state, request))

    def _progress(self, state: ChainsState, request: Request) -> Progress:
        stage = state.stage
        drawn = state.run.draws.iterations
        label = "warm-up"
        warmup = self.settings.warmup
        done = state.run.warmup + drawn
        if isinstance(stage, CurvatureStage):
            label = f"finding the curvature, after {state.run.calls.gradients:,} gradients"
        elif isinstance(stage, WarmUpStage):
            warmup = stage.length
        elif isinstance(stage, SamplingStage):
            label = "sampling"
            warmup = state.run.warmup
        if divergences := state.run.draws.total("diverging"):
            label += f", {divergences:,} divergent"
        return Progress(drawn >= request.draws, done, warmup + request.draws, label)

    def visited(self, state: ChainsState) -> tuple[np.ndarray, np.ndarray]:
        record = state.run.draws
        if not record and isinstance(state.stage, WarmUpStage):
            record = state.stage.record
        if not record:
            return state.run.starts[:0], np.zeros(0)
        # The first iterations fall from far away, where rounding is large.
        later = record.part(record.iterations // 2)
        return later["position"].reshape(later["lp"].size, -1), later["lp"].ravel()

    def finish(self, state: ChainsState, request: Request) -> Draws:
        context = self._context(state, request)
        return context.evaluator.lead(lambda: _draws(context))


def _to_tune_to(request: Request) -> np.ndarray | None:
    """Draws of an earlier result, if enough differ to span any dense mass matrix."""
    if request.earlier is None:
        return None
    draws = np.unique(request.earlier.spread(_MOST_TUNED_TO).x, axis=0)
    return draws if len(draws) >= MOST_DENSE else None


def _draws(context: Context) -> Draws:
    run = context.run
    request = context.request
    kept = run.draws.part(0, request.draws)
    calls = run.calls.plus(*context.calls_of(kept))
    attrs = {
        "likelihood_calls": calls.values + calls.gradients,
        "gradient_calls": calls.gradients,
        "warmup": run.warmup,
        "hard_edges": json.dumps(context.density.prior.names_at(context.hard_edges)),
    }
    if (distinct := distinct_starts(context)) < request.chains:
        groups = run.starts.reshape(distinct, -1, context.density.prior.size)
        if (groups == groups[:, :1]).all() and (groups != groups[:1]).any():
            attrs["superchains"] = distinct
    stats = {name: array for name, array in kept.items() if name not in _NOT_IN_THE_RESULT}
    return Draws(kept["position"], stats, attrs)


class NutsSampler(ChainSampler):
    settings_type = NUTS
    kernel_type = NutsKernel


class HmcSampler(ChainSampler):
    settings_type = HMC
    kernel_type = CheesKernel


class FlowSampler(ChainSampler):
    settings_type = FlowMC
    kernel_type = FlowKernel

    def __check_init__(self) -> None:
        require_a_known_flowmc()
