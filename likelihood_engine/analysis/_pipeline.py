"""What needs the model after a run: the evidence, its noise, the curves and the report's checks.

They are stored in the result. ``report`` and ``compare`` then never have to run the Python file
that a result names, which in somebody else's folder would be somebody else's code.
"""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import xarray as xr
from tqdm.auto import tqdm

from .. import _distributed
from .._inference.diagnostics import ConvergenceWarning, has_noise
from .._inference.evidence import evidence
from .._inference.noise import stored_error, with_noise
from .._likelihood import Likelihood
from .._posterior import Posterior, likelihoods_of
from .._store.result import DataSet, data_sets_of
from ._curves import Curve, Derived, curves_from, derived_curve, marginals_of, with_curves
from ._draws import NotApplicable
from ._marginals import Marginals
from ._noise import noises_of
from ._stored_checks import checks_of, with_checks

_CURVE_DRAWS, _SLOW_CURVE_DRAWS = 500, 100


class Added(NamedTuple):
    """After one stage. A caller that stores each loses no more than a stage to an interrupt."""

    result: xr.DataTree
    lines: list[str]
    """Sentences for the user."""


class FurtherCurves(NamedTuple):
    """What one field of research adds to the curves of the model's columns."""

    curves: Mapping[str, Curve]
    labels: Mapping[str, tuple[str, str]]
    derived: Mapping[str, Derived]
    """Functions of one sample, whose densities are wanted."""
    lines: list[str]


Further = Callable[[DataSet, Likelihood, Marginals], FurtherCurves]


def with_evidence(result: xr.DataTree, posterior: Posterior) -> Added:
    """By bridge sampling, unless the result has one."""
    if "log_evidence" in result.attrs:
        return Added(result, [])
    try:
        with _bar("the evidence", 1) as bar:
            with warnings.catch_warnings(record=True, action="always") as caught:
                bridged = evidence(posterior, result, key=jax.random.key(0))
            bar.update()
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
        with _bar("the Monte Carlo error", 1) as bar:
            noises = noises_of(posterior.likelihood, result)
            bar.update()
    except NotApplicable as error:
        return Added(result, [str(error)])
    return Added(with_noise(result, noises), [])


def curves_and_checks(
    result: xr.DataTree, posterior: Posterior, further: Further
) -> Iterator[Added]:
    """Each likelihood's curves, and then its checks."""
    for data_set in data_sets_of(result):
        likelihood = likelihoods_of(posterior)[data_set.name]
        notes: list[str] = []
        draws = _SLOW_CURVE_DRAWS
        try:
            added, draws = _with_its_curves(result, data_set, likelihood, further, notes)
            result = added.result
            yield added
        except NotApplicable as error:
            notes.append(str(error))
        with _bar("the checks", 1) as bar:
            checks = checks_of(likelihood, result, notes, draws)
            bar.update()
        result = with_checks(result, data_set, checks)
        yield Added(result, [data_set.about(note) for note in dict.fromkeys(checks.notes)])


def _with_its_curves(
    result: xr.DataTree,
    data_set: DataSet,
    likelihood: Likelihood,
    further: Further,
    notes: list[str],
) -> tuple[Added, int]:
    """Also the number of draws that they have. A curve that is left out adds to the ``notes``."""
    with _bar("the curves", 3) as bar:
        marginals = marginals_of(likelihood, result, _CURVE_DRAWS, None)
        marginals.thin(_SLOW_CURVE_DRAWS)
        bar.update()
        of_columns = curves_from(marginals)
        bar.update()
        more = further(data_set, likelihood, marginals)
        curves = {**more.curves, **of_columns}
        bar.total += len(more.derived)
        bar.update()
        for name, function in more.derived.items():
            try:
                curves[name] = derived_curve(marginals, name, function)
            except NotApplicable as error:
                notes.append(str(error))
            bar.update()
    named = {data_set.curve(name): curve for name, curve in curves.items()}
    labels = {data_set.curve(name): pair for name, pair in more.labels.items()}
    lines = list(map(data_set.about, more.lines))
    return Added(with_curves(result, named, labels), lines), len(marginals.populations)


def _bar(label: str, parts: int) -> tqdm:
    return tqdm(
        desc=label, total=parts, unit=" parts", leave=False, disable=not _distributed.is_leader()
    )
