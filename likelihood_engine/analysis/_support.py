"""Where in one column a population lies, and bins that cover that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ._quadrature import midpoints

BINS = 256
_BEYOND = 240
"""The points tried on each side of the samples."""
_NEGLIGIBLE = 1e-5
_FAR = 2
_CROWD = 16


class Side(NamedTuple):
    """One end of a column's samples."""

    end: float
    limit: float
    """Further out, if a density goes on and then dies out."""
    lacks_a_bound: bool
    """Whether the samples end sharply, as spins do at 1, while a density goes far beyond."""


def sides_of(values: np.ndarray, log_densities: Callable[[np.ndarray], np.ndarray]) -> list[Side]:
    low = float(values.min())
    high = float(values.max())
    reach = (high - low) * np.geomspace(1e3, 1e-4, _BEYOND)
    x = np.concatenate([low - reach, np.linspace(low, high, 224), high + reach[::-1]])
    logs = np.nan_to_num(log_densities(x), nan=-np.inf, neginf=-np.inf) + np.log(np.gradient(x))
    inside = logsumexp(logs[:, _BEYOND:-_BEYOND], axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        shares = np.where(inside > -np.inf, np.exp(logs - inside), 0).max(axis=0)

    def side(end: float, sign: int, inwards: np.ndarray) -> Side:
        with np.errstate(over="ignore"):
            matters = np.cumsum(inwards[:_BEYOND]) > _NEGLIGIBLE
        dies_out = matters.any() and not matters[_BEYOND // 8]
        limit = end + sign * reach[np.argmax(matters) - 1] if dies_out else end
        goes_far = matters[reach > _FAR * (high - low)].any()
        return Side(end, limit, bool(goes_far and _ends_sharply(np.abs(values - end))))

    return [side(low, -1, shares), side(high, 1, shares[::-1])]


def limits_of(sides: list[Side], held: list[bool]) -> tuple[float, float]:
    low, high = (x.end if is_held else x.limit for x, is_held in zip(sides, held))
    return low, high


def _ends_sharply(distances: np.ndarray) -> bool:
    """At an even density, eight times the samples reach eight times as far. In a tail, less."""
    near = max(len(distances) // 500, _CROWD)
    distances = np.sort(distances)
    return len(distances) > 8 * near and distances[8 * near] > 4 * distances[near]


def first_edges(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Bins that are half even, and half where the samples are."""
    within = np.quantile(np.clip(values[:: -(-len(values) // 10**5)], low, high), midpoints(BINS))
    x = np.union1d(np.linspace(low, high, BINS), within)
    return equal_shares(x, [np.diff(x), np.histogram(within, x)[0]], [1, 1])


def equal_shares(
    x: np.ndarray, measures: Sequence[np.ndarray], weights: Sequence[float]
) -> np.ndarray:
    """The edges of bins with equal shares of a blend of measures on the intervals of ``x``."""
    blend = sum(w * measure / (measure.sum() or 1) for w, measure in zip(weights, measures))
    running = np.concatenate([[0], np.cumsum(blend)])
    return np.interp(np.linspace(0, running[-1], BINS + 1), running, x)
