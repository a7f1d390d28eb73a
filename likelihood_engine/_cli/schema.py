"""A table of keys as a pydantic type, and pydantic's first complaint in the config's own words.

A key's rule is a type, a tuple of types, a list of the values allowed, or a table of further keys.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union

import pydantic
from typing_extensions import TypedDict

from .._messages import choices

ANY_NAME = "*"
_TYPE_NAMES = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}
_MAY_BE_ZERO = ("seed", "warmup", "checkpoint_seconds", "p_astro_threshold", "burn_in")
_MAY_BE_ANY_NUMBER = ("log_ref_prior", "log_weights")


def _type_of(key: str, rule: Any, is_nested: bool) -> Any:
    if isinstance(rule, list):
        return Literal[tuple(rule)]
    if isinstance(rule, dict) and ANY_NAME in rule:
        return dict[str, _type_of(key, rule[ANY_NAME], True)]  # type: ignore[misc]
    if isinstance(rule, dict):
        fields = {name: _type_of(name, own, bool(key)) for name, own in rule.items()}
        table: Any = TypedDict("Table", fields, total=False)  # type: ignore[misc]
        return pydantic.with_config(pydantic.ConfigDict(extra="forbid", strict=True))(table)
    bound = {} if key in _MAY_BE_ANY_NUMBER else {"ge" if key in _MAY_BE_ZERO else "gt": 0}
    entry: Any = str if is_nested and key != "cosmology" else Any
    named: Any = str | list[str] if key == "files" else entry
    special: dict[Any, Any]
    special = {kind: Annotated[kind, pydantic.Field(**bound)] for kind in (int, float)}  # type: ignore[call-overload]
    special |= {list: list[entry], dict: dict[str, named]}
    return Union[tuple(special.get(kind, kind) for kind in _kinds(rule))]  # noqa: UP007


def _kinds(rule: Any) -> tuple[type, ...]:
    return rule if isinstance(rule, tuple) else (dict if isinstance(rule, dict) else rule,)


def first_fault(values: Mapping[str, Any], keys: dict[str, Any]) -> tuple[list[str], str] | None:
    """The tables and the key at fault, and what is wrong there."""
    try:
        pydantic.TypeAdapter(_type_of("", keys, False)).validate_python(values, strict=True)
    except pydantic.ValidationError as error:
        place = error.errors()[0]["loc"]
    else:
        return None
    path: list[str] = []
    rule: Any = keys
    value: Any = values
    for key in map(str, place):
        if not isinstance(rule, dict):
            break  # The rest of the place is inside the value.
        path.append(key)
        if key not in rule and ANY_NAME not in rule:
            return path, f"is not a known key. {choices(key, rule)}"
        rule, value = rule.get(key, rule.get(ANY_NAME)), value[key]
    if isinstance(rule, list):
        return path, f"is {value!r}. {choices(value, rule)}"
    kinds = _kinds(rule)
    if type(value) in kinds:
        return path, f"is {value!r}. " + (
            "Its entries must be text."
            if isinstance(value, list | dict)
            else "Give a positive number."
        )
    wanted = " or ".join(
        _TYPE_NAMES[kind] for kind in kinds if kind is not int or float not in kinds
    )
    return path, f"is {value!r}. Give {wanted}."
