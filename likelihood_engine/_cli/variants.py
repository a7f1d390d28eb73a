"""Changes to a config's tables: those of a ``[variants.NAME]``, and those of ``--set``."""

import copy
import functools
import re
import tomllib
from typing import Any

from .._messages import choices
from .sections import Place

BASE = "base"
"""What the config is called without any variant."""
Tables = dict[str, Any]
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_+-]{0,99}")
_KINDS_OF_PRIOR = {"distribution", "transform", "function"}
_EITHER_OR = {"priors": "fixed", "fixed": "priors"}
_OF_THE_PROCESS = "precision", "devices"


def _variants_in(values: Tables, place: Place) -> dict[str, Tables]:
    """Each name is a folder's too, on a file system that may not tell capitals apart."""
    variants = values.get("variants", {})
    if not isinstance(variants, dict):
        raise place.error("variants", "must be tables, such as [variants.narrow].")
    taken = {BASE}
    for name, changes in variants.items():
        at = place.inside("variants")
        if not _NAME.fullmatch(name):
            raise at.error(name, "names a folder. Use only letters, digits, '_', '+' and '-'.")
        if name.lower() in taken:
            raise at.error(name, "is the name of the base, or of another variant. Rename it.")
        if not isinstance(changes, dict):
            raise at.error(name, "must be a table of what differs from the base.")
        taken.add(name.lower())
    return variants


def setting(text: str) -> Tables:
    """From ``KEY=VALUE``. A value that is not TOML is text, since shells take quotes away."""
    key, equals, value = text.partition("=")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        parsed = value.strip()
    try:
        tables = inner = tomllib.loads(f"{key} = 0")
    except tomllib.TOMLDecodeError:
        equals = ""
    if not equals or "\n" in text or key.lstrip().startswith(("#", "[")):
        raise ValueError(f"--set has {text!r}. Give KEY=VALUE, such as sampler.seed=1.")
    while isinstance(deeper := next(iter(inner.values())), dict):
        inner = deeper
    inner[next(iter(inner))] = parsed
    return tables


def names_in(values: Tables, place: Place, settings: list[Tables]) -> list[str]:
    return list(_variants_in(functools.reduce(merged_tables, settings, values), place))


def changed(
    values: Tables, place: Place, variant: str, settings: list[Tables]
) -> tuple[Tables, Place]:
    """The tables of one variant, and where each of their keys comes from."""
    values = functools.reduce(merged_tables, settings, values)
    variants = _variants_in(values, place)
    values = {key: value for key, value in values.items() if key != "variants"}
    if variant == BASE:
        return values, place._replace(settings=settings)
    if variant not in variants:
        raise ValueError(
            f"{place.path} has no variant {variant!r}. {choices(variant, [BASE, *variants])}"
        )
    changes = dict(variants[variant])
    at = place.inside("variants", variant)
    if "variants" in changes:
        raise at.error("variants", "cannot be nested. Give each variant its own table.")
    compute = changes.get("compute")
    for key in (key for key in _OF_THE_PROCESS if isinstance(compute, dict) and key in compute):
        raise at.inside("compute").error(key, "is one for all variants. Set it in the base.")
    values = merged_tables(_without(values, changes.pop("remove", []), at), changes)
    for tables in settings:  # What is given for this run comes before all that the file says.
        values = merged_tables(values, {key: x for key, x in tables.items() if key != "variants"})
    return values, place._replace(variant=variant, changes=changes, settings=settings)


def merged_tables(base: Tables, changes: Tables, parent: str = "") -> Tables:
    merged = dict(base)
    for key, value in changes.items():
        old = base.get(key)
        if not (isinstance(value, dict) and isinstance(old, dict)) or key == "files":
            merged[key] = value
        elif parent in ("priors", "hyperparameters") and _KINDS_OF_PRIOR & value.keys():
            merged[key] = value  # The old distribution's arguments mean nothing to a new one.
        else:
            merged[key] = merged_tables(old, value, key)
    for table, other in () if parent else _EITHER_OR.items():
        given = changes.get(table)
        if isinstance(given, dict) and isinstance(entries := merged.get(other), dict):
            kept = changes.get(other, {})
            merged[other] = {n: x for n, x in entries.items() if n not in given or n in kept}
    return merged


def _without(values: Tables, paths: Any, at: Place) -> Tables:
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise at.error("remove", 'must be a list of keys, such as ["model.max_variance"].')
    values = copy.deepcopy(values)
    for path in paths:
        table: Any = values
        *parents, key = path.split(".")
        for parent in parents:
            table = table.get(parent) if isinstance(table, dict) else None
        if not isinstance(table, dict) or key not in table:
            raise at.error("remove", f"has {path!r}, which the base lacks. Check its spelling.")
        del table[key]
    return values
