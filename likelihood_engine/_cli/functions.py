"""The user's functions, which a config names as ``"file.py:name"``."""

import functools
import pathlib
import runpy
import sys
from typing import Any

from .._messages import choices
from .config import Section


def named_function(
    section: Section, key: str, built_in: dict[str, Any] | None = None, text: str | None = None
) -> Any:
    """``text`` is one entry of the key's value, where that has several."""
    text, built_in = text or section[key], built_in or {}
    if not isinstance(text, str):
        raise section.error(key, f'is {text!r}. Give "file.py:function".')
    if text in built_in:
        return built_in[text]
    file, _, name = text.rpartition(":")
    if not file:
        others = f", or one built in. {choices(text, built_in)}" if built_in else "."
        raise section.error(key, f'is {text!r}. Give "file.py:function"{others}')
    path = (section.path.parent / file).resolve()
    if not path.is_file():
        raise section.error(key, f"names {path}, which does not exist. Paths start at the config.")
    functions = {n: x for n, x in _load(path).items() if callable(x) and not n.startswith("_")}
    if name not in functions:
        raise section.error(key, f"names {name!r}, which {file} lacks. {choices(name, functions)}")
    return functions[name]


@functools.cache
def _load(path: pathlib.Path) -> dict[str, Any]:
    sys.path.append(str(path.parent))  # The file may import its neighbours.
    return runpy.run_path(str(path))
