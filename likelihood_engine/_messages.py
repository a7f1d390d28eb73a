"""Pieces of error messages that every layer words the same way."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def choices(name: object, valid: Iterable[object]) -> str:
    """A sentence with the valid names, led by the one nearest to ``name``."""
    valid = [str(choice) for choice in valid]
    nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The choices are {listing(valid, 30)}."


def values_of(named: Mapping[str, Any]) -> str:
    shown = (np.array2string(np.asarray(x), precision=5, threshold=6) for x in named.values())
    return ", ".join(f"{name} = {text}" for name, text in zip(named, shown))


def is_unnamed(column: str) -> bool:
    """Whether it is one of a NumPyro model's arrays, which are known by a hash and a shape."""
    return bool(re.fullmatch(r"[0-9a-f]{12} \([\d, ]*\)", column))


def column_name(column: str) -> str:
    return "an array of the model's data" if is_unnamed(column) else f"column {column!r}"


def stored_name(name: str) -> str:
    """What a result calls a variable. To xarray and in its files, a slash would begin a group."""
    return name.replace("/", ".")


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


_FACTS = {
    "seed": "the seed",
    "sampled": "the sampled parameters",
    "has_initial": "whether initial is given",
    "seeks_edges": "whether hard_edges is left out",
    "has_output": "whether there is an output",
    "has_selection": "whether there is a selection",
    "data/sets": "the events' data sets",
    "data/events": "the number of events",
    "data/names": "the events' names",
    "data/counts": "the events' sample counts",
    "data/weighted": "the events' being weighted",
    "data/exact": "the events' being exact",
    "data/injections": "the number of injections",
    "data/total_and_time": "the injections' total and time",
    "log_selection": "the model or the selection",
    "unlimited": "the model or the event_term",
    "variance": "the selection's variance",
    "functions": "the selection or the event_term",
    "array": "the sample array",
    **{x: f"the {x}" for x in ("factors", "parameters", "precision", "prior", "mesh")},
    **{x: f"the {x}" for x in ("model", "selection", "event_term")},
}


def fact_name(key: str) -> str:
    """What a message calls one of the things that identify a run. A setting keeps its key."""
    match key.split("/", 1):
        case "likelihoods", rest:
            name, own = rest.split("/", 1)
            return f"{fact_name(own)} in {name!r}"
        case "checksum", rest:
            table, part = rest.split("/", 1)
            return f"the checksum of {fact_name(part)} of the {table}"
        case "column", name:
            return column_name(name)
        case "factor", name:
            return f"the factor {name!r}"
        case "params", name:
            return f"the prior of {name!r}"
    return _FACTS.get(key, key)
