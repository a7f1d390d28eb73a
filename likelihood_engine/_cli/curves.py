"""The curves that a config asks for beyond those of its columns, and those of binaries."""

from collections.abc import Collection, Mapping

import xarray as xr

from .._likelihood import Likelihood
from .._store.result import DataSet
from ..analysis._curve import Curve, Meaning
from ..analysis._curves import Derived
from ..analysis._population import Population
from ..gw._coordinates import UNITS, derived_masses, derived_spins
from ..gw._rates import quoted_rates
from .config import Config
from .functions import named_function


class ConfigCurves:
    """A ``Field`` for the pipeline. A misspelt function is refused at once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        at = config.place.inside("curves")
        self._asked = {name: named_function(at, name, text) for name, text in config.curves.items()}

    def curves(
        self, data_set: DataSet, likelihood: Likelihood, result: xr.DataTree, part: Population
    ) -> tuple[Mapping[str, Curve], list[str]]:
        config = self._config
        events = (config.datasets[data_set.name] if config.datasets else config).events
        rates = quoted_rates(part, likelihood, result, getattr(events, "cosmology", None))
        return (rates.curves, [repr(rates)]) if rates else ({}, [])

    def meaning(self, column: str) -> Meaning | None:
        unit = UNITS.get(column)
        return Meaning(column, f"density ({unit}^-1)", unit) if unit else None

    def derived(self, columns: Collection[str]) -> Mapping[str, Derived]:
        return derived_spins(columns) | self._asked

    def checked(self, columns: Collection[str]) -> Mapping[str, Derived]:
        return derived_masses(columns)
