"""A file's masses: which columns hold them, in which form, and in which frame."""

import re

import numpy as np

from .._data.tables import Columns
from ..io._table import Table

_NAMES = {
    "1": ("mass_1", "m1", "mass1"),
    "2": ("mass_2", "m2", "mass2"),
    "chirp": ("chirp_mass", "mchirp", "mc"),
    "total": ("total_mass", "mtotal", "mtot"),
}
_FRAMED = {"source": ("{}_source", "src{}"), "detector": ("{}_detector_frame_Msun", "{}_detector")}


def mass_columns(table: Table, frame: str | None) -> dict[str, str]:
    """The columns by role, such as ``source_1``: both masses, or one mass and their ``ratio``."""
    found = {kind: _column(table, kind) for kind in _NAMES}
    kinds, roles = ["1", "2"], dict[str, str]()
    if not (found["1"] and found["2"]):
        kinds = [kind for kind in ("1", "chirp", "total") if found[kind]][:1]
        if not kinds or not (ratio := table.find("mass_ratio", "q")):
            table.require(*_NAMES["2" if found["1"] else "1"])
        # Programs differ on which way up q is, but all have the heavier mass first.
        roles = {"ratio" if str(ratio).lower() == "mass_ratio" else "either_ratio": str(ratio)}
    for kind in kinds:
        own, stated = found[kind] or ("", None)
        if (known := stated or _frame_of_the_program(table, own, frame)) is None:
            raise ValueError(
                f"{table.place} does not say which frame {own!r} is in. "
                'Give mass_frame="detector" or mass_frame="source".'
            )
        roles[f"{known}_{kind}"] = own
    return roles


def _column(table: Table, kind: str) -> tuple[str, str | None] | None:
    """Its name, and its frame if the name says."""
    for frame, forms in _FRAMED.items():
        if own := table.find(*(form.format(name) for form in forms for name in _NAMES[kind])):
            return own, frame
    return (own, None) if (own := table.find(*_NAMES[kind])) else None


def _frame_of_the_program(table: Table, column: str, given: str | None) -> str | None:
    # PyCBC notes the expression that each column was computed from, as in (srcmass1, mass1).
    pairs = np.asarray(table.scalars.get("remapped_params", ())).astype(str).reshape(-1, 2)
    origin = {new: old for old, new in pairs.tolist()}.get(column, column)
    if "redshift" in origin:
        return "source" if re.search(r"/\s*\(", origin) and "src" not in origin else given
    if "src" in origin:
        return "source"
    is_known = table.layout in ("bilby", "pesummary", "pycbc") or table.find("spin1_a")
    return given or ("detector" if is_known else None)


def source_masses(raw: Columns, z: np.ndarray) -> list[np.ndarray]:
    """The first mass and the second, from columns under their roles."""
    masses = {
        kind: raw[f"{frame}_{kind}"] / (1 + z if frame == "detector" else 1)
        for kind in _NAMES
        for frame in _FRAMED
        if f"{frame}_{kind}" in raw
    }
    if "2" in masses:
        return [masses["1"], masses["2"]]
    q = raw["ratio"] if "ratio" in raw else np.minimum(raw["either_ratio"], 1 / raw["either_ratio"])
    ((kind, mass),) = masses.items()
    first = mass * {"1": 1, "chirp": (1 + q) ** 0.2 / q**0.6, "total": 1 / (1 + q)}[kind]
    return [first, q * first]
