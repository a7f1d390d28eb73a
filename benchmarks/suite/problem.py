"""A posterior, and what is known of it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import likelihood_engine as le

Draws = Mapping[str, np.ndarray]
"""Each variable's ``(chains, draws, ...)`` values."""


class Moments(NamedTuple):
    mean: Any
    sd: Any

    @classmethod
    def on_a_grid(cls, values: np.ndarray, masses: np.ndarray, variances: Any = 0.0) -> "Moments":
        """The grid is the first axis. ``variances`` are those that remain at each of its points."""
        mean = np.average(values, axis=0, weights=masses)
        variance = np.average((values - mean) ** 2 + variances, axis=0, weights=masses)
        return cls(mean, np.sqrt(variance))


@dataclasses.dataclass
class Answer:
    moments: dict[str, Moments]
    shares: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Of separate modes. The quantity of that name says whether a draw is in each."""
    log_evidence: float | None = None


@dataclasses.dataclass
class Problem:
    sampler: str
    """The one that the manual advises: ``"smc"`` for edges, modes or an evidence, else NUTS."""
    posterior: Callable[[], le.Posterior]
    answer: Callable[[], Answer]
    quantities: Callable[[Draws], Draws] = dict
    """What the answer describes. A mean says little of a heavy tail, so a scale is a logarithm."""
    numpyro_model: Callable[[], None] | None = None
    draws: int = 1000
    """Of each chain, as by default."""
    earlier: Callable[[], le.Posterior] | None = None
    """Another posterior, from whose result the run starts."""


def of_function(log_likelihood: Callable[[Any], Any], prior: Any, example: Any) -> le.Posterior:
    likelihood = le.Likelihood(lambda p, row: log_likelihood(p) + row, le.Rows([0.0]), example)
    return le.Posterior(likelihood, prior)


def with_logarithms(*names: str) -> Callable[[Draws], Draws]:
    """Quantities that have ``"log NAME"`` too."""
    return lambda draws: {**draws, **{f"log {name}": np.log(draws[name]) for name in names}}
