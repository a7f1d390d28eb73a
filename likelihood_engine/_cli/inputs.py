"""The events and injections that a config names."""

import dataclasses
import functools
import glob
import pathlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from .. import gw
from .._data.events import Events, Injections, Rows, Samples, holding, with_ref_prior_columns
from .._data.sources import LazySource, Source
from .._data.tables import Columns, is_logarithm
from .._data.weights import over_weights
from .._messages import choices
from .._mocks.scalar import POPULATIONS, simulate
from ..io._event_files import paths_of
from ..io._events import EventData, Reading, data_in, events_from, refuse_weights
from ..io._formats import choose, open_tables
from ..io._table import Column, Table, read_rows
from . import config
from .names import ColumnsInUse


@dataclasses.dataclass
class Opened:
    """What has been read. Likelihoods of the same object share its samples on the devices."""

    _read: dict[str, Any] = dataclasses.field(default_factory=dict)

    def once(
        self, read: Callable[[], Samples], tables: list[Any], *columns: ColumnsInUse
    ) -> Samples:
        """What is read depends on some tables of the config, and on the columns asked for."""
        asked = [in_use(has) for in_use in columns for has in (lambda _: True, lambda _: False)]
        asked = [names and sorted(names) for names in asked]
        key = repr([[table and dict(table) for table in tables], asked])
        if key not in self._read:
            self._read[key] = read()
        return self._read[key]


def load_inputs(
    data_set: config.DataSet, folder: pathlib.Path, columns: dict[str, ColumnsInUse], opened: Opened
) -> tuple[Events | Rows, Injections | None]:
    """``folder`` is where the paths start, and ``columns`` says what each function asks for."""
    if sizes := data_set.simulation:
        mock = simulate(POPULATIONS[sizes.population], **sizes.model_dump(exclude={"population"}))
        return mock.as_events(), mock.as_injections()
    events: Events | Rows
    if data_set.rows:
        rows = _Renamed.open(data_set.rows, folder)
        chosen = rows.in_use(columns["model"])
        if any(column.dtype.kind == "U" for column in chosen.values()):  # Labels are read at once.
            events = Rows({name: read_rows(x, slice(None)) for name, x in chosen.items()})
        else:
            events = holding(Rows, _lazily(rows.table.place, chosen, 0.0))
    elif data_set.events:
        settings = data_set.events

        def read() -> Events:
            file = data_set.event_data
            data = _event_data(file, folder, columns) if file else None
            return _events(settings, folder, columns["model"], data)

        events = opened.once(read, [settings, data_set.event_data], *columns.values())
    else:
        problem = "is missing. Add an [events], [rows] or [simulation] table."
        raise data_set.place.error("events", problem)
    if not data_set.injections:
        return events, None
    _require_alike(data_set.events, data_set.injections)
    weighing = columns.get("selection_model", columns["model"])
    read_injections = functools.partial(_injections, data_set.injections, folder, weighing)
    return events, opened.once(read_injections, [data_set.injections], weighing)


def _require_alike(events: Any, found: Any) -> None:
    """A selection in other coordinates or at another threshold would be wrong in silence."""
    if isinstance(events, config.Lvk) and isinstance(found, config.Lvk):
        for key in ("a_max", "frame", "cosmology", *events.given("ifar_threshold")):
            if (own := getattr(found, key)) != (theirs := getattr(events, key)):
                raise found.place.error(
                    key, f"is {own!r}, and the events' {theirs!r}. Make them equal."
                )


class _Renamed:
    """A file's table, whose columns are asked for by the model's names."""

    def __init__(self, settings: config.Renamed, table: Table) -> None:
        self.table, self._settings = table, settings
        self._in_file = {new: old for old, new in settings.rename.items()}

    @classmethod
    def open(cls, settings: config.File, folder: pathlib.Path) -> "_Renamed":
        path = folder / settings.file
        return cls(settings, choose(open_tables(path, settings.names), settings.label, path))

    def in_file(self, name: str) -> str:
        return self._in_file.get(name, name)

    def has(self, name: str) -> bool:
        return self.table.find(self.in_file(name)) is not None

    def every(self) -> list[str]:
        naming = self.table.find(getattr(self._settings, "event_column", None) or "")
        return [self._settings.rename.get(x, x) for x in self.table.columns if x != naming]

    def select(self, names: list[str]) -> dict[str, Column]:
        chosen = self.table.select(map(self.in_file, names)) if names else {}
        return {name: chosen[self.in_file(name)] for name in names}

    def in_use(
        self, columns: ColumnsInUse, extra: Sequence[str] = (), elsewhere: Container[str] = ()
    ) -> dict[str, Column]:
        """The model's columns and the ``extra`` ones. It may lack those that are ``elsewhere``."""
        asked = columns(lambda name: self.has(name) or name in elsewhere) or ()
        names = [name for name in asked if self.has(name) or name not in elsewhere]
        return self.select([*(names or self.every()), *extra])

    def refuse_weights(self, in_use: Sequence[str]) -> None:
        def message(holder: str, name: str) -> str:
            key = "log_weights" if is_logarithm(name) else "weights"
            return (
                f"{holder} has a column {name!r}, which nothing uses. If it holds the rows' "
                f'weights, set {key} = "{name}" in the config. If they count equally, set '
                "log_weights = 0."
            )

        refuse_weights(self.table, map(self.in_file, in_use), message)


