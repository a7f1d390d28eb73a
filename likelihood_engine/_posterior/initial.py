"""Starting points, found even when almost no draw from the prior is usable."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xarray as xr

from .._data.params import stack
from .._messages import listing
from .blame import blame
from .density import BATCH, Density, Evaluation
from .points import from_params, from_result

Gradients = Callable[[np.ndarray], np.ndarray]
_ROUNDS = 120
_PARENTS = 12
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
    density: Density, key: jax.Array, chains: int, gradients: Gradients | None = None
) -> tuple[np.ndarray, int]:
    """Draw from the prior, and breed from the best draws until enough are usable.

    Returns the points and the number that were tried. A sampler that has compiled the gradient
    already gives its own ``gradients``.
    """
    gradients = gradients or density.gradients
    random = np.random.default_rng(key_numbers(key))
    points = np.zeros((0, density.prior.size), density.likelihood.dtype)
    distance, score, rough = np.zeros(0), np.zeros(0), None
    from_prior = -(-2 * chains // BATCH)
    for round_ in range(from_prior + _ROUNDS):
        new = np.nan_to_num(density.prior_draws(BATCH, random))
        if round_ >= from_prior and round_ % 4:
            new = _offspring(points[: max(_PARENTS, np.sum(distance == 0))], new, random)
        evaluation = density.evaluate(new)
        points = np.concatenate([points, new])
        distance = np.concatenate([distance, distance_from_usable(density, evaluation)])
        score = np.concatenate([score, evaluation.log_density])
        best = np.lexsort((-np.nan_to_num(score, nan=-np.inf), distance))[: 4 * max(chains, BATCH)]
        points, distance, score = points[best], distance[best], score[best]
        if round_ + 1 >= from_prior and distance[chains - 1] == 0:
            finite = np.isfinite(gradients(points[:chains]))
            if finite.all():
                return points[:chains], (round_ + 1) * len(new)
            distance[:chains][~finite.all(axis=1)], rough = np.inf, points[:chains]
    if rough is not None:
        raise ValueError(f"No starting point has a finite gradient in {_rough(density, rough)}")
    raise ValueError(
        f"No starting point was found. At the best point tried, {blame(density, points[0])}"
    )


def _rough(density: Density, points: np.ndarray) -> str:
    """The parameters whose gradient is not finite, and the remedy."""
    rough = ~np.isfinite(density.gradients(points)).all(axis=0)
    names = [name for name, place in density.prior.places.items() if rough[place].any()]
    return (
        f"{listing(names)}. Look for sqrt, log or a division in the unused branch of a jnp.where, "
        "and give that branch a safe input."
    )


def given_starts(density: Density, initial: Any, chains: int) -> np.ndarray:
    """A point for each chain, from parameters, a batch of them or a result."""
    prior = density.prior
    if isinstance(initial, xr.DataTree):
        points = from_result(prior, initial)[:, ::-1]  # The last draw of the first chain leads.
    else:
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
