"""The HDF5 files of programs whose datasets are not columns."""

import functools
import pathlib
import shlex
from typing import Any

import h5py
import numpy as np

from ._nested import ULTRANESTS_DRAWS, refusal
from ._table import Table, optional


def emcee_tables(file: pathlib.Path, root: h5py.File) -> dict[str, Table]:
    """The steps that were taken, with all walkers as rows. The file has room for more."""
    groups = {n: x.attrs for n, x in root.items() if x and {"iteration", "nwalkers"} <= {*x.attrs}}
    if groups and not any(attrs["iteration"] for attrs in groups.values()):
        raise ValueError(f"{file} holds no finished step of emcee. Let that run go on.")
    return {
        name if len(groups) > 1 else "": _emcee_table(file, name)
        for name, attrs in groups.items()
        if attrs["iteration"]
    }


def _emcee_table(file: pathlib.Path, group: str) -> Table:
    backends = optional("emcee.backends", "an emcee chain", file)
    backend = backends.HDFBackend(str(file), name=group, read_only=True)
    chain = functools.cache(functools.partial(backend.get_chain, flat=True))

    def column(index: int) -> np.ndarray:
        return chain()[:, index]

    columns = {f"column_{i}": functools.partial(column, i) for i in range(backend.shape[1])}
    log_density = functools.partial(backend.get_log_prob, flat=True)
    return Table(str(file), columns, "emcee", log_density=log_density)


def refusal_of(group: Any, root: h5py.File) -> str | None:
    """What to do with a group that only its own program can read."""
    if "pandas_type" in group.attrs:
        return (
            "is in pandas' own layout of HDF5, which holds pickles and is not opened. Convert it: "
            f"pandas.read_hdf({root.filename!r}, {group.name!r}).to_parquet('samples.parquet')"
        )
    is_ultranest = "ncalls" in group.attrs or pathlib.Path(root.filename).name == "points.hdf5"
    if is_ultranest and list(group) == ["points"]:
        return refusal(ULTRANESTS_DRAWS)
    is_pycbc = {"filetype", "variable_params", "sampler_info"} & {*root.attrs, *root}
    if (
        is_pycbc
        and group.name == "/samples"
        and any(getattr(x, "ndim", 0) > 1 for x in group.values())
    ):
        return (
            "is a PyCBC sampler's file, of walkers by steps with their burn-in. Convert it: "
            f"pycbc_inference_extract_samples --input-file {shlex.quote(root.filename)} "
            "--output-file posterior.hdf"
        )
    return None
