"""Whether a population reaches where the injections were never made.

Its sources there are missing from the selection term, which is then too small. To estimate by how
much, the outermost found injections of each column are moved out beyond their end, as if the
sensitivity went on as it is. Where it is already fading, as at high redshift, nothing is missing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from .._data.catalogue import Name
from .._data.params import Flat
from .._data.tables import describe
from .._engine import Weigher
from .anywhere import log_densities, spread_samples
from .core import Core

MOST_AT_STAKE = 0.1
"""In the log likelihood, on average over the draws. It moves a Bayes factor by a tenth."""
_MOST_READ = 2**20
_IN_A_SLAB, _FEWEST_IN_A_SLAB = 128, 16
"""The outermost injections, whose weights give the sensitivity to about a fifth."""
_CHANCE_GAP = 8
"""The last injection falls that many of their spacings short of their end once in 3,000 times."""
_FADING = 1 / 3
"""The sensitivity is taken to fade if it falls below that share from one slab to the next."""
_PLACES, _FARTHEST = 16, 10.0
"""Each injection is moved to so many places, out to that many times the column's range."""
_GOLDEN = (5**0.5 - 1) / 2


class Shortfall(NamedTuple):
    """At one end of one column."""

    column: str
    end: float
    is_upper: bool
    log_likelihood: float
    """About how much too high it is, on average over the parameter sets."""

    def __str__(self) -> str:
        return (
            f"The population reaches {'above' if self.is_upper else 'below'} {self.end:.3g} in "
            f"{describe(self.column)}, where the injections end though sources are still detected. "
            f"So the selection term is too small, and the log likelihood about "
            f"{self.log_likelihood:.2g} too high."
        )

    @property
    def remedy(self) -> str:
        return f"End the model or its prior at {self.end:.3g}, or use injections that go further."


def shortfalls(core: Core, sets: Flat, log_selection: np.ndarray) -> list[Shortfall]:
    """Those that matter at some parameter sets, whose selection terms are given."""
    if (found := core.catalogue.injections) is None or not len(log_selection):
        return []
    at_stake = []
    for column, end, is_upper, width, log_missing in _missing(core, sets):
        if core.formula.poisson:
            errors = found.time * np.exp(log_missing)
        else:
            errors = core.formula.events * np.logaddexp(0, log_missing - log_selection)
        shortfall = Shortfall(column, end, is_upper, float(errors.mean()))
        if shortfall.log_likelihood > MOST_AT_STAKE and not _is_a_bound(core, shortfall, width):
            at_stake.append(shortfall)
    return at_stake


def _missing(core: Core, sets: Flat) -> Iterator[tuple[str, float, bool, float, np.ndarray]]:
    """Each sharp end, its outermost slab's width, and the log of the selection term beyond it."""
    (events, _), (traced, groups, *_) = core.catalogue.groups, core.host.plan.tasks[-1]
    weigher = core.weigher(-1)
    table = spread_samples(groups, _MOST_READ)
    read = len(next(iter(table.values())))
    if (count := min(_IN_A_SLAB, read // 8)) < _FEWEST_IN_A_SLAB:
        return
    log_share = np.log(groups.source.starts[-1] / read / groups.normalisers[0])
    for name in traced.used_columns:
        values = table[name]
        if values.ndim > 1 or values.dtype.kind != "f" or name in events.data:
            continue
        for sign in (1, -1):
            end = float(np.max(sign * values))
            depths = end - sign * values
            width = np.partition(depths, count)[count]
            if not width:
                continue
            edges = end + np.geomspace(
                _CHANCE_GAP * width / count, _FARTHEST * np.ptp(values), _PLACES + 1
            )
            outer, inner = (
                _moved(weigher, sets, table, name, sign * edges, rows, count) - np.log(width)
                for rows in (depths < width, (depths >= width) & (depths < 2 * width))
            )
            if logsumexp(outer) > logsumexp(inner) + np.log(_FADING):
                yield name, sign * end, sign > 0, width, outer + log_share


def _is_a_bound(core: Core, shortfall: Shortfall, width: float) -> bool:
    """Where the events' samples end too, as spins do at 1, the column itself ends."""
    samples = spread_samples(core.catalogue.groups[0], _MOST_READ // 16).get(shortfall.column)
    if samples is None:
        return False
    return abs((samples.max() if shortfall.is_upper else samples.min()) - shortfall.end) < width


def _moved(
    weigher: Weigher,
    sets: Flat,
    table: dict[Name, np.ndarray],
    column: str,
    edges: np.ndarray,
    is_chosen: np.ndarray,
    most: int,
) -> np.ndarray:
    """The log sum of some injections' weights, each integrated in that column over those bins."""
    if not len(every := np.flatnonzero(is_chosen)):
        return np.full(len(sets.reals), -np.inf)
    rows = every[:: -(-len(every) // most)]
    # Each injection has its own place in a bin, so that together they find a hard edge in it.
    within = (np.arange(len(rows))[:, None] * _GOLDEN) % 1
    moved = {name: values[rows].repeat(_PLACES, axis=0) for name, values in table.items()}
    moved[column] = (edges[:-1] + within * np.diff(edges)).ravel()
    widths = np.tile(np.abs(np.diff(edges)), len(rows)) * len(every) / len(rows)
    return logsumexp(log_densities(weigher, sets, moved) + np.log(widths), axis=1)
