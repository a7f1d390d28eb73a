"""A run of chains from top to bottom. Each stage takes a step, and gives the stage to follow."""

import dataclasses
from typing import ClassVar

import numpy as np

from ..._posterior import key_numbers
from .chain import Chain, Record
from .context import Context
from .curvature import start_from_curvature
from .kernel import Phase, Shared

_FOR_TUNING = ("gradient", "gradient_at")


@dataclasses.dataclass
class StartStage:
    name: ClassVar[str] = "start"
    points: np.ndarray
    are_given: bool = False
    """Whether they come from the user or from an earlier release's run, and so are to be kept."""

    def step(self, context: Context) -> "Stage":
        geometry = context.first_geometry
        points = self.points
        schedule = context.schedule
        # A dense mass matrix is quickly learnt from draws, and needs no other program compiled.
        if context.has_many_coordinates and schedule.longest and schedule.tuning.uses_curvature:
            random = np.random.default_rng(key_numbers(context.request.tuning_key))
            geometry, drawn, calls = start_from_curvature(
                context.evaluator, geometry, points, random
            )
            context.count(gradients=calls)
            points = points if self.are_given else drawn
        chains, shared = context.untuned(geometry, geometry.y_of(points))
        context.run.warmup = 0
        if not schedule.longest:
            return SamplingStage(chains, shared)
        return WarmUpStage(chains, shared, schedule.longest)


@dataclasses.dataclass
class WarmUpStage:
    """The geometry is fitted at the end of each window, and the step sizes all the time."""

    name: ClassVar[str] = "warm_up"
    chains: Chain
    shared: Shared
    length: int
    is_tuned: bool = False
    """Once it is, the ``length`` has been cut, and only the step sizes still change."""
    record: Record = dataclasses.field(default_factory=Record)

    def step(self, context: Context) -> "Stage":
        run = context.run
        schedule = context.schedule
        ends = [end for end in schedule.window_ends if end > run.warmup and not self.is_tuned]
        phase = Phase(is_warm_up=True)
        if len(ends) > 1 and schedule.tuning.cuts_trajectories:
            # Under the first, poor mass matrices a whole trajectory can take a thousand steps.
            # Shorter ones tell the next fit as much.
            phase = phase._replace(max_depth=11 - len(ends))
        most = min([*ends, self.length]) - run.warmup
        self.chains, record = context.advance(self.chains, self.shared, phase, most)
        self.record.append(record)
        run.warmup += record.iterations
        context.count(*context.calls_of(record))

        if run.warmup in ends:
            window = self.record.part(schedule.window_start(run.warmup))
            if run.warmup == schedule.first_settled and self._meets_new_edges(window, context):
                return StartStage(window["position"][-1], are_given=True)
            self._refit(window, context)
        if run.warmup < self.length:
            return self
        return SamplingStage(self.chains, self.shared)

    def _meets_new_edges(self, window: Record, context: Context) -> bool:
        # A run that tunes again keeps the edges of its draws, so that all have the same statistics.
        if context.run.edges is None or context.run.draws:
            return False
        known = context.hard_edges
        x = window["position"]
        steps = 3 * x.std(axis=(0, 1))
        context.run.edges, calls = context.evaluator.hard_edges(known, x[-1], steps, True)
        context.count(values=calls)
        return context.hard_edges != known

    def _refit(self, window: Record, context: Context) -> None:
        tuning = context.schedule.tuning
        fit = context.geometry(self.shared).refitted(*self._gradients(window, context))
        geometry = fit.geometry
        self.chains = context.fresh_chains(geometry.y_of(window["position"][-1]), self.chains)
        self.shared = self.shared._replace(
            mass_matrix=geometry.mass_matrix,
            centring=geometry.centring,
            is_normal=context.has_many_coordinates and fit.misfit < tuning.nearly_normal,
        )
        if self.shared.jumps or self.shared.flow:
            history = geometry.y_of(self.record["position"]).astype(window["position"].dtype)
            self.shared = context.kernel.refitted(
                self.shared, history, window, context.key_for_tuning
            )
        if context.kernel.may_end_early and not _still_diverges(window, context):
            values = np.dstack([window["position"], window["lp"]])
            gain = fit.misfit_before / fit.misfit
            was_normal = fit.misfit_before < tuning.nearly_normal
            if end := context.schedule.early_end(context.run.warmup, values, gain, was_normal):
                self.length = end
                self.is_tuned = True

    def _gradients(self, window: Record, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """Points of the window and the gradients there, both in the prior's coordinates."""
        if "gradient" in window:
            x = window["gradient_at"]
            return x, context.geometry(self.shared).unwhitened(x, window["gradient"])
        context.count(gradients=window["lp"].size)
        x = window["position"]
        return x, np.array([context.evaluator.gradients(points) for points in x])


def _still_diverges(window: Record, context: Context) -> bool:
    """In its later half. A variance limit is a wall, which no tuning removes."""
    if context.density.likelihood.has_a_limit:
        return False
    return window.part(window.iterations // 2).total("diverging") > 0


@dataclasses.dataclass
class SamplingStage:
    """Nothing adapts any more."""

    name: ClassVar[str] = "sampling"
    chains: Chain
    shared: Shared

    def step(self, context: Context) -> "Stage":
        draws = context.run.draws
        most = context.request.draws - draws.iterations
        self.chains, record = context.advance(self.chains, self.shared, Phase(), most)
        draws.append({name: array for name, array in record.items() if name not in _FOR_TUNING})
        return self


Stage = StartStage | WarmUpStage | SamplingStage
