"""The settings of each stage that a user does not choose. The benchmarks can change them.

Budgets are in the units of ``Density.work``, of which a core does about ``2 ** 35`` in a second. No
decision depends on a clock or on the devices, so meshes differ only by rounding.
"""

import dataclasses

import numpy as np

from ..evaluator import Evaluator


@dataclasses.dataclass(frozen=True)
class SearchTuning:
    budget: float = 2**36
    """For the local optimisation, and again for the screening of further starts."""
    budget_with_subsets: float = 2**34
    """It keeps the search to about a twentieth of such a run."""
    fewest_starts: int = 4
    most_starts: int = 512
    """Of the local optimisation. With no starts there is no search."""
    most_screened: int = 2**17
    """The further starts that take only quick steps."""
    most_modes: int = 16
    least_share: float = 1e-3
    """A mode with less of the known mass is left to the proposal's tails."""
    most_information: float = 60.0
    """In nats. A posterior that is further from the prior is tempered from its Laplace fit."""


@dataclasses.dataclass(frozen=True)
class TemperingTuning:
    kept: float = 0.35
    """The share of the particles' effective size that each stage keeps."""
    target_accept: float = 0.3
    most_correlation: float = 0.45
    """A stage ends once no coordinate has more than this with where its chain began."""
    most_components: int = 8


@dataclasses.dataclass(frozen=True)
class AdaptationTuning:
    uses_flow: bool = True
    uses_triangular_map: bool = True
    refines_the_map: bool = True
    uses_probes: bool = True
    first_draws: int = 2304
    good_efficiency: float = 0.4
    good_efficiency_with_subsets: float = 0.55
    """Such calls are worth more rounds, which trim the largest weights."""
    paying_draws: int = 14_000
    """The adaptation stops once its draws would have been worth so many from its proposal."""
    most_rounds: int = 45
    """Of the largest size that a run with subsets makes."""
    defensive_share: float = 0.15
    """Of the mixture, for every mode that has been found (Hesterberg, 1995)."""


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
