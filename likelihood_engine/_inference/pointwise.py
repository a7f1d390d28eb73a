"""The groups of a result that have a number for each draw and event. They can take gigabytes."""

import math
from collections.abc import Iterator
from hashlib import sha256
from typing import NamedTuple

import numpy as np
import xarray as xr

from .._likelihood import pointwise
from .._messages import stored_name
from .._posterior import Density, Evaluation
from .._progress import progress_bar
from .._store.result import PENDING, Piece, data_sets_in
from .axes import Axes
from .observed import of_site, unmasked

DRAW_DIMS = ("chain", "draw")
_MOST_TERMS = 250_000_000
"""Those that a result holds, which are 2 GB. Beyond that only some draws have them."""
_TERMS = "log_likelihood"
_INFLUENCES = "event_influence"


class Batch(NamedTuple):
    """Some distinct points, each of which stands for one draw or more."""

    evaluation: Evaluation
    draws: np.ndarray
    """Their numbers, among all the iterations laid end to end."""
    rows: np.ndarray
    """The row of the evaluation for each of those."""


def at_draws(density: Density, positions: np.ndarray, with_terms: bool) -> Iterator[Batch]:
    points = np.ascontiguousarray(positions).reshape(-1, density.prior.size)
    # Hashes are compared far sooner than rows of very many numbers.
    places: dict[bytes, int] = {}
    firsts = np.array([places.setdefault(sha256(x.data).digest(), n) for n, x in enumerate(points)])
    distinct, repeats = np.unique(firsts, return_inverse=True)
    if len(distinct) < len(points):
        points = points[distinct]
    done = 0
    with progress_bar("the result", len(points), "draws") as bar:
        for evaluation in density.evaluations(points, "all" if with_terms else "few"):
            count = len(evaluation.log_prior)
            draws = np.flatnonzero((repeats >= done) & (repeats < done + count))
            yield Batch(evaluation, draws, repeats[draws] - done)
            done += count
            bar.update(count)


class Pointwise:
    """For the draws at ``(draws, chains, size)`` positions. Variables are known by their paths."""

    def __init__(self, density: Density, axes: Axes, positions: np.ndarray) -> None:
        self._density = density
        self._axes = axes
        product = density.likelihood
        self._data_sets = list(zip(data_sets_in(product.settings()), product.cores))
        self._sites = {stored_name(n): n for n, x in axes.observed.items() if x.is_kept.any()}
        draws, self._chains = positions.shape[:2]
        count = sum(core.formula.events for core in product.cores)
        count += sum(x.is_kept.size for x in axes.observed.values() if not x.has_a_row_for_each)
        self.stride = -(-draws // max(_MOST_TERMS // (self._chains * count or 1), 1))
        self._draws = np.arange(draws)[:: self.stride]
        self.positions = positions[:: self.stride]
        self.size = count * self._chains * len(self._draws)

    def of(self, evaluation: Evaluation) -> dict[str, np.ndarray]:
        """Each variable's rows at some points, which were evaluated with their terms."""
        arrays = {}
        for (data_set, _), d in zip(self._data_sets, evaluation.diagnostics):
            arrays[f"{_TERMS}/{data_set.name}"] = pointwise(d)
            if d.event_term is not None:
                arrays[f"{_INFLUENCES}/{data_set.name}"] = d.event_influence
        for name, site in self._axes.observed.items():
            of_rows = arrays.pop(path := f"{_TERMS}/{stored_name(name)}", None)
            if site.is_kept.any():
                terms = of_rows if site.has_a_row_for_each else site.terms(evaluation.values)
                arrays[path] = unmasked(site, np.asarray(terms), 1)
        return arrays

    def groups(self, arrays: dict[str, np.ndarray], are_pending: bool) -> dict[str, xr.Dataset]:
        """From ``(chains, draws, ...)`` arrays."""
        variables: dict[str, dict[str, xr.DataArray]] = {_TERMS: {}, _INFLUENCES: {}}
        for path, array in arrays.items():
            group, _, name = path.partition("/")
            if group == _TERMS and name in self._sites:
                variable = of_site(self._sites[name], array, DRAW_DIMS, self._axes)
            else:
                data_set, core = next(x for x in self._data_sets if x[0].name == name)
                names = {data_set.dimension: list(core.names)}
                variable = xr.DataArray(array, names, (*DRAW_DIMS, data_set.dimension))
            variable.encoding = {PENDING: True} if are_pending else {}
            variables[group][name] = variable
        coords = {"chain": np.arange(self._chains), "draw": self._draws}
        attrs = {"thinned_by": self.stride}
        return {group: xr.Dataset(named, coords, attrs) for group, named in variables.items()}

    def pending(self) -> tuple[dict[str, xr.Dataset], Iterator[Piece]]:
        """Groups that have only their shapes, and the pieces, which are computed when asked for."""
        example = self.of(self._density.evaluate(self.positions[0, :1], "all"))
        leading = self._chains, len(self._draws)
        blanks = {
            path: np.broadcast_to(x.dtype.type(math.nan), (*leading, *x.shape[1:]))
            for path, x in example.items()
        }
        return self.groups(blanks, are_pending=True), self._pieces()

    def _pieces(self) -> Iterator[Piece]:
        for evaluation, draws, rows in at_draws(self._density, self.positions, with_terms=True):
            for path, array in self.of(evaluation).items():
                for draw, row in zip(draws.tolist(), rows):
                    yield Piece(path, (draw % self._chains, draw // self._chains), array[row])
