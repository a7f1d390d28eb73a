"""Whether a run has the answer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from arviz_stats.base import array_stats

from .problem import Answer, Problem
from .runs import Run

_MEAN, _WIDTH, _SHARE, _EVIDENCE = 0.2, 0.2, 0.05, 0.05
"""The errors that are allowed: in standard deviations, relative, in probability and in the log."""
_OWN_ERRORS, _OWN_ERRORS_OF_EVIDENCE = 3, 4


class Miss(NamedTuple):
    text: str
    is_beyond_noise: bool
    """Whether the run's own error bars deny it too."""


def judged(problem: Problem, answer: Answer, run: Run) -> dict[str, Any]:
    """A run is right if it has no miss, and wrong if one is beyond its own noise."""
    quantities = {name: np.asarray(x, float) for name, x in problem.quantities(run.draws).items()}
    misses = list(_misses(answer, quantities))
    evidence = list(_of_the_evidence(answer, run))
    names = [*answer.moments] or [*answer.shares] or [*quantities]
    return {
        "seconds": run.seconds,
        "effective": float(np.min([_effective(quantities[name]).min() for name in names])),
        "r_hat": float(np.max([_r_hat(quantities[name]).max() for name in names])),
        "is_right": not (misses or evidence),
        "is_wrong": any(miss.is_beyond_noise for miss in misses + evidence),
        "has_right_evidence": not evidence if _has_evidence(answer, run) else None,
        "misses": [miss.text for miss in misses + evidence],
        "warnings": run.warnings,
        **run.facts,
    }


def _effective(values: np.ndarray, method: str = "bulk") -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(array_stats.ess(values, chain_axis=0, draw_axis=1, method=method))


def _r_hat(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(array_stats.rhat(values, chain_axis=0, draw_axis=1))


def _misses(answer: Answer, quantities: dict[str, np.ndarray]) -> Iterator[Miss]:
    def worst(what: str, errors: Any, allowed: float, terms: np.ndarray) -> Iterator[Miss]:
        """The errors are those of the means of the ``terms``, to first order."""
        sizes = np.nan_to_num(np.abs(errors), nan=np.inf)
        if sizes.max() > allowed:
            noise = np.nan_to_num(terms.std(axis=(0, 1)) / np.sqrt(_effective(terms, "mean")))
            is_beyond = np.any(sizes > np.maximum(allowed, _OWN_ERRORS * noise))
            yield Miss(f"{what} {np.ravel(errors)[sizes.argmax()]:+.3f}", bool(is_beyond))

    for name, (mean, sd) in answer.moments.items():
        scores = (quantities[name] - mean) / sd
        means, widths = scores.mean(axis=(0, 1)), scores.std(axis=(0, 1))
        yield from worst(f"mean of {name}", means, _MEAN, scores)
        with np.errstate(all="ignore"):
            terms = (scores - means) ** 2 / (2 * widths)
        yield from worst(f"width of {name}", widths - 1, _WIDTH, terms)
    for name, share in answer.shares.items():
        is_in = quantities[name]
        yield from worst(f"share of {name}", is_in.mean(axis=(0, 1)) - share, _SHARE, is_in)


def _has_evidence(answer: Answer, run: Run) -> bool:
    return answer.log_evidence is not None and "log_evidence" in run.facts


def _of_the_evidence(answer: Answer, run: Run) -> Iterator[Miss]:
    if _has_evidence(answer, run):
        error = run.facts["log_evidence"] - answer.log_evidence
        claimed = run.facts["log_evidence_error"]
        if not abs(error) <= _EVIDENCE:
            is_beyond = not abs(error) <= _OWN_ERRORS_OF_EVIDENCE * claimed
            yield Miss(f"log evidence {error:+.3f} +- {claimed:.3f}", is_beyond)
