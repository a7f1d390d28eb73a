"""A run of chains from top to bottom. Each stage takes a step, and gives the stage to follow."""

import dataclasses
from typing import ClassVar

import numpy as np

from ..._posterior import key_numbers
from ..memory import MOST_NUMBERS
from .chain import Chain, Record
from .context import Context
from .curvature import Laplace
from .geometry import Fit, Geometry
from .kernel import Phase, Shared
from .mass_matrix import LARGE_RANK, MassMatrix

_FOR_TUNING = ("gradient", "gradient_at")
_CLIMBS_TO_THE_TOP = 3
"""Each is under the scales that the last one's end has shown."""
_MOST_MODES = 4
"""The starts that get a climb of their own."""
_STEP_TO_AN_EDGE = 3.0
"""How far from the chains a hard edge is sought, in widths of the posterior."""


@dataclasses.dataclass
class StartStage:
    name: ClassVar[str] = "start"
    points: np.ndarray
    are_given: bool = False
    """Whether they come from the user or from an earlier release's run, and so are to be kept."""
    earlier: np.ndarray | None = None
    """Draws of an earlier result, to which the geometry is fitted at once."""

    def step(self, context: Context) -> "Stage":
        geometry = context.first_geometry
        schedule = context.schedule
        if self.earlier is not None and schedule.longest:
            return self._tuned_to(self.earlier, context)
        # A dense mass matrix is quickly learnt from draws, and needs no other program compiled.
        if context.has_many_coordinates and schedule.longest and schedule.tuning.uses_curvature:
            shared = Shared(geometry.mass_matrix, geometry.centring)
            return CurvatureStage(self, shared, self.points[0], self.points[:0])
        return _begun(geometry, self.points, context)

    def _tuned_to(self, draws: np.ndarray, context: Context) -> "Stage":
        """Their gradients are the new posterior's, so the fit suits it though the draws may not."""
        geometry = context.first_geometry
        slopes = [context.evaluator.slope(y, geometry.centring) for y in geometry.y_of(draws)]
        context.count(gradients=len(slopes))
        in_y = np.array([slope.gradient for slope in slopes])
        usable = np.isfinite([slope.lp for slope in slopes]) & np.isfinite(in_y).all(axis=1)
        if 2 * usable.sum() < len(draws):
            return StartStage(self.points, self.are_given)
        in_x = geometry.gradients_in_x(draws[usable], in_y[usable])
        geometry = geometry.refitted(draws[usable, None], in_x[:, None]).geometry
        stage = _begun(geometry, self.points, context)
        assert isinstance(stage, WarmUpStage)
        stage.first_fit = context.schedule.first_settled
        return stage


@dataclasses.dataclass
class CurvatureStage:
    """The normal distribution at a maximum gives the first geometry, and draws to start from.

    Each step has one climb at most, so that a very large model shows progress and is stored.
    """

    name: ClassVar[str] = "curvature"
    start: StartStage
    shared: Shared
    top: np.ndarray
    drawn: np.ndarray
    """For each distinct start so far, a draw near its maximum. It is NaN if none was of use."""
    steps: int = 0

    def step(self, context: Context) -> "Stage":
        random = np.random.default_rng([*key_numbers(context.request.tuning_key), self.steps])
        laplace = Laplace(context.evaluator, context.geometry(self.shared), random)
        with np.errstate(all="ignore"):
            stage = self._improved(laplace, context)
        context.count(gradients=laplace.calls)
        self.shared = Shared(laplace.geometry.mass_matrix, laplace.geometry.centring)
        self.steps += 1
        return stage

    def _improved(self, laplace: Laplace, context: Context) -> "Stage":
        if self.steps == 0:
            # A prior's width has no maximum until the centring has been fitted, so it is held.
            is_a_width = context.density.prior.sets_a_width[context.moved]
            self.top = laplace.climbed(self.top, ~is_a_width)
        elif self.steps < _CLIMBS_TO_THE_TOP:
            laplace.equilibrate(self.top)
            self.top = laplace.climbed(self.top)
        elif self.steps == _CLIMBS_TO_THE_TOP:
            laplace.equilibrate(self.top)
            if not laplace.find_directions(self.top):
                return self._given_up(context)
        else:
            return self._with_more_draws(laplace, context)
        return self

    def _with_more_draws(self, laplace: Laplace, context: Context) -> "Stage":
        """Several climbs may reach several modes, which R-hat can then tell apart."""
        points = self.start.points
        is_new = np.append(True, (points[1:] != points[:-1]).any(axis=1))
        distinct = points[is_new]
        groups = np.array_split(distinct, min(len(distinct), _MOST_MODES))
        group = groups[self.steps - _CLIMBS_TO_THE_TOP - 1]
        top = laplace.climbed(group[0] if len(self.drawn) else self.top)
        self.drawn = np.concatenate([self.drawn, [laplace.drawn_near(top) for _ in group]])
        if len(self.drawn) < len(distinct):
            return self
        has_failed = np.isnan(self.drawn).any(axis=1, keepdims=True)
        if 2 * has_failed.sum() > len(distinct):
            return self._given_up(context)
        chosen = np.where(has_failed | self.start.are_given, distinct, self.drawn)
        return _begun(laplace.geometry, chosen[np.cumsum(is_new) - 1].astype(points.dtype), context)

    def _given_up(self, context: Context) -> "Stage":
        """The maximum tells nothing, so the mass matrix gets room for what the warm-up finds."""
        unit = MassMatrix.unit(len(context.moved), LARGE_RANK)
        return _begun(context.first_geometry._replace(mass_matrix=unit), self.start.points, context)


