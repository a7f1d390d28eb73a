"""Runs of different models on the same data, side by side."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from .._inference import convergence
from .._inference.evidence import Evidence
from .._messages import fact_name, listing
from .._store.result import DataSet, data_sets_of
from ._loo import leave_one_out

_NOTABLE_SHARE = 0.1
"""A difference in the log of the priors' kept shares that is worth a word."""


class Run(NamedTuple):
    name: str
    result: xr.DataTree
    evidence: Evidence | None


def _evidence(attrs: Mapping[Any, Any]) -> Evidence | None:
    if "log_evidence" not in attrs:
        return None
    names = ("log_evidence", "log_evidence_error", "prior_share_kept", "prior_share_error")
    value, error, kept, kept_error = (float(attrs[name]) for name in names)
    return Evidence(value, error, kept, kept_error, likelihood_calls=0)


def _require_the_same_data(results: Mapping[str, xr.DataTree]) -> None:
    """Each run has checksums only of the columns that its model reads, so those in common count."""
    first: dict[str, tuple[str, Any]] = {}
    for run, result in results.items():
        if "data" not in result.attrs:
            raise ValueError(
                f"The result in {run} does not say which data it came from, nor does a checkpoint "
                "beside it. Restore that, or run the model again with an output folder."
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
    runs = [Run(name, result, _evidence(result.attrs)) for name, result in results.items()]
    scores = {run.name: _scores(run.result) for run in runs}
    known = {run.name: run.evidence for run in runs if run.evidence}
    forms = {
        tuple(data_set.settings["poisson"] for data_set in _in_order(run.result)) for run in runs
    }
    favoured = max(known, key=lambda name: known[name].log_evidence, default=None)
    totals = {name: float(x[0].sum()) for name, x in scores.items() if x is not None}
    best = scores[max(totals, key=totals.__getitem__)] if totals else None

    rows = [
        ["run", "log evidence", "log Bayes factor", "prior kept", "LOO score", "LOO difference"]
    ]
    order = {name: x.log_evidence for name, x in known.items()} or totals
    for name in sorted(scores, key=lambda name: -order.get(name, -np.inf)):
        cells = [name, *["-"] * 5]
        if favoured is not None and (own := known.get(name)):
            cells[1] = f"{own.log_evidence:.2f} +- {own.error:.2f}"
            factor, error = own.log_evidence - known[favoured].log_evidence, known[favoured].error
            if len(forms) == 1:
                spread = np.hypot(own.error, error)
                cells[2] = "0" if name == favoured else f"{factor:.2f} +- {spread:.2f}"
            cells[3] = _kept(own)
        if best is not None and (score := scores[name]) is not None:
            cells[4] = _total(score[0])
            cells[5] = "0" if score is best else _total(score[0] - best[0])
        rows.append(cells)
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    notes = _share_notes(known) + _run_notes(runs, scores)
    if len(forms) > 1:
        notes += [
            "There are no Bayes factors, because only some runs have the Poisson form. The others' "
            "evidence leaves out the number of events. Run all in one form."
        ]
    return "\n".join([*lines, *(f"WARNING: {note}" for note in notes)])


def _in_order(result: xr.DataTree) -> list[DataSet]:
    return sorted(data_sets_of(result), key=lambda data_set: data_set.name)


def _scores(result: xr.DataTree) -> np.ndarray | None:
    """Of the events of all its likelihoods."""
    scores = [
        x for data_set in _in_order(result) if (x := leave_one_out(result, data_set)) is not None
    ]
    return np.concatenate(scores, axis=1) if len(scores) == len(data_sets_of(result)) else None


def _kept(evidence: Evidence) -> str:
    return f"{100 * evidence.prior_share_kept:.3g}%"


def _total(by_event: np.ndarray) -> str:
    return f"{by_event.sum():.2f} +- {np.sqrt(len(by_event)) * by_event.std():.2f}"


def _share_notes(known: Mapping[str, Evidence]) -> list[str]:
    if len(known) < 2:
        return []
    ranked = sorted(known, key=lambda name: known[name].prior_share_kept)
    least, most = known[ranked[0]], known[ranked[-1]]
    gap = np.log(most.prior_share_kept / least.prior_share_kept)
    error = math.hypot(*(x.prior_share_error / x.prior_share_kept for x in (least, most)))
    if gap <= max(_NOTABLE_SHARE, 2.5 * error):
        return []
    return [
        f"The variance limit removed different shares of the priors. It kept "
        f"{_kept(least)} in {ranked[0]} and {_kept(most)} "
        f"in {ranked[-1]}. What it removed counts as zero likelihood. With each prior cut to what "
        f"was kept, their log Bayes factor would move by {gap:.2f} in favour of {ranked[0]}."
    ]


def _run_notes(runs: list[Run], scores: Mapping[str, np.ndarray | None]) -> list[str]:
    notes = []
    for name, result, evidence in runs:
        if evidence is None:
            command = f"likelihood-engine report {shlex.quote(name)} --config CONFIG.toml"
            remedy = f"This adds it, from the run's own config: {command}"
            remedy = remedy if "config" in result.attrs else 'Use le.evidence, or sampler="smc".'
            notes.append(f"{name} holds no evidence. {remedy}")
        notes += [
            f"{name}: {x}" for x in convergence.concerns(result, convergence.summarise(result))
        ]
        if (score := scores[name]) is None:
            notes += [f"{name} has too few draws in its log_likelihood for leave-one-out scores."]
        elif (heavy := score[1] > convergence.MOST_PARETO_K).any():
            names = [np.asarray(result["log_likelihood"][x.dimension]) for x in _in_order(result)]
            events = listing(np.concatenate(names)[heavy].tolist())
            notes += [
                f"{name}: the leave-one-out scores of {events} are unreliable (Pareto k above "
                f"{convergence.MOST_PARETO_K}). Refit without them."
            ]
    return notes
