"""Where a model is NaN. A sampler would take that for zero, and lose part of the posterior."""

import jax
import numpy as np

from .. import _distributed
from .._engine import Origin, origin_of_nan
from .._likelihood import BATCH, added_terms
from .._messages import values_of
from .density import Density, Evaluation

REMEDY = "Return -inf where the model is meant to be zero, or leave that part out of the prior."
_FEWEST_TRIED = 128
_MOST_TRIED = 4096
_COST_OF_TRYING = 2**31
"""The last is in the units of ``Density.cost``, and takes a core about a tenth of a second."""
_MOST_EXAMINED = 8
_HALVINGS = 24
_TYPICAL_FALL = 5.0
_NEGLIGIBLE_FALL = 15.0
"""In the log density: that of a step from a draw, and one beyond which a border holds no mass."""


def require_no_fault_in_the_prior(density: Density, random: np.random.Generator) -> None:
    """All processes call this together, as they do the others here."""
    draws = density.prior_draws(_affordable(density), random)
    if fault := fault_among(density, draws, density.evaluate(draws)):
        raise ValueError(f"{fault} {REMEDY}")


def fault_among(density: Density, draws: np.ndarray, evaluation: Evaluation) -> str | None:
    """For draws of the prior. The overflow that a vague prior's absurd draws bring is no fault."""
    at_fault = is_faulty(evaluation) & np.isfinite(draws).all(axis=1)
    if not at_fault.any():
        return None
    # The least absurd are the least likely to have overflowed.
    by_size = np.flatnonzero(at_fault)[np.argsort(np.abs(draws[at_fault]).max(axis=1))]
    spread = np.unique(np.geomspace(1, len(by_size), _MOST_EXAMINED).astype(int) - 1)
    usable = np.isfinite(evaluation.log_density)
    best = np.zeros_like(draws[0])
    if usable.any():
        best = draws[usable][np.argmax(evaluation.log_density[usable])]
    for point in draws[by_size[spread]]:
        where, origin = _examined(density, point)
        if origin == Origin.HIDDEN and _ends_in_overflow(density, best, point):
            continue
        if origin != Origin.OVERFLOW:
            return f"{where} It is so in {100 * at_fault.mean():.3g}% of the prior."
    return None


def require_no_fault_beside(
    density: Density, draws: np.ndarray, log_density: np.ndarray, random: np.random.Generator
) -> None:
    """For draws of the posterior. Where it borders on those, even an overflow cuts mass away."""
    base, plus, minus = random.integers(len(draws), size=(3, _affordable(density)))
    length = min(np.sqrt(_TYPICAL_FALL / density.prior.size), 1)
    probes = (draws[base] + length * (draws[plus] - draws[minus])).astype(draws.dtype)
    faulty = np.flatnonzero(is_faulty(density.evaluate(probes)))[:BATCH]
    if not len(faulty):
        return
    inside = _border(density, draws[base[faulty]], probes[faulty])
    falls = log_density[base[faulty]] - density.evaluate(inside).log_density
    if (falls < _NEGLIGIBLE_FALL).any():
        where = _examined(density, probes[faulty[np.nanargmin(falls)]])[0]
        raise ValueError(f"{where} That borders on the posterior, and cuts it off. {REMEDY}")


def _affordable(density: Density) -> int:
    return int(np.clip(_COST_OF_TRYING / density.cost, _FEWEST_TRIED, _MOST_TRIED))


def is_faulty(evaluation: Evaluation) -> np.ndarray:
    return np.isnan(evaluation.log_likelihood) & np.isfinite(evaluation.log_prior)


def _border(density: Density, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """On each line from a point without a fault to one with it, the last without, by bisection."""
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        at_fault = is_faulty(density.evaluate(middle))[:, None]
        inside = np.where(at_fault, inside, middle)
        outside = np.where(at_fault, middle, outside)
    return inside


def _ends_in_overflow(density: Density, usable: np.ndarray, faulty: np.ndarray) -> bool:
    """On the way to an overflow, numbers grow until the log likelihood has none of its digits."""
    last = density.evaluate(_border(density, usable[None], faulty[None])).log_likelihood[0]
    return not last >= -1 / np.finfo(density.likelihood.dtype).eps


def _examined(density: Density, point: np.ndarray) -> tuple[str, Origin]:
    """A sentence on what is NaN at the point, and the origin of that."""
    evaluation = density.evaluate(point[None])
    values = {name: x[0] for name, x in evaluation.values.items()}
    where, origin = _culprit(density, point, evaluation, density.prior.structure.from_names(values))
    sampled = values_of({name: values[name] for name in density.prior.places})
    return f"{where}, for {sampled}.", Origin(_distributed.gather(origin)[0])


def _culprit(
    density: Density, point: np.ndarray, evaluation: Evaluation, params: object
) -> tuple[str, Origin]:
    product = density.likelihood
    for index, (name, core) in enumerate(zip(product.names, product.cores)):
        if not np.isnan(evaluation.summaries[index].log_likelihood[0]):
            continue
        lead = f"In {name!r}: " * product.is_joint
        if culprit := core.faulty_sample(product.own(core, params)):
            return lead + culprit[0], culprit[1]
        d = density.at(point).diagnostics[index]
        if core.formula.event_term and d.log_selection < np.inf:
            owner = core.catalogue.owner(int(np.argmax(np.isnan(added_terms(d)))))
            return f"{lead}{owner}: the event_term is NaN or +inf", Origin.HIDDEN
        if core.formula.selection_function:
            problem = "The selection function is NaN or +inf, or its variance is negative"
            return lead + problem, Origin.HIDDEN
    for name, function in product.factors:
        if np.isnan(evaluation.factors[name][0]):
            with jax.set_mesh(None):
                flat = product.structure.flatten_on_host(product.seen_by_models(params))
                return f"The factor {name!r} is NaN or +inf", origin_of_nan(function, *flat)
    # Plain JAX has found none, as where XLA simplifies the log of an exponential that overflows.
    return "The log likelihood overflows to NaN", Origin.OVERFLOW
