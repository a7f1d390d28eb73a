"""The config file: its keys and types, and errors that give their place."""

import dataclasses
import functools
import pathlib
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from .._engine import KERNELS
from .._files import decode
from .._samplers.run import SAMPLERS
from ..gw._coordinates import FRAMES
from .schema import ANY_NAME, first_fault
from .simulate import POPULATIONS

NUMBER = (int, float)
_READING = {
    "reader": ["table", "lvk"],
    "rename": dict,
    "names": list,
    "ref_prior": str,
    "log_ref_prior": (str, *NUMBER),
    "spins": (bool, str),
    "a_max": NUMBER,
    "frame": FRAMES,
    "cosmology": (str, list),
    "weights": str,
    "log_weights": (str, *NUMBER),
}
_RUN_LENGTH = {"chains": int, "draws": int}
_TABLE = {"file": str, "label": str, "rename": dict, "names": list}
_LIKELIHOOD = {
    **dict.fromkeys(["function", "selection", "selection_model", "event_term"], str),
    **{"poisson": bool, "max_variance": NUMBER, "taper": bool},
}
DATA_TABLES: dict[str, Any] = {
    "events": {
        **_READING,
        **{
            "files": (str, list, dict),
            "burn_in": NUMBER,
            "label": (str, list),
            "event_column": str,
            "subsample": int,
            "seed": int,
            "exact": bool,
            "table": str,
            "ifar_threshold": NUMBER,
            "p_astro_threshold": NUMBER,
        },
        **{"distance_prior": (str, dict), "mass_frame": ["detector", "source"]},
    },
    "event_data": {**_TABLE, "event_column": str},
    "rows": _TABLE,
    "injections": {
        **_READING,
        **{"file": str, "label": str, "total": (str, *NUMBER), "time": (str, *NUMBER)},
        **{"ifar_threshold": NUMBER, "snr_threshold": NUMBER},
    },
    "simulation": {
        "population": list(POPULATIONS),
        **dict.fromkeys(["events", "samples", "injections", "seed"], int),
    },
}
"""The tables that give one likelihood its data."""
_KEYS: dict[str, Any] = {
    **DATA_TABLES,
    "datasets": {ANY_NAME: {**DATA_TABLES, "model": _LIKELIHOOD}},
    "model": {**_LIKELIHOOD, "prior": str, "hard_edges": list, "factors": (list, dict)},
    "hyperparameters": dict,
    "priors": dict,
    "fixed": dict,
    "truth": dict,
    "reference": dict,
    "sampler": {
        **{"name": list(SAMPLERS), "seed": int, "checkpoint_seconds": NUMBER, **_RUN_LENGTH},
        **{
            name: _RUN_LENGTH
            | {f.name: NUMBER if f.type is float else int for f in dataclasses.fields(kind)}
            for name, kind in SAMPLERS.items()
        },
    },
    "compute": {
        "precision": ["float64", "float32"],
        "devices": int,
        "chain_devices": int,
        "memory_budget": NUMBER,
        "kernel": list(KERNELS),
    },
    "format_version": [1],
}
_LARGEST = 10**7


@dataclasses.dataclass(frozen=True)
class Section:
    """One table of the config. A key that is absent is an error, unless read with ``get``."""

    values: Mapping[str, Any]
    keys: tuple[str, ...]
    path: pathlib.Path
    text: str

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            raise self.error(key, "is missing. Add it.")
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def given(self, *keys: str) -> dict[str, Any]:
        return {key: self.values[key] for key in keys if key in self.values}

    def section(self, key: str) -> "Section":
        return dataclasses.replace(self, values=self.values.get(key, {}), keys=(*self.keys, key))

    def refuse(self, keys: list[str], reason: str) -> None:
        for key in self.given(*keys):
            raise self.error(key, f"has no use {reason}. Remove it.")

    def error(self, key: str, problem: str) -> ValueError:
        position = 0
        for name in (*self.keys, key):
            pattern = re.compile(
                rf"^[^#\n]*?(?<![\w-]){re.escape(name)}[\"']?\s*[=.\]]", re.MULTILINE
            )
            match = pattern.search(self.text, self.text.rfind("\n", 0, position) + 1)
            position = match.end() if match else position
        line = f", line {self.text.count(chr(10), 0, position) + 1}" if position else ""
        return ValueError(f"{self.path}{line}: {'.'.join((*self.keys, key))} {problem}")


def read_config(path: pathlib.Path) -> Section:
    if not path.is_file() or path.stat().st_size > _LARGEST:
        raise FileNotFoundError(f"{path} is not a config file of under 10 MB. Check the path.")
    return parse_config(decode(path.read_bytes()), path)


def parse_config(text: str, path: pathlib.Path) -> Section:
    try:
        config = Section(tomllib.loads(text), (), path, text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}. Mend that line.") from error
    if fault := first_fault(config.values, _KEYS):
        (*tables, key), problem = fault
        raise functools.reduce(Section.section, tables, config).error(key, problem)
    return config
