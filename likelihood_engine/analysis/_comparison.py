"""Runs of different models on the same data, side by side."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from .._inference import diagnostics, noise, summary
from .._messages import fact_name, listing
from .._store.result import DataSet, data_sets_of
from ._loo import event_names, leave_one_out


def _require_the_same_data(results: Mapping[str, xr.DataTree]) -> None:
    """Each run has checksums only of the columns that its model reads, so those in common count."""
    first: dict[str, tuple[str, Any]] = {}
    for run, result in results.items():
        if "data" not in result.attrs:
            raise ValueError(
                f"The result in {run} does not say which data it came from, nor does a checkpoint "
                "beside it. Restore that, or run the model again with an output folder."
            )
        observed = result["observed_data"].data_vars if "observed_data" in result else {}
        for site, values in observed.items():
            other, expected = first.setdefault(f"observed/{site}", (run, values.values))
            if not np.array_equal(np.ravel(values), np.ravel(expected)):
                raise ValueError(
                    f"{other} and {run} were run on different data: their observations of "
                    f"{site!r} differ. Run both on the same."
                )
        for fact, value in json.loads(result.attrs["data"]).items():
            other, expected = first.setdefault(fact, (run, value))
            if value != expected:
                raise ValueError(
                    f"{other} and {run} were run on different data: {fact_name(fact)} is "
                    f"{expected!r} in one and {value!r} in the other. Run both on the same files."
                )


def comparison(results: Mapping[str, xr.DataTree]) -> str:
    """A table of the runs in those folders, best first, and what to know before trusting it."""
    _require_the_same_data(results)
    scores = {name: _scores(result) for name, result in results.items()}
    known = {
        n: float(x.attrs["log_evidence"]) for n, x in results.items() if "log_evidence" in x.attrs
    }
    forms = {tuple(x.settings["poisson"] for x in _in_order(result)) for result in results.values()}
    favoured = max(known, key=known.__getitem__, default="")
    totals = {name: float(x[0].sum()) for name, x in scores.items() if x is not None}
    best = scores[max(totals, key=totals.__getitem__)] if totals else None

    rows = [
        ["run", "log evidence", "log Bayes factor", "prior kept", "LOO score", "LOO difference"]
    ]
    remarks = []
    for name in sorted(scores, key=lambda name: -(known or totals).get(name, -np.inf)):
        cells = [name, *["-"] * 5]
        result = results[name]
        if name in known:
            error, parts = summary.evidence_error(result)
            cells[1] = f"{known[name]:.2f} +- {error:.2f}"
            remarks += [f"{name}: the log evidence's error is {parts}."]
            if len(forms) == 1 and name == favoured:
                cells[2] = "0"
            elif len(forms) == 1:
                error, parts = _error_between(result, results[favoured])
                cells[2] = f"{known[name] - known[favoured]:.2f} +- {error:.2f}"
                remarks += [f"{name}: the log Bayes factor's error is {parts}."]
            cells[3] = f"{100 * result.attrs['prior_share_kept']:.3g}%"
        if best is not None and (score := scores[name]) is not None:
            cells[4] = _total(score[0])
            if score is best:
                cells[5] = "0"
            elif score.shape == best.shape:
                cells[5] = _total(score[0] - best[0])
        rows.append(cells)
        remarks += [f"{name}: {line}" for line in summary.noise_lines(result)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    notes = [note for name in results for note in _run_notes(name, results[name], scores[name])]
    if len(forms) > 1:
        notes += [
            "There are no Bayes factors, because only some runs have the Poisson form. The others' "
            "evidence leaves out the number of events. Run all in one form."
        ]
    return "\n".join([*lines, *remarks, *(f"WARNING: {note}" for note in notes)])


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


def _total(by_event: np.ndarray) -> str:
    return f"{by_event.sum():.2f} +- {np.sqrt(len(by_event)) * by_event.std():.2f}"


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
            f"{diagnostics.MOST_PARETO_K}). Refit without them."
        ]
    return notes
