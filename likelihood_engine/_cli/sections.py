"""A table of the config as a pydantic model, whose errors give the file, line and key."""

import pathlib
import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import pydantic

from .._messages import choices

_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    **dict.fromkeys(["dict_type", "model_type"], "a table"),
    "greater_than": "a positive number",
    "greater_than_equal": "a positive number or zero",
}


class Place(NamedTuple):
    """Where a table is."""

    path: pathlib.Path
    text: str
    keys: tuple[str, ...] = ()
    variant: str | None = None
    changes: Any = None
    """The tables of that variant."""
    settings: Sequence[Any] = ()
    """The tables of each ``--set``."""

    def inside(self, *keys: str) -> "Place":
        return self._replace(keys=(*self.keys, *keys))

    def is_inherited(self, key: str) -> bool:
        """Whether a variant has it from the base."""
        given = self.changes, *self.settings
        return bool(self.variant) and not any(_has(x, (*self.keys, key)) for x in given)

    def error(self, key: str, problem: str) -> ValueError:
        keys = (*self.keys, key)
        if any(_has(tables, keys) for tables in self.settings):
            return ValueError(f"--set: {'.'.join(keys)} {problem}")
        lead = f"in the variant {self.variant}, " if self.variant else ""
        if self.variant and _has(self.changes, keys):
            keys = "variants", self.variant, *keys
            lead = ""
        position = 0
        for name in keys:
            pattern = re.compile(rf"(?m)^[^#\n]*?(?<![\w-]){re.escape(name)}[\"']?\s*[=.\]]")
            match = pattern.search(self.text, self.text.rfind("\n", 0, position) + 1)
            position = match.end() if match else position
        line = f", line {self.text.count(chr(10), 0, position) + 1}" if position else ""
        return ValueError(f"{self.path}{line}: {lead}{'.'.join(keys)} {problem}")


def _has(tables: Any, keys: Sequence[str]) -> bool:
    for key in keys:
        if not isinstance(tables, dict) or key not in tables:
            return False
        tables = tables[key]
    return True


class Section(pydantic.BaseModel):
    """A validator refuses with ``ValueError(problem)``, or ``ValueError(problem, its key)``."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, defer_build=True)
    excludes: ClassVar[dict[str, list[str]]] = {}
    """For some keys, those that have no use beside them."""
    _place: Place = pydantic.PrivateAttr()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_only_useful_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"is not a known key. {choices(key, cls.model_fields)}", key)
            for other in filter(given.__contains__, cls.excludes.get(key, ())):
                raise ValueError(f"has no use beside {key}. Remove it.", other)
        return given

    @classmethod
    def of(cls, values: dict[str, Any], place: Place) -> Self:
        try:
            table = cls.model_validate(values)
        except pydantic.ValidationError as error:
            raise _in_plain_words(error.errors(), values, place) from None
        _locate(table, place)
        return table

    @property
    def place(self) -> Place:
        return self._place

    def given(self, *keys: str) -> dict[str, Any]:
        """Those of these keys that the file has, so that the library's defaults serve otherwise."""
        return {key: getattr(self, key) for key in keys if key in self.model_fields_set}

    def needed(self, key: str) -> Any:
        """A key that only some uses of the table need."""
        if (value := getattr(self, key)) is None:
            raise self.place.error(key, "is missing. Add it.")
        return value


def _locate(node: Any, place: Place) -> None:
    if isinstance(node, Section):
        node._place = place  # noqa: SLF001
    for key, inner in dict(node).items() if isinstance(node, Section | dict) else ():
        _locate(inner, place.inside(key))


def _in_plain_words(errors: list[Any], values: Any, place: Place) -> ValueError:
    """The first fault. pydantic has an error for each type that a key could have."""

    def keys_of(error: Any) -> list[str]:
        # Its places also hold the names of those types, which the file does not.
        keys, value = list[str](), values
        for key in error["loc"]:
            if isinstance(value, dict) and key in value:
                keys, value = [*keys, key], value[key]
        return keys

    first, keys = errors[0], keys_of(errors[0])
    if first["type"] == "missing":
        keys, problem = [*keys, first["loc"][-1]], "is missing. Add it."
    elif first["type"] == "value_error":
        problem, *own = first["ctx"]["error"].args
        keys += own
    elif first["type"] == "literal_error":
        allowed = re.findall(r"[\w.]+", first["ctx"]["expected"].replace(" or ", " "))
        problem = f"is {first['input']!r}. {choices(first['input'], allowed)}"
    else:
        own = [x for x in errors if keys_of(x)[: len(keys)] == keys]
        # A list or a table of the right type has its fault inside, where the place is longest.
        own = [x for x in own if len(x["loc"]) == max(len(x["loc"]) for x in own)]
        wanted = " or ".join(dict.fromkeys(_WANTED.get(x["type"], x["msg"]) for x in own))
        verb = "is" if own[0]["input"] == first["input"] else "has the entry"
        problem = f"{verb} {own[0]['input']!r}. Give {wanted}."
    return place.inside(*keys[:-1]).error(keys[-1], problem)
