"""The events and injections that a config names."""

import glob
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import gw
from .._data.events import Events, Injections, read_lazily
from .._data.tables import Columns
from .._messages import choices
from ..io._events import Reading, events_from
from ..io._formats import choose, open_tables
from ..io._table import Table, read_rows
from .config import Section
from .names import ColumnsInUse
from .simulate import POPULATIONS, simulate

_TABLE_ONLY = ["rename", "ref_prior", "log_ref_prior", "event_column"]
_LVK_ONLY = ["distance_prior", "mass_frame", "spins", "ifar_threshold", "snr_threshold"]


def load_inputs(
    config: Section, folder: pathlib.Path, columns: ColumnsInUse
) -> tuple[Events, Injections | None]:
    """``folder`` is where the paths start."""
    if "simulation" in config:
        config.refuse(["events", "injections"], "beside a simulation")
        sizes = config.section("simulation")
        mock = simulate(
            POPULATIONS[sizes["population"]],
            sizes["events"],
            sizes["samples"],
            sizes["injections"],
            sizes["seed"],
        )
        return mock.as_events(), mock.as_injections()
    if "events" not in config:
        raise config.error("events", "is missing. Add an [events] or a [simulation] table.")
    events = _events(config.section("events"), folder, columns)
    return events, _injections(
        config.section("injections"), folder, columns
    ) if "injections" in config else None


def _is_lvk(section: Section) -> bool:
    reader = section.get("reader", "table")
    section.refuse(_TABLE_ONLY if reader == "lvk" else _LVK_ONLY, f'with reader = "{reader}"')
    return reader == "lvk"


def _reference(section: Section) -> tuple[list[str], Any]:
    """The column that the reference prior is in, if any, and its logarithm."""
    if ("ref_prior" in section) == ("log_ref_prior" in section):
        raise section.error(
            "log_ref_prior", "or ref_prior must be given, but not both. Flat is log_ref_prior = 0."
        )
    given = section.get("ref_prior", section.get("log_ref_prior"))

    def logarithm(table: Columns) -> np.ndarray:
        with np.errstate(all="ignore"):  # Validation names the sample.
            return np.log(table[given].astype(float)) if "ref_prior" in section else table[given]

    return ([given], logarithm) if isinstance(given, str) else ([], given)


def _planner(
    section: Section, columns: ColumnsInUse, extra: list[str]
) -> Callable[[str, Table], Reading]:
    rename = section.get("rename", {})
    in_file = {new: old for old, new in rename.items()}

    def plan(_: str, table: Table) -> Reading:
        every = [rename.get(n, n) for n in table.columns if n != section.get("event_column")]
        in_use = columns(lambda name: table.find(in_file.get(name, name)) is not None)
        names = [*(in_use or every), *extra]
        chosen = table.select([in_file.get(name, name) for name in names])
        return Reading({name: chosen[in_file.get(name, name)] for name in names})

    return plan


def _events(section: Section, folder: pathlib.Path, columns: ColumnsInUse) -> Events:
    files = section["files"]
    if isinstance(files, list):
        files = [folder / name for name in files]
    else:
        files = (
            folder / files
            if (folder / files).exists()
            else pathlib.Path(glob.escape(str(folder)), files)
        )
    seed = section["seed"] if "subsample" in section else None
    if _is_lvk(section):
        options = section.given("label", "mass_frame", "spins", "subsample")
        return gw.read_events(files, distance_prior=section["distance_prior"], seed=seed, **options)
    extra, prior = _reference(section)
    label, event_column, most = (section.get(key) for key in ("label", "event_column", "subsample"))
    return events_from(
        files, _planner(section, columns, extra), prior, label, event_column, most, seed
    )


def _injections(section: Section, folder: pathlib.Path, columns: ColumnsInUse) -> Injections:
    path = folder / section["file"]
    if _is_lvk(section):
        section.refuse(["label"], 'with reader = "lvk"')
        thresholds = {key: section[key] for key in ("ifar_threshold", "snr_threshold")}
        return gw.read_injections(path, **thresholds, **section.given("spins", "total", "time"))
    table = choose(open_tables(path), section.get("label"), path)
    extra, prior = _reference(section)
    chosen = _planner(section, columns, extra)("", table).columns

    def number(key: str) -> Any:
        value = section[key]
        if isinstance(value, str) and value not in table.scalars:
            raise section.error(
                key, f"is {value!r}, which {path} lacks. {choices(value, table.scalars)}"
            )
        return np.squeeze(table.scalars[value]) if isinstance(value, str) else value

    def read(_: int, start: int, stop: int) -> Columns:
        return {name: read_rows(column, slice(start, stop)) for name, column in chosen.items()}

    count = next(iter(chosen.values())).shape[0]
    source = [f"The injection set of {table.place}"], [count], read, prior
    return read_lazily(Injections, *source, total=number("total"), time=number("time"))
