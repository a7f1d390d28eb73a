"""Sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), finished by importance sampling.

A step is one batch of calls. The first are draws of the prior, then ``Tempering`` leads walkers to
the posterior, and then ``Importance`` draws from a proposal that those have taught. Only the
leading process keeps the particles. The others just help to evaluate them.
"""

import dataclasses
import json
from typing import Any

import jax
import numpy as np

from ... import _distributed
from ..._arguments import whole_number
from ..._posterior import blame, key_numbers, require_proper
from ..._store import states
from ..mixture import resample
from ..protocol import Draws, Progress, Request, Sampler
from .emulator import TRAINING_POINTS
from .importance import Importance
from .particles import Particles, evaluate, joined
from .tempering import PRIOR_BATCHES, Tempering

MOST_COORDINATES = 100
_PROBES, _MOST_STALLS = 16, 40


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
    calls_to_start: int = 0
    calls: int = 0
    faults: int = 0
    """The calls that gave NaN."""
    seen: Particles | None = None
    """The latest calls, which the emulator learns from."""
    tempering: Tempering | None = None
    importance: Importance | None = None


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
        # Most draws of a prior can have no likelihood at all, and would show no change of model.
        points = np.nan_to_num(self.density.prior_draws(request.key))
        distance = evaluate(self.density, points)[0].distance
        return ParticleState(len(points)), points[np.argsort(distance, kind="stable")[:_PROBES]]

    def step(self, state: ParticleState, request: Request) -> ParticleState:
        random = np.random.default_rng([*key_numbers(request.key), state.calls])
        blank = (np.zeros((self.settings.particles, self.density.prior.size)),)
        x, *rest = (
            _distributed.as_leader(lambda: self._propose(state, request.key, random)) or blank
        )
        batch, faults = evaluate(self.density, x)
        state.calls, state.faults = state.calls + len(x), state.faults + faults
        if _distributed.ask(lambda: self._learn(state, batch, random, *rest)):
            nearest = _distributed.from_leader(batch.x[[np.argmin(batch.distance)]])
            reason = blame(self.density, nearest[0])
            raise ValueError(f"No part of the prior is usable. At the best point tried, {reason}")
        return state

    def _propose(self, state: ParticleState, key: jax.Array, random: np.random.Generator) -> Any:
        """The points, and whatever else ``_learn`` needs to know of them."""
        if state.importance and state.seen:
            state.importance.review(state.seen, random)
            return state.importance.proposal.draw(self.settings.particles, random)
        if state.tempering:
            return (state.tempering.propose(random),)
        counts = range(state.calls, state.calls + self.settings.particles, self.density.batch)
        drawn = [self.density.prior_draws(jax.random.fold_in(key, count)) for count in counts]
        return (np.nan_to_num(np.concatenate(drawn, dtype=np.float64)),)

    def _learn(
        self, state: ParticleState, batch: Particles, random: np.random.Generator, *rest: Any
    ) -> bool:
        """Returns whether the search for a usable point has failed."""
        # Before the tempering starts, every draw of the prior is needed.
        seen, tempering = joined([state.seen, batch]) if state.seen else batch, state.tempering
        state.seen = seen.at(np.s_[-TRAINING_POINTS:]) if tempering else seen
        if state.importance:
            state.importance.add(batch, *rest)
        elif tempering:
            tempering.accept(batch, random)
            has_mixed = tempering.has_mixed()
            if has_mixed and tempering.is_at_the_posterior:
                state.importance = Importance.start(tempering.moved.shaped(-1), 2 * len(batch.x))
            elif has_mixed:
                tempering.next_stage(random)
        elif state.calls == PRIOR_BATCHES * self.settings.particles:
            state.tempering = Tempering.start(seen, random)
        return state.tempering is not None and state.tempering.stalls >= _MOST_STALLS

    def progress(self, state: ParticleState, request: Request) -> Progress:
        def judged() -> tuple[bool, str]:
            if importance := state.importance:
                effective = importance.latest.effective_among(wanted)
                return importance.is_enough(wanted), f"{effective:.0f} of {wanted} effective draws"
            if state.tempering and state.tempering.power:
                return False, f"tempering, at the power {state.tempering.power:.2g}"
            return False, "exploring the prior"

        wanted, calls = request.chains * request.draws, state.calls_to_start + state.calls
        is_enough, label = _distributed.ask(judged)
        has_run_out = calls + self.settings.particles > self.settings.max_calls
        return Progress(is_enough or has_run_out, calls, None, label)

    def visited(self, state: ParticleState) -> tuple[np.ndarray, np.ndarray]:
        assert state.seen
        return state.seen.x, state.seen.log_density

    def finish(self, state: ParticleState, request: Request) -> Draws:
        wanted, dtype = request.chains * request.draws, self.density.likelihood.dtype
        best = _distributed.as_leader(lambda: state.importance and state.importance.best(wanted))
        if _distributed.ask(lambda: best is None):
            raise RuntimeError(
                f"The {self.settings.max_calls:,} calls of max_calls ran out before the particles "
                "reached the posterior. Raise it, and a stored run goes on. With many dimensions, "
                "use NUTS."
            )
        drawn, attrs = (np.zeros((wanted, self.density.prior.size)), np.zeros(wanted)), {}
        if best and state.tempering:
            chosen = resample(best.weights, wanted, np.random.default_rng(key_numbers(request.key)))
            drawn, by_one = (best.x[chosen], best.log_density[chosen]), state.tempering.found_by_one
            signs = {
                "effective_draws": best.effective_among(wanted),
                "efficiency": best.efficiency,
                "pareto_k": best.pareto_k,
                "unreached": best.unreached(),
                "found_by_one_half": float(best.weights @ by_one(best.x)),
                "nan_calls": state.faults,
            }
            attrs = {
                "log_evidence": best.log_evidence,
                "log_evidence_error": best.log_evidence_error,
                **state.tempering.prior_share(),
                "smc": json.dumps(signs),
                "likelihood_calls": state.calls_to_start + state.calls,
            }
        # The points are in the order of their independent draws, so each chain takes a stretch.
        # Repeats stay adjacent, where ArviZ sees them and lowers the effective size.
        position, lp = (
            x.reshape(request.chains, request.draws, *x.shape[1:]).swapaxes(0, 1).astype(dtype)
            for x in _distributed.from_leader(drawn)
        )
        return Draws(position, {"lp": lp}, _distributed.gather(attrs)[0])
