"""Starting points, found even when almost no draw from the prior is usable."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._data.params import stack
from .._likelihood import BATCH
from .._messages import listing
from .blame import blame
from .density import Density, Evaluation
from .points import from_params

Gradients = Callable[[np.ndarray], np.ndarray]
_ROUNDS = 120
_PARENTS = 12
_SHORTLIST = 16
_BOX = 2.0
"""Stan and NumPyro start each coordinate within that of zero."""
_MOST_E_FOLDS = 20.0
"""A prior whose middle half spans more than that says nothing of a parameter's scale."""
COST_OF_A_FAILURE = 1000.0


def key_numbers(key: jax.Array) -> list[int]:
    """The words of a random key, new style or old."""
    if not hasattr(key, "dtype") or jax.numpy.shape(key) not in ((), (2,)):
        raise TypeError(f"key is {key!r}. Give one random key, such as jax.random.key(0).")
    return np.asarray(jax.random.key_data(key)).tolist()


def distance_from_usable(density: Density, evaluation: Evaluation) -> np.ndarray:
    """Zero for a usable point. Else it counts the failed terms, then the excess variance."""
    failures = (~np.isfinite(x) for x in evaluation.factors.values())
    distance = COST_OF_A_FAILURE * sum(failures, np.zeros(len(evaluation.log_prior)))
    for core, summary in zip(density.likelihood.cores, evaluation.summaries):
        excess = summary.known_variance / (core.formula.max_variance or np.inf)
        distance = distance + COST_OF_A_FAILURE * summary.failures + np.log(np.maximum(excess, 1))
    unexplained = (distance == 0) & ~np.isfinite(evaluation.log_likelihood)
    return np.where(unexplained | ~np.isfinite(evaluation.log_prior), np.inf, distance)


def find_starts(
    density: Density, seed: list[int], chains: int, gradients: Gradients | None = None
) -> tuple[np.ndarray, int]:
    """Try candidates, and go on from the best by differential evolution until enough are usable.

    Returns the points and the number that were tried. A caller that has compiled the gradient
    already gives its own ``gradients``.
    """
    gradients = gradients or density.gradients
    random = np.random.default_rng(seed)
    points = np.zeros((0, density.prior.size), density.likelihood.dtype)
    distance = np.zeros(0)
    score = np.zeros(0)
    tried = 0
    rough = None
    for round_ in range(_ROUNDS):
        if round_ % 4:
            parents = points[: max(_PARENTS, np.sum(distance == 0))]
            new = _offspring(parents, _plausible_draws(density, BATCH, random), random)
        else:
            new = _candidates(density, max(2 * chains, BATCH), random)
        evaluation = density.evaluate(new)
        tried = tried + len(new)
        points = np.concatenate([points, new])
        distance = np.concatenate([distance, distance_from_usable(density, evaluation)])
        score = np.concatenate([score, evaluation.log_density])
        order = np.lexsort((-np.nan_to_num(score, nan=-np.inf), distance))
        # A distribution's sample method may give one point again and again.
        first = np.unique(points[order], axis=0, return_index=True)[1]
        best = order[np.sort(first)][: 4 * max(chains, BATCH)]
        points = points[best]
        distance = distance[best]
        score = score[best]
        if np.sum(distance == 0) >= chains:
            chosen = _far_apart(points[distance == 0][: max(2 * chains, _SHORTLIST)], chains)
            finite = np.isfinite(gradients(points[chosen])).all(axis=1)
            if finite.all():
                return points[chosen], tried
            distance[chosen[~finite]] = np.inf
            rough = points[chosen]
    if rough is not None:
        raise ValueError(f"No starting point has a finite gradient in {_rough(density, rough)}")
    raise ValueError(
        f"No starting point was found. At the best point tried, {blame(density, points[0])}"
    )


def _candidates(density: Density, count: int, random: np.random.Generator) -> np.ndarray:
    """That many each from the prior, from Stan's box of starts, and from smaller boxes."""
    draws = _plausible_draws(density, count, random)
    boxes = starts_in_boxes(count, density.prior.size, random)
    return np.concatenate([draws, boxes]).astype(draws.dtype)


