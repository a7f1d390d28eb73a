"""The numbers that a paper quotes, as JSON and as LaTeX macros."""

import json
import math
import os
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from .. import _distributed
from .._files import replacing
from .._inference.diagnostics import scalar_draws
from .._likelihood import Likelihood
from .._store.result import DataSet, data_sets_of
from ._draws import Drawn, as_result, was_sampled_here
from ._latex import distinct_letters, letters_of, rounded
from ._noise import by_data_set
from ._stored_curves import components_with_curves, stored_curves
from ._subpopulations import stored_subpopulations, with_any_subpopulations
from ._summary import evidence_error

FORMAT_VERSION = 1
_LEVELS = 0.05, 0.5, 0.95
_MOST_MEMBERSHIPS = 10_000
"""TeX has room for some hundred thousand macros. A larger table is left to the result."""


class _Number(NamedTuple):
    path: tuple[str, ...]
    """Its place in the JSON."""
    name: tuple[str, ...]
    """The parts of its macro's name."""
    entry: dict[str, Any]


def write_numbers(
    result: Drawn,
    path: str | os.PathLike[str],
    *,
    prefix: str = "pop",
    likelihood: Likelihood | Mapping[str, Likelihood] | None = None,
) -> None:
    """Write ``PATH.json`` and ``PATH.tex``: the parameters, the rates, the shares and the evidence.

    Args:
        prefix: Every macro begins with its letters, so that a paper can hold several runs.
        likelihood: The one that was sampled. Subpopulations need it, unless the result has them.
    """
    if not (letters := re.sub("^.", lambda first: first[0].lower(), letters_of(prefix))):
        raise ValueError(f"prefix is {prefix!r}. Give some letters, such as 'pop'.")
    result = as_result(result)
    if likelihood is not None and was_sampled_here(result):
        result = with_any_subpopulations(result, dict(by_data_set(likelihood, result)))
    numbers = list(_numbers_of(result))
    names = distinct_letters(number.name for number in numbers)
    tree: dict[str, Any] = {"format_version": FORMAT_VERSION, "interval": 0.9}
    lines = [f"% Medians and 90% intervals from likelihood-engine. Format {FORMAT_VERSION}."]
    for place, name, entry in numbers:
        table = tree
        for key in place[:-1]:
            table = table.setdefault(key, {})
        macros = _macros(entry)
        finite = {key: _null_unless_finite(value) for key, value in entry.items()}
        table[place[-1]] = finite | {"macro": f"{letters}Value{names[name]}"}
        # JSON's escapes keep any name within one line of plain characters.
        lines.append(f"% {json.dumps([*place, *filter(None, [entry.get('unit')])])}")
        for kind, text in macros.items():
            lines.append(rf"\newcommand{{\{letters}{kind}{names[name]}}}{{\ensuremath{{{text}}}}}")

    def write() -> None:
        stem = re.sub(r"\.(json|tex)$", "", os.fspath(path))
        for suffix, text in [("json", json.dumps(tree, indent=1)), ("tex", "\n".join(lines))]:
            with replacing(pathlib.Path(f"{stem}.{suffix}")) as draft:
                draft.write_text(text + "\n", encoding="ascii")

    _distributed.as_leader(write)


def _null_unless_finite(value: str | float) -> str | float | None:
    """JSON has no NaN."""
    return value if isinstance(value, str) or math.isfinite(value) else None


def _macros(entry: dict[str, Any]) -> dict[str, str]:
    """By the word that follows the prefix. None begins as another does, so no two names meet."""
    value: Any = entry.get("median", entry.get("value", entry.get("probability")))
    if not math.isfinite(value):
        return {"Value": r"\mathrm{unknown}"}
    if "probability" in entry:
        return {"Value": f"{value:.2f}"}
    if "error" in entry:
        error = entry["error"] if math.isfinite(entry["error"]) else 0.0
        return {"Value": rounded(value, error, error)[0]}
    texts = rounded(value, value - entry["low"], entry["high"] - value)
    return dict(zip(["Value", "Median", "Low", "High"], texts))


def _interval(draws: Any, unit: str | None = None) -> dict[str, Any]:
    low, median, high = np.quantile(np.asarray(draws, float), _LEVELS).tolist()
    return {"median": median, "low": low, "high": high} | ({"unit": unit} if unit else {})


def _numbers_of(result: xr.DataTree) -> Iterator[_Number]:
    variables = result["posterior"].data_vars
    for name, draws in scalar_draws(result).items():
        unit = variables[name].attrs.get("units") if name in variables else None
        yield _Number(("parameters", name), ("", name), _interval(draws, unit))
    if "log_evidence" in result.attrs:
        is_ours = was_sampled_here(result)
        error = evidence_error(result)[0] if is_ours else result.attrs.get("log_evidence_error")
        entry = {"value": float(result.attrs["log_evidence"]), "error": float(error or math.nan)}
        yield _Number(("log_evidence",), ("log evidence",), entry)
    yield from _rates(result)
    for data_set in data_sets_of(result) if was_sampled_here(result) else ():
        yield from _of_subpopulations(result, data_set)


def _rates(result: xr.DataTree) -> Iterator[_Number]:
    """The values of the curves that say where they are quoted."""
    for component in (None, *components_with_curves(result)):
        for name, curve in stored_curves(result, component=component).items():
            if curve.meaning and (x := curve.meaning.quoted_at) is not None:
                unit = re.search(r"\(([^()]*)\)$", curve.meaning.quantity)
                entry = _interval(curve.at(x), unit and unit[1]) | {curve.meaning.column: float(x)}
                place = ("component_rates", component) if component else ("rates",)
                yield _Number(
                    (*place, name), (name, "of" * bool(component), component or ""), entry
                )


def _of_subpopulations(result: xr.DataTree, data_set: DataSet) -> Iterator[_Number]:
    if not (stored := stored_subpopulations(result, data_set)):
        return
    lead = (data_set.name,) if data_set.is_joint else ()
    for kind, shares in stored.shares.data_vars.items() if stored.shares else ():
        for component, draws in shares.to_pandas().items():
            name = *lead, f"share of {kind}", str(component)
            yield _Number(("shares", *lead, str(component), str(kind)), name, _interval(draws))
    if stored.membership.size > _MOST_MEMBERSHIPS:
        return
    for event, row in stored.membership.iterrows():
        for component, probability in row.items():
            place = "membership", *lead, str(event), str(component)
            name = *lead, str(event), "in", str(component)
            yield _Number(place, name, {"probability": float(probability)})
