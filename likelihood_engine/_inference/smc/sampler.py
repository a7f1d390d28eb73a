"""Sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), finished by importance sampling.

``Tempering`` leads walkers from the prior to the posterior, and ``search`` looks for modes that
they have missed. ``Teaching`` makes a proposal of all that, and ``weigh`` draws from it. Only that
last phase needs all the samples. Where calls are costly, the others use a weighted subset.
"""

import dataclasses
import json

import jax
import numpy as np

from ... import _distributed
from ..._arguments import whole_number
from ..._posterior import blame, key_numbers, require_proper
from ..._store import states
from ..mixture import resample
from ..protocol import Draws, Progress, Request, Sampler
from .calls import Calls
from .phases import Step, most_calls
from .state import ParticleState, better

MOST_COORDINATES = 100
_PROBES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class SMC:
    """Tempered particles (Dau and Chopin, 2022), which teach a proposal for importance sampling.

    It goes on until the ``chains * draws`` draws of the result are nearly independent.

    Args:
        particles: How many move at once in the tempering, a multiple of 256. More find smaller
            modes.
        max_calls: The most calls to make on all the samples. A larger number extends a stored run.
            Where calls are so cheap that modes are searched for, the search's come on top.
    """

    particles: int = 512
    max_calls: int = 1_000_000

    def __post_init__(self) -> None:
        whole_number(self.max_calls, "max_calls", least=1)
        if whole_number(self.particles, "particles", least=256) % 256:
            raise ValueError(f"particles is {self.particles}. Give a multiple of 256.")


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
        compiling = self.density.compile_prior_draws()  # The likelihood is traced meanwhile.
        step = self._step(state := ParticleState(), request.start_key)
        compiling.result()
        # Most draws of a prior can have no likelihood, and would show no change of model.
        return state, self._shared(step.calls.lead(lambda: step.begin()[:_PROBES]), _PROBES)

    def _step(self, state: ParticleState, key: jax.Array) -> Step:
        state.calls = state.calls or Calls(self.density, state.account)
        random = np.random.default_rng([*key_numbers(key), state.steps])
        return Step(state, state.calls, self.settings.particles, random)

    def _shared(self, points: np.ndarray | None, *shape: int) -> np.ndarray:
        """The leading process's. The others have none."""
        blank = np.zeros((*shape, self.density.prior.size))
        return _distributed.from_leader(blank if points is None else points)

    def step(self, state: ParticleState, request: Request) -> ParticleState:
        state.steps += 1
        step = self._step(state, request.key)
        nearest = step.calls.lead(step.take)
        if _distributed.gather(nearest is not None)[0]:
            reason = blame(self.density, self._shared(nearest))
            raise ValueError(f"No part of the prior is usable. At the best point tried, {reason}")
        return state

    def progress(self, state: ParticleState, request: Request) -> Progress:
        def judged() -> tuple[bool, str]:
            calls = state.account.exact + most_calls(state, self.density, self.settings.particles)
            is_finished = calls > self.settings.max_calls or state.is_enough(wanted)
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
        if draws := better(state.earlier, state.latest):
            return draws.x, draws.log_density
        if state.tempering and not state.account.subset:
            walk = state.tempering.walk.shaped(-1)
            return walk.x, walk.log_density
        return np.zeros((0, self.density.prior.size)), np.zeros(0)

    def finish(self, state: ParticleState, request: Request) -> Draws:
        wanted, dtype = request.chains * request.draws, self.density.likelihood.dtype
        best, account = state.latest, state.account
        if not (best and best.is_enough(wanted)):
            best = better(state.earlier, best)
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
