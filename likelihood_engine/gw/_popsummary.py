"""The community's format for population results."""

import os
import pathlib
from typing import Any

import numpy as np

from .._files import replacing

FORMAT_VERSION = 1


def write_popsummary(result: Any, path: str | os.PathLike[str]) -> None:
    """Write the draws, the events' names and the result's stored curves, through popsummary."""
    try:
        from popsummary.popresult import PopulationResult
    except ImportError as error:
        raise ImportError("This needs popsummary. Install it, or the 'gw' extra.") from error
    from .._inference.convergence import scalar_draws
    from ..analysis._curves import stored_variables

    draws, stats = scalar_draws(result), result["sample_stats"]
    draws |= {
        "log_likelihood": stats["total_log_likelihood"].values,
        "variance": stats["likelihood_variance"].values,
    }
    attrs = {name: x.attrs for name, x in result["posterior"].data_vars.items()}
    described = {
        f"hyperparameter_{key}": [attrs.get(name, {}).get(own, "") for name in draws]
        for key, own in [("units", "units"), ("descriptions", "description")]
    }
    coords = result["log_likelihood"].coords if "log_likelihood" in result else {}
    events = [str(x) for name, own in coords.items() if name.endswith("event") for x in own.values]
    with replacing(pathlib.Path(path)) as draft:
        draft.unlink(missing_ok=True)  # It would add to a file that is there.
        file = PopulationResult(
            str(draft), list(draws), events=events or None, verbose=False, **described
        )
        file.set_metadata("format_version", FORMAT_VERSION)
        file.set_hyperparameter_samples(np.stack([x.ravel() for x in draws.values()], axis=1))
        for name, curve in stored_variables(result).items():
            numbers, x = (curve[dimension].values for dimension in curve.dims)
            column, unit = curve.attrs.get("column", name), curve.attrs.get("quantity", "density")
            key = name.replace("/", "_") or "sample"
            file.set_rates_on_grids(
                key, column or key, x, curve.values, numbers, ["quantity"], [unit]
            )
