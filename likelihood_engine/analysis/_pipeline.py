"""What needs the model after a run: the evidence, its noise, the curves and the report's checks.

They are stored in the result. ``report`` and ``compare`` then never have to run the Python file
that a result names, which in somebody else's folder would be somebody else's code.
"""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

import jax
import xarray as xr

from .._inference.diagnostics import ConvergenceWarning, has_noise
from .._inference.evidence import evidence
from .._inference.noise import stored_error, with_noise
from .._likelihood import Likelihood, core_of
from .._posterior import Posterior, likelihoods_of
from .._progress import in_progress
from .._store.result import DataSet, data_sets_of
from ._curve import Curve, Meaning
from ._curves import Derived, curves_from, derived_curves, population_of
from ._draws import NotApplicable
from ._noise import noises_of
from ._population import Population
from ._stored_checks import checks_of, with_checks
from ._stored_curves import with_curves
from ._subpopulations import with_subpopulations
from ._summary import share_lines

_CURVE_DRAWS = 500
_SLOW_CURVE_DRAWS = 100


class Added(NamedTuple):
    """After one stage. A caller that stores each loses no more than a stage to an interrupt."""

    result: xr.DataTree
    lines: list[str]
    """Sentences for the user."""


class Field(Protocol):
    """What one field of research, or a config, adds to the curves of the model's columns."""

    def curves(
        self, data_set: DataSet, likelihood: Likelihood, result: xr.DataTree, part: Population
    ) -> tuple[Mapping[str, Curve], list[str]]:
        """Further ones of the whole or of a component, and sentences about them."""

    def meaning(self, column: str) -> Meaning | None:
        """That of a column's density."""

    def derived(self, columns: Collection[str]) -> Mapping[str, Derived]:
        """Functions of one sample, whose densities are wanted."""

    def checked(self, columns: Collection[str]) -> Mapping[str, Derived]:
        """Further ones, which only the predictive check takes."""


def with_evidence(result: xr.DataTree, posterior: Posterior) -> Added:
    """By bridge sampling, unless the result has one."""
    if "log_evidence" in result.attrs:
        return Added(result, [])
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            bridged = evidence(posterior, result, key=jax.random.key(0))
    except ValueError as error:
        return Added(result, [f"There is no evidence. {error}"])
    doubts = [str(each.message) for each in caught if each.category is ConvergenceWarning]
    copy = result.copy()
    copy.attrs |= {
        "log_evidence": bridged.log_evidence,
        "log_evidence_error": bridged.error,
        "log_evidence_warnings": json.dumps(doubts),
        "prior_share_kept": bridged.prior_share_kept,
        "prior_share_error": bridged.prior_share_error,
    }
    return Added(copy, [])


def with_monte_carlo_error(result: xr.DataTree, posterior: Posterior) -> Added:
    if stored_error(result.attrs) or not has_noise(result):
        return Added(result, [])
    try:
        noises = noises_of(posterior.likelihood, result)
    except NotApplicable as error:
        return Added(result, [str(error)])
    return Added(with_noise(result, noises), [])


def curves_and_checks(result: xr.DataTree, posterior: Posterior, field: Field) -> Iterator[Added]:
    """Each likelihood's curves, then any subpopulations, and then its checks."""
    for data_set in data_sets_of(result):
        likelihood = likelihoods_of(posterior)[data_set.name]
        columns = core_of(likelihood).columns
        notes: list[str] = []
        derived = dict(field.derived(columns))
        population = None
        try:
            population = population_of(likelihood, result, _CURVE_DRAWS)
            population.thin(_SLOW_CURVE_DRAWS)
            added = _with_its_curves(result, data_set, likelihood, population, field)
            result = added.result
            for name, function in list(derived.items()):
                try:
                    parts = derived_curves(population, name, function)
                except NotApplicable as error:
                    notes.append(str(error))
                    del derived[name]
                    continue
                for component, curve in parts.items():
                    result = with_curves(result, {data_set.curve(name): curve}, component=component)
            yield Added(result, added.lines)
        except NotApplicable as error:
            notes.append(str(error))
            population = None
        if core_of(likelihood).components():
            result = with_subpopulations(result, data_set, likelihood, population)
            yield Added(result, list(map(data_set.about, share_lines(result, data_set))))
        draws = len(population.sets.reals) if population else _SLOW_CURVE_DRAWS
        checks = checks_of(likelihood, result, notes, draws, {**derived, **field.checked(columns)})
        result = with_checks(result, data_set, checks)
        yield Added(result, [data_set.about(note) for note in dict.fromkeys(checks.notes)])


def _with_its_curves(
    result: xr.DataTree,
    data_set: DataSet,
    likelihood: Likelihood,
    population: Population,
    field: Field,
) -> Added:
    lines = []
    for component in in_progress("the curves", [None, *population.components]):
        part = population.part(component)
        of_columns = {n: x.meant(field.meaning(n)) for n, x in curves_from(part).items()}
        further, sentences = field.curves(data_set, likelihood, result, part)
        named = {data_set.curve(name): x for name, x in {**further, **of_columns}.items()}
        result = with_curves(result, named, component=component)
        lines += [f"Of the component {component!r}: {x}" if component else x for x in sentences]
    return Added(result, list(map(data_set.about, lines)))
