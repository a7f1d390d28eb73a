"""Many integrals at many parameter sets, each with no more points than it needs.

A few pilot sets get all the points of a rule. They show how many of its first points give each
integral to within a tolerance, once the error that the sets have in common is taken out. That is a
control variate. The other sets get only so many, so the tails keep all their points and the smooth
bulk of a density costs little.
"""

from collections.abc import Callable

import numpy as np

from .._data.catalogue import LOG_REF_PRIOR
from .._data.tables import Columns
from .._likelihood import RUN, Populations, Table
from .._progress import progress_bar

PILOTS = 16
_FIRST_STRIDE = 8
_FAINTEST = 1e-8
"""The second is the share of a curve's peak below which its relative error does not matter."""
_MOST_SUMS = 2**21
"""Those of runs that the host holds at once."""


def midpoints(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def nested_midpoints(count: int) -> np.ndarray:
    """Those of a power of two, in an order in which each first half, quarter and so on is a rule.

    The points so far are mirrored in ever smaller cells, so each such rule is exact for a density
    that is straight within those.
    """
    places = np.array([count // 3])
    cell = count
    while cell > 1:
        places = np.concatenate([places, places ^ (cell - 1)])
        cell //= 2
    return midpoints(count)[places]


def log_integrals(
    populations: Populations, table: Columns, log_density: np.ndarray, tolerance: float
) -> np.ndarray:
    """``(sets, integrals)``, by importance sampling.

    Args:
        table: Columns that broadcast to ``(integrals, points)``. The points are a power of two.
        log_density: That of the points, likewise.
        tolerance: The relative error that fewer points may add.
    """
    arrays = np.broadcast_arrays(*table.values(), log_density)
    whole = dict(zip([*table, LOG_REF_PRIOR], arrays))
    integrals, points = arrays[0].shape
    runs = np.full(integrals, points // RUN)
    correction = np.zeros(integrals)
    if len(populations) > 2 * PILOTS:
        runs, correction = _fewest_runs(populations.spread(PILOTS), whole, tolerance)
    parts = -(-int(runs.sum()) * len(populations) // _MOST_SUMS)
    logs = []
    with progress_bar("the integrals", int(runs.sum()) * RUN, "points") as bar:
        for rows in np.array_split(np.arange(integrals), min(parts, integrals)):
            logs.append(_log_means(_log_sums(populations, whole, rows, runs[rows]), runs[rows]))
            bar.update(int(runs[rows].sum()) * RUN)
    return np.hstack(logs) + correction


def _log_sums(
    populations: Populations, table: Table, rows: np.ndarray, runs: np.ndarray
) -> np.ndarray:
    """``(sets, all the runs)``, for the first so many ``runs`` of each of some integrals."""
    integrals = np.repeat(rows, runs)
    starts = RUN * (np.arange(len(integrals)) - np.repeat(np.cumsum(runs) - runs, runs))

    def read(numbers: np.ndarray) -> Table:
        points = starts[numbers] + np.arange(RUN)[:, None]
        return {name: _entries(x, integrals[numbers], points) for name, x in table.items()}

    return populations.log_sums(read, len(integrals))


def _entries(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Most arrays are broadcast along an axis, and one index is far quicker than two."""
    if not values.strides[1]:
        return values[rows, 0]
    return values[rows, columns] if values.strides[0] else values[0].take(columns)


def _log_means(log_sums: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Over the points of each integral, which has that many of the runs."""
    firsts = np.cumsum(runs) - runs
    shifts = np.maximum(np.maximum.reduceat(log_sums, firsts, axis=1), np.finfo(float).min)
    with np.errstate(divide="ignore", invalid="ignore"):
        sums = np.exp(log_sums - np.repeat(shifts, runs, axis=1))
        return shifts + np.log(np.add.reduceat(sums, firsts, axis=1) / (RUN * runs))


def _fewest_runs(
    pilots: Populations, table: Table, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each integral, the runs that it needs, and what to add to the log of their mean."""
    integrals, points = table[LOG_REF_PRIOR].shape
    count = points // RUN
    runs = np.full(integrals, count)
    log_sums = _log_sums(pilots, table, np.arange(integrals), runs)
    finest = _log_means(log_sums, runs)
    by_integral = log_sums.reshape(len(pilots), integrals, count)
    correction = np.zeros(integrals)
    will_do = np.full(integrals, True)
    while count := count // 2:
        first_runs = by_integral[..., :count].reshape(len(pilots), -1)
        with np.errstate(invalid="ignore"):
            errors = finest - _log_means(first_runs, np.full(integrals, count))
            common = errors.mean(axis=0)
            # Where a pilot has no density this is NaN. An edge is near, so all the points stay.
            will_do &= np.abs(errors - common).max(axis=0) < tolerance
        runs[will_do] = count
        correction[will_do] = common[will_do]
    return runs, correction


def along_a_curve(
    log_values: Callable[[np.ndarray], np.ndarray], x: np.ndarray, tolerance: float
) -> np.ndarray:
    """``(sets, len(x))``, from a costly function of some places in the rising ``x``.

    The spacing is halved again and again. Once cubic interpolation has foretold a new point to
    within the tolerance for every set, the points on either side of it are only interpolated.
    """
    known = np.union1d(np.arange(0, len(x), _FIRST_STRIDE), len(x) - 1)
    first = log_values(known)
    logs = np.empty((len(first), len(x)))
    logs[:, known] = first
    is_smooth = np.full(len(x), False)
    stride = _FIRST_STRIDE
    while stride := stride // 2:
        new = np.arange(stride, len(x) - 1, 2 * stride)
        logs[:, new] = _cubic(x[known], logs[:, known], x[new])
        is_smooth[new] &= ~np.isnan(logs[:, new]).any(axis=0)
        if len(wanted := new[~is_smooth[new]]):
            guesses = logs[:, wanted]
            logs[:, wanted] = log_values(wanted)
            peaks = logs[:, known].max(axis=1, keepdims=True)
            with np.errstate(invalid="ignore", over="ignore"):
                guessed, exact = np.exp([guesses - peaks, logs[:, wanted] - peaks])
                is_foretold = np.abs(guessed - exact) <= tolerance * (exact + _FAINTEST)
            for place in wanted[is_foretold.all(axis=0)]:
                is_smooth[place - stride : place + stride] = True
        known = np.union1d(known, new)
    return logs


def _cubic(x: np.ndarray, logs: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Through the four nearest points. It is NaN beside an edge, where only some have density."""
    nearest = np.clip(np.searchsorted(x, wanted) - 2, 0, len(x) - 4)[:, None] + np.arange(4)
    nodes = x[nearest]
    powers = ((nodes - wanted[:, None]) / np.ptp(nodes, axis=1)[:, None])[..., None] ** np.arange(4)
    weights = np.linalg.inv(powers)[:, 0]
    values = logs[:, nearest]
    is_zero = values == -np.inf
    interpolated = np.sum(weights * np.where(is_zero, np.nan, values), axis=2)
    return np.where(is_zero.all(axis=2), -np.inf, interpolated)
