"""The events and injections that a config names."""

import glob
import pathlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from .. import gw
from .._data.events import Events, Injections, Rows, holding
from .._data.sources import LazySource, Source
from .._data.tables import Columns, is_logarithm
from .._data.weights import over_weights
from .._messages import choices
from ..io._events import EventData, Reading, data_in, events_from, refuse_weights
from ..io._formats import choose, open_tables
from ..io._table import Column, Table, read_rows
from .config import NUMBER, Section
from .names import ColumnsInUse
from .simulate import POPULATIONS, simulate

_TABLE_ONLY = ["rename", "ref_prior", "log_ref_prior", "event_column", "exact", "names", "burn_in"]
_LVK_ONLY = ["distance_prior", "mass_frame", "spins", "ifar_threshold", "snr_threshold"]
_LVK_ONLY += ["a_max", "frame", "cosmology", "table", "p_astro_threshold"]


def load_inputs(
    config: Section, folder: pathlib.Path, columns: dict[str, ColumnsInUse]
) -> tuple[Events | Rows, Injections | None]:
    """``folder`` is where the paths start, and ``columns`` says what each function asks for."""
    if "simulation" in config:
        config.refuse(["events", "event_data", "rows", "injections"], "beside a simulation")
        sizes = config.section("simulation")
        mock = simulate(
            POPULATIONS[sizes["population"]],
            sizes["events"],
            sizes["samples"],
            sizes["injections"],
            sizes["seed"],
        )
        return mock.as_events(), mock.as_injections()
    events: Events | Rows
    if "rows" in config:
        config.refuse(["events", "event_data"], "beside rows")
        table = _open(config.section("rows"), folder)
        chosen = _in_use(config.section("rows"), table, columns["model"])
        events = holding(Rows, _lazily(table.place, chosen, 0.0))
    elif "events" in config:
        data = (
            _event_data(config.section("event_data"), folder, columns)
            if "event_data" in config
            else None
        )
        events = _events(config.section("events"), folder, columns["model"], data)
    else:
        raise config.error("events", "is missing. Add an [events], [rows] or [simulation] table.")
    if "injections" not in config:
        return events, None
    _require_alike(config.section("events"), config.section("injections"))
    weighing = columns.get("selection_model", columns["model"])
    return events, _injections(config.section("injections"), folder, weighing)


def coordinate_options(section: Section) -> dict[str, Any]:
    """Those of the LVK's readers."""
    options = section.given("spins", "a_max", "frame", "cosmology")
    if isinstance(numbers := options.get("cosmology"), list):
        if len(numbers) != 3 or not all(type(x) in NUMBER for x in numbers):
            raise section.error("cosmology", f"is {numbers!r}. Give a name, or [H0, Om0, w0].")
        options["cosmology"] = gw.Cosmology(*numbers)
    return options


def _require_alike(events: Section, found: Section) -> None:
    """A selection in other coordinates or at another threshold would be wrong in silence."""
    if events.get("reader") == found.get("reader") == "lvk":
        for key in ("a_max", "frame", "cosmology", "ifar_threshold"):
            if events.get(key) != found.get(key) and (key != "ifar_threshold" or key in events):
                raise found.error(
                    key,
                    f"is {found.get(key)!r}, and the events' {events.get(key)!r}. Make them equal.",
                )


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
    return _logarithm(section, "ref_prior")


def _weights(section: Section) -> tuple[list[str], Any]:
    """As ``_reference``. The logarithm is None where the config says nothing of weights."""
    if "weights" in section:
        section.refuse(["log_weights"], "beside weights")
    return _logarithm(section, "weights")


def _logarithm(section: Section, key: str) -> tuple[list[str], Any]:
    given = section.get(key, section.get(f"log_{key}"))

    def logarithm(table: Columns) -> np.ndarray:
        with np.errstate(all="ignore"):  # Validation names the sample.
            return np.log(table[given].astype(float)) if key in section else table[given]

    return ([given], logarithm) if isinstance(given, str) else ([], given)


def _unused_weights(holder: str, name: str) -> str:
    key = "log_weights" if is_logarithm(name) else "weights"
    return (
        f"{holder} has a column {name!r}, which nothing uses. If it holds the rows' weights, set "
        f'{key} = "{name}" in the config. If they count equally, set log_weights = 0.'
    )


def _open(section: Section, folder: pathlib.Path) -> Table:
    path = folder / section["file"]
    return choose(open_tables(path, section.get("names")), section.get("label"), path)


def _in_file(section: Section) -> Callable[[str], str]:
    renamed = {new: old for old, new in section.get("rename", {}).items()}
    return lambda name: renamed.get(name, name)


def _every(section: Section, table: Table) -> list[str]:
    naming = table.find(section.get("event_column", ""))
    return [section.get("rename", {}).get(name, name) for name in table.columns if name != naming]


