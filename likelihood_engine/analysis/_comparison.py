"""Runs side by side. Only those on the same data have a Bayes factor between them."""

import json
import math
import shlex
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from .._inference import diagnostics, noise
from .._messages import fact_name, listing
from .._store.result import DataSet, data_sets_of
from . import _summary as summary
from ._draws import was_sampled_here
from ._loo import event_names, leave_one_out

_WITH_ERRORS = "log evidence", "log Bayes factor", "LOO score", "LOO difference"
_COLUMNS = [*(x for name in _WITH_ERRORS for x in (name, f"{name} error")), "prior kept"]


def _difference(first: xr.DataTree, second: xr.DataTree) -> str | None:
    """In their data. Each has checksums only of the columns it reads, so those in common count."""
    if not all("data" in result.attrs for result in (first, second)):
        return "one of them does not say which data it came from"
    if "observed_data" in first and "observed_data" in second:
        others = second["observed_data"].data_vars
        for site, observed in first["observed_data"].data_vars.items():
            if site in others and not np.array_equal(np.ravel(observed), np.ravel(others[site])):
                return f"their observations of {site!r} differ"
    ours, theirs = (json.loads(result.attrs["data"]) for result in (first, second))
    for fact in (fact for fact in ours if theirs.get(fact, ours[fact]) != ours[fact]):
        return f"{fact_name(fact)} is {ours[fact]!r} in one and {theirs[fact]!r} in the other"
    return None


def _on_the_same_data(results: Mapping[str, xr.DataTree]) -> tuple[list[list[str]], list[str]]:
    """Groups of runs, and what sets each apart from the first."""
    groups: list[list[str]] = []
    reasons = []
    for name, result in results.items():
        differences = [
            next(filter(None, (_difference(results[other], result) for other in group)), None)
            for group in groups
        ]
        if None in differences:
            groups[differences.index(None)].append(name)
            continue
        if groups:
            reasons.append(
                f"{groups[0][0]} and {name} were run on different data, so there is no Bayes "
                f"factor between them: {differences[0]}."
            )
        groups.append([name])
    return groups, reasons


def compare(results: Mapping[str, xr.DataTree]) -> pd.DataFrame:
    """What the command prints: a row for each run, with its evidence and its leave-one-out score.

    Runs on the same data have the same number under ``data``, and come best first. Bayes factors
    and differences are against the best of those, and are NaN for a run that is alone. The errors
    are whole, with the noise of the samples. The ``attrs`` have the ``notes`` and the ``warnings``.
    """
    if not isinstance(results, Mapping) or isinstance(results, xr.DataTree) or not results:
        raise TypeError('Give the results by name, as in compare({"first": a, "second": b}).')
    for name, result in results.items():
        if not (isinstance(result, xr.DataTree) and was_sampled_here(result)):
            raise ValueError(
                f"{name!r} was not sampled here. Give what sample or io.read_result returned."
            )
    groups, notes = _on_the_same_data(results)
    tables = [_of_a_group({name: results[name] for name in group}) for group in groups]
    remarks = [table.attrs for table in tables]
    for number, table in enumerate(tables, 1):
        table.attrs = {}
        table.insert(0, "data", number)
    joined = pd.concat(tables).rename_axis("run")
    joined.attrs = {
        "notes": notes + [note for of_group in remarks for note in of_group["notes"]],
        "warnings": [warning for of_group in remarks for warning in of_group["warnings"]],
    }
    return joined


def _of_a_group(results: Mapping[str, xr.DataTree]) -> pd.DataFrame:
    scores = {name: _scores(result) for name, result in results.items()}
    known = {
        n: float(x.attrs["log_evidence"]) for n, x in results.items() if "log_evidence" in x.attrs
    }
    forms = {tuple(x.settings["poisson"] for x in _in_order(result)) for result in results.values()}
    favoured = max(known, key=known.__getitem__, default="")
    totals = {name: float(x[0].sum()) for name, x in scores.items() if x is not None}
    best = scores[max(totals, key=totals.__getitem__)] if totals else None
    names = sorted(results, key=lambda name: -(known or totals).get(name, -np.inf))
    table = pd.DataFrame(np.nan, names, _COLUMNS)
    notes = []

    def fill(name: str, column: str, value: float, error: float) -> None:
        table.loc[name, [column, f"{column} error"]] = value, error

    for name in names:
        result = results[name]
        if name in known:
            error, parts = summary.evidence_error(result)
            fill(name, "log evidence", known[name], error)
            notes.append(f"{name}: the log evidence's error is {parts}.")
            table.loc[name, "prior kept"] = result.attrs["prior_share_kept"]
        if name in known and len(forms) == 1 and len(results) > 1:
            error, parts = _error_between(result, results[favoured])
            fill(
                name, "log Bayes factor", known[name] - known[favoured], error * (name != favoured)
            )
            notes += [f"{name}: the log Bayes factor's error is {parts}."] * (name != favoured)
        if best is not None and (score := scores[name]) is not None:
            fill(name, "LOO score", *_total(score[0]))
            if score.shape == best.shape and len(results) > 1:
                fill(name, "LOO difference", *_total(score[0] - best[0]))
        notes += [f"{name}: {line}" for line in summary.noise_lines(result)]
    warnings = [x for name in results for x in _run_notes(name, results[name], scores[name])]
    if len(forms) > 1:
        warnings.append(
            "There are no Bayes factors, because only some runs have the Poisson form. The others' "
            "evidence leaves out the number of events. Run all in one form."
        )
    table.attrs = {"notes": notes, "warnings": warnings}
    return table