def starts_in_boxes(count: int, size: int, random: np.random.Generator) -> np.ndarray:
    """That many from Stan's box, and as many from smaller ones.

    The draws of a vague prior are absurd. So is most of the box, where a model adds up many
    parameters or large covariates and takes the exponential of that.
    """
    radii = _BOX * np.append(np.ones(count), 10 ** random.uniform(-4, 0, count))
    return radii[:, None] * random.uniform(-1, 1, (2 * count, size))


def _plausible_draws(density: Density, count: int, random: np.random.Generator) -> np.ndarray:
    """Draws of the prior, but from the box in coordinates where those are of no use.

    A width of exp(-100) gives the values below it a vast density, which would win any contest.
    """
    draws = np.nan_to_num(density.prior_draws(count, random))
    with np.errstate(over="ignore", invalid="ignore"):
        spread = np.subtract(*np.quantile(draws, [0.75, 0.25], axis=0))
    is_vague = ~(spread < _MOST_E_FOLDS) & ~np.array(density.prior.is_unbounded)
    is_absurd = ~(spread < np.sqrt(np.finfo(draws.dtype).max))
    box = random.uniform(-_BOX, _BOX, draws.shape).astype(draws.dtype)
    return np.where(is_vague | is_absurd | (spread == 0), box, draws)


def _far_apart(points: np.ndarray, count: int) -> np.ndarray:
    """The first point, and then in turn the farthest from those chosen (Gonzalez, 1985).

    R-hat can show a second mode only if some chain starts on its slopes.
    """
    scaled = points / np.maximum(np.ptp(points, axis=0), np.finfo(points.dtype).tiny)
    chosen = [0]
    nearest = np.full(len(points), np.inf)
    for _ in range(count - 1):
        nearest = np.minimum(nearest, np.sum((scaled - scaled[chosen[-1]]) ** 2, axis=1))
        chosen.append(int(np.argmax(nearest)))
    return np.array(chosen)


def _rough(density: Density, points: np.ndarray) -> str:
    """The parameters whose gradient is not finite, and the remedy."""
    rough = ~np.isfinite(density.gradients(points)).all(axis=0)
    names = listing(name for name, place in density.prior.places.items() if rough[place].any())
    lowest = density.evaluate(points).log_density.min()
    if lowest < -1 / np.finfo(density.likelihood.dtype).eps:
        return (
            f"{names}, where the log density is {lowest:.2g} and overflows. Scale the data, or "
            "give initial values that fit them roughly."
        )
    return (
        f"{names}. Look for a sqrt, a log or a division at zero, and for one in the unused branch "
        "of a jnp.where, and give it a safe input."
    )


def given_starts(density: Density, initial: Any, chains: int) -> np.ndarray:
    """A point for each chain, from parameters or a batch of them."""
    prior = density.prior
    is_list = isinstance(initial, list) and jax.tree.structure(initial) != prior.structure.tree
    points = np.asarray(from_params(prior, stack(initial) if is_list else initial))
    points = points.reshape(-1, prior.size)
    if not len(points):
        raise ValueError("initial is an empty batch. Give at least one parameter set.")
    return points[np.arange(chains) * len(points) // chains]


def require_usable(density: Density, points: np.ndarray, gradients: Gradients) -> np.ndarray:
    evaluation = density.evaluate(points)
    for index in np.flatnonzero(~np.isfinite(evaluation.log_likelihood)):
        reason = blame(density, points[index])
        raise ValueError(f"Chain {index} cannot start from initial. There, {reason}")
    if not np.isfinite(gradients(points)).all():
        raise ValueError(f"At initial there is no finite gradient in {_rough(density, points)}")
    return points


def _offspring(parents: np.ndarray, fresh: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Steps of many lengths, along differences between parents and between prior draws."""
    base, plus, minus = parents[random.integers(len(parents), size=(3, len(fresh)))]
    reach = 10 ** random.uniform(-2, 0, (len(fresh), 1))
    steps = random.uniform(size=reach.shape) * (plus - minus) + reach * (fresh - fresh[::-1])
    return (base + steps).astype(parents.dtype)