def _select(section: Section, table: Table, names: list[str]) -> dict[str, Column]:
    in_file = _in_file(section)
    chosen = table.select(map(in_file, names))
    return {name: chosen[in_file(name)] for name in names}


def _in_use(
    section: Section,
    table: Table,
    columns: ColumnsInUse,
    extra: Sequence[str] = (),
    elsewhere: Container[str] = (),
) -> dict[str, Column]:
    """The table's columns under the model's names. It may lack those that are ``elsewhere``."""

    def has(name: str) -> bool:
        return table.find(_in_file(section)(name)) is not None

    asked = columns(lambda name: has(name) or name in elsewhere) or ()
    names = [name for name in asked if has(name) or name not in elsewhere]
    return _select(section, table, [*(names or _every(section, table)), *extra])


def _lazily(owner: str, chosen: dict[str, Column], prior: Any) -> Source:
    def read(_: int, start: int, stop: int) -> Columns:
        return {name: read_rows(column, slice(start, stop)) for name, column in chosen.items()}

    return LazySource([owner], [next(iter(chosen.values())).shape[0]], read, prior)


def _event_data(
    section: Section, folder: pathlib.Path, columns: dict[str, ColumnsInUse]
) -> EventData:
    table = _open(section, folder)

    def has(name: str) -> bool:
        return table.find(_in_file(section)(name)) is not None

    of_model = columns["model"](lambda _: True)
    of_term = columns["event_term"](has) if "event_term" in columns else []
    if of_model is None or of_term is None:
        names = _every(section, table)
    else:
        names = [*filter(has, of_model), *of_term]
    chosen = _select(section, table, names) if names else {}
    values = {name: read_rows(column, slice(None)) for name, column in chosen.items()}
    return data_in(table, values, section.get("event_column"))


def _events(
    section: Section, folder: pathlib.Path, columns: ColumnsInUse, data: EventData | None
) -> Events:
    def located(given: Any) -> Any:
        if isinstance(given, dict):
            return {name: located(own) for name, own in given.items()}
        if isinstance(given, list):
            return [folder / name for name in given]
        path = folder / given
        return path if path.exists() else pathlib.Path(glob.escape(str(folder)), given)

    files = located(section["files"])
    seed = section["seed"] if "subsample" in section else None
    weights_in, weights = _weights(section)
    # By its name, a column of logarithms is known to be allowed -inf.
    weights = section.get("log_weights", weights)
    if _is_lvk(section):
        options = section.given("label", "mass_frame", "subsample") | coordinate_options(section)
        options |= {"seed": seed, "log_weights": weights, "event_data": data}
        thresholds = ["ifar_threshold", "p_astro_threshold"]
        if "table" in section:
            options |= section.given("distance_prior", *thresholds)
            return gw.read_catalogue(folder / section["table"], files, **options)
        section.refuse(thresholds, "without a table of the events")
        return gw.read_events(files, distance_prior=section["distance_prior"], **options)
    extra, prior = _reference(section)

    def plan(_: str, table: Table) -> Reading:
        chosen = _in_use(section, table, columns, extra + weights_in, data.table if data else ())
        if weights is None:
            in_use = [*(columns(chosen.__contains__) or ()), *extra]
            refuse_weights(table, map(_in_file(section), in_use), _unused_weights)
        return Reading(chosen)

    label, event_column, most = (section.get(key) for key in ("label", "event_column", "subsample"))
    found = files, plan, prior, label, event_column, most, seed
    options = {"exact": section.get("exact", False), "column_names": section.get("names")}
    options |= section.given("burn_in")
    return events_from(*found, log_weights=weights, data=data, **options)


def _injections(section: Section, folder: pathlib.Path, columns: ColumnsInUse) -> Injections:
    path = folder / section["file"]
    if _is_lvk(section):
        section.refuse(["label", "weights", "log_weights"], 'with reader = "lvk"')
        thresholds = {key: section[key] for key in ("ifar_threshold", "snr_threshold")}
        return gw.read_injections(
            path, **thresholds, **section.given("total", "time"), **coordinate_options(section)
        )
    table, (extra, prior), (weights_in, weights) = (
        _open(section, folder),
        _reference(section),
        _weights(section),
    )
    chosen = _in_use(section, table, columns, extra + weights_in)
    if weights is None:
        refuse_weights(table, map(_in_file(section), chosen), _unused_weights)

    def number(key: str) -> Any:
        value = section[key]
        if isinstance(value, str) and value not in table.scalars:
            raise section.error(
                key, f"is {value!r}, which {path} lacks. {choices(value, table.scalars)}"
            )
        return table.scalars[value] if isinstance(value, str) else value

    owner = f"The injection set of {table.place}"
    source = _lazily(owner, chosen, over_weights(prior, weights, owner))
    return holding(Injections, source, number("total"), number("time"), True)
