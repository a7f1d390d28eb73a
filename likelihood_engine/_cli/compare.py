"""What ``compare`` needs of each run's folder: its data's checksums, and its evidence."""

import json
import pathlib
import shlex
from typing import Any

import xarray as xr

from .._data.catalogue import is_about_the_data
from .._result_file import open_result
from .._samplers.evidence import Evidence
from .._samplers.folder import RESULT, Folder
from ..analysis._comparison import Run, comparison, require_the_same_data


def compare_folders(folders: list[pathlib.Path]) -> str:
    results = {folder: open_result(folder / RESULT) for folder in folders}
    require_the_same_data({str(folder): _data_facts(folder, x) for folder, x in results.items()})
    runs = [Run(str(folder), result, _evidence(result)) for folder, result in results.items()]
    notes = [
        f"WARNING: {run.name} holds no evidence. This adds it, from the run's own config: "
        f"likelihood-engine report {shlex.quote(run.name)} --config CONFIG.toml"
        if "config" in run.result.attrs
        else f'WARNING: {run.name} holds no evidence. Use le.evidence, or sampler="smc".'
        for run in runs
        if run.evidence is None
    ]
    return "\n".join([comparison(runs), *notes])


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


def _evidence(result: xr.DataTree) -> Evidence | None:
    if "log_evidence" not in result.attrs:
        return None
    names = ("log_evidence", "log_evidence_error", "prior_share_kept", "prior_share_error")
    value, error, kept, kept_error = (float(result.attrs[name]) for name in names)
    return Evidence(value, error, kept, kept_error, likelihood_calls=0)
