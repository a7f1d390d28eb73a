"""A step of each of the particle sampler's phases. Only the leading process takes them."""

import dataclasses

import numpy as np

from ..._messages import listing
from ..._posterior import HELD_OUT, ROUGH, TRAINING, Density
from ..fitting import fit, with_missed_modes
from .calls import Calls
from .importance import LEAST_DRAWS, Round, best_ratio, sifted, weigh
from .lessons import Lessons
from .search import affordable_starts, search
from .state import ParticleState, better
from .teaching import Teaching
from .tempering import PRIOR_BATCHES, Tempering
from .walkers import counted_calls

_FIRST_DRAWS = 128
_MOST_STALLS, _MOST_ROUGH_STALLS = 40, 10
_TEACHING_POWER = 0.25
"""From here on the tempering's calls are near enough to the posterior to teach the proposal."""
_FAR_WIDER, _REVALUED = 16, 1024
_WIDE = 0.7
"""A subset has to fit in the tails too, so it is made for the posterior to this power."""
_LEAST_BATCH, _FAIR_EFFICIENCY = 256, 0.3
_SOME_SECONDS = 2**38
"""In the units of ``Density.cost``."""


@dataclasses.dataclass
class Step:
    state: ParticleState
    calls: Calls
    particles: int
    random: np.random.Generator

    def _prior_draws(self, count: int) -> np.ndarray:
        drawn = self.calls.density.prior_draws(count, self.random)
        return np.nan_to_num(drawn.astype(np.float64))

    def begin(self) -> np.ndarray:
        """Make the first subsets. Gives some draws of the prior, the nearest to usable first."""
        x, prior = self._prior_draws(_FIRST_DRAWS), self.calls.density.prior
        if stuck := [name for name, own in prior.places.items() if (x == x[0])[:, own].all()]:
            raise ValueError(
                f"The prior of {listing(stuck)} gives the same draw every time, and the particle "
                'sampler starts from its draws. Mend its sample method, or use sampler="nuts".'
            )
        best = x[np.argsort(self.calls.exact(x).distance, kind="stable")[: 2 * HELD_OUT]]
        if self.calls.approximation.is_possible:
            self.calls.renew(self.random.permutation(best), 0.0, 0)
        return best

    def take(self) -> np.ndarray | None:
        """Gives the point nearest to being usable, if the search for a usable one has failed."""
        state = self.state
        if state.teaching and state.latest and state.ratio:
            self._weigh(state.teaching, state.latest)
        elif state.teaching:
            self._teach(state.teaching)
        elif state.tempering:
            return self._temper(state.tempering)
        else:
            drawn = self.calls.rough(self._prior_draws(PRIOR_BATCHES * self.particles))
            state.tempering, state.searched = Tempering.start(drawn, self.random), len(drawn.x)
        return None

    def _temper(self, tempering: Tempering) -> np.ndarray | None:
        state, calls = self.state, self.calls
        tempering.accept(proposed := calls.rough(tempering.propose(self.random)), self.random)
        if tempering.power >= _TEACHING_POWER:
            new = Lessons.of_values(proposed.x, proposed.log_density)
            state.seen = state.seen.joined(new) if state.seen else new
        if not tempering.has_mixed():
            return None
        if tempering.is_at_the_posterior and state.seen:
            state.teaching, state.seen = self._search(tempering, state.seen), None
            return None
        tempering.next_stage(self.random)
        if calls.approximation.is_in_use and tempering.stalls >= _MOST_ROUGH_STALLS:
            # The way on may lie through samples that the subset lacks, so all starts again.
            calls.renew(proposed.x[:0], 0.0, 0)
            state.tempering = None
        elif tempering.stalls >= _MOST_STALLS:
            walkers = tempering.walk.shaped(-1)
            return walkers.x[np.argmin(walkers.distance)]
        elif calls.account.recipe:
            self._keep_subsets_fit(tempering)
        return None

    def _keep_subsets_fit(self, tempering: Tempering) -> None:
        """At the start of a stage, make them again if they no longer suit the walkers."""
        calls, walkers = self.calls, tempering.walk.shaped(-1).x
        x = self.random.permutation(walkers)[: TRAINING // 2 + HELD_OUT]
        if calls.approximation.is_in_use:
            is_due = calls.misfit(x[:HELD_OUT], tempering.power) > ROUGH
        else:  # None was good enough, so the next tries come ever more seldom.
            is_due = tempering.stages.bit_count() == 1
        if is_due:
            calls.renew(x, tempering.power, 0)
            tempering.revalue(calls.rough(walkers))

    def _search(self, tempering: Tempering, seen: Lessons) -> Teaching:
        """Look for modes that the tempering has missed, and make a first proposal of them all."""
        state, moved, worth = self.state, tempering.moved.shaped(-1), 2 * self.particles
        state.is_split = tempering.is_split(lambda x: self.calls.rough(x).log_density)
        x, weights = moved.x, np.full(len(moved.x), 1 / len(moved.x))
        mixture = with_missed_modes(fit(x, weights, worth, 8), x, weights, moved.log_density, worth)
        anchor, modes = mixture.evened(), list[Lessons]()
        if starts := affordable_starts(self.calls.density.cost):
            found = search(self._prior_draws(starts), moved, anchor, self.calls, self.random)
            anchor, modes, state.has_modes_left = found.anchor, found.lessons, not found.is_complete
            # A search that is far wider than the tempering's has settled the populations' dispute.
            state.is_split &= starts < _FAR_WIDER * state.searched or state.has_modes_left
            state.searched += starts
        parts = [Lessons(x, moved.log_density, weights), *modes]
        parts = [x._replace(weights=worth * x.weights / max(x.weights.sum(), 1)) for x in parts]
        return Teaching.start(anchor, seen.joined(*parts), self.random)

    def _teach(self, teaching: Teaching) -> None:
        state, calls, approximation = self.state, self.calls, self.calls.approximation
        # The subsets that choose the draws wait for the first round, which spans more of the
        # posterior than the tempered particles do. Later rounds may span still more.
        is_early = approximation.is_possible and not state.strictness
        if is_early and teaching.rounds:
            self._renew_subsets(teaching, 1)
        elif state.strictness and approximation.is_in_use:
            x = teaching.lessons.chosen(HELD_OUT, _WIDE, self.random)
            if calls.misfit(x, 1.0) > ROUGH:
                self._renew_subsets(teaching, state.strictness)
        trial, will_do = teaching.try_out(calls, self.random)
        will_do &= bool(state.strictness) or not is_early
        x, log_density, log_weights, log_proposal, unreached = trial
        draws, ratio = Round.empty(x.shape[1], unreached), 1.0
        if not approximation.is_in_use:
            draws = draws.extended(x, log_density, log_weights, np.ones(len(x)), len(x))
        elif will_do and log_weights.max() > -np.inf:
            ratio = best_ratio(log_weights, approximation.cost)
            count = max(int(len(x) / ratio), 1)
            draws = sifted(draws, x, log_proposal, log_density, count, calls, self.random)
        if will_do:
            state.earlier, state.latest = better(state.earlier, state.latest), draws
            state.ratio, state.review_at = ratio, max(state.review_at, len(draws.x) + 1)
            state.cheap_draws = int(_SOME_SECONDS / calls.density.cost)
        else:
            state.earlier = better(state.earlier, draws)

    def _renew_subsets(self, teaching: Teaching, strictness: int) -> None:
        lessons, is_stricter = teaching.lessons, strictness > self.state.strictness
        self.state.strictness = strictness
        self.calls.renew(lessons.chosen(TRAINING + HELD_OUT, _WIDE, self.random), 1.0, strictness)
        if is_stricter:  # The old subsets' values would mislead the flow.
            kept = lessons.draws(self.random, _REVALUED)
            teaching.lessons = kept.revalued(self.calls.rough(kept.x).log_density)

    def _weigh(self, teaching: Teaching, latest: Round) -> None:
        """Nothing here depends on the draws asked for, so an extension is exactly a longer run."""
        state, calls = self.state, self.calls
        if len(latest.x) < state.review_at:
            sizes = [_batch(calls.density) // 2] * 2
            state.latest = weigh(latest, teaching.proposal, sizes, state.ratio, calls, self.random)
            return
        state.review_at = 2 * len(latest.x)
        expected = _FAIR_EFFICIENCY if state.ratio > 1 else teaching.efficiency / 4
        if latest.effective and latest.efficiency < expected:
            # Exact calls have met weights that neither the subset nor the walkers foresaw.
            teaching.lessons = teaching.lessons.joined(Lessons.of_draws(*latest[:3]))
            teaching.refit(latest.log_evidence, True, self.random)
            state.ratio, state.review_at = 0.0, 2 * state.review_at
            heaviest = latest.x[np.argsort(-latest.log_weights)[:HELD_OUT]]
            if calls.approximation.is_in_use and calls.misfit(heaviest, 1.0) > 2 * ROUGH:
                self._renew_subsets(teaching, state.strictness + 1)


def _batch(density: Density) -> int:
    """The exact calls of a step of the last round."""
    return max(_LEAST_BATCH, 2 * min(density.batch, LEAST_DRAWS))


def most_calls(state: ParticleState, density: Density, particles: int) -> int:
    """The most that the next step can make on all the samples."""
    renewal = TRAINING + 2 * HELD_OUT + _REVALUED if state.account.recipe else 0
    if state.ratio:
        return _batch(density)
    if state.teaching:
        return renewal + state.teaching.draws(is_rough=False) + counted_calls(density)
    return renewal + particles * (2 if state.tempering else PRIOR_BATCHES)
