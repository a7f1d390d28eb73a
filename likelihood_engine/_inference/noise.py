"""The Monte Carlo error of a result: what it loses to having only so many samples."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._likelihood import Noise
from .._store.result import data_sets_of

MOST_BITS = 0.2
"""Heinzel and Vitale's limit (arXiv 2509.07221)."""
DRAWS = 256
SOURCES = "the events' samples", "the injections"
_AIM = MOST_BITS / 2
_AMPLE = 20.0
"""The effective samples at which an event tells its own noise well."""
_LARGE_VARIANCE = 3.0
_GROUP = "monte_carlo"


@dataclasses.dataclass(frozen=True, repr=False)
class MonteCarloError:
    """What finite samples do to a posterior. Each pair has the events' part and the injections'."""

    precision: float
    """In bits, the information that is lost to the posterior's noise."""
    accuracy: float
    """In bits, what is lost to its bias."""
    log_evidence: float
    """The standard deviation that other samples would give the log evidence."""
    total_parts: tuple[float, float]
    log_evidence_parts: tuple[float, float]
    variance: float
    """That of the log likelihood, averaged over the draws."""
    n_eff: float
    """The effective samples of the events that give most of that."""

    @property
    def total(self) -> float:
        """In bits. It should be under 0.2."""
        return self.precision + self.accuracy

    @classmethod
    def of(cls, noises: Mapping[str, Noise]) -> "MonteCarloError":
        """Of a product of likelihoods, whose samples are independent."""
        variance, covariance, concentration, bias, _ = (
            np.sum(x, axis=0) for x in zip(*noises.values())
        )
        in_bits = 1 / (2 * math.log(2))
        precision = np.maximum(variance - covariance, 0) * in_bits
        both = bias.sum(axis=0)
        accuracy = float(both.var() * in_bits)
        parts = precision + accuracy * bias.var(axis=1) / (bias.var(axis=1).sum() or 1)
        pairs = (tuple(x.tolist()) for x in (parts, np.sqrt(covariance)))
        n_eff = float(variance[0] / concentration[0]) if concentration[0] else _AMPLE
        figures = map(float, [precision.sum(), accuracy, covariance.sum() ** 0.5])
        return cls(*figures, *pairs, float(variance.sum()), n_eff)  # type: ignore[call-arg,arg-type]

    @property
    def is_understated(self) -> bool:
        """Events that rest on a few samples understate their own noise. They also push the draws
        away from where it is greatest, which may be where the true posterior is."""
        return self.n_eff < _AMPLE / 2 and self.variance > _LARGE_VARIANCE

    @property
    def is_acceptable(self) -> bool:
        return self.total <= MOST_BITS and not self.is_understated

    @property
    def advice(self) -> str:
        """How many more samples would leave half the limit, since the loss falls with them."""
        least = min(self.total_parts)
        allowed = _AIM - least if least < _AIM / 2 else _AIM / 2
        factors = [part / allowed for part in self.total_parts]
        if self.is_understated:
            factors[0] = max(factors[0], 1) * _AMPLE / self.n_eff
        things = "samples of each event", "injections"
        wants = [
            f"{math.ceil(x):,} times as many {thing}" for x, thing in zip(factors, things) if x > 1
        ]
        return "No more are needed." if self.is_acceptable else f"Use {' and '.join(wants)}."

    def __repr__(self) -> str:
        parts = ", ".join(f"{x:.2g} from {name}" for x, name in zip(self.total_parts, SOURCES) if x)
        doubt = f" It may lose far more, as events rest on {self.n_eff:.1f} effective samples."
        return (
            f"The posterior loses {self.total:.2g} bits to Monte Carlo noise ({parts or 'none'}), "
            f"and the limit is {MOST_BITS}.{doubt * self.is_understated} {self.advice}"
        )


def with_noise(result: xr.DataTree, noises: Mapping[str, Noise]) -> xr.DataTree:
    """A copy that holds the error, and what a comparison with another run needs."""
    sketches = np.array([noises[data_set.name].sketch for data_set in data_sets_of(result)])
    variables = {"influence": (("likelihood", "source", "half", "bucket"), sketches)}
    error = MonteCarloError.of(noises)
    copy = result.copy()
    names = {"likelihood": [data_set.name for data_set in data_sets_of(result)]}
    copy[_GROUP] = xr.DataTree(xr.Dataset(variables, names))
    copy.attrs = copy.attrs | {"monte_carlo_error": json.dumps(dataclasses.asdict(error))}
    return copy


def stored_error(attrs: Mapping[Any, Any]) -> MonteCarloError | None:
    text = attrs.get("monte_carlo_error")
    return MonteCarloError(**json.loads(text)) if text else None


def between(first: xr.DataTree, second: xr.DataTree) -> np.ndarray | None:
    """The standard deviations that ``SOURCES`` give the log Bayes factor of two runs on the same
    samples, if both have stored their noise. What they share cancels."""
    if not all(_GROUP in result for result in (first, second)):
        return None
    gap = np.asarray(first[_GROUP].to_dataset().influence - second[_GROUP].to_dataset().influence)
    # A product of the two halves, unlike a square, holds none of the noise of so few draws.
    return np.sqrt(np.maximum(np.sum(gap[:, :, 0] * gap[:, :, 1], axis=(0, 2)), 0))


def error_parts(sampler: float, samples: Any) -> tuple[float, str]:
    """The whole error, and a phrase that gives its parts."""
    parts = [(sampler, "the sampler"), *((x, name) for x, name in zip(samples, SOURCES) if x)]
    return math.hypot(sampler, *samples), ", ".join(f"{x:.2g} from {name}" for x, name in parts)