def _begun(geometry: Geometry, points: np.ndarray, context: Context) -> "Stage":
    chains, shared = context.untuned(geometry, geometry.y_of(points))
    context.run.warmup = 0
    if not context.schedule.longest:
        return SamplingStage(chains, shared)
    return WarmUpStage(chains, shared, context.schedule.longest)


@dataclasses.dataclass
class WarmUpStage:
    """The geometry is fitted at the end of each window, and the step sizes all the time."""

    name: ClassVar[str] = "warm_up"
    chains: Chain
    shared: Shared
    length: int
    is_tuned: bool = False
    """Once it is, the ``length`` has been cut, and only the step sizes still change."""
    first_fit: int = 0
    """No window ends sooner. Its few draws would only spoil a fit to an earlier result's."""
    record: Record = dataclasses.field(default_factory=Record)

    def step(self, context: Context) -> "Stage":
        run = context.run
        schedule = context.schedule
        soonest = max(run.warmup + 1, self.first_fit)
        ends = [end for end in schedule.window_ends if end >= soonest and not self.is_tuned]
        phase = Phase(is_warm_up=True)
        if len(ends) > 1 and schedule.tuning.cuts_trajectories:
            # Under the first, poor mass matrices a whole trajectory can take a thousand steps.
            # Shorter ones tell the next fit as much.
            phase = phase._replace(max_depth=schedule.max_depth(run.warmup))
        most = min([*ends, self.length]) - run.warmup
        self.chains, record = context.advance(self.chains, self.shared, phase, most)
        self.record.append(record)
        run.warmup += record.iterations
        context.count(*context.calls_of(record))

        if run.warmup in ends:
            start = 0 if run.warmup == self.first_fit else schedule.window_start(run.warmup)
            window = self.record.part(start - run.warmup)
            if run.warmup == schedule.first_settled and self._meets_new_edges(window, context):
                return StartStage(window["position"][-1], are_given=True)
            self._refit(window, context)
        if (self.is_tuned or run.warmup in ends) and not (self.shared.jumps or self.shared.flow):
            self.record = self.record.part(-1)  # No later fit looks back, and it may be large.
        if run.warmup < self.length:
            return self
        return SamplingStage(self.chains, self.shared)

    def _meets_new_edges(self, window: Record, context: Context) -> bool:
        # A run that tunes again keeps the edges of its draws, so that all have the same statistics.
        if context.run.edges is None or context.run.draws:
            return False
        known = context.hard_edges
        x = window["position"]
        steps = _STEP_TO_AN_EDGE * x.std(axis=(0, 1))
        context.run.edges, calls = context.evaluator.hard_edges(known, x[-1], steps, True)
        context.count(values=calls)
        return context.hard_edges != known

    def _refit(self, window: Record, context: Context) -> None:
        fit = context.geometry(self.shared).refitted(*self._gradients(window, context))
        self._judge(window, fit, context)
        geometry = fit.geometry
        if self.shared.least_accept:
            geometry = geometry.with_the_widths_of(window["position"])
        self.chains = context.fresh_chains(geometry.y_of(window["position"][-1]), self.chains)
        self.shared = self.shared._replace(
            mass_matrix=geometry.mass_matrix,
            centring=geometry.centring,
            is_normal=context.has_many_coordinates and context.schedule.is_normal(fit.misfit),
        )
        if self.shared.jumps or self.shared.flow:
            history = geometry.y_of(self.record["position"]).astype(window["position"].dtype)
            self.shared = context.kernel.refitted(
                self.shared, history, window, context.key_for_tuning
            )

    def _judge(self, window: Record, fit: Fit, context: Context) -> None:
        """End the warm-up early if the chains are tuned, or have them take shorter steps."""
        if not context.kernel.may_end_early:
            return
        schedule = context.schedule
        values = np.dstack([window["position"], window["lp"]])
        gain = fit.misfit_before / fit.misfit
        was_normal = schedule.is_normal(fit.misfit_before)
        end = schedule.early_end(context.run.warmup, values, gain, was_normal)
        is_last = context.run.warmup == schedule.window_ends[-1]
        # One divergence may come of a step size that was only tried. A variance limit is a wall,
        # which no tuning removes.
        diverges = window.total("diverging") > 1 and not context.density.likelihood.has_a_limit
        is_curved = fit.misfit >= schedule.tuning.small_misfit
        if schedule.tuning.heeds_divergences and diverges and is_curved and (end or is_last):
            # The curvature changes from place to place, and the steps must suit the sharpest.
            self.shared = self.shared._replace(least_accept=schedule.tuning.wary_accept)
        elif end:
            self.length = end
            self.is_tuned = True

    def _gradients(self, window: Record, context: Context) -> tuple[np.ndarray, np.ndarray]:
        """Points of the window and the gradients there, both in the prior's coordinates."""
        rows = np.s_[:: -(-window["position"].size // MOST_NUMBERS)]
        if "gradient" in window:
            x = window["gradient_at"][rows]
            return x, context.geometry(self.shared).unwhitened(x, window["gradient"][rows])
        context.count(gradients=window["lp"][rows].size)
        x = window["position"][rows]
        return x, np.array([context.evaluator.gradients(points) for points in x])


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


Stage = StartStage | CurvatureStage | WarmUpStage | SamplingStage
