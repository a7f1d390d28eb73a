"""The config file. A setting that it leaves out is None here, and has the library's own default."""

import dataclasses
import functools
import pathlib
import tomllib
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .. import gw
from .._engine import KERNELS
from .._files import decode
from .._inference.samplers import SAMPLERS
from .._messages import choices
from .._mocks.scalar import POPULATIONS
from . import variants
from .sections import Place, Section
from .variants import BASE

_LARGEST = 10**7


def as_numbers(given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "if" or np.isnan(array).any():
        raise ValueError(f"is {given!r}. Give a number, or a list of numbers.")
    return array


def _as_prior(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError('must be a table such as { distribution = "Uniform", low = 0, high = 1 }.')
    return given


def _as_cosmology(given: str | list[float]) -> str | gw.Cosmology:
    if isinstance(given, list) and len(given) != 3:
        raise ValueError(f"is {given!r}. Give a name, or [H0, Om0, w0].")
    return gw.Cosmology(*given) if isinstance(given, list) else given


def _by_reader(table: type[Section], lvk: type[Section]) -> Any:
    def read(given: Any) -> Section:
        reader = given.get("reader", "table") if isinstance(given, dict) else "table"
        if reader not in ("table", "lvk"):
            raise ValueError(f"is {reader!r}. {choices(reader, ['table', 'lvk'])}", "reader")
        own, other = (lvk, table) if reader == "lvk" else (table, lvk)
        for key in given if isinstance(given, dict) else ():
            if key in other.model_fields and key not in own.model_fields:
                raise ValueError(f'has no use with reader = "{reader}". Remove it.', key)
        return own.model_validate(given)

    return pydantic.PlainValidator(read)


Numbers = Annotated[Any, pydantic.AfterValidator(as_numbers)]
Floats = Annotated[Any, pydantic.AfterValidator(lambda x: as_numbers(x).astype(float))]
PriorEntry = Annotated[Any, pydantic.AfterValidator(_as_prior)]
Cosmology = Annotated[str | list[float], pydantic.AfterValidator(_as_cosmology)]


class Renamed(Section):
    rename: dict[str, str] = {}
    names: list[str] | None = None


class File(Renamed):
    file: str
    label: str | None = None


class EventDataFile(File):
    event_column: str | None = None


class Weighted(Section):
    excludes: ClassVar = {"weights": ["log_weights"]}
    weights: str | None = None
    log_weights: str | float | None = None


class WithReference(Renamed, Weighted):
    reader: Literal["table"] = "table"
    ref_prior: str | None = None
    log_ref_prior: str | float | None = None
    ref_prior_columns: list[str] = []

    @pydantic.model_validator(mode="after")
    def _has_one_reference(self) -> Self:
        if (self.ref_prior is None) == (self.log_ref_prior is None):
            problem = "or ref_prior must be given, but not both. Flat is log_ref_prior = 0."
            raise ValueError(problem, "log_ref_prior")
        return self


class Lvk(Section):
    reader: Literal["lvk"]
    spins: bool | str | None = None
    a_max: PositiveFloat | None = None
    frame: Literal["source", "detector"] | None = None
    cosmology: Cosmology | None = None
    ifar_threshold: PositiveFloat | None = None

    @property
    def coordinates(self) -> dict[str, Any]:
        return self.given("spins", "a_max", "frame", "cosmology")


class EventFiles(Weighted):
    files: str | list[str] | dict[str, str | list[str]]
    label: str | list[str] | None = None
    subsample: PositiveInt | None = None
    seed: NonNegativeInt | None = None
    exclude: list[str] | None = None


class TableEvents(EventFiles, WithReference):
    event_column: str | None = None
    exact: bool = False
    burn_in: NonNegativeFloat | None = None


class LvkEvents(EventFiles, Lvk):
    distance_prior: str | dict[str, str] | None = None
    mass_frame: Literal["detector", "source"] | None = None
    table: str | None = None
    p_astro_threshold: NonNegativeFloat | None = None
    mass_threshold: PositiveFloat | None = None


class TableInjections(File, WithReference):
    total: str | PositiveFloat
    time: str | PositiveFloat


class LvkInjections(Lvk):
    file: str
    ifar_threshold: PositiveFloat
    snr_threshold: PositiveFloat
    total: PositiveFloat | None = None
    time: PositiveFloat | None = None


class Simulation(Section):
    population: Literal[tuple(POPULATIONS)]  # type: ignore[valid-type]
    events: PositiveInt
    samples: PositiveInt
    injections: PositiveInt
    seed: NonNegativeInt


class Functions(Section):
    """What one likelihood is made of."""

    function: str | None = None
    selection: str | None = None
    selection_model: str | None = None
    event_term: str | None = None
    poisson: bool | None = None
    max_variance: PositiveFloat | None = None
    taper: bool | None = None


class Model(Functions):
    prior: str | None = None
    hard_edges: list[str] | None = None
    factors: list[str] | dict[str, str] = {}


class DataSet(Section):
    excludes: ClassVar = {
        "simulation": ["events", "event_data", "rows", "injections"],
        "rows": ["events", "event_data"],
        "datasets": ["events", "event_data", "rows", "injections", "simulation"],
    }
    events: Annotated[TableEvents | LvkEvents | None, _by_reader(TableEvents, LvkEvents)] = None
    event_data: EventDataFile | None = None
    rows: File | None = None
    injections: Annotated[
        TableInjections | LvkInjections | None, _by_reader(TableInjections, LvkInjections)
    ] = None
    simulation: Simulation | None = None
    model: Functions = Functions()


class RunLength(Section):
    chains: PositiveInt | None = None
    draws: PositiveInt | None = None


def _table_of(settings: type) -> Any:
    """A sampler's settings, which check their own values, and its own length of run."""
    fields: Any = {x.name: (x.type, x.default) for x in dataclasses.fields(settings)}
    table = pydantic.create_model(settings.__name__, __base__=RunLength, **fields)
    return table, table()


_SAMPLER_NAMES: Any = Literal[tuple(SAMPLERS)]
Sampling: Any = pydantic.create_model(
    "Sampling",
    __base__=RunLength,
    name=(_SAMPLER_NAMES | None, None),
    seed=(NonNegativeInt | None, None),
    checkpoint_seconds=(NonNegativeFloat | None, None),
    **{name: _table_of(kind.settings_type) for name, kind in SAMPLERS.items()},
)


class Compute(Section):
    precision: Literal["float64", "float32"] = "float64"
    devices: PositiveInt | None = None
    chain_devices: PositiveInt | None = None
    memory_budget: PositiveFloat | None = None
    kernel: Literal[KERNELS] | None = None  # type: ignore[valid-type]


class Config(DataSet):
    """A config of only one data set holds that one's tables itself."""

    format_version: Literal[1] = 1
    datasets: dict[str, DataSet] | None = None
    model: Model = Model()
    hyperparameters: dict[str, PriorEntry] = {}
    priors: dict[str, PriorEntry] = {}
    fixed: dict[str, Numbers] = {}
    truth: dict[str, Floats] = {}
    reference: dict[str, Floats] = {}
    curves: dict[str, str] = {}
    sampler: Sampling = Sampling()
    compute: Compute = Compute()


@dataclasses.dataclass(frozen=True)
class Study:
    """A config with all its variants. Each is checked only when it is asked for."""

    text: str
    path: pathlib.Path
    settings: Sequence[str] = ()
    """Each ``KEY=VALUE`` of ``--set``."""

    @classmethod
    def read(cls, path: pathlib.Path, settings: Sequence[str] = ()) -> Self:
        if not path.is_file() or path.stat().st_size > _LARGEST:
            raise FileNotFoundError(f"{path} is not a config file of under 10 MB. Check the path.")
        return cls(decode(path.read_bytes()), path, settings)

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{self.path} is not valid TOML: {error}. Mend that line.") from error

    @property
    def names(self) -> list[str]:
        """The base first."""
        place = Place(self.path, self.text)
        return [BASE, *variants.names_in(self._values, place, self._settings)]

    @property
    def _settings(self) -> list[dict[str, Any]]:
        return list(map(variants.setting, self.settings))

    def config(self, variant: str = BASE) -> Config:
        place = Place(self.path, self.text)
        return Config.of(*variants.changed(self._values, place, variant, self._settings))


def read_config(path: pathlib.Path) -> Config:
    return Study.read(path).config()


def parse_config(text: str, path: pathlib.Path) -> Config:
    return Study(text, path).config()
