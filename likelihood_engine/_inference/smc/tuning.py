"""The settings of each stage that a user does not choose. The benchmarks can change them.

Budgets are in the units of ``Density.work``, of which a core does about ``2 ** 35`` in a second. No
decision depends on a clock or on the devices, so meshes differ only by rounding.
"""

import dataclasses

import numpy as np

from ..evaluator import Evaluator

BATCH = 512
"""The points that are weighed at a time. With so many, the host's part in a call hardly counts."""
FIRST_BATCHES = 4
"""Of the prior's draws for each particle, and of the adaptation's first round."""
CHAIN_STEPS = 8
"""Of a short Markov chain, after which it has about forgotten its start."""
_CHEAP_WORK = 2**17
"""A call with less takes no longer than the host needs to draw its point."""


@dataclasses.dataclass(frozen=True)
class SearchTuning:
    budget: float = 2**36
    """For the local optimisation, again for the screening, and for a last round to do better."""
    budget_with_subsets: float = 2**34
    """It keeps the search to about a twentieth of such a run."""
    fewest_starts: int = 4
    most_starts: int = BATCH
    """Of the local optimisation. With no starts there is no search."""
    most_screened: int = 2**17
    """The further starts that take only quick steps."""
    most_information: float = 60.0
    """In nats. A posterior that is further from the prior is tempered from its Laplace fit."""


@dataclasses.dataclass(frozen=True)
class TemperingTuning:
    kept: float = 0.35
    """The share of the particles' effective size that each stage keeps."""
    most_correlation: float = 0.45
    """A stage ends once no coordinate has more than this with where its chain began."""


@dataclasses.dataclass(frozen=True)
class AdaptationTuning:
    uses_flow: bool = True
    uses_triangular_map: bool = True
    refines_the_map: bool = True
    uses_probes: bool = True
    good_efficiency: float = 0.5
    """A proposal that has it needs no more fitting (Doucet and Johansen's threshold, 2011)."""
    fair_efficiency: float = 0.15
    """One that has this may well get there without a flow, whose training takes seconds."""
    paying_draws: int = 14_000
    """The adaptation stops once its draws would have been worth so many from its proposal."""
    most_rounds: int = 45
    """Of the largest size that a run with subsets makes."""


@dataclasses.dataclass(frozen=True)
class Tuning:
    search: SearchTuning = SearchTuning()
    tempering: TemperingTuning = TemperingTuning()
    adaptation: AdaptationTuning = AdaptationTuning()


@dataclasses.dataclass(frozen=True)
class Context:
    """What a step of any stage works with."""

    evaluator: Evaluator
    tuning: Tuning
    particles: int
    random: np.random.Generator

    def prior_draws(self, count: int) -> np.ndarray:
        return self.evaluator.prior_draws(count, self.random)

    @property
    def work_of_a_search_call(self) -> float:
        return self.evaluator.density.work * self.evaluator.surrogate_work

    @property
    def has_cheap_calls(self) -> bool:
        return self.evaluator.density.work <= _CHEAP_WORK

    @property
    def batches_for_a_covariance(self) -> int:
        """What a round needs added in many dimensions, to have a draw for each entry of one."""
        return self.evaluator.density.prior.size**2 // BATCH
