"""Pieces of error messages that every layer words the same way."""

import difflib
from collections.abc import Iterable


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
        case "column" | "factor" | "params" as kind, name:
            lead = {"column": "column", "factor": "the factor", "params": "the prior of"}[kind]
            return f"{lead} {name!r}"
    return _FACTS.get(key, key)
