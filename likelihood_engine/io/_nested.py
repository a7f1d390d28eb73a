"""The points that nested samplers keep as they work, which are no draws of the posterior."""

import pathlib
import re

import numpy as np

from ._table import Table

_NAMED = {
    r"(.*?)_?(dead-birth|phys_live-birth|_dead|_phys_live)\.txt": "{}.txt",
    r"((?:.*[-_.])?)ev\.dat": "{}post_equal_weights.dat",
    r"(.*?)(phys_live\.points|live\.points|IS\.points)": "{}post_equal_weights.dat",
}
"""PolyChord's and MultiNest's names for such files, and for the file of the posterior."""
ULTRANESTS_DRAWS = "chains/equal_weighted_post.txt"
_FEWEST_JUDGED = 20


def refusal(instead: str) -> str:
    return (
        "lists a nested sampler's points, dead or live, which are no draws of the posterior and "
        f"have no weights. Read {instead}, in which that sampler writes the posterior."
    )


def refuse_by_name(file: pathlib.Path) -> None:
    name = file.name.removesuffix(".gz")
    for pattern, instead in _NAMED.items():
        if found := re.fullmatch(pattern, name):
            raise ValueError(f"{file} {refusal(instead.format(found[1]))}")
    if name == "weighted_post_untransformed.txt":
        raise ValueError(
            f"{file} has UltraNest's points in the unit cube, and not the parameters. Read "
            "equal_weighted_post.txt."
        )


def refuse_by_content(table: Table, file: pathlib.Path) -> None:
    """For files without column names, whose own names alone would not settle it."""
    if "column_3" not in table.columns:
        return
    if file.stem == "points" and file.resolve().parent.name == "results":
        raise ValueError(f"{file} {refusal(ULTRANESTS_DRAWS)}")
    try:
        log_likelihood, log_volume, mode = table.read(list(table.columns)[-3:]).values()
    except ValueError:  # These may be columns that nobody reads.
        return
    kinds = log_likelihood.dtype.kind + log_volume.dtype.kind + mode.dtype.kind
    if kinds != "ffi" or len(mode) < _FEWEST_JUDGED:
        return
    # MultiNest's dead points end with a likelihood that only rises, as the volume shrinks.
    if (np.diff(log_likelihood) >= 0).all() and log_volume[-1] < log_volume[0] < 0:
        raise ValueError(f"{file} {refusal('its post_equal_weights.dat')}")
