"""Sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), finished by importance sampling.

``Tempering`` leads walkers from the prior to the posterior, and ``search`` looks for modes that
they have missed. ``Teaching`` makes a proposal of all that, and ``weigh`` draws from it. Only that
last phase needs all the samples. Where calls are costly, the others use a weighted subset.
"""

import dataclasses
import json
import math

import jax
import numpy as np

from ... import _distributed
from ..._arguments import whole_number
from ..._posterior import HELD_OUT, ROUGH, TRAINING, blame, key_numbers, require_proper
from ..._store import states
from ..fitting import fit, with_missed_modes
from ..mixture import resample
from ..protocol import Draws, Progress, Request, Sampler
from .calls import Account, Calls
from .importance import LEAST_DRAWS, Round, best_ratio, sifted, weigh
from .lessons import Lessons
from .search import affordable_starts, search
from .teaching import Teaching
from .tempering import PRIOR_BATCHES, Tempering
from .walkers import effort

MOST_COORDINATES = 100
_FIRST_DRAWS, _PROBES = 128, 16
_MOST_STALLS, _MOST_ROUGH_STALLS = 40, 10
_TEACHING_POWER = 0.25
_LEAST_BATCH, _FAIR_EFFICIENCY = 256, 0.3


@dataclasses.dataclass(frozen=True, kw_only=True)
class SMC:
    """Tempered particles (Dau and Chopin, 2022), which teach a proposal for importance sampling.

    It goes on until the ``chains * draws`` draws of the result are nearly independent.

    Args:
        particles: How many move at once, which is the size of a batch of likelihood calls. It is
            a multiple of 256. More find smaller modes.
        max_calls: The most likelihood calls to make. A larger number extends a stored run.
    """

    particles: int = 512
    max_calls: int = 1_000_000

    def __post_init__(self) -> None:
        whole_number(self.max_calls, "max_calls", least=1)
        if whole_number(self.particles, "particles", least=256) % 256:
            raise ValueError(f"particles is {self.particles}. Give a multiple of 256.")


@dataclasses.dataclass
class ParticleState:
    """Only the leading process keeps more than the account."""

    account: Account = dataclasses.field(default_factory=Account)
    steps: int = 0
    tempering: Tempering | None = None
    seen: Lessons | None = None
    """The latest calls of the tempering, which are the first lessons."""
    teaching: Teaching | None = None
    latest: Round | None = None
    earlier: Round | None = None
    """The best of the earlier rounds, in case the calls run out before the latest is as good."""
    ratio: float = 0.0
    """The candidates for each exact call. It is zero while the proposal is being taught."""
    review_at: int = LEAST_DRAWS
    """The number of draws at which the latest round is next judged."""
    strictness: int = 0
    """That of the subsets. See ``Approximation.renew``."""
    searched: int = 0
    """How many draws of the prior have been followed to a mode."""
    is_split: bool = False
    """See ``Tempering.is_split``."""
    has_modes_left: bool = False
    """Whether the search found more modes than it has room for."""
    calls: Calls | None = None
    """It is not stored, but made again from the account."""


