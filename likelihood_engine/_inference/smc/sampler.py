"""Sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), finished by importance sampling.

``stages.py`` has the method. Only its last stage needs all the samples. Where calls are costly, the
others use a surrogate likelihood, which reads a weighted subset of them.
"""

import dataclasses
import json
from typing import Any, ClassVar

import jax
import numpy as np

from ..._arguments import whole_number
from ..._posterior import Density, key_numbers, require_proper
from ..._store import states
from ..evaluator import Evaluator, Ledger
from ..proposals.training import MOST_FITTED
from ..protocol import Draws, Progress, Request, Sampler
from ..weights import resample
from .stages import OptimisationStage, Outcome, SamplingStage, TemperingStage, first_subsets
from .state import ParticleState
from .tempering import PriorShare, share_of_the_prior
from .tuning import FIRST_BATCHES, Context, Tuning

MOST_COORDINATES = 100
_IDENTIFYING_POINTS = 16
"""The density at these tells whether a stored run is of the same posterior."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SMC:
    """Tempered particles (Dau and Chopin, 2022), finished by adaptive importance sampling.

    It goes on until the ``chains * draws`` draws of the result are nearly independent.

    Args:
        particles: How many move at once in the tempering, a multiple of 256. More find smaller
            modes.
        max_calls: The most calls to make on all the samples. A larger number extends a stored run.
            Those of the search for modes come on top.
    """

    particles: int = 512
    max_calls: int = 1_000_000

    def __post_init__(self) -> None:
        whole_number(self.max_calls, "max_calls", least=1)
        if whole_number(self.particles, "particles", least=256) % 256:
            raise ValueError(f"particles is {self.particles}. Give a multiple of 256.")


class ParticleSampler(Sampler[ParticleState]):
    settings_type = SMC
    state_type = ParticleState
    schema = states.SMC
    unit = " calls"
    has_starts = False
    limits = ("max_calls",)
    tuning: ClassVar[Tuning] = Tuning()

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
                "The particle sampler starts from the prior, or from a result. Give a result as "
                'initial, leave that out, or use "nuts".'
            )
        require_proper(
            self.density.prior, 'The particle sampler starts from it. Use sampler="nuts".'
        )
        compiling = self.density.compile_prior_draws()  # The likelihood is traced meanwhile.
        earlier = request.earlier and request.earlier.spread(MOST_FITTED)
        state = ParticleState(OptimisationStage(earlier=earlier))
        context = self._context(state, request.start_key)
        compiling.result()
        # Most draws of a prior can have no likelihood, and would show no change of model.
        points = context.evaluator.lead(lambda: first_subsets(context)[:_IDENTIFYING_POINTS])
        return state, points

    def _context(self, state: ParticleState, key: jax.Array) -> Context:
        state.evaluator = state.evaluator or Evaluator(self.density, state.ledger)
        # The random numbers depend only on the key and the step, so a restart is exact.
        random = np.random.default_rng([*key_numbers(key), state.steps])
        return Context(state.evaluator, self.tuning, self.settings.particles, random)

    def step(self, state: ParticleState, request: Request) -> ParticleState:
        state.steps += 1
        context = self._context(state, request.key)

        def take_a_step() -> None:
            state.stage = state.stage.step(context)

        context.evaluator.lead(take_a_step)
        return state

    def progress(self, state: ParticleState, request: Request) -> Progress:
        context = self._context(state, request.key)
        stage = state.stage
        wanted = request.chains * request.draws

        def is_finished() -> bool:
            if state.ledger.exact + stage.most_calls(context) > self.settings.max_calls:
                return True
            if state.inherited and state.inherited.draws.is_enough(wanted):
                return True
            return isinstance(stage, SamplingStage) and stage.is_enough(wanted, context)

        finished, label = context.evaluator.lead(lambda: (is_finished(), stage.label(wanted)))
        return Progress(finished, state.ledger.exact + state.ledger.subset, None, label)

    def visited(self, state: ParticleState) -> tuple[np.ndarray, np.ndarray]:
        """What a subset gave is not the density, and does no more than guide."""
        if outcome := state.outcome(wanted=1):
            return outcome.draws.x, outcome.draws.log_density
        if isinstance(state.stage, TemperingStage) and not state.ledger.subset:
            particles = state.stage.tempering.chains.shaped(-1)
            return particles.x, particles.log_density
        return np.zeros((0, self.density.prior.size)), np.zeros(0)

    def finish(self, state: ParticleState, request: Request) -> Draws:
        evaluator = self._context(state, request.key).evaluator
        drawn = evaluator.lead(lambda: self._resampled(state, request))
        return drawn._replace(recall=evaluator.recall)

    def _resampled(self, state: ParticleState, request: Request) -> Draws:
        wanted = request.chains * request.draws
        if not (outcome := state.outcome(wanted)):
            raise RuntimeError(
                f"The {self.settings.max_calls:,} calls of max_calls ran out before the particles "
                "reached the posterior. Raise it, and a stored run goes on. With many dimensions, "
                "use NUTS."
            )
        draws = outcome.draws
        random = np.random.default_rng(key_numbers(request.key))
        # The points are in the order of their independent draws, so each chain takes a stretch.
        # Repeats stay adjacent, where ArviZ sees them and lowers the effective size.
        chosen = resample(draws.weights, wanted, random).reshape(request.chains, request.draws).T
        dtype = self.density.likelihood.dtype
        stats = {"lp": draws.log_density[chosen].astype(dtype)}
        attrs = _attributes(outcome, state.ledger, wanted)
        return Draws(draws.x[chosen].astype(dtype), stats, attrs)


def _attributes(outcome: Outcome, ledger: Ledger, wanted: int) -> dict[str, Any]:
    draws, findings = outcome
    signs = {
        "effective_draws": draws.effective_among(wanted),
        "efficiency": draws.efficiency,
        "pareto_k": draws.pareto_k,
        "unreached": draws.unreached,
        "searched": findings.searched,
        "search_calls": ledger.search,
        "modes_left": findings.has_modes_left,
    }
    return {
        "log_evidence": draws.log_evidence,
        "log_evidence_error": draws.log_evidence_error,
        "prior_share_kept": findings.prior_share.kept,
        "prior_share_error": findings.prior_share.error,
        "smc": json.dumps(signs),
        "likelihood_calls": ledger.exact,
        "subset_calls": ledger.subset,
        "device_seconds": ledger.seconds,
    }


def prior_share(density: Density, key: jax.Array) -> tuple[PriorShare, int]:
    """What the variance limit keeps, by the tempering's first stages, and the calls of those."""
    evaluator = Evaluator(density, Ledger())
    tuning = Tuning().tempering
    random = np.random.default_rng(key_numbers(key))

    def lower_the_threshold() -> PriorShare:
        drawn = evaluator.exact(evaluator.prior_draws(FIRST_BATCHES * SMC().particles, random))
        return share_of_the_prior(drawn, evaluator.exact, tuning, random)

    return evaluator.lead(lower_the_threshold), evaluator.ledger.exact
