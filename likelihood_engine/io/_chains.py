"""The files of other samplers: what their columns are, and which rows are draws."""

import functools
import importlib
import pathlib
import re
import warnings
from collections.abc import Sequence
from typing import Any

from ._table import Table, renamed


def optional(module: str, what: str, path: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{path} is {what}, which needs {module.split('.')[0]}. "
            "Install it, or the 'formats' extra."
        ) from error


def kept_stan_rows(
    lines: Sequence[Any], rows: list[Any], width: int, ends_whole: bool, path: object
) -> list[Any]:
    """Without the warm-up, or a last row that was cut short. Stan's comments say where both are."""
    comments = [line for line in lines if line.is_comment]
    found = (re.match(r"\s*(\w+)\s*=\s*(\w+)", line.text) for line in comments)
    settings = {match[1]: match[2].lower() for match in found if match}
    warmup = sum(
        row.number < x.number for x in comments if "Adaptation terminated" in x.text for row in rows
    )
    if not warmup and settings.get("save_warmup") in ("1", "true"):
        iterations = int(settings.get("num_warmup", settings.get("warmup", 0)))
        warmup = -(-iterations // int(settings.get("thin", 1)))
    is_cut = rows[-1].text.count(",") + 1 < width or (
        lines[-1] is rows[-1] and not ends_whole and bool(settings)
    )
    kept = rows[warmup : len(rows) - is_cut]
    if not kept:
        raise ValueError(f"{path} has no draw after Stan's warm-up. Let that run go on.")
    if left_out := [f"{warmup:,} rows of warm-up"] * bool(warmup) + ["an unfinished row"] * is_cut:
        warnings.warn(f"{path}: {' and '.join(left_out)} are left out.", stacklevel=2)
    return kept


def with_sampler_columns(table: Table, file: pathlib.Path) -> Table:
    """Cobaya's, GetDist's and PolyChord's chains begin with each row's weight."""
    if list(table.columns)[:2] == ["weight", "minuslogpost"]:
        table.weights = "weight"
    root = re.sub(r"(_\d+|\.\d+|_equal_weights)?\.txt$", "", file.name)
    candidates = [file.with_suffix(".paramnames"), file.with_name(root + ".paramnames")]
    beside = next((path for path in candidates if path.is_file()), None)
    if beside is None or "column_0" not in table.columns:
        return table
    names = optional("getdist.paramnames", "a GetDist chain", file).ParamNames(str(beside)).list()
    table = renamed(table, ["weight", "minuslogpost", *names], f"{beside.name} gives")
    table.weights = "weight"
    return table


def emcee_tables(file: pathlib.Path, groups: list[str]) -> dict[str, Table]:
    """The steps that were taken, with all walkers as rows. The file has room for more."""
    backends, tables = optional("emcee.backends", "an emcee chain", file), {}
    for group in groups:
        backend = backends.HDFBackend(str(file), name=group, read_only=True)
        if not backend.iteration:
            raise ValueError(f"{file} holds no finished step of emcee. Let that run go on.")
        chain = functools.cache(functools.partial(backend.get_chain, flat=True))
        columns = {
            f"column_{index}": functools.partial(
                lambda chain, index: chain()[:, index], chain, index
            )
            for index in range(backend.shape[1])
        }
        tables[group if len(groups) > 1 else ""] = Table(str(file), columns)
    return tables