def cells_of(table: pd.DataFrame) -> list[list[str]]:
    """The titles and the rows of a comparison, as text."""

    def with_error(row: pd.Series, column: str) -> str:
        value = row[column]
        error = row[f"{column} error"]
        if np.isnan(value):
            return "-"
        return "0" if value == error == 0 else f"{value:.2f} +- {error:.2f}"

    has_groups = bool(table["data"].max() > 1)
    rows = [["run", *_WITH_ERRORS[:2], "prior kept", *_WITH_ERRORS[2:]] + ["data"] * has_groups]
    for name, row in table.iterrows():
        cells = [with_error(row, column) for column in _WITH_ERRORS]
        cells.insert(2, "-" if np.isnan(kept := row["prior kept"]) else f"{100 * kept:.3g}%")
        rows.append([str(name), *cells] + [f"{row['data']:.0f}"] * has_groups)
    return rows


def _error_between(first: xr.DataTree, second: xr.DataTree) -> tuple[float, str]:
    """Of their log Bayes factor, with a phrase that gives its parts."""
    of_samplers = math.hypot(*(x.attrs["log_evidence_error"] for x in (first, second)))
    of_samples = noise.between(first, second)
    error, parts = noise.error_parts(of_samplers, () if of_samples is None else of_samples)
    lacks_some = of_samples is None and any(map(diagnostics.has_noise, (first, second)))
    return error, parts + " alone, without the noise of the samples" * lacks_some


def _in_order(result: xr.DataTree) -> list[DataSet]:
    return sorted(data_sets_of(result), key=lambda data_set: data_set.name)


def _with_terms(result: xr.DataTree) -> list[str]:
    """Its likelihoods, and the observed sites of a NumPyro model."""
    return (
        sorted(map(str, result["log_likelihood"].data_vars)) if "log_likelihood" in result else []
    )


def _scores(result: xr.DataTree) -> np.ndarray | None:
    """Of the events of all its likelihoods."""
    scores = [leave_one_out(result, name) for name in _with_terms(result)]
    known = [x for x in scores if x is not None]
    return np.concatenate(known, axis=1) if known and len(known) == len(scores) else None


def _total(by_event: np.ndarray) -> tuple[float, float]:
    return by_event.sum(), np.sqrt(len(by_event)) * by_event.std()


def _run_notes(name: str, result: xr.DataTree, score: np.ndarray | None) -> list[str]:
    command = f"likelihood-engine report {shlex.quote(name)} --config CONFIG.toml"
    notes = []
    adding = "config" in result.attrs and f"This adds it, from the run's own config: {command}"
    if "log_evidence" not in result.attrs:
        remedy = adding or 'Use le.evidence, or sampler="smc".'
        notes.append(f"{name} holds no evidence. {remedy}")
    elif diagnostics.has_noise(result) and not noise.stored_error(result.attrs):
        remedy = adding or "Use analysis.monte_carlo_error."
        notes.append(
            f"{name} lacks its samples' noise, which as a rule is the larger error. {remedy}"
        )
    notes += [
        f"{name}: {x}" for x in diagnostics.concerns(result, diagnostics.summarise(result, True))
    ]
    if score is None:
        notes += [f"{name} has too few draws in its log_likelihood for leave-one-out scores."]
    elif (heavy := score[1] > diagnostics.MOST_PARETO_K).any():
        names = [np.asarray(event_names(result, x)) for x in _with_terms(result)]
        events = listing(np.concatenate(names)[heavy].tolist())
        notes += [
            f"{name}: the leave-one-out scores of {events} are unreliable (Pareto k above "
            f"{diagnostics.MOST_PARETO_K}). Refit without them, by `exclude` in a variant."
        ]
    return notes
