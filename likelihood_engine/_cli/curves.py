"""The curves that a config asks for beyond those of its columns, and those of binaries."""

from .._likelihood import Likelihood
from .._store.result import DataSet
from ..analysis._curves import Derived
from ..analysis._marginals import Marginals
from ..analysis._pipeline import Further, FurtherCurves
from ..gw._coordinates import derived_spins
from ..gw._rates import quoted_rates
from .config import Config
from .functions import named_function


def further_curves(config: Config) -> Further:
    """A misspelt function is refused at once."""
    at = config.place.inside("curves")
    asked: dict[str, Derived] = {
        name: named_function(at, name, text) for name, text in config.curves.items()
    }

    def further(data_set: DataSet, likelihood: Likelihood, marginals: Marginals) -> FurtherCurves:
        events = (config.datasets[data_set.name] if config.datasets else config).events
        derived = derived_spins(marginals.edges) | asked
        if rates := quoted_rates(marginals, likelihood, getattr(events, "cosmology", None)):
            return FurtherCurves(rates.curves, rates.labels, derived, [repr(rates)])
        return FurtherCurves({}, {}, derived, [])

    return further
