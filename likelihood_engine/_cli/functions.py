"""The functions that a config names: the user's as ``"file.py:name"``, and those built in."""

import functools
import pathlib
import runpy
import sys
from typing import Any

from jax.scipy.stats import beta

from .. import gw
from .._messages import choices
from .sections import Place

MODELS = {
    "gwtc3": gw.gwtc3,
    "gwtc4": gw.gwtc4,
    "masses": lambda p, s: gw.truncated_normal(s["mass"], p["mu"], p["sigma"], 0.0, 100.0),
    "eccentricities": lambda p, s: beta.logpdf(s["eccentricity"], p["a"], p["b"]),
}
_BUILT_IN: dict[tuple[str, ...], dict[str, Any]] = {
    ("model", "function"): MODELS,
    ("model", "selection_model"): MODELS,
    ("model", "event_term"): {"signal_or_noise": gw.signal_or_noise},
    ("model", "prior"): {"gwtc3": gw.gwtc3_prior, "gwtc4": gw.gwtc4_prior},
}


def named_function(place: Place, key: str, text: Any) -> Any:
    """``text`` is the value of that key, or one entry of it."""
    built_in = _BUILT_IN.get((*place.keys[-1:], key), {})
    if not isinstance(text, str) or (text not in built_in and ":" not in text):
        others = f", or one built in. {choices(text, built_in)}" if built_in else "."
        raise place.error(key, f'is {text!r}. Give "file.py:function"{others}')
    if text in built_in:
        return built_in[text]
    file, _, name = text.rpartition(":")
    if not (path := (place.path.parent / file).resolve()).is_file():
        raise place.error(key, f"names {path}, which does not exist. Paths start at the config.")
    functions = {n: x for n, x in _load(path).items() if callable(x) and not n.startswith("_")}
    if name not in functions:
        raise place.error(key, f"names {name!r}, which {file} lacks. {choices(name, functions)}")
    return functions[name]


@functools.cache
def _load(path: pathlib.Path) -> dict[str, Any]:
    sys.path.append(str(path.parent))  # The file may import its neighbours.
    return runpy.run_path(str(path))
