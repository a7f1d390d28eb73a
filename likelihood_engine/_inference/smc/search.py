"""A search for modes that the tempering has missed, as far as cheap calls allow.

A narrow mode holds almost none of a tempered target until the very end, so no walker finds it. But
a point anywhere on its slopes can climb to it. Many draws of the prior climb by an evolution
strategy (Rechenberg, 1973), and after every few steps the less promising half is dropped.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..fitting import fit
from ..mixture import Mixture, clipped, log_mean_exp
from .calls import Calls
from .lessons import Lessons
from .particles import Particles, are_parted

_MOST_STARTS, _FINALISTS = 2**18, 2**10
_BUDGET = 2**35
"""In the units of ``Density.cost``, where it is about a second."""
_CALLS_FOR_A_START = 7
_STEPS, _LAST_STEPS, _FIRST_STEP = 3, 40, 0.1
_MOST_RACES, _MOST_MODES, _MOST_DUDS = 3, 16, 2
_STANDS_OUT = 3.0
_NEGLIGIBLE = 1e-3
"""A share of the known mass."""
_SETTLING_ROUNDS, _SETTLING_DRAWS = 12, 512


class Climbers(NamedTuple):
    x: np.ndarray
    log_density: np.ndarray
    step: np.ndarray
    """In widths of the prior."""


class Found(NamedTuple):
    anchor: Mixture
    lessons: list[Lessons]
    """Of each new mode. The weights add up to its mass, over that of those known before."""
    is_complete: bool


def affordable_starts(cost: float) -> int:
    """For calls of that cost. It is zero if they would be too few to be worth following."""
    starts = _BUDGET / _CALLS_FOR_A_START / cost
    return min(_MOST_STARTS, 2 ** int(np.log2(starts))) if starts >= 4 * _FINALISTS else 0


def search(
    starts: np.ndarray, known: Particles, anchor: Mixture, calls: Calls, random: np.random.Generator
) -> Found:
    """``known`` are draws of the known modes, and ``anchor`` is a mixture that covers them."""
    # If it fits them badly their mass comes out low, and no new mode is passed over for that.
    x = anchor.draw(4 * _FINALISTS, random)
    log_mass = max(log_mean_exp(calls.searching(x) - anchor.log_density(x)), -1e300)
    widths = np.subtract(*np.quantile(starts[:_FINALISTS], [0.84, 0.16], axis=0)) / 2
    first = Climbers(starts, calls.searching(starts), np.full(len(starts), _FIRST_STEP))
    met, lessons, modes = (known.x, known.log_density), list[Lessons](), 0
    # A high mode takes all the finalists, so once it is known the race is run again.
    for _ in range(_MOST_RACES):
        (x, log_density, step), before, duds = _race(first, widths, anchor, calls, random), modes, 0
        while duds < _MOST_DUDS:
            best = np.argmax(excess := log_density - anchor.log_density(x))
            if not excess[best] > log_mass + _STANDS_OUT:
                break
            top = x[[best]], log_density[[best]]
            mode = Mixture(np.ones(1), top[0], np.diag(3 * step[best] * widths)[None])
            mode, own = _settle(mode, anchor, log_mass, calls, random)
            # Those that have climbed the same mode have nothing more to show.
            log_density[mode.log_density(x) > anchor.log_density(x)] = log_density[best] = -np.inf
            has_mass = own.weights.sum() > _NEGLIGIBLE
            # A part of a known mode, such as a funnel's neck, is kept but calls for no more search.
            is_new = bool(has_mass and are_parted(top, met, widths, calls.searching)[0])
            if is_new and modes == _MOST_MODES:
                return Found(anchor, lessons, False)
            if has_mass:
                anchor, lessons = (
                    anchor.blended(mode, 1 / (1 + len(anchor.weights))),
                    [*lessons, own],
                )
                log_mass += np.log1p(own.weights.sum())
                met = np.concatenate([met[0], top[0]]), np.append(met[1], top[1])
            modes, duds = modes + is_new, duds + (not is_new)
        if modes == before:
            break
    return Found(anchor, lessons, True)


def _race(
    climbers: Climbers,
    widths: np.ndarray,
    anchor: Mixture,
    calls: Calls,
    random: np.random.Generator,
) -> Climbers:
    """The finalists, which stand highest above the known modes' mixture."""
    while len(climbers.x) > _FINALISTS:
        x, log_density, _ = climbers = _climb(climbers, widths, _STEPS, calls, random)
        better = np.argpartition(anchor.log_density(x) - log_density, len(x) // 2)[: len(x) // 2]
        climbers = Climbers(*(array[better] for array in climbers))
    return _climb(climbers, widths, _LAST_STEPS, calls, random)


def _climb(
    climbers: Climbers, widths: np.ndarray, steps: int, calls: Calls, random: np.random.Generator
) -> Climbers:
    x, log_density, step = climbers
    for _ in range(steps):
        tried = x + step[:, None] * widths * random.standard_normal(x.shape, np.float32)
        found = calls.searching(tried)
        is_better = found > log_density
        x, log_density = np.where(is_better[:, None], tried, x), np.maximum(found, log_density)
        step = step * np.where(is_better, 1.5, 0.8)
    return Climbers(x, log_density, step)


def _settle(
    mode: Mixture, anchor: Mixture, log_mass: float, calls: Calls, random: np.random.Generator
) -> tuple[Mixture, Lessons]:
    """Fit a component to the part of the posterior that it has more of than the anchor."""
    count = _SETTLING_DRAWS * (1 + mode.size // 16)
    for _ in range(_SETTLING_ROUNDS):
        x = mode.draw(count, random)
        log_density = calls.searching(x)
        log_weights = log_density - np.logaddexp(mode.log_density(x), anchor.log_density(x))
        if not (log_weights > -np.inf).any():
            mode = mode.widened(0.3)
            continue
        mode = fit(x, softmax(clipped(log_weights, count // 8)), count / 8, most=1).widened(1.1)
    weights = np.exp(np.minimum(clipped(log_weights, 8) - log_mass, 300)) / count
    return mode, Lessons(x, log_density, weights)