def _logarithm(plain: str | None, log: str | float | None) -> tuple[list[str], Any]:
    """The column that something is in, if any, and its logarithm: a number, a function or None."""

    def logarithm(table: Columns) -> np.ndarray:
        with np.errstate(all="ignore"):  # Validation names the sample.
            return np.log(table[plain].astype(float)) if plain else table[str(log)]

    return ([column], logarithm) if isinstance(column := plain or log, str) else ([], log)


def _lazily(owner: str, chosen: dict[str, Column], prior: Any) -> Source:
    def read(_: int, start: int, stop: int) -> Columns:
        return {name: read_rows(column, slice(start, stop)) for name, column in chosen.items()}

    return LazySource([owner], [next(iter(chosen.values())).shape[0]], read, prior)


def _event_data(
    settings: config.EventDataFile, folder: pathlib.Path, columns: dict[str, ColumnsInUse]
) -> EventData:
    file = _Renamed.open(settings, folder)
    of_model = columns["model"](lambda _: True)
    of_term = columns["event_term"](file.has) if "event_term" in columns else []
    if of_model is None or of_term is None:
        chosen = file.select(file.every())
    else:
        chosen = file.select([*filter(file.has, of_model), *of_term])
    values = {name: read_rows(column, slice(None)) for name, column in chosen.items()}
    return data_in(file.table, values, settings.event_column)


def _located(files: Any, folder: pathlib.Path) -> Any:
    if isinstance(files, dict):
        return {name: _located(own, folder) for name, own in files.items()}
    if isinstance(files, list):
        return [path for name in files for path in paths_of(_located(name, folder))]
    path = folder / files
    return path if path.exists() else pathlib.Path(glob.escape(str(folder)), files)


def _events(
    settings: config.TableEvents | config.LvkEvents,
    folder: pathlib.Path,
    columns: ColumnsInUse,
    data: EventData | None,
) -> Events:
    files = _located(settings.files, folder)
    weights_in, weights = _logarithm(settings.weights, settings.log_weights)
    options: dict[str, Any] = settings.given("label", "subsample", "exclude")
    options["seed"] = settings.subsample and settings.needed("seed")
    # By its name, a column of logarithms is known to be allowed -inf.
    options["log_weights"] = settings.log_weights or weights
    if isinstance(settings, config.LvkEvents):
        options |= settings.given("mass_frame", "distance_prior") | settings.coordinates
        thresholds = settings.given("ifar_threshold", "p_astro_threshold", "mass_threshold")
        if settings.table:
            return gw.read_catalogue(
                folder / settings.table, files, event_data=data, **thresholds, **options
            )
        for key in thresholds:
            raise settings.place.error(key, "has no use without a table of the events. Remove it.")
        settings.needed("distance_prior")
        return gw.read_events(files, event_data=data, **options)
    prior_in, prior = _logarithm(settings.ref_prior, settings.log_ref_prior)

    def plan(_: str, table: Table) -> Reading:
        file = _Renamed(settings, table)
        extra = [*prior_in, *weights_in, *settings.ref_prior_columns]
        chosen = file.in_use(columns, extra, data.table if data else ())
        if weights is None:
            file.refuse_weights([*(columns(chosen.__contains__) or ()), *prior_in])
        return Reading(chosen)

    options |= settings.given("event_column", "exact", "burn_in")
    events = events_from(files, plan, prior, data=data, column_names=settings.names, **options)
    return with_ref_prior_columns(events, settings.ref_prior_columns)


def _injections(
    settings: config.TableInjections | config.LvkInjections,
    folder: pathlib.Path,
    columns: ColumnsInUse,
) -> Injections:
    if isinstance(settings, config.LvkInjections):
        options = settings.given("ifar_threshold", "snr_threshold", "total", "time")
        return gw.read_injections(folder / settings.file, **options, **settings.coordinates)
    file = _Renamed.open(settings, folder)
    prior_in, prior = _logarithm(settings.ref_prior, settings.log_ref_prior)
    weights_in, weights = _logarithm(settings.weights, settings.log_weights)
    chosen = file.in_use(columns, [*prior_in, *weights_in, *settings.ref_prior_columns])
    scalars = file.table.scalars
    if weights is None:
        file.refuse_weights(list(chosen))

    def number(key: str) -> Any:
        if isinstance(value := getattr(settings, key), str) and value not in scalars:
            problem = f"is {value!r}, which {file.table.place} lacks. {choices(value, scalars)}"
            raise settings.place.error(key, problem)
        return scalars[value] if isinstance(value, str) else value

    owner = f"The injection set of {file.table.place}"
    source = _lazily(owner, chosen, over_weights(prior, weights, owner))
    found = holding(Injections, source, number("total"), number("time"), True)
    return with_ref_prior_columns(found, settings.ref_prior_columns)
