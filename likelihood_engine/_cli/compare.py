"""What ``compare`` needs of each run's folder: its data's checksums, and its evidence."""

import json
import pathlib
import warnings
from typing import Any

import jax
import xarray as xr

from .._data.catalogue import is_about_the_data
from .._result_file import open_result
from .._samplers.convergence import ConvergenceWarning
from .._samplers.evidence import Evidence, evidence
from .._samplers.folder import RESULT, Folder
from ..analysis._comparison import Run, comparison, require_the_same_data
from .problem import build_posterior, stored_config


def compare_folders(folders: list[pathlib.Path], data: pathlib.Path | None) -> str:
    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise ValueError("compare needs two or more different folders. Give each run's once.")
    results = {folder: open_result(folder / RESULT) for folder in folders}
    require_the_same_data({str(folder): _data_facts(folder, x) for folder, x in results.items()})
    runs, notes = [], []
    for folder, result in results.items():
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                found = _evidence(result, data)
            notes += [f"{folder}: {x.message}" for x in caught if x.category is ConvergenceWarning]
        except (OSError, ValueError) as error:
            found = None
            notes += [f"{folder} has no evidence. {error}"]
        runs.append(Run(str(folder), result, found))
    return "\n".join([comparison(runs), *(f"WARNING: {note}" for note in notes)])


def _data_facts(folder: pathlib.Path, result: xr.DataTree) -> dict[str, Any]:
    if "data" in result.attrs:
        return json.loads(result.attrs["data"])
    try:
        checkpoint = Folder(folder, overwrite=False).load()
    except FileExistsError:
        checkpoint = None
    if checkpoint is None:
        raise ValueError(
            f"{folder / RESULT} does not say which data it came from, and there is no checkpoint "
            "beside it that does. Restore that, or run the model again with an output folder."
        )
    return {name: fact for name, fact in checkpoint.facts.items() if is_about_the_data(name)}


def _evidence(result: xr.DataTree, data: pathlib.Path | None) -> Evidence:
    if "log_evidence" in result.attrs:
        names = ("log_evidence", "log_evidence_error", "prior_share_kept", "prior_share_error")
        value, error, kept, kept_error = (float(result.attrs[name]) for name in names)
        return Evidence(value, error, kept, kept_error, likelihood_calls=0)
    if (stored := stored_config(result)) is None:
        raise ValueError('It was not run from a config. Use le.evidence, or sampler="smc".')
    return evidence(build_posterior(stored[0], data or stored[1]), result, key=jax.random.key(0))