class ParticleSampler(Sampler[ParticleState]):
    settings_type, state_type, schema = SMC, ParticleState, states.SMC
    unit, limits = " calls", ("max_calls",)

    def __post_init__(self) -> None:
        self.density = self.density.in_large_batches()

    def init(self, request: Request) -> tuple[ParticleState, np.ndarray]:
        if self.density.prior.size > MOST_COORDINATES:
            raise ValueError(
                f"The posterior has {self.density.prior.size:,} dimensions, and the particle "
                f'sampler takes at most {MOST_COORDINATES}. Use NUTS: sampler="nuts".'
            )
        if request.initial is not None:
            raise ValueError(
                'The particle sampler starts from the prior. Leave out initial, or use "nuts".'
            )
        require_proper(
            self.density.prior, 'The particle sampler starts from it. Use sampler="nuts".'
        )
        state = ParticleState()
        calls = self._calls(state)

        def begin() -> np.ndarray:
            # Most draws of a prior can have no likelihood, and would show no change of model.
            x = self._prior_draws(_FIRST_DRAWS, request.start_key)
            best = x[np.argsort(calls.exact(x).distance, kind="stable")[: 2 * HELD_OUT]]
            if calls.approximation.is_possible:
                calls.renew(np.random.default_rng(0).permutation(best), 0.0, 0)
            return best[:_PROBES]

        probes = calls.lead(begin)
        blank = np.zeros((_PROBES, self.density.prior.size))
        return state, _distributed.from_leader(blank if probes is None else probes)

    def _calls(self, state: ParticleState) -> Calls:
        state.calls = state.calls or Calls(self.density, state.account)
        return state.calls

    def _prior_draws(self, count: int, key: jax.Array) -> np.ndarray:
        return np.nan_to_num(self.density.many_prior_draws(count, key).astype(np.float64))

    def step(self, state: ParticleState, request: Request) -> ParticleState:
        calls, state.steps = self._calls(state), state.steps + 1
        random = np.random.default_rng([*key_numbers(request.key), state.steps])
        phase = self._weigh if state.ratio else self._teach if state.teaching else self._temper
        nearest = calls.lead(lambda: phase(state, request, calls, random))
        if _distributed.gather(nearest is not None)[0]:
            blank = np.zeros(self.density.prior.size)
            point = _distributed.from_leader(blank if nearest is None else nearest)
            reason = blame(self.density, point)
            raise ValueError(f"No part of the prior is usable. At the best point tried, {reason}")
        return state

    def _temper(
        self, state: ParticleState, request: Request, calls: Calls, random: np.random.Generator
    ) -> np.ndarray | None:
        """Returns the point nearest to being usable, if the search for a usable one has failed."""
        tempering, is_rough = state.tempering, calls.approximation.is_in_use
        if tempering is None:
            key = jax.random.fold_in(request.key, state.steps)
            drawn = calls.rough(self._prior_draws(PRIOR_BATCHES * self.settings.particles, key))
            state.tempering, state.searched = Tempering.start(drawn, random), len(drawn.x)
            return None
        tempering.accept(proposed := calls.rough(tempering.propose(random)), random)
        if tempering.power >= _TEACHING_POWER:
            new = Lessons.of_values(proposed.x, proposed.log_density)
            state.seen = state.seen.joined(new) if state.seen else new
        if not tempering.has_mixed():
            return None
        if tempering.is_at_the_posterior:
            self._begin_teaching(state, request, calls, random)
            return None
        tempering.next_stage(random)
        if is_rough and tempering.stalls >= _MOST_ROUGH_STALLS:
            # The way on may lie through samples that the subset lacks, so all starts again.
            calls.renew(np.zeros((0, self.density.prior.size)), 0.0, 0)
            state.tempering = None
        elif tempering.stalls >= _MOST_STALLS:
            walkers = tempering.walk.shaped(-1)
            return walkers.x[np.argmin(walkers.distance)]
        elif calls.account.recipe and tempering.power < 1:  # The teaching will make its own.
            _keep_subsets_fit(tempering, calls, random)
        return None

    def _begin_teaching(
        self, state: ParticleState, request: Request, calls: Calls, random: np.random.Generator
    ) -> None:
        assert state.tempering and state.seen
        state.is_split = state.tempering.is_split(calls.rough)
        moved, worth = state.tempering.moved.shaped(-1), 2 * self.settings.particles
        x, log_density, weights = (
            moved.x,
            moved.log_density,
            np.full(len(moved.x), 1 / len(moved.x)),
        )
        mixture = with_missed_modes(fit(x, weights, worth, 8), x, weights, log_density, worth)
        mixture, known = mixture.evened(), [Lessons(x, log_density, worth * weights)]
        if starts := affordable_starts(self.density.cost):
            drawn = self._prior_draws(starts, request.tuning_key)
            mixture, modes, is_complete = search(drawn, mixture, calls, random)
            state.searched, state.has_modes_left = state.searched + starts, not is_complete
            known += [
                mode._replace(weights=worth * mode.weights / max(mode.weights.sum(), 1))
                for mode in modes
            ]
        state.teaching, state.seen = (
            Teaching.start(mixture, state.seen.joined(*known), random),
            None,
        )

    def _teach(
        self, state: ParticleState, request: Request, calls: Calls, random: np.random.Generator
    ) -> None:
        assert state.teaching
        teaching, approximation = state.teaching, calls.approximation
        if approximation.is_possible and not state.strictness:
            self._renew(state, calls, random)
        trial, will_do = teaching.try_out(calls, random)
        draws, ratio = Round.empty(self.density.prior.size, trial.unreached), 1.0
        if not approximation.is_in_use:
            draws = draws.extended(*trial[:3], np.ones(len(trial.x)), len(trial.x))
        elif will_do and trial.log_weights.max() > -np.inf:
            ratio = best_ratio(trial.log_weights, approximation.cost)
            draws = sifted(
                draws,
                trial.x,
                trial.log_proposal,
                trial.log_density,
                max(int(len(trial.x) / ratio), 1),
                calls,
                random,
            )
        if will_do:
            state.earlier, state.latest = _better(state.earlier, state.latest), draws
            state.ratio, state.review_at = ratio, max(state.review_at, len(draws.x) + 1)
        else:
            state.earlier = _better(state.earlier, draws)

    def _renew(self, state: ParticleState, calls: Calls, random: np.random.Generator) -> None:
        assert state.teaching
        lessons, state.strictness = state.teaching.lessons, state.strictness + 1
        weights = lessons.weights / lessons.weights.sum()
        chosen = random.choice(len(weights), TRAINING + HELD_OUT, p=weights)
        calls.renew(lessons.x[chosen], 1.0, state.strictness)

    def _weigh(
        self, state: ParticleState, request: Request, calls: Calls, random: np.random.Generator
    ) -> None:
        """Nothing here depends on the draws asked for, so an extension is exactly a longer run."""
        assert state.teaching and state.latest
        teaching, latest = state.teaching, state.latest
        if len(latest.x) < state.review_at:
            sizes = [self._batch // 2] * 2
            state.latest = weigh(latest, teaching.proposal, sizes, state.ratio, calls, random)
            return
        state.review_at = 2 * len(latest.x)
        expected = _FAIR_EFFICIENCY if state.ratio > 1 else teaching.efficiency / 4
        if latest.effective and latest.efficiency < expected:
            # Exact calls have met weights that neither the subset nor the walkers foresaw.
            teaching.lessons = teaching.lessons.joined(Lessons.of_draws(*latest[:3]))
            teaching.refit(latest.log_evidence, True, random)
            state.ratio, state.review_at = 0.0, 2 * state.review_at
            if calls.approximation.is_in_use:
                self._renew(state, calls, random)

    @property
    def _batch(self) -> int:
        """The exact calls of a step of the last round."""
        return max(_LEAST_BATCH, 2 * min(self.density.batch, LEAST_DRAWS))

    def _most_calls(self, state: ParticleState) -> int:
        """The most exact calls that the next step can make."""
        renewal = TRAINING + 2 * HELD_OUT if state.account.recipe else 0
        if state.ratio:
            return self._batch
        if state.teaching:
            return renewal + state.teaching.draws + math.prod(effort(self.density))
        return renewal + self.settings.particles * (2 if state.tempering else PRIOR_BATCHES)

    def progress(self, state: ParticleState, request: Request) -> Progress:
        def judged() -> tuple[bool, str]:
            has_run_out = state.account.exact + self._most_calls(state) > self.settings.max_calls
            is_finished = has_run_out or bool(state.latest and state.latest.is_enough(wanted))
            if state.latest and state.ratio:
                effective = state.latest.effective_among(wanted)
                return is_finished, f"{effective:.0f} of {wanted} effective draws"
            if state.teaching:
                return is_finished, "refining the proposal"
            if state.tempering and state.tempering.power:
                return is_finished, f"tempering, at the power {state.tempering.power:.2g}"
            return is_finished, "exploring the prior"

        wanted = request.chains * request.draws
        is_finished, label = _distributed.ask(judged)
        return Progress(is_finished, state.account.exact + state.account.subset, None, label)

    def visited(self, state: ParticleState) -> tuple[np.ndarray, np.ndarray]:
        """What a subset gave is not the density, and does no more than guide."""
        if draws := _better(state.earlier, state.latest):
            return draws.x, draws.log_density
        if state.tempering and not state.account.subset:
            walk = state.tempering.walk.shaped(-1)
            return walk.x, walk.log_density
        return np.zeros((0, self.density.prior.size)), np.zeros(0)

    def finish(self, state: ParticleState, request: Request) -> Draws:
        wanted, dtype = request.chains * request.draws, self.density.likelihood.dtype
        best, account = state.latest, state.account
        if not (best and best.is_enough(wanted)):
            best = _better(state.earlier, best)
        if _distributed.ask(lambda: best is None):
            raise RuntimeError(
                f"The {self.settings.max_calls:,} calls of max_calls ran out before the particles "
                "reached the posterior. Raise it, and a stored run goes on. With many dimensions, "
                "use NUTS."
            )
        drawn, attrs = (np.zeros((wanted, self.density.prior.size)), np.zeros(wanted)), {}
        if _distributed.is_leader() and best and state.tempering:
            chosen = resample(best.weights, wanted, np.random.default_rng(key_numbers(request.key)))
            drawn, by_one = (best.x[chosen], best.log_density[chosen]), state.tempering.found_by_one
            signs = {
                "effective_draws": best.effective_among(wanted),
                "efficiency": best.efficiency,
                "pareto_k": best.pareto_k,
                "unreached": best.unreached,
                "found_by_one_half": state.is_split * float(best.weights @ by_one(best.x)),
                "nan_calls": account.faults,
                "searched": state.searched,
                "search_calls": account.search,
                "modes_left": state.has_modes_left,
            }
            attrs = {
                "log_evidence": best.log_evidence,
                "log_evidence_error": best.log_evidence_error,
                **state.tempering.prior_share(),
                "smc": json.dumps(signs),
                "likelihood_calls": account.exact,
                "subset_calls": account.subset,
                "device_seconds": account.seconds,
            }
        # The points are in the order of their independent draws, so each chain takes a stretch.
        # Repeats stay adjacent, where ArviZ sees them and lowers the effective size.
        position, lp = (
            x.reshape(request.chains, request.draws, *x.shape[1:]).swapaxes(0, 1).astype(dtype)
            for x in _distributed.from_leader(drawn)
        )
        evaluate = state.calls.recall if state.calls else None
        return Draws(position, {"lp": lp}, _distributed.gather(attrs)[0], evaluate)


def _better(*rounds: Round | None) -> Round | None:
    return max((x for x in rounds if x and x.effective), key=lambda x: x.effective, default=None)


def _keep_subsets_fit(tempering: Tempering, calls: Calls, random: np.random.Generator) -> None:
    """At the start of a stage, make them again if they no longer suit the walkers."""
    walkers = tempering.walk.shaped(-1)
    x = random.permutation(walkers.x)[: TRAINING // 2 + HELD_OUT]
    if calls.approximation.is_in_use:
        if calls.misfit(x[:HELD_OUT], tempering.power) <= ROUGH:
            return
    elif tempering.stages & (tempering.stages - 1):
        return  # None was good enough, so the next tries come ever more seldom.
    calls.renew(x, tempering.power, 0)
    tempering.revalue(calls.rough(walkers.x))
